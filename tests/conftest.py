import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from hei_store.local_model import LocalModel

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if sys.version_info >= (3, 15):  # for which neither Ray nor Chroma has a build
    collect_ignore = ["sharding", "transfer/test_chroma.py"]


@pytest.fixture
def path(tmp_path):
    """Where a store file may be created."""
    return tmp_path / "docs.hei"


@pytest.fixture(scope="session")
def minilm():
    """The real default model, loaded once."""
    return LocalModel()


@pytest.fixture(scope="session")
def on_torch():
    """The same model on sentence-transformers, which takes seconds to import."""
    return LocalModel(runtime="torch")


@pytest.fixture(scope="session")
def shared_data():
    """The evaluation sets, whose terms keep them out of this repository."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the evaluation sets are not in ../shared/data")
    return folder

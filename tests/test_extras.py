import sys

import pytest

import hei_store
from hei_store import MissingExtraError
from hei_store.transfer import import_chroma

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="every extra installs on 3.14")


def test_sharding_names_the_python_that_it_needs():
    with pytest.raises(MissingExtraError, match=r"ray does not install .* Use Python 3\.14"):
        _ = hei_store.ShardedCollection


def test_an_import_from_chroma_names_the_python_that_it_needs(tmp_path, path):
    (tmp_path / "chroma.sqlite3").touch()
    with pytest.raises(MissingExtraError, match=r"chromadb does not install .* Use Python 3\.14"):
        import_chroma(tmp_path, path)

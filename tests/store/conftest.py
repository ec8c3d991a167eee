import pytest

from hei_store import Collection
from tests.store.stress import SMALL, as_if_large, fill, lowered_thresholds


@pytest.fixture
def lowered():
    with lowered_thresholds():
        yield


@pytest.fixture
def large(lowered):
    with as_if_large():
        yield


@pytest.fixture
def docs(path):
    with Collection(path, config=SMALL) as collection:
        yield collection


@pytest.fixture
def indexed(path, lowered):
    """The vectors of a closed store at `path` with atoms, two segments and a tail."""
    with Collection(path, config=SMALL) as collection:
        return [*fill(collection, 400), *fill(collection, 30, 400), *fill(collection, 5, 430)]

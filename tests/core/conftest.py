import pytest

from hei_store import HEIIndex
from tests.synthetic import exact_top, topical


@pytest.fixture(scope="package")
def vectors():
    return topical(40_000)


@pytest.fixture(scope="package")
def queries():
    return topical(300, seed=1)


@pytest.fixture(scope="package")
def index(vectors):
    return HEIIndex.build(vectors)


@pytest.fixture(scope="package")
def truth(vectors, queries):
    return [exact_top(vectors, query, 100) for query in queries]

import pytest

from hei_store import Collection, ShardedCollection
from tests.sharding.cluster import two_nodes
from tests.synthetic import topical


@pytest.fixture(scope="module")
def nodes():
    with two_nodes() as nodes:
        yield nodes


@pytest.fixture(scope="module")
def running(nodes):
    """Starting actors is the slow part, so most tests share these."""
    return ShardedCollection("~/store", "shared", shards=2)


@pytest.fixture
def sharded(running):
    running.clear()
    return running


@pytest.fixture
def twins(sharded):
    """The sharded collection and a single one, with the same 600 rows. No two scores tie."""
    count, single = 600, Collection()
    texts = [
        " ".join([f"w{row % 7}", *[f"v{row % 11}"] * (row % 3), *["filler"] * row])
        for row in range(count)
    ]
    metadatas = [{"year": 2000 + row % 25, "team": f"t{row % 13}"} for row in range(count)]
    sources = [None if row % 10 == 9 else f"doc{row // 12}" for row in range(count)]
    for store in (sharded, single):
        store.upsert(map(str, range(count)), topical(count, 6), texts, metadatas, sources)
    return sharded, single

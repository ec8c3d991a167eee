import gc

from hei_store import Collection, ShardedCollection
from tests.sharding.cluster import two_nodes
from tests.store.stress import fill, in_children


def test_a_process_forks_while_it_uses_ray_and_afterwards(path):
    def write():
        gc.collect()  # a client of Ray's that a child destroys would crash it
        with Collection(path) as docs:
            fill(docs, 1, start=docs.count())

    with two_nodes():
        sharded = ShardedCollection("~/store", shards=1)
        sharded.upsert(["a"], [[1, 0]])
        in_children(write)
    in_children(write)
    with Collection(path) as docs:
        assert docs.count() == 2

import threading

import pytest
from langgraph.store.base import PutOp

from hei_store import StorageError
from hei_store.adapters.langgraph import HEIStore, expiry
from tests.langgraph_adapter.parts import NS, keys_of

READS = {
    "get": lambda store, **options: keys_of(filter(None, [store.get(NS, "a", **options)])),
    "listing": lambda store, **options: keys_of(store.search(NS, **options)),
    "meaning": lambda store, **options: keys_of(store.search(NS, query="t", **options)),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_renews_an_item_unless_told_not_to(store, wait, read):
    store.put(NS, "a", {"text": "t"}, ttl=10)
    written = store.get(NS, "a")
    for _ in range(3):
        wait(6)
        assert read(store) == ["a"]
    wait(6)
    assert read(store, refresh_ttl=False) == ["a"]
    assert store.get(NS, "a", refresh_ttl=False) == written
    wait(6)
    assert (read(store), store.list_namespaces()) == ([], [])


def test_the_default_ttl_applies_unless_a_put_gives_its_own(wait):
    with HEIStore(ttl={"default_ttl": 10, "refresh_on_read": False}) as store:
        store.put(NS, "default", {})
        store.put(NS, "longer", {}, ttl=20)
        store.put(NS, "lasting", {})
        store.put(NS, "lasting", {}, ttl=None)
        for left in ["default", "longer", "lasting"], ["longer", "lasting"], ["lasting"]:
            wait(8)
            assert keys_of(store.search(NS)) == left
        store.put(NS, "default", {})
        assert keys_of(store.search(NS)) == ["lasting", "default"]


def test_expired_items_take_no_place_in_a_page_and_are_swept_with_their_vectors(store, wait):
    store.batch([PutOp(NS, f"old {n}", {"text": "t"}, ttl=1) for n in range(20)])
    store.put(NS, "a", {"text": "far"})
    wait(2)
    assert keys_of(store.search(NS, query="t", limit=1)) == ["a"]
    assert (store.sweep_ttl(), store.sweep_ttl(), store.collection.count()) == (20, 0, 1)


def test_a_search_that_passes_over_many_expired_items_sweeps(store, wait):
    store.batch([PutOp(NS, str(n), {"text": f"t{n}"}, ttl=1) for n in range(600)])
    wait(2)
    assert (store.search(NS, query="t"), store.collection.count()) == ([], 0)


@pytest.mark.parametrize("minutes", [5, 15], ids=["renewal", "sweep"])
def test_upkeep_never_undoes_a_put_that_overtakes_it(store, wait, monkeypatch, minutes):
    for key in "ab":
        store.put(NS, key, {"text": "old"}, ttl=10)
    wait(minutes)

    def overtaken(*arguments, **options):
        del store.collection.write
        store.put(NS, "a", {"text": "new"})
        store.collection.write(*arguments, **options)

    store.collection.write = overtaken
    store.search(NS)
    assert store.sweep_ttl() == (minutes > 10)
    wait(8)
    found = store.search(NS, query="new")
    assert (found[0].value, found[0].score) == ({"text": "new"}, pytest.approx(1))
    assert keys_of(found[1:]) == ([] if minutes > 10 else ["b"])


def test_a_read_only_store_reads_without_renewing(store, path, index, wait):
    store.put(NS, "a", {"text": "t"}, ttl=10)
    with HEIStore(path, index=index, read_only=True, ttl={"sweep_interval_minutes": 1}) as reader:
        for found in ["a"], []:
            wait(6)
            assert keys_of(reader.search(NS, query="t")) == found
        for write in reader.sweep_ttl, lambda: reader.put(NS, "b", {}):
            with pytest.raises(StorageError, match="read-only"):
                write()


def test_a_thread_sweeps_until_the_store_closes(path, index, wait, monkeypatch):
    sweep, swept = expiry.sweep, threading.Event()
    monkeypatch.setattr(expiry, "sweep", lambda collection: sweep(collection) and swept.set())
    with HEIStore(path, index=index, ttl={"sweep_interval_minutes": 0.0002}) as store:
        store.put(NS, "a", {"text": "t"}, ttl=1)
        wait(2)
        assert swept.wait(60)
        assert store.collection.count() == 0
    assert "hei-sweeper" not in [thread.name for thread in threading.enumerate()]
    assert [file.name for file in path.parent.iterdir()] == [path.name]

"""Handles on one file share its connections, and otherwise stay apart."""

import gc
import resource
from pathlib import Path

import pytest

from hei_store import Collection, StorageError
from tests.store.stress import ids_of, in_children


def test_a_collection_for_each_of_many_tenants_needs_few_descriptors(path):
    def open_them_all():
        room = len(list(Path("/proc/self/fd").iterdir())) + 20
        resource.setrlimit(resource.RLIMIT_NOFILE, (room, room))
        tenants = [Collection(path, f"tenant {n}") for n in range(300)]
        for n, docs in enumerate(tenants):
            docs.upsert([str(n)], [[1, n]], ["shared words"])
        for n, docs in enumerate(tenants):
            assert ids_of(docs.search([1, 0], text="words")) == [str(n)]

    with Collection() as warm:  # so that the child needs no descriptors to load code
        warm.upsert(["a"], [[1, 0]], ["a"])
        warm.search([1, 0], text="a")
    in_children(open_them_all)


def test_closing_one_handle_leaves_the_others_open_and_the_last_leaves_one_file(path):
    first, second, forgotten = (Collection(path) for _ in range(3))
    first.upsert(["a"], [[1, 0]])
    first.close()
    with pytest.raises(StorageError, match="closed"):
        first.count()
    assert second.count() == 1
    second.close()
    assert forgotten.count() == 1
    del forgotten
    gc.collect()
    assert list(path.parent.iterdir()) == [path]


def test_one_handle_writes_while_another_reads_an_earlier_commit(path):
    with Collection(path) as reader, Collection(path) as writer:

        def write_meanwhile():
            before = reader.count()
            writer.upsert(["a"], [[1, 0]])
            return before, reader.count(), writer.count()

        assert reader.at_one_commit(write_meanwhile) == (0, 0, 1)


def test_a_new_file_at_the_same_path_gets_connections_of_its_own(path):
    with Collection(path) as old:
        old.upsert(["old"], [[1, 0]])
        for file in path.parent.iterdir():
            file.unlink()
        with Collection(path) as new:
            new.upsert(["new"], [[1, 0]])
            assert ids_of(new.records()) == ["new"]

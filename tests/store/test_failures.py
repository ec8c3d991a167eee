"""Kills, full disks and Ctrl-C."""

import resource
import signal
import sqlite3
import sys
import threading
from collections import Counter
from contextlib import closing
from itertools import count, islice

import pytest

from hei_store import Collection, StorageError
from tests.store.stress import SMALL, fill, ids_of, in_children, kills

LAYERS = tuple(f"hei_store.{layer}" for layer in ("collection", "file", "index", "storage"))


def test_a_killed_writer_loses_no_acknowledged_row_and_leaves_no_half_batch(path, lowered):
    stages = Counter()
    for stage in islice(kills(path), 200):
        stages[stage] += 1
        if stages.total() >= 20 and {"write", "seal", "relearn"} <= stages.keys():
            return
    pytest.fail(f"The kills missed a stage: {stages}")


def test_every_commit_is_synced_to_a_write_ahead_log(docs):
    statement = "SELECT * FROM pragma_journal_mode, pragma_synchronous"
    assert docs._backend._database.write(lambda sql: sql.execute(statement).fetchone()) == (
        "wal",
        2,
    )


def leave_room(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_full_disk_raises_loses_nothing_and_is_forgotten_once_there_is_room(indexed, path):
    def run_out_of_room():
        with Collection(path) as docs:
            docs.search(indexed[0])
            leave_room(100_000)
            backup = path.with_name("backup.hei")
            for call in (lambda: fill(docs, 2000), docs.compact, lambda: docs.backup(backup)):
                with pytest.raises(StorageError, match="disk"):
                    call()
                assert docs.count() == len(indexed)
                assert docs.search(indexed[9], 1)[0].id == "9"
            leave_room(resource.RLIM_INFINITY)
            fill(docs, 2000)

    in_children(run_out_of_room)
    assert list(path.parent.iterdir()) == [path]
    with Collection(path) as docs:
        assert (docs.count(), docs.check().problems) == (2000, ())


def test_a_write_that_fits_succeeds_though_its_index_does_not(indexed, path, caplog):
    def run_out_of_room():
        with Collection(path) as docs:
            with docs.bulk():
                vectors = fill(docs, 2000)
                leave_room(path.with_name("docs.hei-wal").stat().st_size + 100_000)
            fill(docs, 1, start=2000)
            assert caplog.text.count("index was not updated") == 1
            assert docs.search(vectors[1999], 1)[0].id == "1999"
            leave_room(resource.RLIM_INFINITY)
            fill(docs, 30, start=3000)
            assert (docs.info().unsealed, docs.check().problems) == (0, ())

    in_children(run_out_of_room)


def interrupt_at(point, call):
    """Raise `KeyboardInterrupt` at one of the points in our code where Python looks for signals.

    Return it, as a notebook would keep it, or None if `call` has fewer points.
    """
    points = count()

    def profile(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        ours = module.startswith(LAYERS)
        if event in ("call", "c_return") and ours and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt as interruption:
        return interruption
    finally:
        sys.setprofile(None)
    return None


@pytest.mark.parametrize("in_memory", [False, True])
def test_ctrl_c_anywhere_in_a_write_or_search_leaves_the_handle_usable(path, in_memory):
    with Collection(None if in_memory else path) as docs, Collection(path) as other:
        query, kept = fill(docs, 2)[0], []
        other = docs if in_memory else other

        def replace_and_search():
            docs.replace_source("s", ["a", "b"], [query] * 2, [str(len(kept))] * 2)
            docs.search(query, filter={"n": 1})

        while interruption := interrupt_at(len(kept), replace_and_search):
            kept.append(interruption)
            assert len({record.text for record in docs.get(["a", "b"])}) < 2
            other.update_metadata(["0"], [{"n": -len(kept)}])
            assert ids_of(docs.search(query, filter={"n": -len(kept)})) == ["0"]
        assert len(kept) > 100
        docs.compact()
        assert (docs.count(), docs.check().problems) == (4, ())


def test_ctrl_c_while_indexing_leaves_the_store_whole(path, lowered):
    kept = []
    with Collection(path, config=SMALL) as docs:
        fill(docs, 210)
        for point in range(100, 1500, 37):
            before = docs.count()
            kept.append(interrupt_at(point, lambda at=before: (fill(docs, 25, at), docs.compact())))
            assert docs.count() in (before, before + 25)
            assert len(docs.search(docs.get(["0"])[0].vector, 9999)) == docs.count()
            assert docs.check().problems == ()
        assert any(kept)
        fill(docs, 25, start=5000)
        assert docs.info().unsealed == 0


def test_a_writer_waits_for_another_until_ctrl_c(docs, path):
    fill(docs, 1)
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            fill(docs, 2)
        signal.signal(signal.SIGINT, previous)
        assert docs.count() == 1
    fill(docs, 2)
    assert docs.count() == 2

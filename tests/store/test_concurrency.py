import asyncio
import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from hei_store import Collection
from hei_store.index import building
from hei_store.index.upkeep import Upkeep
from hei_store.runtime.progress import Progress
from tests.store.stress import (
    FORK,
    SMALL,
    crowd,
    fill,
    ids_of,
    in_children,
    take_part,
    verify_crowd,
)


def test_four_processes_write_and_search_with_no_stale_or_dead_hit(indexed, path):
    assert min(crowd(path, seconds=0, least_rounds=40)) == 40


@pytest.mark.parametrize("in_memory", [False, True])
def test_threads_share_a_handle_with_no_stale_or_dead_hit(path, lowered, in_memory):
    rounds = [0] * 4
    with Collection(None if in_memory else path, config=SMALL) as docs:
        fill(docs, 200)
        with ThreadPoolExecutor(4) as pool:
            list(
                pool.map(lambda me: take_part(docs, me, rounds, lambda: rounds[me] < 25), range(4))
            )
        verify_crowd(docs, rounds)


def test_gathered_async_calls_lose_nothing(docs):
    async def gather():
        await asyncio.gather(*(asyncio.to_thread(fill, docs, 10, 10 * n) for n in range(40)))

    asyncio.run(gather())
    assert docs.count() == docs.count({"n": {"$lt": 400}}) == 400


def test_several_processes_create_one_path_at_once(tmp_path):
    fill(Collection(), 1)
    paths, start = [tmp_path / str(n) / "docs.hei" for n in range(8)], FORK.Barrier(4, timeout=60)

    def create(me):
        for path in paths:
            start.wait()
            with Collection(path) as docs:
                fill(docs, 1, me)

    in_children(*(partial(create, me) for me in range(4)))
    for path in paths:
        with Collection(path) as docs:
            assert sorted(ids_of(docs.records())) == list("0123")


def test_forked_workers_use_the_handle_they_inherit_while_a_thread_keeps_writing(indexed, path):
    rounds, stop = FORK.RawArray("q", 4), threading.Event()
    with Collection(path) as docs, ThreadPoolExecutor(1) as pool:
        docs.search(indexed[0])
        busy = pool.submit(take_part, docs, 0, rounds, lambda: not stop.is_set())

        def work(me):
            take_part(docs, me, rounds, lambda: rounds[me] < 8)
            docs.close()

        try:
            for me in (1, 2, 3):
                in_children(partial(work, me))
        finally:
            stop.set()
        busy.result()
        verify_crowd(docs, rounds)


def test_a_child_that_outlives_its_parents_handle_loses_no_write(docs, path):
    fill(docs, 1)
    turn = FORK.Barrier(2, timeout=60)

    def write_before_and_after():
        fill(docs, 1, start=1)
        turn.wait()
        turn.wait()
        fill(docs, 1, start=2)

    child = FORK.Process(target=write_before_and_after, daemon=True)
    child.start()
    turn.wait()
    docs.close()
    turn.wait()
    child.join()
    with Collection(path) as reopened:
        assert ids_of(reopened.records()) == ["0", "1", "2"]


def test_a_worker_that_dies_while_drawing_a_progress_bar_hangs_no_one(docs, monkeypatch):
    monkeypatch.setattr("hei_store.runtime.progress.DELAY", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: True
    fill(docs, 300)

    def die_holding_the_locks():
        (bar := Progress("Dying", 2)).update(1)
        bar._bar.live._lock.acquire()
        bar._bar.console._lock.acquire()

    in_children(die_holding_the_locks)
    in_children(docs.compact, timeout=30)


def test_a_forked_child_gets_its_own_copy_of_a_store_in_memory():
    with Collection() as docs:
        fill(docs, 3)

        def delete_one():
            assert (docs.delete(["0"]), docs.count()) == (1, 2)

        in_children(delete_one)
        assert docs.count() == 3


def add_and_delete(other):
    other.delete(["1", "431"])
    other.update_metadata(["2"], [{"n": -1}])
    fill(other, 60, start=1000)


@pytest.mark.parametrize(
    ("step", "moment"),
    [
        ("relearn", (building, "from_file")),
        *((step, (Upkeep, "_publish")) for step in ("seal", "amend", "recalibrate", "relearn")),
    ],
)
@pytest.mark.parametrize("meanwhile", [add_and_delete, Collection.compact, Collection.clear])
def test_others_write_while_an_index_step_computes(
    indexed, path, step, meanwhile, moment, monkeypatch
):
    with Collection(path) as docs, Collection(path) as other, docs.bulk():
        fill(docs, 30, start=500)
        proceed, expected = getattr(*moment), []

        def overtaken(*arguments):
            monkeypatch.setattr(*moment, proceed)
            meanwhile(other)  # would wait for ever if the step held the write lock
            expected.extend(other.records())
            return proceed(*arguments)

        monkeypatch.setattr(*moment, overtaken)
        getattr(docs._backend._upkeep, step)()
        assert docs.check().problems == ()
        assert list(docs.records()) == expected
        with Collection(path) as fresh:
            assert list(fresh.records({"n": -1})) == [r for r in expected if r.metadata["n"] == -1]
        assert set(ids_of(docs.search(indexed[0], 9999))) == set(ids_of(expected))


def test_a_backup_taken_during_writes_is_one_commit(indexed, path, tmp_path):
    stop = threading.Event()
    with Collection(path) as docs, ThreadPoolExecutor(1) as pool:

        def write():
            while not stop.is_set():
                fill(docs, 10, start=docs.count())

        busy = pool.submit(write)
        try:
            for n in range(5):
                least = docs.count()
                docs.backup(tmp_path / "backups" / f"{n}.hei")
                with Collection(tmp_path / "backups" / f"{n}.hei", read_only=True) as copy:
                    assert copy.check().problems == ()
                    assert copy.count() >= least
                    assert (copy.count() - len(indexed)) % 10 == 0
        finally:
            stop.set()
        busy.result()
    assert len(list((tmp_path / "backups").iterdir())) == 5


def test_search_many_stays_in_the_transaction_that_calls_it(path, monkeypatch):
    monkeypatch.setattr("hei_store.file.backend._LONG_SEARCH", 0)
    with Collection(path) as docs, Collection(path) as other:
        docs.upsert(["a"], [[1, 0]])

        def work():
            docs.count()
            other.delete(["a"])
            return docs.search_many([[1, 0]] * 80)

        assert [len(hits) for hits in docs.at_one_commit(work)] == [1] * 80

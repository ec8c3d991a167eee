"""Upkeep that a small write leaves to a thread, and that is written in many short transactions."""

import logging
import os
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from itertools import islice
from unittest.mock import patch

import pytest

from hei_store import Collection
from hei_store.core.learning.generation import Generation
from hei_store.core.snapshot import Snapshot
from hei_store.file import background
from hei_store.index import searcher, upkeep, version
from hei_store.index.segment import Lists
from hei_store.storage import places
from hei_store.storage.cache import Cache
from tests.store.stress import (
    FORK,
    SMALL,
    crowd,
    fill,
    ids_of,
    in_children,
    in_the_background,
    kills,
    vectors_for,
)


@pytest.fixture(autouse=True)
def serving(large):
    with in_the_background():
        yield


@pytest.fixture
def docs(path):
    with Collection(path, config=SMALL) as docs:
        with docs.bulk():
            fill(docs, 400)
        yield docs


def finish(docs):
    with docs.bulk():
        pass


def upkeep_threads():
    return [thread for thread in threading.enumerate() if thread.name == "hei_store upkeep"]


@contextmanager
def held_at(owner, name):
    """Give a function that waits for the background to reach a call. The block's end frees it."""
    process = os.getpid()
    reached, freed, proceed = threading.Event(), threading.Event(), getattr(owner, name)

    def held(*arguments, **options):
        if threading.current_thread() in upkeep_threads() and os.getpid() == process:
            reached.set()
            freed.wait(30)
        return proceed(*arguments, **options)

    with patch.object(owner, name, held):
        try:
            yield lambda: reached.wait(30)
        finally:
            freed.set()


def unpublished(path):
    with closing(sqlite3.connect(path)) as sql:
        return sql.execute("SELECT count(*) FROM places WHERE touched NOT NULL").fetchone()[0]


def test_a_small_write_returns_before_its_upkeep_which_is_logged(docs, caplog):
    caplog.set_level(logging.INFO, "hei_store")
    with held_at(Lists, "of") as reached:
        vectors = fill(docs, 30, 400)
        assert reached()
        assert (docs.info().unsealed, ids_of(docs.search(vectors[5], 1))) == (30, ["405"])
    finish(docs)
    assert (docs.info().unsealed, docs.check().problems) == (0, ())
    assert "Sealing the index of 'default', with 430 rows" in caplog.text


def test_a_large_write_is_indexed_when_it_returns(docs):
    fill(docs, 1000, 400)
    assert (docs.info().unsealed, upkeep_threads()) == (0, [])


def change_rows(other):
    other.delete(["3", "401", "429"])
    other.update_metadata(["4", "402"], [{"n": -1}] * 2)
    fill(other, 3, 500)


@pytest.mark.parametrize("meanwhile", [change_rows, Collection.compact, Collection.clear])
@pytest.mark.parametrize(
    "moment",
    [(upkeep.Version, "snapshot"), (Lists, "of"), (places, "pause"), (upkeep.Upkeep, "_publish")],
    ids=lambda moment: moment[1],
)
@pytest.mark.parametrize("rows", [30, 200], ids=["seal", "merge"])
def test_others_write_at_any_moment_of_a_step(docs, path, rows, moment, meanwhile, caplog):
    with Collection(path) as other:
        with patch.object(places, "STEP", 2**11), held_at(*moment) as reached:
            query = fill(docs, rows, 400)[0]
            assert reached()
            meanwhile(other)
            expected = list(other.records())
        finish(docs)
    with Collection(path) as fresh:
        assert fresh.check().problems == ()
        assert set(ids_of(fresh.search(query, 9999))) == set(ids_of(expected))
        assert set(ids_of(fresh.search(text="text", k=9999))) == set(ids_of(expected))
        assert list(fresh.records({"n": -1})) == [r for r in expected if r.metadata["n"] == -1]
    assert "Rebuilding" not in caplog.text
    assert unpublished(path) == 0


def test_one_process_at_a_time_does_a_stores_upkeep_and_a_fork_does_not_wait_for_it(docs, path):
    def write_meanwhile():
        fill(docs, 200, 500)
        with Collection(path) as reader:  # which finds the tail overdue
            assert reader.count({"n": 699}) == 1
        assert docs.info().unsealed == 230

    with held_at(Lists, "of") as reached:
        fill(docs, 30, 400)
        assert reached()
        in_children(write_meanwhile)
    finish(docs)
    assert (docs.info().unsealed, docs.check().problems) == (0, ())


def test_a_forked_child_takes_over_once_its_parent_has_finished(docs):
    finished = FORK.Event()

    def write_later():
        assert finished.wait(30)
        fill(docs, 30, 500)
        while docs.info().unsealed:
            time.sleep(0.01)

    with held_at(Lists, "of") as reached:
        fill(docs, 30, 400)
        assert reached()
        (child := FORK.Process(target=write_later, daemon=True)).start()
    finish(docs)
    finished.set()
    child.join(60)
    assert child.exitcode == 0


def test_closing_abandons_a_slow_step_and_loses_nothing(docs, path, monkeypatch, caplog):
    monkeypatch.setattr(background, "GRACE", 0.01)
    with held_at(places, "pause") as reached:
        fill(docs, 200, 400)
        assert reached()
        docs.close()
    for thread in upkeep_threads():
        thread.join()
    assert "not updated" not in caplog.text
    assert {file.name for file in path.parent.iterdir()} == {"docs.hei", "docs.hei-cache"}
    with Collection(path) as later:
        assert (later.count({"n": {"$gte": 0}}), later.check().problems) == (600, ())


def test_a_program_that_exits_during_a_step_leaves_one_whole_file(path):
    program = """
import sys, time
from hei_store import Collection
from hei_store.index.upkeep import Upkeep
from tests.store.stress import fill

Upkeep.seal = lambda self: time.sleep(3600)
docs = Collection(sys.argv[1])
for start in range(0, 6300, 900):
    fill(docs, 2000 if start == 0 else 900, start + 1100 * bool(start))
assert docs.info().unsealed > 4096
"""
    subprocess.run([sys.executable, "-c", program, path], check=True, timeout=300)
    assert not path.with_name("docs.hei-wal").exists()
    with Collection(path) as docs:
        assert (docs.count(), docs.check().problems) == (7400, ())


def test_a_killed_writers_draft_is_removed_in_time_or_by_compacting(docs, path, monkeypatch):
    def die_while_staging():
        places.Draft._touch = lambda *_: os._exit(0)
        with docs.bulk():
            fill(docs, 200, docs.count())

    in_children(die_while_staging)
    finish(docs)
    assert unpublished(path)
    docs.compact()
    assert not unpublished(path)
    in_children(die_while_staging)
    monkeypatch.setattr(places, "ABANDONED_AFTER", 0)
    finish(docs)
    assert (unpublished(path), docs.check().problems) == (0, ())


def test_a_tenant_takes_its_turn_after_anothers_step(docs, path):
    with Collection(path, "other", config=SMALL) as other:
        with other.bulk():
            fill(other, 400)
        with held_at(Lists, "of") as reached:
            fill(docs, 30, 400)
            assert reached()
            fill(other, 30, 400)
        for thread in upkeep_threads():
            thread.join()
        assert (docs.info().unsealed, other.info().unsealed) == (0, 0)


def test_writers_that_never_stay_for_a_step_cannot_put_it_off_for_ever(docs, path, monkeypatch):
    monkeypatch.setattr(background.Background, "start", lambda *_: None)
    waiting = []
    for start in range(400, 700, 30):
        with Collection(path) as brief:
            fill(brief, 30, start)
            waiting.append(brief.info().unsealed)
    assert 0 in waiting and max(waiting) <= 4 * upkeep.TAIL + 30


@pytest.mark.parametrize("rows", [120, 900], ids=["calibrating", "learning"])
def test_a_step_does_not_undo_a_calibration_on_the_users_queries(docs, path, rows):
    queries = vectors_for(64, seed=9)
    with Collection(path) as other, patch.object(upkeep, "GROWTH", 3):
        with held_at(Snapshot, "calibrated") as reached:
            fill(docs, rows, 400)
            assert reached()
            other.calibrate(queries)
        finish(docs)
        snapshot = docs.snapshot()
    assert snapshot.calibration == snapshot.calibrated(queries).calibration


def test_a_step_leaves_nothing_of_a_collection_that_is_dropped_meanwhile(docs, path):
    with held_at(Cache, "save") as reached:
        fill(docs, 200, 400)
        assert reached()
        Collection(path).drop()
    for thread in upkeep_threads():
        thread.join()
    assert list(path.parent.glob("*-cache")) == []


def test_kills_lose_no_acknowledged_row(path):
    stages = Counter()
    for stage in islice(kills(path), 200):
        stages[stage] += 1
        if stages.total() >= 20 and len(stages) > 1:
            return
    pytest.fail(f"The kills missed the upkeep: {stages}")


def test_four_processes_see_each_others_writes(docs, path):
    docs.close()
    assert min(crowd(path, 0, least_rounds=40)) >= 40


def test_a_new_generations_long_tail_is_encoded_while_no_read_holds_up_the_log(path, docs):
    reader, encode, free = Collection(path), Generation.encode, []
    reader.search(vectors_for(1)[0])
    docs.compact()
    late, vectors = [f"late {n}" for n in range(50)], vectors_for(52, seed=9)

    def meanwhile(*arguments):
        if not free:
            with closing(sqlite3.connect(path, timeout=0)) as sql:
                free.append(not sql.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])
            docs.delete(["late 45"])
            docs.upsert(["late 46", "last"], vectors[50:])
        return encode(*arguments)

    with reader, docs.bulk():
        docs.upsert(late, vectors[:50])
        with (
            patch.object(searcher, "LONG_TAIL", 20),
            patch.object(version, "PAGE", 16),
            patch.object(Generation, "encode", meanwhile),
        ):
            assert ids_of(reader.search(vectors[51], 1)) == ["last"]
        assert free == [True]
        for record in docs.records(offset=400):
            assert ids_of(reader.search(record.vector, 1)) == [record.id]
        assert len(reader.search(record.vector, 1000)) == 450

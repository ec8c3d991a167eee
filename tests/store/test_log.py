"""The write-ahead log stays short, and is folded in only where that is safe."""

import sqlite3
import threading
from contextlib import closing, contextmanager
from unittest.mock import Mock

import numpy as np
import pytest

from hei_store import Collection
from hei_store.storage import log
from hei_store.storage.pool import Pool
from tests.store.stress import FORK, fill

LIMIT = 2**18


@pytest.fixture(autouse=True)
def short_log(monkeypatch):
    monkeypatch.setattr(log, "LIMIT", LIMIT)


def log_size(path):
    return path.with_name(f"{path.name}-wal").stat().st_size


def longest_log(docs, writes):
    sizes = []
    for n in range(writes):
        docs.upsert([str(n)], np.ones((1, 32)))
        sizes.append(log_size(docs.path))
    return max(sizes)


@contextmanager
def overlapping_readers(path, start):
    """One of them is in a transaction at every moment."""
    stop, reading = FORK.Event(), FORK.Event()

    def read():
        with closing(sqlite3.connect(path)) as old, closing(sqlite3.connect(path)) as new:
            while not stop.wait(0.01):
                new.executescript("BEGIN; SELECT count(*) FROM records")
                reading.set()
                old.rollback()
                old, new = new, old

    reader = start(target=read)
    reader.start()
    try:
        assert reading.wait(60)
        yield
    finally:
        stop.set()
        reader.join()


@pytest.mark.parametrize("start", [threading.Thread, FORK.Process])
def test_the_log_stays_short_beside_readers_that_always_overlap(docs, path, start, monkeypatch):
    monkeypatch.setattr(log, "PATIENCE", 60)
    with overlapping_readers(path, start):
        assert longest_log(docs, 100) < 2 * LIMIT


def test_a_writer_learns_to_outwait_slow_readers(path, monkeypatch):
    monkeypatch.setattr(log, "PATIENCE", 0.0001)
    with Collection(path) as docs, overlapping_readers(path, threading.Thread):
        assert longest_log(docs, 20) > LIMIT
        assert any(longest_log(docs, 1) == LIMIT for _ in range(3000))


def test_a_long_reader_is_waited_for_once_and_the_log_shrinks_after_it(path, monkeypatch):
    monkeypatch.setattr(log, "PATIENCE", 0.01)
    monkeypatch.setattr(log, "time", clock := Mock(wraps=log.time))
    with Collection(path) as docs, Collection(path) as reader:

        def write_meanwhile():
            assert reader.count() == 0
            assert longest_log(docs, 20) > LIMIT
            clock.sleep.reset_mock()
            assert longest_log(docs, 20) > 2 * LIMIT
            assert (clock.sleep.call_count, reader.count()) == (0, 0)

        reader.at_one_commit(write_meanwhile)
        longest_log(docs, 2)
        assert log_size(path) == LIMIT


def test_a_writer_waits_longer_for_readers_once_the_log_is_very_long(tmp_path, monkeypatch):
    now, waits = [0.0], []
    clock = Mock(monotonic=lambda: now[0], sleep=lambda seconds: now.append(now.pop() + seconds))
    monkeypatch.setattr(log, "time", clock)
    for size in (2 * LIMIT, 6 * LIMIT):
        (tmp_path / "docs.hei-wal").write_bytes(bytes(size))
        now[0] = 0.0
        log.Log(tmp_path / "docs.hei").trim(lambda mode: log.Outcome(True, 9, 5))
        waits.append(now[0])
    assert waits == pytest.approx([0.02, 1.0], abs=0.002)


def test_a_commit_that_meets_a_checkpoint_cannot_be_folded_by_it(path, monkeypatch):
    """That would risk SQLite's WAL-reset bug. A rival commits as each checkpoint begins."""
    connect, outcomes = Pool._connect, []

    def rival(statement):
        if "wal_checkpoint" in statement and len(outcomes) < 12:
            with closing(sqlite3.connect(path, isolation_level=None)) as sql:
                sql.execute("PRAGMA wal_checkpoint").fetchall()
                sql.execute("UPDATE collections SET sequence = sequence + 1")
                _, length, folded = sql.execute("PRAGMA wal_checkpoint").fetchone()
            outcomes.append(folded == length)

    def traced(self, mode):
        sql = connect(self, mode)
        sql.set_trace_callback(rival)
        return sql

    monkeypatch.setattr(Pool, "_connect", traced)
    with Collection(path) as docs:
        for work in (lambda: longest_log(docs, 30), docs.compact):
            outcomes.clear()
            work()
            assert outcomes
            assert not any(outcomes)
        automatic = docs._backend._database.write(
            lambda s: s.execute("PRAGMA wal_autocheckpoint").fetchall()
        )
        assert (automatic, docs.check().problems) == ([(0,)], ())


def test_compacting_empties_the_log_beside_readers(docs, path):
    fill(docs, 50)
    with overlapping_readers(path, threading.Thread):
        docs.compact()
        assert log_size(path) == 0

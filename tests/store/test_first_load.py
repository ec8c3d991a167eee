"""An empty collection's first batch, which is indexed while it is written."""

import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from hei_store import Collection, MismatchError
from hei_store.core.snapshot import Snapshot
from hei_store.index import building, words
from hei_store.runtime.threads import in_chunks
from hei_store.storage import writing
from tests.store.stress import SMALL, fill, ids_of, vectors_for


def stored_index(path):
    tables = "generations", "codes", "postings", "words", "calibrations"
    with closing(sqlite3.connect(path)) as sql:
        return [
            sql.execute(f"SELECT start, stop, name, at, data FROM {table}").fetchall()
            for table in tables
        ]


def test_it_gets_the_same_index_without_being_read_back(tmp_path, lowered, monkeypatch):
    with Collection(tmp_path / "late.hei", config=SMALL) as docs, docs.bulk():
        fill(docs, 9000)
    monkeypatch.setattr(building, "from_file", None)
    with Collection(tmp_path / "early.hei", config=SMALL) as docs:
        fill(docs, 9000)
    early = stored_index(tmp_path / "early.hei")
    assert all(early)
    assert early == stored_index(tmp_path / "late.hei")


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize(
    "rival",
    [
        lambda other: fill(other, 5, start=1000),
        lambda other: fill(other, 300, start=100),
        lambda other: (other.delete(["7"]), fill(other, 1, start=1000)),
        Collection.clear,
    ],
)
def test_a_rival_writer_s_changes_reach_its_index(path, lowered, monkeypatch, rival, before):
    while_writing = building.while_writing

    def raced(*arguments):
        monkeypatch.setattr(building, "while_writing", while_writing)
        if before:
            rival(other)
        result = while_writing(*arguments)
        if not before:
            rival(other)
        return result

    monkeypatch.setattr(building, "while_writing", raced)
    with Collection(path, config=SMALL) as docs, Collection(path) as other:
        query = fill(docs, 400)[0]
        assert docs.check().problems == ()
        assert set(ids_of(docs.search(query, 9999))) == set(ids_of(docs.records()))
        for record in docs.get(["7", "150", "1000"]):
            assert ids_of(docs.search(text=record.text.split()[1])) == [record.id]


def test_a_refusal_comes_before_any_learning(docs, monkeypatch):
    docs.upsert(["a"], [[1, 2]])
    docs.clear()
    monkeypatch.setattr(Snapshot, "learn", lambda *_: learned.append(True))
    learned = []
    with pytest.raises(MismatchError, match="2-dimensional"):
        docs.upsert(map(str, range(500)), vectors_for(500))
    assert not learned


def test_a_thread_may_load_after_the_main_one_has_ended(path):
    program = """
import sys, threading
from hei_store import Collection
from tests.store.stress import fill

def load():
    threading.main_thread().join()
    with Collection(sys.argv[1]) as docs:
        fill(docs, 5000)

threading.Thread(target=load).start()
"""
    subprocess.run([sys.executable, "-c", program, path], check=True)
    with Collection(path) as docs:
        assert (docs.count(), docs.info().unsealed) == (5000, 0)


def test_a_failed_write_abandons_the_learning(path, monkeypatch):
    started, chunks = threading.Event(), []

    def learn(*_):
        started.set()
        in_chunks(3000, 1, lambda chunk: chunks.append(chunk) or time.sleep(0.01))

    def fail(*_):
        started.wait(5)  # which never starts, given one core
        raise KeyboardInterrupt

    monkeypatch.setattr(Snapshot, "learn", learn)
    monkeypatch.setattr(writing, "change", fail)
    with Collection(path) as docs, pytest.raises(KeyboardInterrupt):
        fill(docs, 300)
    assert len(chunks) < 3000


def test_text_too_long_to_split_at_once_gives_the_same_words(tmp_path, monkeypatch):
    with Collection(tmp_path / "whole.hei") as docs:
        fill(docs, 9000)
    monkeypatch.setattr(words, "_AT_ONCE", 5000)
    with Collection(tmp_path / "parts.hei") as docs:
        fill(docs, 9000)
    assert stored_index(tmp_path / "parts.hei") == stored_index(tmp_path / "whole.hei")


@pytest.mark.parametrize("length", [5, 20_000])
def test_rows_past_a_whole_number_of_statements_are_written_in_order(docs, length):
    texts = [None if n % 7 == 0 else str(n).ljust(length) for n in range(150)]
    docs.upsert(map(str, range(150)), vectors := vectors_for(150), texts)
    stored = list(docs.records())
    assert [(record.id, record.text) for record in stored] == [
        *zip(map(str, range(150)), texts, strict=True)
    ]
    assert np.array_equal([record.vector for record in stored], vectors)

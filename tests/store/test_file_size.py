"""Pages suit the vectors, and the index adds little to them."""

import os
import random
import signal
import sqlite3
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from hei_store import Collection, InputError
from hei_store.model.entries import Entry
from tests.store.stress import FORK, in_children


def pragma(path, name):
    with closing(sqlite3.connect(path)) as sql:
        return sql.execute(f"PRAGMA {name}").fetchone()[0]


def add(path, key, dimension=1536):
    with Collection(path) as docs:
        docs.upsert([key], np.ones((1, dimension)))


@pytest.mark.parametrize(
    ("dimension", "precision", "most"),
    [
        (384, "float32", 1.45),
        (768, "float32", 1.45),
        (1536, "float32", 1.45),
        (1536, "float16", 0.95),
    ],
)
def test_a_file_is_little_larger_than_its_vectors(path, dimension, precision, most):
    vectors = np.random.default_rng(0).standard_normal((3000, dimension), np.float32)
    with Collection(path, precision=precision) as docs:
        docs.upsert(map(str, range(3000)), vectors, [f"text {n}" for n in range(3000)])
    assert path.stat().st_size < most * vectors.nbytes
    with Collection(path) as docs:
        assert (docs.search(vectors[7])[0].id, docs.check().problems) == ("7", ())


def test_growing_the_pages_keeps_entries_other_handles_and_the_log(path):
    with Collection(path) as docs, Collection(path, "other") as other:
        other.entries("notes").put([Entry("a", "kept")])
        with pytest.raises(InputError):
            docs.upsert(["a"], np.ones((1, 9000)))
        docs.upsert(["a"], np.ones((1, 1024)))
        other.upsert(["b"], np.ones((1, 8192)))
        docs.compact()
        docs.backup(backup := path.with_name("backup.hei"))
    assert (pragma(path, "page_size"), pragma(path, "journal_mode")) == (2**15, "wal")
    assert set(path.parent.iterdir()) == {path, backup}
    with Collection(backup, "other") as other:
        assert (other.count(), other.entries("notes").get(["a"])["a"].value) == (1, "kept")


def test_a_file_that_someone_else_has_open_keeps_its_pages(path):
    Collection(path).close()
    with Collection(path, read_only=True) as reader:
        add(path, "a")
        assert reader.count() == 1
    assert pragma(path, "page_size") == 2**13


def test_first_writers_may_race_or_be_killed(path):
    add(path.with_name("compiled.hei"), "a")
    for trial in range(12):
        store = path.with_name(f"{trial}.hei")
        (doomed := FORK.Process(target=lambda s=store: (add(s, "a"), time.sleep(9)))).start()
        time.sleep(random.Random(trial).uniform(0, 0.05))
        os.kill(doomed.pid, signal.SIGKILL)
        doomed.join()
        in_children(*(partial(add, store, key) for key in "abc"))
        with Collection(store) as docs:
            assert (docs.count(), docs.check().problems) == (3, ())

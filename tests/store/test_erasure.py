"""What was deleted is in no file once the store is closed."""

import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import batched

import numpy as np
import pytest

from hei_store import Collection, Record
from hei_store.index import upkeep
from hei_store.model.entries import Entry
from hei_store.storage import blanking, log, pages
from tests.store.stress import fill, in_children

SECRET, VECTOR = "marmalade", np.full(32, 1.2345, "<f4")


def readable(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def secret_record(repeats):
    text = f"{SECRET} " * repeats
    return Record(f"{SECRET} id", VECTOR, text, {"k": text}, f"{SECRET}.md", payload=text)


@pytest.mark.parametrize("repeats", [1, 5000])
@pytest.mark.parametrize(
    "remove",
    [
        lambda docs: docs.delete([f"{SECRET} id"]),
        lambda docs: docs.delete(filter={"k": {"$substring": SECRET}}),
        lambda docs: docs.replace_source(f"{SECRET}.md", [], []),
        Collection.clear,
        Collection.drop,
    ],
)
def test_a_deleted_record_is_in_neither_the_file_nor_a_backup(path, lowered, remove, repeats):
    with Collection(path) as docs:
        fill(docs, 20)
        docs.put([secret_record(repeats)])
        fill(docs, 30, 20)
    assert SECRET.encode() in readable(path.parent)
    with Collection(path) as docs, Collection(path, "other") as other:
        remove(docs)
        other.backup(path.with_name("backup.hei"))
    assert SECRET.encode() not in readable(path.parent)
    assert VECTOR.tobytes() not in readable(path.parent)


@pytest.mark.parametrize("repeats", [1, 5000])
def test_what_was_overwritten_is_gone(path, repeats):
    text = SECRET * repeats
    with Collection(path) as docs:
        docs.upsert(["a", "b"], [VECTOR] * 2, [text, None], [{}, {"k": text}])
        docs.entries("notes").put([Entry("a", text), Entry(SECRET, text, SECRET), Entry("z")])
    with Collection(path) as docs:
        docs.upsert(["a"], [VECTOR])
        docs.update_metadata(["b"], [{"k": 1}])
        docs.entries("notes").put([Entry("a")])
        docs.entries("notes").delete([SECRET])
    assert SECRET.encode() not in readable(path.parent)


def test_text_that_the_first_release_left_goes_at_the_first_write_and_is_not_backed_up(path):
    with Collection(path) as docs:
        fill(docs, 20)
    with closing(sqlite3.connect(path, isolation_level=None)) as sql:
        sql.execute("PRAGMA secure_delete = OFF")
        sql.execute("INSERT INTO entries (collection, value) VALUES (1, ?)", [SECRET * 50_000])
        sql.execute("DELETE FROM entries")
    before, backup = path.read_bytes(), path.parent / "backups" / "docs.hei"
    with Collection(path) as docs:
        docs.backup(backup)
    assert path.read_bytes() == before
    assert SECRET.encode() in before
    with Collection(path) as docs:
        fill(docs, 1, 20)
    assert SECRET.encode() not in readable(path.parent)
    with Collection(path) as docs:
        fill(docs, 1, 21)
        assert path.with_name("docs.hei-wal").stat().st_size < path.stat().st_size / 2
        assert (docs.count(), docs.check().problems) == (22, ())


def churn(docs, rng, live, rounds):
    """Replace a tenth of the records at a time. Their varied sizes make SQLite repack its pages."""
    for _ in range(rounds):
        gone = set(map(int, rng.choice(sorted(live), len(live) // 10, replace=False)))
        new = range(first := max(live, default=0) + 1, first + (len(gone) or 3000))
        docs.delete(f"<{n}>" for n in gone)
        texts = [f"<{n}>" + "x" * rng.integers(2500) for n in new]
        docs.upsert([f"<{n}>" for n in new], np.ones((len(new), 2)), texts)
        live ^= gone | set(new)


def numbers_in(path):
    return set(map(int, re.findall(rb"<(\d+)>", path.read_bytes())))


@pytest.mark.parametrize(("limit", "size"), [(2**20, 2**13), (2**30, 2**13), (2**30, 2**16)])
def test_no_copy_is_left_in_the_pages_that_sqlite_repacked(path, monkeypatch, limit, size):
    monkeypatch.setattr(pages, "size_for", lambda _: size)
    monkeypatch.setattr(log, "LIMIT", limit)
    monkeypatch.setattr(upkeep, "FIRST_GENERATION", 10**6)
    rng, live, backup = np.random.default_rng(0), {0}, path.with_name("backup.hei")
    with Collection(path) as first:
        first.upsert(["<0>"], [[1, 1]])
    with Collection(path, read_only=True) as last:
        with Collection(path) as docs:
            churn(docs, rng, live, 30)
        last.backup(backup)
    assert numbers_in(path) == numbers_in(backup) == live
    assert set(path.parent.iterdir()) == {path, backup}
    with Collection(path) as docs:
        assert (docs.count(), docs.check().problems) == (len(live), ())


def test_the_copies_that_compacting_leaves_are_blanked_after_the_next_write(path):
    def stale_pages():
        later = batched(path.read_bytes()[pages.USUAL :], pages.USUAL, strict=True)
        return sum(bool(blanking._unallocated(bytes(page))) for page in later)

    with Collection(path) as docs:
        keys = np.random.default_rng(0).random(6000)
        docs.entries("notes").put(Entry(str(key)) for key in keys)
        docs.compact()
    assert stale_pages()
    with Collection(path) as docs:
        fill(docs, 1)
    assert not stale_pages()


def test_closing_folds_in_what_a_forked_worker_deleted(path):
    with Collection(path) as docs:
        docs.put([secret_record(1)])
        in_children(docs.clear)
    assert list(path.parent.iterdir()) == [path]
    assert SECRET.encode() not in readable(path.parent)


def test_handles_that_open_write_and_close_at_once_lose_nothing(path):
    def work(me):
        for n in range(60):
            with Collection(path) as docs:
                docs.upsert([f"{me} {n}"], [[1]], ["x" * 50 * n])

    def threads(first):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, (first, first + 1)))

    Collection().upsert(["warm"], [[1]])
    in_children(*(partial(threads, me) for me in (0, 2)))
    with Collection(path) as docs:
        assert (docs.count(), docs.check().problems) == (240, ())

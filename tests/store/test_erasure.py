"""What was deleted is in no file once the store is closed."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from hei_store import Collection, Record
from hei_store.storage.entries import Entry
from tests.store.stress import fill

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

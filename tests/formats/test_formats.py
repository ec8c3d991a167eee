import shutil
import sqlite3
from contextlib import closing
from datetime import date
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest

from hei_store import Collection, StorageError
from hei_store.adapters.langchain import HEIByteStore, HEIDocStore
from hei_store.adapters.langgraph import HEIStore
from hei_store.core.learning import training
from hei_store.core.learning.generation import Generation
from hei_store.core.searching import calibration
from hei_store.index import words
from hei_store.model.entries import Entry
from hei_store.storage import migrations, schema
from tests.formats.make import DELETED, INDEX, MODEL, PARENT, ROWS, record
from tests.store.stress import ids_of, in_children, vectors_for
from tests.synthetic import exact_top, recall_of

TODAY = schema.today()


@pytest.fixture(params=range(1, TODAY + 1))
def stored(request, path):
    return shutil.copyfile(Path(__file__).with_name(f"format-{request.param}.hei"), path)


def query(path, statement):
    with closing(sqlite3.connect(path)) as sql:
        return sql.execute(statement).fetchall()


def test_a_stored_file_gives_its_records_and_is_searched_without_recomputing(stored, monkeypatch):
    monkeypatch.setattr(training, "learn", None)
    monkeypatch.setattr(calibration, "calibrate", None)
    with Collection(stored, embedder=MODEL) as docs:
        with patch.object(
            Generation, "encode", autospec=True, side_effect=Generation.encode
        ) as spy:
            records = list(docs.records())
            assert docs.search(records[0].vector, 1)[0].id == "0"
        assert sum(len(call.args[1]) for call in spy.call_args_list) == docs.info().unsealed == 5
        assert records == [record(n) for n in range(ROWS) if str(n) != DELETED]
        assert docs.search(text="swallow CAFE part410")[0].id == "410"
        assert len(docs.search(text="swallow", k=999)) == len(records)
        assert ids_of(docs.search(records[0].vector, filter=record(77).metadata)) == ["77"]
        assert docs.entries("notes").find() == [Entry("key", "value", "label", 1.5)]
        assert (docs.info().model, docs.check().problems) == ("hashes", ())


def test_a_stored_files_own_hyperedges_and_sketches_find_the_neighbours(stored):
    with Collection(stored) as docs:
        snapshot = docs.snapshot()
        vectors = np.array([found.vector for found in docs.records()])
    assert snapshot.calibration and len(snapshot.segments) == 2
    search = 5, snapshot.plan(0.99, budget=100), snapshot.live
    assert {snapshot.explain(vector, *search).plan for vector in vectors} == {"hyperedges"}
    found = [snapshot.shortlist(vector, *search).tolist() for vector in vectors]
    truth = [snapshot.live_slots()[exact_top(vectors, vector, 5)] for vector in vectors]
    assert recall_of(found, truth) >= 0.95


def test_a_new_file_has_the_marks_and_tables_of_the_stored_one(stored, tmp_path):
    new = tmp_path / "new.hei"
    for path in (stored, new):
        Collection(path).close()
        marks = query(path, "SELECT * FROM pragma_application_id, pragma_user_version")
        assert marks == [(0x48454973, TODAY)]
    columns = "SELECT m.name, c.* FROM sqlite_master m LEFT JOIN pragma_table_info(m.name) c"
    indexes = (
        'SELECT i.name, i."unique", i.partial, c.*'
        " FROM sqlite_master m, pragma_index_list(m.name) i, pragma_index_xinfo(i.name) c"
    )
    for statement in (columns, indexes):
        assert set(query(stored, statement)) == set(query(new, statement))


def test_a_stored_application_gives_all_that_it_held(path):
    shutil.copyfile(Path(__file__).with_name("format-2-application.hei"), path)
    with Collection(path) as docs:
        stored = np.array([found.vector for found in docs.records()])
        assert np.array_equal(stored, vectors_for(300).astype(np.float16))
        assert ids_of(docs.search(stored[7], 1)) == ["7"]
        assert ids_of(docs.search(text="get_user_name7", k=1)) == ["7"]
        assert [len(docs.search(text=word, k=999)) for word in ("cheval", "c#")] == [300, 300]
        assert docs.facets("n", {"n": {"$lt": 2}}) == {0: 1, 1: 1}
        assert docs.check().ok
    with HEIDocStore(path) as parents, HEIByteStore(path, "cache") as cache:
        assert (parents.mget(["p"]), cache.mget(["b"])) == ([PARENT], [b"\0\xff"])
    with HEIStore(path, index=INDEX) as memory:
        assert memory.get(("users", "1"), "food").value["day"] == date(2024, 5, 1)
        assert [item.key for item in memory.search(("users",), query="sea")] == ["home", "food"]
        assert [i.key for i in memory.search((), query="sea", filter={"text": "nuts"})] == ["food"]
        assert memory.list_namespaces() == [("users", "1"), ("users", "2")]


def add_column(sql):
    sql.execute("ALTER TABLE records ADD COLUMN language TEXT")
    sql.execute("UPDATE records SET language = 'en'")


def test_a_migration_runs_once_however_many_open_and_then_older_code_refuses(stored):
    Collection(stored).close()
    with patch.object(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, add_column]):
        with pytest.raises(StorageError, match="Open it once for writing"):
            Collection(stored, read_only=True)
        in_children(*[lambda: Collection(stored).close()] * 3)
        with Collection(stored, read_only=True) as docs:
            assert docs.check().ok
    assert query(stored, "SELECT count(language) FROM records") == [(ROWS - 1,)]
    before = stored.read_bytes()
    with pytest.raises(StorageError, match=rf"docs\.hei has format {TODAY + 1}.*Upgrade"):
        Collection(stored)
    assert (list(stored.parent.iterdir()), stored.read_bytes()) == ([stored], before)


def test_a_migration_that_fails_changes_nothing(stored):
    def fail(sql):
        sql.execute("CREATE TABLE extra AS SELECT 1 AS id")
        sql.execute("SELECT * FROM missing")

    before = stored.read_bytes()
    steps = [*migrations.MIGRATIONS, add_column, fail]
    with patch.object(migrations, "MIGRATIONS", steps), pytest.raises(StorageError):
        Collection(stored)
    assert stored.read_bytes() == before


@pytest.mark.parametrize("read_only", [True, False])
def test_a_file_of_format_1_is_searched_by_todays_words(path, read_only, monkeypatch):
    shutil.copyfile(Path(__file__).with_name("format-1.hei"), path)
    with closing(sqlite3.connect(path)) as sql, sql:  # a text that its stored lists know nothing of
        sql.execute("UPDATE records SET text = 'Call getUserName' WHERE id = '3'")
    with Collection(path, read_only=read_only) as docs:
        assert ids_of(docs.search(text="user_name")) == ["3"]
        assert ids_of(docs.search(text="part3")) == []
    if not read_only:  # the words are now stored, so only the tail's are worked out again
        monkeypatch.setattr(words, "invert", spy := Mock(side_effect=words.invert))
        with Collection(path) as docs:
            assert ids_of(docs.search(text="user_name")) == ["3"]
        assert sum(len(call.args[0]) for call in spy.call_args_list) == 5

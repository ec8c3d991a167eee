import sqlite3
from datetime import UTC, date, datetime, time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hei_store import Collection, InputError, NotFoundError, Record, list_collections
from hei_store.model import metadata
from hei_store.model.entries import Entry
from hei_store.storage.pool import Pool
from tests.store.stress import fill, ids_of

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(max_size=5),
    st.dates(),
    st.times(),
    st.datetimes(timezones=st.none() | st.just(UTC)),
)
KEYS = st.text(max_size=3) | st.just("$hei")
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@settings(max_examples=150)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_metadata_keeps_its_values_and_types(values):
    assert repr(metadata.loads(metadata.dumps(values))) == repr(values)


@given(
    st.lists(
        st.dictionaries(
            KEYS, VALUES | st.sampled_from([',{"$hei":0},', [0, {"$hei": 0}, 0]]), max_size=2
        ),
        max_size=4,
    )
)
def test_many_records_metadata_is_encoded_as_each_one_s_is(batch):
    assert metadata.encode_all([*map(metadata.as_json, batch)]) == [*map(metadata.dumps, batch)]


def test_awkward_metadata_comes_back_from_the_file_as_it_went_in(docs, path):
    values = {
        "nested": {"list": [1, "1", 1.0, True, None, {"pair": (1, 2)}]},
        "numbers": [2**64, -0.0, float("nan"), float("inf")],
        "numpy": [np.float32(0.1), np.uint64(2**64 - 1), np.bool_(True), np.str_("é")],
        "moments": [date(2020, 2, 29), datetime.now(UTC), time(1, 2), np.datetime64("2020-01")],
        "$hei": ["date", "not one"],
        "surrogate": "\ud800",
    }
    docs.upsert(["a", "b"], [[1], [2]], metadatas=[values, {"huge": 10**5000}])
    with Collection(path) as other:
        awkward, huge = other.get(["a", "b"])
    assert repr(awkward.metadata) == repr(values)
    assert huge.metadata["huge"] == 10**5000


class NotATime(datetime):
    def isoformat(self):
        return "soon"


@pytest.mark.parametrize(
    "value", [{1j}, b"x", object(), np.ones(2, complex), 1j, NotATime(1, 1, 1)]
)
def test_other_values_are_refused_by_key(docs, value):
    with pytest.raises(InputError, match=r"Row 1: Metadata key 'outer\.inner'"):
        docs.upsert(["a", "b"], [[1], [2]], metadatas=[{}, {"outer": {"inner": value}}])
    assert docs.count() == 0


def test_metadata_that_contains_itself_is_refused(docs):
    loop = {}
    loop["again"] = loop
    with pytest.raises(InputError, match="'again' nests deeper"):
        docs.upsert(["a"], [[1]], metadatas=[loop])


def test_an_upsert_replaces_text_vector_and_all_metadata(docs):
    docs.upsert(["a"], [[1, 0]], ["secret plans"], [{"acl": "board"}], ["old.txt"])
    assert ids_of(docs.search(text="secret", filter={"acl": "board"})) == ["a"]
    docs.upsert(["a"], [[0, 1]], ["public notes"], [{"year": 1}])
    assert docs.get(["a"]) == [Record("a", None, "public notes", {"year": 1})]
    assert docs.search([1, 0], filter={"acl": "board"}) == docs.search(text="secret") == []
    assert [hit.score for hit in docs.search([0, 1])] == [1]
    assert docs.sources() == {}


def test_the_last_of_a_repeated_id_wins(docs):
    docs.upsert(["a", "b", "a"], [[1], [2], [3]], ["first", "other", "last"])
    found = docs.get(["b", "missing", "a"])
    assert [(r.text, r.vector[0]) for r in found] == [("other", 2), ("last", 3)]


@pytest.mark.parametrize("bad", [[1, np.nan], [np.inf, 1], [1e39, 1], [1, 2, 3], []])
def test_a_batch_that_ends_in_a_bad_vector_names_the_row_and_changes_nothing(docs, bad):
    docs.upsert(["a"], [[1, 0]], ["kept"], sources=["s"])
    before = docs.info()
    with pytest.raises(InputError, match="Row 2"):
        docs.replace_source("s", ["a", "b", "c"], [[0, 1], [1, 1], bad])
    with pytest.raises(InputError, match="query"):
        docs.search(bad)
    assert (docs.info(), docs.get(["a"])[0].text) == (before, "kept")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.upsert("ab", [[1], [2]]), "ids must be a list"),
        (lambda d: d.upsert([1], [[1]]), "id must be a string"),
        (lambda d: d.upsert(["a"], [[1], [2]]), "1 ids but 2 vectors"),
        (lambda d: d.upsert(["a"], [[1]], ["x", "y"]), "1 ids but 2 texts"),
        (lambda d: d.upsert(["\ud800"], [[1]]), "lone surrogate"),
        (lambda d: d.upsert(["a"], [[1]], metadatas=[{1: 2}]), "not a string"),
        (lambda d: d.upsert(["a"], [[]]), "1 to 8,192 dimensions"),
        (lambda d: d.upsert(["a"], np.ones((1, 8193))), "1 to 8,192 dimensions"),
        (lambda d: d.upsert(["a" * 4097], [[1]]), "limit is 4,096"),
        (lambda d: d.upsert(["a"], [[1]], ["x" * 2**26]), "67,108,866 .* limit is 67,108,864"),
        (lambda d: d.put([{"id": "a"}]), "must be a Record"),
        (lambda d: d.put([Record("a", [1], position=0.5)]), "whole number"),
        (lambda d: d.delete(), r"use clear\(\)"),
        (lambda d: d.delete(filter={}), r"use clear\(\)"),
        (lambda d: d.delete("abc"), "ids must be a list"),
        (lambda d: d.sources(owner=5), "owner must be a string"),
        (lambda d: Collection(5), "must be a file name"),
    ],
)
def test_bad_arguments_are_refused_in_plain_words(docs, call, message):
    with pytest.raises(InputError, match=message):
        call(docs)
    assert (docs.count(), docs.info().dimension) == (0, None)


def test_a_zero_vector_is_stored_and_scores_zero(docs):
    docs.upsert(["zero", "opposite", "same"], [[0, 0], [-2, 0], [3, 0]])
    assert [(h.id, h.score) for h in docs.search([1, 0])] == [
        ("same", 1),
        ("zero", 0),
        ("opposite", -1),
    ]


def test_nothing_is_capped_by_a_limit_of_999_variables(path, monkeypatch):
    def connect(self, mode, connect=Pool._connect):
        sql = connect(self, mode)
        sql.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        return sql

    monkeypatch.setattr(Pool, "_connect", connect)
    ids = [str(n) for n in range(2500)]
    with Collection(path) as docs:
        query = fill(docs, 2500)[0]
        docs.update_metadata(ids, [{"seen": True}] * 2500)
        assert ids_of(docs.get(ids)) == ids_of(docs.records({"seen": True}, page_size=9999)) == ids
        for wanted in ({"n": {"$in": list(range(2500))}}, {"$id": {"$in": ids}}):
            assert len(docs.search(query, 10**9, wanted)) == 2500
        notes = docs.entries("notes")
        notes.put(Entry(key, label=key) for key in ids)
        assert len(notes.get(ids)) == len(notes.find(ids)) == notes.delete(ids) == 2500
        assert docs.delete(sources=ids) == 0
        assert docs.delete(ids) == 2500


@pytest.mark.parametrize(
    "text", ["'; DROP TABLE records; --", '"{0}[%_?', "a\0b", "", "007", "日本"]
)
def test_any_text_serves_as_a_name_id_key_value_or_source(path, text):
    with Collection(path, text) as docs:
        docs.upsert([text, "a", "7"], np.eye(3), [text] * 3, [{"k": text, text: 1}, {}, {}])
        docs.replace_source(text, ["chunk"], [[1, 1, 1]])
        assert docs.get([text]) == [Record(text, None, text, {"k": text, text: 1})]
        assert ids_of(docs.search([1, 0, 0], filter={"k": text})) == [text]
        assert docs.sources() == {text: 1}
        assert (docs.delete([text]), docs.delete(sources=[text]), docs.count()) == (1, 1, 2)
    assert [info.name for info in list_collections(path)] == [text]


def test_a_path_may_hold_the_characters_of_a_uri(tmp_path):
    with Collection(tmp_path / "new folder" / "a?mode=memory#%41.hei") as docs:
        fill(docs, 1)
    assert [file.name for file in (tmp_path / "new folder").iterdir()] == ["a?mode=memory#%41.hei"]


def test_metadata_changes_without_the_vector_text_or_place(docs):
    docs.replace_source("s", ["a", "b"], np.eye(2), ["x", "y"], [{"p": 1, "q": 1}] * 2)
    docs.update_metadata(["a", "a"], [{"q": 2}, {"r": 3}])
    docs.update_metadata(["b"], [{"z": 0}], merge=False)
    assert docs.get(["a", "b"]) == [
        Record("a", None, "x", {"p": 1, "q": 2, "r": 3}, "s", 0),
        Record("b", None, "y", {"z": 0}, "s", 1),
    ]
    assert [(hit.id, hit.score) for hit in docs.search([1, 0], filter={"p": 1})] == [("a", 1)]
    with pytest.raises(NotFoundError, match="'c'"):
        docs.update_metadata(["a", "c"], [{"q": 9}, {}])
    assert docs.count({"q": 9}) == 0


def test_a_delete_takes_only_what_meets_every_condition(docs):
    docs.upsert(list("abcd"), np.eye(4), None, [{"n": n} for n in range(4)], list("sstt"))
    assert docs.delete([]) == docs.delete(["a"], sources=["t"]) == 0
    assert docs.delete(filter={"n": {"$gte": 1}}, sources=["s"]) == 1
    assert docs.delete(["d", "d", "missing"]) == 1
    assert ids_of(docs.records()) == ["a", "c"]


def test_replacing_a_source_leaves_other_sources_and_other_owners(docs):
    docs.put([Record("mine", [1], source="s", owner="sync"), Record("theirs", [1], source="s")])
    docs.replace_source("t", ["t0", "t1"], [[1], [1]])
    docs.put([Record("new", [1], source="s", owner="sync")], replacing=["s"], owner="sync")
    assert ids_of(docs.records()) == ["theirs", "t0", "t1", "new"]
    docs.replace_source("t", [], [])
    assert (docs.sources(), docs.sources("sync")) == ({"s": 2}, {"s": 1})


@pytest.mark.parametrize(("wanted", "rest"), [(None, "1345"), ({"n": {"$lt": 50}}, "135")])
def test_paging_misses_no_record_that_is_rewritten_meanwhile(docs, wanted, rest):
    fill(docs, 6)
    records = docs.records(wanted, page_size=1)
    assert next(records).id == "0"
    docs.delete(["2"])
    docs.update_metadata(["0", "3", "4"], [{"n": 0}, {"n": 30}, {"n": 99}])
    fill(docs, 1, start=6)
    assert ids_of(records) == list(rest)


def test_a_filter_cannot_write_to_the_store_that_calls_it(docs):
    query = fill(docs, 3)[0]
    with pytest.raises(InputError, match="cannot write"):
        docs.search(query, filter=lambda record: docs.delete([record.id]))
    assert len(docs.search(query, filter=lambda record: docs.count({"n": 1}) == 1)) == 3


def test_a_set_is_refused_where_order_pairs_values_with_vectors():
    docs, vectors = Collection(), [[1, 0], [0, 1]]
    with pytest.raises(InputError, match="ids must be a list in the order"):
        docs.upsert({"a", "b"}, vectors)
    with pytest.raises(InputError, match="ids must be a list in the order"):
        docs.replace_source("source", {"a", "b"}, vectors)
    with pytest.raises(InputError, match="texts must be a list in the order"):
        docs.upsert(["a", "b"], vectors, texts={"one", "two"})
    assert docs.count() == 0


def test_a_delete_asks_a_filter_function_once_about_each_record_that_it_could_delete(docs):
    docs.upsert(list("abcd"), np.eye(4), list("xyxx"), sources=list("ssst"))
    asked = []

    def is_repeat(record):
        asked.append(record.text)
        return asked.count(record.text) > 1

    assert docs.delete(filter=is_repeat, sources=["s"]) == 1
    assert (asked, ids_of(docs.records())) == (list("xyx"), list("abd"))

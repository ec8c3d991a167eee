import copy
import tracemalloc
from datetime import UTC, date, datetime
from uuid import UUID

import numpy as np
import pytest
from langchain_core.documents import Document

from hei_store import HEIVectorStore, InputError, MismatchError
from hei_store.adapters.langchain import records_of
from tests.langchain.models import Model, ids_of, texts_of


def test_ids_beat_the_documents_own_and_holes_are_filled(store):
    documents = [Document("a", id="own a"), Document("b", id="own b"), Document("c"), Document("d")]
    given = ["given", None, None, 7]
    before = copy.deepcopy((documents, given))
    ids = store.add_documents(documents, ids=given)
    assert [ids[0], ids[1], ids[3]] == ["given", "own b", "7"]
    assert UUID(ids[2])
    assert (documents, given) == before
    assert texts_of(store.get_by_ids(ids)) == ["a", "b", "c", "d"]
    assert texts_of(store.get_by_ids([7, "unknown", "given"])) == ["d", "a"]


def test_the_last_duplicate_wins_and_each_input_gets_an_id_back(store):
    assert store.add_texts(["a", "b", "c"], ids=["x", "y", "x"], batch_size=1) == ["x", "y", "x"]
    assert sorted(texts_of(store.similarity_search("any"))) == ["b", "c"]
    assert store.similarity_search_with_score("c")[0][1] == pytest.approx(1)


def test_generators_and_empty_lists_are_taken(store):
    assert store.add_documents([]) == store.add_texts([]) == store.add_embeddings([]) == []
    assert store.add_documents(Document(text, id=text) for text in "ab") == ["a", "b"]


def test_an_empty_add_changes_nothing(tenants):
    before = tenants.collection.info()
    assert tenants.add_documents([], replace_sources=True) == tenants.add_embeddings([]) == []
    assert tenants.collection.info() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": ["only"]}, "2 texts but 1 ids"),
        ({"metadatas": [{}] * 3}, "2 texts but 3 metadatas"),
        ({"metadatas": [{}, {"handle": object()}]}, "Row 1.*'handle'"),
        ({"texts": "ab"}, "must be a list"),
        ({"texts": ["a", None]}, "Row 1"),
        ({"batch_size": 0}, "batch_size"),
        ({"namespace": "tenant"}, "'namespace'"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_paid(store, model, arguments, message):
    with pytest.raises(InputError, match=message):
        store.add_texts(**{"texts": ["a", "b"]} | arguments)
    assert not model.batches


def test_metadata_comes_back_as_it_went_in_with_nothing_added(store):
    metadata = {
        "id": "the user's own",
        "source": 12,
        "at": datetime(2024, 5, 6, 7, tzinfo=UTC),
        "nested": {"day": date(2024, 5, 6), "mixed": [1, 2.5, None, True, ("x",)]},
    }
    document = Document("text", id="key", metadata=metadata)
    store.add_documents([document])
    assert store.get_by_ids(["key"]) == store.as_retriever().invoke("text") == [document]


@pytest.mark.parametrize("bad", [[float("nan")] * 8, [float("inf")] * 8, [1.0] * 7, ["x"] * 8])
def test_a_bad_vector_in_the_last_batch_changes_nothing(store, model, bad):
    store.add_texts(["old"], ids=["a"])
    model.table["e"] = bad
    with pytest.raises(InputError, match="Row 4"):
        store.add_texts(list("abcde"), ids=list("abcde"), batch_size=2)
    assert texts_of(store.similarity_search("any")) == ["old"]


def test_a_model_that_drops_a_text_is_refused():
    class Careless(Model):
        def embed_documents(self, texts):
            return super().embed_documents([text for text in texts if text])

    with pytest.raises(InputError, match="1 vectors for 2 texts"):
        HEIVectorStore.from_texts(["", "b"], Careless())


def test_a_large_add_is_embedded_in_batches_and_its_vectors_are_not_held(path):
    class Wide(Model):
        def embed_documents(self, texts):
            self.batches.append(len(texts))
            return np.array([int(text) for text in texts], np.float32)[:, None] + np.arange(4096)

    def peak_of_adding(rows):
        tracemalloc.start()
        try:
            store.add_texts(map(str, range(rows)), ids=range(rows), batch_size=100)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    model = Wide()
    with HEIVectorStore(model, path, check_model=False) as store, store.collection.bulk():
        store.add_texts(["0"], ids=[0])
        small, large = peak_of_adding(700), peak_of_adding(2800)
        assert large - small < 0.1 * (2100 * 4096 * 4)
        assert max(model.batches) == 100
        assert store.collection.get(["2799"])[0].vector[-1] == 2799 + 4095
        store.clear()


def test_add_embeddings_stores_the_given_vectors(store, model):
    pairs = zip(["east", "north"], np.eye(2), strict=True)
    assert store.add_embeddings(pairs, [{"n": 1}, None], ["e", "n"]) == ["e", "n"]
    ((document, score),) = store.similarity_search_with_score_by_vector([3, 4], k=1)
    assert (document, score) == (Document("north", id="n"), pytest.approx(0.8))
    assert not model.batches
    with pytest.raises(InputError, match="pairs"):
        store.add_embeddings([[0.1, 0.2, 0.3]])


def test_replace_sources_leaves_only_the_new_chunks(store):
    store.add_texts(["a1", "a2", "b1"], [{"source": name} for name in "aab"])
    store.add_texts(["a3"], [{"source": "a"}], replace_sources=True)
    assert sorted(texts_of(store.similarity_search("any"))) == ["a3", "b1"]


def test_records_of_gives_checked_records_with_their_sources():
    (record,) = records_of([Document("text", id="key", metadata={"source": "a.md"})])
    assert (record.id, record.text, record.source) == ("key", "text", "a.md")
    with pytest.raises(InputError, match="Row 0 is a str"):
        records_of(["text"])


def test_deleting_nothing_or_unknown_ids_succeeds(tenants):
    assert tenants.delete([]) is tenants.delete(["unknown"]) is True
    assert tenants.delete([], filter={"tenant": "a"}) is True
    assert tenants.count() == 12


@pytest.mark.parametrize("arguments", [{}, {"ids": None}, {"filter": {}}])
def test_delete_without_a_condition_names_clear(tenants, arguments):
    with pytest.raises(InputError, match=r"clear\(\)"):
        tenants.delete(**arguments)
    assert tenants.count() == 12
    tenants.clear()
    assert tenants.count() == 0


def test_delete_takes_what_meets_every_condition(tenants):
    with pytest.raises(InputError, match="'where'"):
        tenants.delete([0, 1], where={"tenant": "a"})
    tenants.delete([0, 1], filter={"tenant": "a"})
    tenants.delete(filter=lambda document: document.metadata["n"] > 2)
    assert ids_of(tenants.get_by_ids(range(12))) == ["1", "2"]


def test_rows_with_a_source_but_no_such_key_are_found_and_deleted_by_it(store, model):
    store.add_texts(["ours"], [{"source": "a.md"}])
    vectors = model.embed_documents(["theirs", "other"])
    store.collection.upsert(["x", "y"], vectors, ["theirs", "other"], sources=["a.md", "b.md"])
    found = store.similarity_search("ours", filter={"source": "a.md"})
    assert texts_of(found) == ["ours", "theirs"]
    assert store.count({"source": {"$ne": "a.md"}}) == 1
    store.delete(sources=["a.md"])
    assert texts_of(store.similarity_search("any")) == ["other"]


@pytest.mark.parametrize(("sizes", "row"), [((2, 8), 0), ((8, 2), 1)])
def test_a_wrong_dimension_is_blamed_on_the_row_that_has_it(sizes, row):
    store = HEIVectorStore.from_embeddings([("first", [1.0] * 8)])
    with pytest.raises(MismatchError, match=f"Row {row} has 2 dimensions.* have 8"):
        store.add_embeddings([("text", [1.0] * size) for size in sizes])

import numpy as np
import pytest

from hei_store import Collection, Record
from tests.retrieval.conftest import CHUNKS
from tests.retrieval.small import holding, rows_of
from tests.synthetic import exact_scores, recall_of

MODES = [{"vector": [1, 0]}, {"text": "word"}, {"vector": [1, 0], "text": "word"}]


@pytest.mark.parametrize("query", MODES, ids=["dense", "keyword", "hybrid"])
def test_huge_documents_cannot_crowd_out_the_rest(query):
    sources = ["a"] * 900 + ["b"] * 900 + ["c", "d"]
    docs = holding(sources=sources, texts=["word"] * len(sources))
    assert rows_of(docs.search(k=3, group_by="$source", **query)) == [0, 900, 1800]
    assert rows_of(docs.search(k=9, group_by="$source", **query)) == [0, 900, 1800, 1801]


def test_any_key_groups_and_a_row_without_it_stands_alone():
    values = [{"by": "x"}, {"by": "x"}, {}, {}, {"by": None}, {"by": ["x"]}, {"by": ["x"]}]
    docs = holding(metadatas=[{"book": value} for value in [*values, {"by": "2"}]])
    assert rows_of(docs.search([1, 0], group_by="book.by")) == [0, 2, 3, 4, 5, 7]


def test_groups_follow_writes():
    docs = holding(sources=["a", "a", "b"])
    assert rows_of(docs.search([1, 0], group_by="$source")) == [0, 2]
    docs.delete(["0"])
    docs.upsert(["3", "4"], [[1, 0.1], [1, 0]], sources=["b", None])
    assert rows_of(docs.search([1, 0], group_by="$source")) == [4, 3, 1]


def test_hybrid_credits_a_document_for_matches_in_different_chunks():
    docs = holding(texts=["x", "x", "x", "zyzzyva", "x"], sources=["a", "b", "c", "b", "d"])
    hits = docs.search([1, 0], text="zyzzyva", group_by="$source")
    assert [hit.source for hit in hits] == ["b", "a", "c", "d"]
    assert hits[0].text == "zyzzyva"


def test_grouped_search_finds_each_documents_best_chunk(library):
    found, truth = [], []
    for query in library.queries[:60]:
        scores = exact_scores(library.vectors, query).reshape(-1, CHUNKS)
        best = np.argsort(-scores.max(1))[:10]
        truth.append(best * CHUNKS + scores[best].argmax(1))
        found.append(rows_of(library.docs.search(query, group_by="$source")))
    assert recall_of(found, truth) >= 0.99


def test_a_window_is_in_reading_order_and_stops_at_the_documents_ends():
    docs = Collection()
    docs.put(
        Record(f"{source}{at}", np.array([1, at + shift]), f"{source}{at}", {}, source, 10 * at)
        for at in (2, 0, 3, 1)
        for source, shift in (("a", 0), ("b", 0.5))
    )
    assert docs.search([1, 2], 1, window=1)[0].passage == "a1\na2\na3"
    assert docs.search([1, 0.5], 1, window=2)[0].passage == "b0\nb1\nb2"
    assert docs.search([1, 3], 1, window=10**30)[0].passage == "a0\na1\na2\na3"


def test_a_window_follows_edits():
    docs = holding(texts=[*"abcde"], sources=["doc"] * 5)
    docs.upsert(["0"], [[0, 1]], ["A"], sources=["doc"])
    docs.delete(["2"])
    assert docs.search(text="b", window=1)[0].passage == "A\nb\nd"


def test_a_window_leaves_out_what_the_filter_does():
    docs = holding(
        texts=[*"vwxyz"], sources=["doc"] * 5, metadatas=[{"secret": c == "w"} for c in "vwxyz"]
    )
    assert docs.search(text="x", filter={"secret": False}, window=2)[0].passage == "v\nx\ny\nz"


def test_a_chunk_without_a_source_is_its_own_window():
    (hit,) = holding(texts=["x", "y", "z"]).search(text="y", window=3)
    assert rows_of(hit.window) == [1]

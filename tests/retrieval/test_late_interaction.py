import numpy as np
import pytest

from hei_store import HEIConfig, InputError
from hei_store.index import late_interaction
from hei_store.index.version import Version
from tests.retrieval.conftest import CHUNKS, ROWS
from tests.retrieval.small import holding, rows_of
from tests.synthetic import exact_scores, recall_of, topical


def brute_force(vectors, labels, queries, metric="cosine"):
    """Each label's MaxSim, and its row that is closest to any query vector."""
    scores = np.array([exact_scores(vectors, query, metric) for query in queries])
    members = {label: np.flatnonzero(labels == label) for label in np.unique(labels)}
    return {
        int(own[scores[:, own].max(0).argmax()]): scores[:, own].max(1).sum()
        for own in members.values()
    }


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])
@pytest.mark.parametrize("k", [1, 7, 1000])
def test_scores_are_exact_maxsim_for_vectors_of_any_length(metric, k, monkeypatch):
    monkeypatch.setattr(late_interaction, "_PAIRS", 500)  # so that there are many batches
    rng = np.random.default_rng(0)
    vectors = topical(1500, 40) * rng.uniform(0.5, 2, (1500, 1)).astype(np.float32)
    queries = topical(5, 40, seed=1) * np.array([[0.01], [1], [30], [1], [0]], np.float32)
    labels = rng.zipf(1.2, 1500) % 200
    docs = holding(vectors=vectors, sources=list(map(str, labels)), metric=metric)
    truth = brute_force(vectors, labels, queries[:4], metric)
    best = sorted(truth, key=truth.get, reverse=True)[:k]
    hits = docs.search(queries[:4], k, mode="maxsim", recall=1.0)
    assert rows_of(hits) == best
    assert [hit.score for hit in hits] == pytest.approx([truth[row] for row in best], rel=1e-5)
    with_zero = sorted(brute_force(vectors, labels, queries, metric).values(), reverse=True)[:k]
    hits = docs.search(queries, k, mode="maxsim")
    assert [hit.score for hit in hits] == pytest.approx(with_zero, rel=1e-5)


def test_filtered_and_deleted_rows_add_nothing_to_their_documents_score():
    docs = holding(
        vectors=[[1, 0], [0, 1], [1, 1]],
        metadatas=[{"book": "a"}, {"book": "a", "secret": True}, {"book": "b"}],
    )

    def scores(spec=None):
        hits = docs.search(np.eye(2), filter=spec, mode="maxsim", group_by="book")
        return [(hit.metadata["book"], round(hit.score, 3)) for hit in hits]

    assert scores() == [("a", 2), ("b", 1.414)]
    assert scores({"secret": None}) == [("b", 1.414), ("a", 1)]
    docs.delete(["1"])
    assert scores() == [("b", 1.414), ("a", 1)]


def test_one_query_vector_ranks_as_a_grouped_search_does(library):
    found, truth = [], []
    for query in library.queries[:30]:
        found.append(rows_of(library.docs.search(query, mode="maxsim")))
        truth.append(rows_of(library.docs.search(query, recall=1.0, group_by="$source")))
    assert recall_of(found, truth) >= 0.99


@pytest.mark.parametrize("spec", [None, {"parity": 0}])
@pytest.mark.parametrize(("size", "k"), [(2, 10), (3, 10), (12, 10), (12, 1)])
def test_recall_holds_when_no_document_stands_out(library, spec, size, k):
    """The library's documents are bags of unrelated rows: the worst case for nominating."""
    units, found, truth = library.vectors / np.linalg.norm(library.vectors, axis=1)[:, None], [], []
    for start in range(0, 180, 6):
        queries = library.queries[start : start + size]
        scores = queries / np.linalg.norm(queries, axis=1)[:, None] @ units.T
        chunks = scores.reshape(size, -1, CHUNKS)[:, :, :: 2 if spec else 1]
        truth.append([f"doc{n}" for n in np.argsort(-chunks.max(2).sum(0))[:k]])
        found.append([hit.source for hit in library.docs.search(queries, k, spec, mode="maxsim")])
    assert recall_of(found, truth) >= 0.98


@pytest.mark.parametrize("config", [None, HEIConfig.paper()], ids=["default", "paper"])
def test_documents_on_a_subject_are_found_without_reading_most_rows(config, monkeypatch):
    rows, subjects = 20_000, topical(2020, 64, topics=100)
    tokens = np.repeat(subjects, 10, axis=0) + 0.6 * topical(rows + 200, 64, seed=1, world=1)
    sources = [str(n // 10) for n in range(rows)]
    docs = holding(vectors=tokens[:rows], sources=sources, config=config)
    asked, fetch, fetched = np.split(tokens[rows:], 20), Version.fetch, []
    truth = [rows_of(docs.search(queries, mode="maxsim", recall=1.0)) for queries in asked]
    bounds, bounded = late_interaction.maxsim.bounds, []
    monkeypatch.setattr(Version, "fetch", lambda *a: fetched.extend(a[1]) or fetch(*a))
    monkeypatch.setattr(
        late_interaction.maxsim, "bounds", lambda *a: bounded.extend(a[3]) or bounds(*a)
    )
    found = [rows_of(docs.search(queries, mode="maxsim")) for queries in asked]
    assert recall_of(found, truth) >= 0.98
    assert len(bounded) < 20 * rows / 5
    assert len(fetched) < 20 * 200


def test_every_document_is_returned_if_k_asks_for_all(library):
    hits = library.docs.search(library.queries[:2], ROWS, mode="maxsim")
    assert len({hit.source for hit in hits}) == len(hits) == ROWS // CHUNKS


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ([], "at least one"),
        ([[1, 0], [np.nan, 0]], "Row 1 holds a NaN"),
        ([[1, 0, 0]], "3"),
        ([[[1, 0]]], "matrix"),
    ],
)
def test_malformed_query_vectors_are_refused(queries, message):
    with pytest.raises(InputError, match=message):
        holding(sources=["a"]).search(queries, mode="maxsim")

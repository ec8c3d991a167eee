import pytest
from langchain_core.vectorstores.utils import maximal_marginal_relevance

from tests.retrieval.small import holding, rows_of
from tests.synthetic import exact_top, topical


@pytest.mark.parametrize("weight", [0, 0.25, 0.5, 0.9, 1])
def test_picks_agree_with_langchains(weight):
    vectors = topical(300, topics=10)
    docs = holding(vectors=vectors)
    for query in topical(5, seed=1, topics=10):
        pool = exact_top(vectors, query, 30)
        picks = maximal_marginal_relevance(query, vectors[pool].tolist(), weight, 6)
        assert rows_of(docs.search(query, 6, mmr=weight, fetch_k=30)) == pool[picks].tolist()


@pytest.mark.parametrize("text", [None, "word"], ids=["dense", "hybrid"])
def test_copies_give_way_to_something_new(text):
    docs = holding(vectors=[[1, 0.3]] * 3 + [[1, -0.4], [0.3, 1]], texts=["word"] * 5)
    assert rows_of(docs.search([1, 0], 2, text=text)) == [0, 1]
    assert rows_of(docs.search([1, 0], 2, text=text, mmr=0.5)) == [0, 3]


def test_k_is_met_even_if_fetch_k_is_smaller_or_vectors_are_zero():
    docs = holding(vectors=[[1, 0], [0, 0], [0, 0], [1, 1]])
    assert sorted(rows_of(docs.search([1, 0], 9, mmr=0.5, fetch_k=2))) == [0, 1, 2, 3]


def test_a_threshold_keeps_scores_that_reach_it_and_applies_before_mmr():
    docs = holding(vectors=[[1, 0], [1, 0.1], [0, 1], [-1, 0]])
    assert rows_of(docs.search([1, 0], min_score=0)) == [0, 1, 2]
    assert rows_of(docs.search([1, 0], 2, min_score=0.5, mmr=0.1)) == [0, 1]
    assert docs.search([1, 0], min_score=2, mmr=0.5) == []

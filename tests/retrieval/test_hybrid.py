import pytest

from hei_store.analysis.labels import read_beir
from hei_store.analysis.relevance import score_rankings
from tests.retrieval.small import holding, rows_of

TEXTS = ["red fox", "blue whale", "green frog", "blue jay sings", "grey wolf"]


@pytest.mark.parametrize("fusion", ["weighted", "rrf"])
def test_alpha_moves_from_the_keyword_ranking_to_the_dense_one(fusion):
    docs = holding(texts=TEXTS)

    def ranked(alpha):
        return rows_of(docs.search([1, 0], text="blue jay", alpha=alpha, fusion=fusion))

    assert ranked(0) == [3, 1]
    assert ranked(1) == [0, 1, 2, 3, 4]
    assert set(ranked(0.5)[:2]) == {1, 3}


def test_weighted_fusion_adds_scaled_scores():
    docs = holding(texts=TEXTS)
    dense = {hit.id: hit.score for hit in docs.search([1, 0])}
    keyword = {hit.id: hit.score for hit in docs.search(text="blue jay")}
    expected = {
        key: 0.3 * (score - dense["4"]) / (dense["0"] - dense["4"])
        + 0.7 * keyword.get(key, 0) / keyword["3"]
        for key, score in dense.items()
    }
    hits = docs.search([1, 0], text="blue jay", alpha=0.3)
    assert {hit.id: hit.score for hit in hits} == pytest.approx(expected)


def test_rank_fusion_adds_reciprocal_ranks():
    hits = holding(texts=TEXTS).search([1, 0], 2, text="blue jay", fusion="rrf")
    assert rows_of(hits) == [1, 3]
    assert [hit.score for hit in hits] == pytest.approx([10 / 11, (10 / 13 + 1) / 2])


def test_the_weaker_of_two_rare_matches_still_counts():
    texts = ["filler"] * 200 + ["zyzzyva", "a zyzzyva"]
    assert {200, 201} <= set(rows_of(holding(texts=texts).search([1, 0], 40, text="zyzzyva")))


def test_with_no_known_word_hybrid_keeps_the_dense_order():
    assert rows_of(holding(texts=TEXTS).search([1, 0], text="zyzzyva")) == [0, 1, 2, 3, 4]


def test_hybrid_gives_k_hits_however_large_k_is(library):
    hits = library.docs.search(library.queries[0], 500, text="w3 w17")
    assert len({hit.id for hit in hits}) == 500
    assert all(0 <= hit.score <= 1 for hit in hits)


def test_keyword_search_ranks_scifact_as_well_as_bm25s(shared_data):
    labels = read_beir(shared_data / "scifact")
    ids, docs = list(labels.documents), holding(texts=list(labels.documents.values()))
    rankings = {
        query: [ids[row] for row in rows_of(docs.search(text=text))]
        for query, text in labels.queries.items()
    }
    bm25s_with_stemming = 0.686  # as the relevance benchmark measures it
    assert score_rankings(rankings, labels.grades).ndcg >= bm25s_with_stemming - 0.015

from dataclasses import astuple

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st

from hei_store import Collection, HEIConfig, InputError
from hei_store.analysis import Labels, Scores, evaluate_relevance, score_rankings
from tests.plain_paper import PlainIndex
from tests.synthetic import exact_top, topical

documents = st.sampled_from("abcdefghijkl")
LOSSY = HEIConfig.paper(k=4)
VECTORS = topical(400, 48)
ASKED = VECTORS[:60] + 1.8 * np.random.default_rng(0).standard_normal((60, 48), np.float32)
LABELS = Labels(
    documents={f"d{n}": "" for n in range(400)},
    queries={f"q{n}": "" for n in range(60)},
    grades={f"q{n}": {f"d{n}": 2, f"d{n + 100}": 0, "absent": 1} for n in range(60)},
)


def trec_eval(rankings, grades, k):
    run = {q: {d: -float(n) for n, d in enumerate(ranked[:k])} for q, ranked in rankings.items()}
    measures = f"success_{k}", "recip_rank", f"ndcg_cut_{k}"
    each = pytrec_eval.RelevanceEvaluator(grades, measures).evaluate(run).values()
    return [sum(query[measure] for query in each) / len(grades) for measure in measures]


@given(
    st.dictionaries(st.sampled_from("pqrs"), st.lists(documents, unique=True, min_size=1)),
    st.dictionaries(
        st.sampled_from("pqrs"),
        st.dictionaries(documents, st.integers(0, 3), min_size=1),
        min_size=1,
    ),
    st.integers(1, 12),
)
def test_scores_equal_trec_evals(rankings, grades, k):
    ours = astuple(score_rankings(rankings, grades, k))
    assert ours == pytest.approx(trec_eval(rankings, grades, k))


def test_a_repeated_document_counts_once_and_a_negative_grade_gains_nothing():
    scores = score_rankings({"q": ["a", "a", "b", "b"]}, {"q": {"a": -1, "b": 1}}, k=2)
    assert astuple(scores) == pytest.approx((1, 0.5, 1 / np.log2(3)))


def test_the_models_error_and_the_indexs_are_kept_apart():
    plain = PlainIndex(VECTORS, LOSSY)

    def scores(search):
        rankings = {f"q{n}": [f"d{row}" for row in search(query)] for n, query in enumerate(ASKED)}
        return pytest.approx(trec_eval(rankings, LABELS.grades, 10))

    with Collection(config=LOSSY) as docs:
        docs.upsert(reversed(LABELS.documents), VECTORS[::-1])
        for data in (VECTORS, docs):
            result = evaluate_relevance(data, LABELS, ASKED, config=LOSSY)
            assert astuple(result.found) == scores(plain.search)
            assert astuple(result.exact) == scores(lambda query: exact_top(VECTORS, query))
            assert 0 < result.found.hit < result.exact.hit
            gold = [n in plain.stage1(query) for n, query in enumerate(ASKED)]
            assert result.quality.gold_recall == pytest.approx(np.mean(gold))
            assert f"{result.exact.ndcg:.4f}" in str(result)


def test_a_querys_own_row_is_left_out():
    vectors = [[1, 0], [1, 0.2], [0, 1]]
    labels = Labels(dict.fromkeys("abc", ""), {"q": ""}, {"q": {"b": 1}}, own={"q": "a"})
    with Collection() as docs:
        docs.upsert(list(labels.documents), vectors)
        for data in (vectors, docs):
            assert evaluate_relevance(data, labels, vectors[:1], k=1).found == Scores(1, 1, 1)


def test_labels_that_do_not_match_the_data_are_refused():
    with pytest.raises(InputError, match="400 documents but 399 rows"):
        evaluate_relevance(VECTORS[1:], LABELS, ASKED)
    with pytest.raises(InputError, match="60 queries but 59 vectors"):
        evaluate_relevance(VECTORS, LABELS, ASKED[1:])
    with Collection() as docs:
        docs.upsert(["x", "y"], VECTORS[:2])
        with pytest.raises(InputError, match="holds none of the"):
            evaluate_relevance(docs, LABELS, ASKED)

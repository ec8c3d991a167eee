import sqlite3
from contextlib import closing

import pytest

from hei_store import Collection, InputError, NotFoundError
from hei_store.local_model import LocalReranker
from tests.retrieval.small import holding, rows_of


def by_length(question, passages):
    return [len(passage) for passage in passages]


def test_a_reranker_orders_and_scores_the_best_fetch_k():
    docs = holding(texts=["x" * n for n in range(50)])
    options = {"text": "why?", "mode": "dense", "rerank": by_length}
    hits = docs.search([1, 0], 2, fetch_k=7, **options)
    assert [(hit.id, hit.score) for hit in hits] == [("6", 6), ("5", 5)]
    assert rows_of(docs.search([1, 0], 5, min_score=18, **options)) == [19, 18]


@pytest.mark.parametrize("scores", [[1.0], [1.0, float("nan")], ["a", "b"], None, [[1, 2], [3]]])
def test_a_reranker_must_give_a_number_for_each_passage(scores):
    with pytest.raises(InputError, match="one finite number for each of 2 passages"):
        holding(texts=["a", None]).search([1, 0], text="a", rerank=lambda *_: scores)


def test_a_reranker_holds_no_transaction_and_windows_stay_with_their_hits(tmp_path):
    def rerank(question, passages):
        docs.replace_source("doc", [*"xyz"], [[1, 0]] * 3, ["new"] * 3)
        with closing(sqlite3.connect(docs.path, timeout=0)) as sql:
            blocked, *_ = sql.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        assert not blocked
        return by_length(question, passages)

    with Collection(tmp_path / "docs.hei") as docs:
        docs.replace_source("doc", [*"abc"], [[1, 0]] * 3, ["old", "oldest", "older"])
        (hit,) = docs.search([1, 0], 1, text="old", rerank=rerank, window=1)
        assert (hit.id, hit.passage) == ("b", "old\noldest\nolder")


def test_a_real_cross_encoder_lifts_the_answer(minilm):
    question = "How many people live in Berlin?"
    texts = [
        "Many people who live in Berlin love how many museums it has.",
        "Berlin has a population of 3,520,031 registered inhabitants.",
        "Sourdough needs a long, slow rise.",
    ]
    docs = holding(texts=texts, vectors=minilm.embed_passages(texts))
    search = {"vector": minilm.embed_query(question), "text": question, "alpha": 0.2}
    assert rows_of(docs.search(**search)) == [0, 1, 2]
    hits = docs.search(**search, rerank=LocalReranker())
    assert rows_of(hits) == [1, 0, 2]
    assert hits[0].score > 0 > hits[-1].score


def test_a_folder_that_is_no_model_is_named(tmp_path):
    with pytest.raises(NotFoundError, match=tmp_path.name):
        LocalReranker(tmp_path)("why?", ["because"])

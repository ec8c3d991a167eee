"""Ranking quality on labelled sets: keyword search beside bm25s, then dense and hybrid."""

from collections.abc import Iterator

import bm25s
import Stemmer

from benchmarks.harness import Bench, Table
from hei_store import Collection
from hei_store.analysis.cache import embed_cached
from hei_store.analysis.labels import read_beir
from hei_store.analysis.relevance import score_rankings
from hei_store.local_model import LocalModel

SETS = "scifact", "squad_sent"
QUERIES = 3000  # at most, evenly spaced
PEER = "bm25s, stemmed"
SEARCHES = {
    "Keyword": {"mode": "keyword"},
    "Dense": {"mode": "dense"},
    "Hybrid (default)": {},
    "Hybrid, rrf": {"fusion": "rrf"},
}


def _bm25s_rankings(documents: dict[str, str], questions: list[str]) -> list[list[str]]:
    """With its English stop words and the stemmer that its README advises."""
    options = {"stemmer": Stemmer.Stemmer("english"), "show_progress": False}
    index, ids = bm25s.BM25(), list(documents)
    index.index(bm25s.tokenize(list(documents.values()), **options), show_progress=False)
    found, _ = index.retrieve(bm25s.tokenize(questions, **options), k=10, show_progress=False)
    return [[ids[row] for row in rows] for rows in found]


def _ndcgs(bench: Bench, name: str, model: LocalModel) -> list[float]:
    labels = read_beir(bench.data / name)
    asked = list(labels.queries)[:: -(-len(labels.queries) // bench.rows(QUERIES))]
    grades = {query: labels.grades[query] for query in asked}
    questions = [labels.queries[query] for query in asked]
    # A scaled-down run keeps every document that its queries need.
    kept = {*list(labels.documents)[: bench.rows(len(labels.documents))]}.union(*grades.values())
    documents = {key: text for key, text in labels.documents.items() if key in kept}
    texts = list(documents.values())
    vectors = embed_cached(model, texts + questions, bench.vectors, name)
    rankings = [_bm25s_rankings(documents, questions)]
    with Collection() as docs:
        docs.upsert(list(documents), vectors[: len(texts)], texts)
        for options in SEARCHES.values():
            pairs = zip(vectors[len(texts) :], questions, strict=True)
            hits = (docs.search(vector, text=text, **options) for vector, text in pairs)
            rankings.append([[hit.id for hit in found] for found in hits])
    return [score_rankings(dict(zip(asked, each, strict=True)), grades).ndcg for each in rankings]


def run(bench: Bench) -> Iterator[Table]:
    if bench.data is None:
        yield Table("Relevance: skipped, as it needs --data", ["Set"])
        return
    table, model = Table("Relevance: nDCG@10 with MiniLM", ["Set", PEER, *SEARCHES]), LocalModel()
    for name in SETS:
        table.add(name, *(f"{ndcg:.4f}" for ndcg in _ndcgs(bench, name, model)))
    yield table

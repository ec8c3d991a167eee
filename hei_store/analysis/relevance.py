"""Relevance: whether searches return the documents that labels call right."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from math import log2
from statistics import fmean

from numpy.typing import ArrayLike

from hei_store.analysis.labels import Labels
from hei_store.analysis.quality import IndexQuality, run_trial
from hei_store.analysis.subjects import Data, Key, Ranking, Subject, subject_of
from hei_store.analysis.tables import table
from hei_store.collection import Collection
from hei_store.model.checks import as_matrix, whole_number
from hei_store.model.config import HEIConfig
from hei_store.model.errors import InputError


@dataclass(frozen=True)
class Scores:
    """Means over queries, from 0 to 1, each cut off at rank k."""

    hit: float  # the share of queries with a relevant document in the top k
    mrr: float  # one over the rank of the first relevant document
    ndcg: float  # gains are the grades, discounted by log2(1 + rank)


@dataclass(frozen=True)
class Relevance:
    """What `exact` lacks is the model's error; the gap from `found` to `exact` is the index's."""

    found: Scores
    exact: Scores
    quality: IndexQuality  # of the same searches; here a gold row is one labelled relevant

    def __str__(self) -> str:
        columns = [f"{name}@{self.quality.k}" for name in ("Hit", "MRR", "nDCG")]
        rows = [
            [name, *(f"{score:.4f}" for score in astuple(scores))]
            for name, scores in (("This index", self.found), ("Exact search", self.exact))
        ]
        return f"{table(['Relevance', *columns], rows)}\n\n{self.quality}"


def score_rankings(
    rankings: Mapping[str, Sequence[str]], grades: Mapping[str, Mapping[str, int]], k: int = 10
) -> Scores:
    """Score each query's document ids, best first, against `grades`, as trec_eval does.

    Every graded query counts, so one without a ranking scores 0. A repeated document counts once,
    at its first place, which lets you pass the sources of ranked chunks.
    """
    k = whole_number("k", k)
    if not grades:
        raise InputError("There are no graded queries to score.")
    each = []
    for query, graded in grades.items():
        gains = [graded.get(document, 0) for document in dict.fromkeys(rankings.get(query, ()))][:k]
        first = next((rank for rank, gain in enumerate(gains, 1) if gain > 0), None)
        ideal = _discounted(sorted(graded.values(), reverse=True)[:k])
        each.append((1.0, 1 / first, _discounted(gains) / ideal) if first else (0.0, 0.0, 0.0))
    return Scores(*map(fmean, zip(*each, strict=True)))


def _discounted(gains: Iterable[int]) -> float:
    return sum(max(gain, 0) / log2(1 + rank) for rank, gain in enumerate(gains, 1))


def evaluate_relevance(
    data: Data,
    labels: Labels,
    queries: ArrayLike,
    *,
    k: int = 10,
    recall: float | None = None,
    config: HEIConfig | None = None,
) -> Relevance:
    """Score searches, and exact search beside them, against `labels`.

    `queries` has a vector for each of `labels.queries`, in order. A matrix or a `HEIIndex` has a
    row for each of `labels.documents`, in order; a `Collection` holds them under their ids.
    Counts or ids that do not match are an `InputError`.
    """
    k, subject = whole_number("k", k), subject_of(data, config)
    vectors = as_matrix(queries, subject.config.metric)
    if len(vectors) != len(labels.queries):
        raise InputError(f"There are {len(labels.queries):,} queries but {len(vectors):,} vectors.")
    relevant = [labels.relevant(query) for query in labels.queries]
    keys = _keys(data, subject, labels, {document for ids in relevant for document in ids})
    gold = [[keys[document] for document in ids if document in keys] for ids in relevant]
    own = [keys.get(labels.own[query]) if query in labels.own else None for query in labels.queries]
    quality, found, exact = run_trial(subject, vectors, own, k, recall, gold)
    names = {key: document for document, key in keys.items()}

    def score(rankings: list[Ranking]) -> Scores:
        named = ([names.get(key, str(key)) for key, _ in ranking] for ranking in rankings)
        grades = {query: labels.grades.get(query, {}) for query in labels.queries}
        return score_rankings(dict(zip(labels.queries, named, strict=True)), grades, k)

    return Relevance(score(found), score(exact), quality)


def _keys(data: Data, subject: Subject, labels: Labels, relevant: set[str]) -> dict[str, Key]:
    """What `subject` calls each document."""
    if isinstance(data, Collection):
        if not data.get(relevant):
            raise InputError(
                f"The collection holds none of the {len(relevant):,} relevant documents."
                " Store each under the id that the labels give it."
            )
        return {document: document for document in (*relevant, *labels.own.values())}
    if subject.size != len(labels.documents):
        raise InputError(
            f"There are {len(labels.documents):,} documents but {subject.size:,} rows."
        )
    return {document: row for row, document in enumerate(labels.documents)}

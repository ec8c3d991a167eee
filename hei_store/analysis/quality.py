"""Index quality: what a search loses against exact search, and what it costs. Needs no labels."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hei_store.analysis.groups import similar_groups
from hei_store.analysis.subjects import Data, Key, Subject, subject_of, target_of
from hei_store.analysis.tables import table
from hei_store.model.checks import Array, as_matrix, whole_number
from hei_store.model.config import HEIConfig
from hei_store.model.errors import InputError
from hei_store.model.filters import FilterLike

Ranking = list[tuple[Key, float]]


@dataclass(frozen=True)
class IndexQuality:
    """Means over queries. Printing it gives a table."""

    rows: int
    queries: int
    k: int
    recall: float  # the share of the exact top k that was found; a row that ties counts
    gold_recall: float  # the share of queries whose gold row was a candidate
    candidates: float  # rows that stage 1 scored
    p50_ms: float
    p95_ms: float
    p99_ms: float
    plans: dict[str, int]  # how many queries took each plan
    worst_group_recall: float  # the lowest recall of any group of similar queries
    worst_group: list[int]  # the positions of that group's queries

    def __str__(self) -> str:
        latency = f"{self.p50_ms:.3f} / {self.p95_ms:.3f} / {self.p99_ms:.3f}"
        worst = f"Recall of the worst group ({len(self.worst_group):,} similar queries)"
        figures = [
            (f"Recall@{self.k} against exact search", f"{self.recall:.4f}"),
            (worst, f"{self.worst_group_recall:.4f}"),
            ("Gold recall", f"{self.gold_recall:.4f}"),
            ("Mean candidates", f"{self.candidates:,.0f} of {self.rows:,}"),
            ("Latency p50 / p95 / p99, ms", latency),
            *((f"Queries answered by {plan}", f"{n:,}") for plan, n in self.plans.items()),
        ]
        return table(["Index quality", f"{self.queries:,} queries"], figures)


class Trial(NamedTuple):
    """The same queries, asked of the index and answered exactly."""

    quality: IndexQuality
    found: list[Ranking]
    exact: list[Ranking]


def evaluate(
    data: Data,
    queries: ArrayLike | None = None,
    *,
    k: int = 10,
    recall: float | None = None,
    filter: FilterLike = None,
    config: HEIConfig | None = None,
    sample: int = 200,
) -> IndexQuality:
    """Measure searches of a `Collection`, a `HEIIndex`, or a matrix indexed with `config`.

    Without query vectors, `sample` stored rows stand in, each with its own row left out. They are
    easier than real questions, so give those if you can. A query's gold row is its exact nearest
    neighbour. Each query costs one exact scan. Fewer than two rows is an `InputError`.
    """
    k, sample = whole_number("k", k), whole_number("sample", sample)
    subject = subject_of(data, config, filter)
    if queries is None:
        own, vectors = subject.sample(sample)
    else:
        vectors = as_matrix(queries, subject.config.metric)
        own = [None] * len(vectors)
    return run_trial(subject, vectors, own, k, target_of(subject, recall)).quality


def run_trial(
    subject: Subject,
    queries: Array,
    own: Sequence[Key],
    k: int,
    recall: float,
    gold: Sequence[Sequence[Key]] | None = None,
) -> Trial:
    """`own` has, for each query, the row to leave out or None. `gold` defaults to the nearest."""
    if not len(queries):
        raise InputError("There are no queries to evaluate.")
    asked = [(query, k + (row is not None), row) for query, row in zip(queries, own, strict=True)]

    def answer(target: float) -> tuple[list[Ranking], list[float]]:
        rankings, milliseconds = [], []
        subject.search(queries[-1], k, target)  # loading and compiling are not a query's cost
        for query, depth, row in asked:
            start = time.perf_counter()
            ranking = subject.search(query, depth, target)
            milliseconds.append(1000 * (time.perf_counter() - start))
            rankings.append([(key, score) for key, score in ranking if key != row][:k])
        return rankings, milliseconds

    found, milliseconds = answer(recall)
    exact = found if recall == 1 else answer(1.0)[0]
    gold = gold or [[key for key, _ in ranking[:1]] for ranking in exact]
    pools = [
        subject.pool(query, depth, recall, wanted, row)
        for (query, depth, row), wanted in zip(asked, gold, strict=True)
    ]
    p50, p95, p99 = np.percentile(milliseconds, [50, 95, 99]).tolist()
    recalls = np.array(list(map(_recall, found, exact, strict=True)))
    worst = min(similar_groups(queries), key=lambda group: recalls[group].mean())
    quality = IndexQuality(
        rows=subject.size,
        queries=len(queries),
        k=k,
        recall=fmean(recalls),
        gold_recall=fmean(pool.has_gold for pool in pools),
        candidates=fmean(pool.size for pool in pools),
        p50_ms=p50,
        p95_ms=p95,
        p99_ms=p99,
        plans=dict(Counter(pool.plan for pool in pools).most_common()),
        worst_group_recall=fmean(recalls[worst]),
        worst_group=worst.tolist(),
    )
    return Trial(quality, found, exact)


def _recall(found: Ranking, exact: Ranking) -> float:
    """By score, since any of several copies of a row is as good an answer as another."""
    return sum(score >= exact[-1][1] for _, score in found) / len(exact) if exact else 1.0

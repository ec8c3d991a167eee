"""Index quality: what a search loses against exact search, and what it costs. Needs no labels."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from hei_store.analysis.groups import similar_groups
from hei_store.analysis.subjects import Data, Key, Ranking, Subject, subject_of
from hei_store.analysis.tables import table
from hei_store.model.checks import Array, as_matrix, recall_target, whole_number
from hei_store.model.config import HEIConfig
from hei_store.model.errors import InputError
from hei_store.model.filters import FilterLike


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
    return run_trial(subject, vectors, own, k, recall)[0]


def run_trial(
    subject: Subject,
    queries: Array,
    own: Sequence[Key],
    k: int,
    recall: float | None,
    gold: Sequence[Sequence[Key]] | None = None,
) -> tuple[IndexQuality, list[Ranking], list[Ranking]]:
    """Return the index's quality, then its answer to each query, then the exact answers.

    For each query, `own` has the row to leave out or None, and `gold` has the rows that should be
    candidates. By default that is its nearest row.
    """
    recall = subject.recall if recall is None else recall_target(recall)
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
    plans, sizes, has_gold = Counter[str](), [], []
    for (query, depth, row), wanted in zip(asked, gold, strict=True):
        explanation = subject.explain(query, depth, recall=recall)
        keys = [*wanted] if row is None else [*wanted, row]
        reached = subject.candidates_among(keys, query, depth, recall=recall)
        plans[explanation.plan] += 1
        sizes.append(explanation.candidates - (row in reached))
        has_gold.append(not reached.isdisjoint(wanted))
    p50, p95, p99 = np.percentile(milliseconds, [50, 95, 99]).tolist()
    recalls = np.array(list(map(_recall, found, exact, strict=True)))
    worst = min(similar_groups(queries), key=lambda group: recalls[group].mean())
    quality = IndexQuality(
        rows=subject.size,
        queries=len(queries),
        k=k,
        recall=fmean(recalls),
        gold_recall=fmean(has_gold),
        candidates=fmean(sizes),
        p50_ms=p50,
        p95_ms=p95,
        p99_ms=p99,
        plans=dict(plans.most_common()),
        worst_group_recall=fmean(recalls[worst]),
        worst_group=worst.tolist(),
    )
    return quality, found, exact


def _recall(found: Ranking, exact: Ranking) -> float:
    """By score, since any of several copies of a row is as good an answer as another."""
    return sum(score >= exact[-1][1] for _, score in found) / len(exact) if exact else 1.0

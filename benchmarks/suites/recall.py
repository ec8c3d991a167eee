"""Default recall for each kind of query, above all those unlike the stored rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks import templated
from benchmarks.harness import Bench, Table
from hei_store import Collection
from hei_store.analysis import evaluate
from hei_store.core.vectors import unit
from hei_store.model.config import Metric


class Trial(NamedTuple):
    name: str
    loads: list[np.ndarray]  # written one after the other
    queries: dict[str, np.ndarray]
    metric: Metric = "cosine"


def _trials(bench: Bench) -> Iterator[Trial]:
    names = "listings", "tickets", "logs", "qqp", "squad_questions"
    listings, tickets, logs, qqp, squad = map(bench.corpus, names)
    unrelated = {"unrelated": squad.queries}
    yield Trial("listings", [listings.vectors], {"listings": listings.queries} | unrelated)
    yield Trial("logs", [logs.vectors], {"logs": logs.queries})
    both = {"tickets": tickets.queries, "half of each": unit(tickets.queries + listings.queries)}
    yield Trial("listings, then tickets", [listings.vectors, tickets.vectors], both)
    mixed = np.vstack([listings.vectors, qqp.vectors[:3000]])
    yield Trial("listings with 3,000 of qqp", [mixed], {"listings": listings.queries} | unrelated)
    asked = {"tickets": tickets.queries, "logs": logs.queries}
    later = np.vstack([tickets.vectors, logs.vectors[:6000]])
    yield Trial("60,000 of qqp, then tickets and logs", [qqp.vectors[:60_000], later], asked)
    every = np.vstack([corpus.vectors for corpus in (qqp, listings, tickets, logs)])
    yield Trial("all four together", [every], asked | {"listings": listings.queries} | unrelated)
    yield Trial("qqp", [qqp.vectors], {"qqp": qqp.queries} | unrelated)
    lengths = np.random.default_rng(0).lognormal(0, 0.3, (len(qqp.vectors), 1))
    short = {f"qqp, of length {length}": length * qqp.queries for length in (0.3, 0.6)}
    yield Trial("qqp of mixed lengths, Euclidean", [lengths * qqp.vectors], short, "euclidean")


def run(bench: Bench) -> Iterator[Table]:
    templated.embed_missing(bench.vectors)
    columns = ["Rows", "Questions", "Recall", "Worst group", "Scanned", "Median ms"]
    table = Table("Default recall by kind of query", columns)
    for name, loads, asked, metric in _trials(bench):
        with Collection(metric=metric) as docs:
            for vectors in loads:
                first = docs.count()
                docs.upsert(map(str, range(first, first + len(vectors))), vectors)
            for kind, queries in asked.items():
                quality = evaluate(docs, queries)
                scanned = 1 - quality.plans.get("hyperedges", 0) / quality.queries
                recalls = (f"{r:.3f}" for r in (quality.recall, quality.worst_group_recall))
                table.add(name, kind, *recalls, f"{scanned:.0%}", quality.p50_ms)
    yield table

"""The paper's configuration on qqp: its speed beside FAISS flat, its diversity, and Hit@10."""

import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.harness import Bench, Table, exact_top, recall, time_each
from benchmarks.indexes import flat_searcher
from hei_store import HEIConfig, HEIIndex
from hei_store.analysis import diagnose, plot_diversity
from hei_store.analysis.paper import CONFIGS, Task, read_qqp

PUBLISHED = (0.971, 0.320), (0.971, 0.322), (0.988, 0.205)  # normalised entropy and Gini, by view
PAIRS = 1000, 10_000  # one query in a thousand is half of the gap allowed, so also ask more


def _speed(bench: Bench) -> Table:
    corpus = bench.corpus("qqp")
    truth = exact_top(corpus.vectors, corpus.queries)
    table = Table(
        f"The paper's views on qqp, {len(corpus.vectors):,} rows (target: 20x FAISS flat)",
        ["Index", "Recall@10", "Mean ms", "p50 / p95 / p99 ms", "Speed-up"],
    )
    flat = time_each(flat_searcher(corpus.vectors), corpus.queries)
    timings = {"FAISS flat": flat}
    for name, config in CONFIGS.items():
        search = HEIIndex.build(corpus.vectors, config).search
        timings[name] = time_each(lambda query, search=search: search(query)[0], corpus.queries)
    for name, timing in timings.items():
        found = f"{recall(timing.results, truth):.3f}"
        table.add(name, found, timing.mean, timing.percentiles, f"{flat.mean / timing.mean:.0f}x")
    return table


def _diversity(bench: Bench) -> Table:
    corpus = bench.corpus("qqp")
    diagnosis = diagnose(np.vstack([corpus.queries, corpus.vectors]), HEIConfig.paper())
    table = Table(
        "Diversity on qqp (target: within 0.01 of the paper)",
        ["View", "Normalised entropy", "Paper", "Gini", "Paper", "Pool", "Predicted"],
    )
    views = *diagnosis.views, diagnosis.combined, diagnosis.learned
    for view, (entropy, gini) in zip(views, (*PUBLISHED, ("-", "-")), strict=True):
        pools = view.pool, view.predicted_pool
        table.add(view.name, view.normalised_entropy, entropy, view.gini, gini, *pools)
    if bench.plots:
        plot_diversity(diagnose(bench.corpus("qqp_e5").vectors), bench.plots / "diversity.png")
    return table


def _task(bench: Bench, pairs: int) -> Task:
    """The labelled pairs, among as many of the other questions as the scale allows."""
    labels = read_qqp(bench.data, bench.rows(pairs))
    needed = {*labels.own.values(), *(key for graded in labels.grades.values() for key in graded)}
    needed.update(list(labels.documents)[: bench.rows(len(labels.documents))])
    documents = {key: text for key, text in labels.documents.items() if key in needed}
    texts = json.loads((bench.vectors / "qqp.json").read_text())
    rows = {text: row for row, text in enumerate(texts)}
    vectors = np.load(bench.vectors / "qqp.npy")[[rows[text] for text in documents.values()]]
    return Task(replace(labels, documents=documents), vectors)


def _hits(bench: Bench) -> Table:
    table = Table(
        "Hit@10 of the default on qqp's duplicate pairs (target: within 0.2 of exact)",
        ["Queries", "Default", "Exact", "Gap"],
    )
    for pairs in PAIRS:
        result = _task(bench, pairs).evaluate(HEIConfig())
        hits = result.found.hit, result.exact.hit, result.exact.hit - result.found.hit
        table.add(result.quality.queries, *(f"{100 * hit:.2f}" for hit in hits))
    return table


def run(bench: Bench) -> Iterator[Table]:
    yield _speed(bench)
    yield _diversity(bench)
    if bench.data:
        yield _hits(bench)

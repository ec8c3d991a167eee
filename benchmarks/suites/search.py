"""`HEIIndex` beside the other indexes: build time, and search time at equal recall."""

import time
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import templated
from benchmarks.harness import Bench, Table, tied_recalls, tied_top
from benchmarks.indexes import BUILDERS, OURS, Index, Worker, build_hei, why_unavailable
from hei_store.analysis.groups import similar_groups

TARGETS = 0.95, 0.99
ROUNDS = 3
PLOTTED = np.linspace(0.9, 0.992, 47)
# A set, how many of its rows, and the other sets whose queries it is also asked. Any that the
# folder lacks is skipped, but for listings, which is embedded. Nothing was tuned on the manuals.
CORPORA = [
    ("qqp", 1000, []),
    ("qqp", 10_000, []),
    ("qqp", 30_000, []),
    ("qqp_mpnet", 30_000, []),
    ("dictionary", 126_000, ["squad_questions"]),
    ("listings", 30_000, []),
    ("manuals", None, []),
]
Curve = tuple[np.ndarray, np.ndarray]  # rising recalls, and mean microseconds a query


def _recalls(index: Index, queries: np.ndarray, truth: list[set[int]]) -> dict[float, object]:
    """Settings by their recall, from just under 0.9 to just over the highest target."""
    reached: dict[float, object] = {}
    for setting in index.settings:
        found = float(tied_recalls(index.time(setting, queries, np.inf).results, truth).mean())
        if found < 0.9:
            reached.clear()
        if found > max(reached, default=0):
            reached[found] = setting
        if found > max(TARGETS) + 0.002:
            break
    return reached


def _curves(
    indexes: dict[str, list[Index]], queries: np.ndarray, truth: list[set[int]]
) -> dict[str, list[Curve]]:
    """Indexes take turns, and each point keeps its best round, so that noise favours none."""
    every = [*chain(*indexes.values())]
    sweeps = [_recalls(index, queries, truth) for index in every]
    rounds = [
        [
            [index.time(setting, queries, 0.2).mean for setting in sweep.values()]
            for index, sweep in zip(every, sweeps, strict=True)
        ]
        for _ in range(ROUNDS)
    ]
    curves = (
        (np.array([*sweep]), 1000 * np.min(times, axis=0))
        for sweep, *times in zip(sweeps, *rounds, strict=True)
    )
    return {name: [*islice(curves, len(variants))] for name, variants in indexes.items()}


def _time_at(variants: list[Curve], target: float) -> float:
    """The best, interpolated in the logarithms of time and of misses. NaN if none reaches it."""
    wanted = -np.log(1.0001 - target)
    logarithms = [
        np.interp(wanted, -np.log(1.0001 - recalls), np.log(times), right=np.nan)
        for recalls, times in variants
    ]
    return float(np.exp(np.fmin.reduce(logarithms)))


def _plot(curves: dict[str, dict[str, list[Curve]]], path: Path) -> None:
    rows = -(-len(curves) // 3)
    figure = Figure(figsize=(10, 3.2 * rows), layout="constrained")
    panels = [figure.add_subplot(rows, 3, n + 1) for n in range(len(curves))]
    for panel, (title, named) in zip(panels, curves.items(), strict=True):
        for name, variants in named.items():
            rates = [1e6 / _time_at(variants, target) for target in PLOTTED]
            panel.plot(PLOTTED, rates, label=name, linewidth=3 if name == OURS else 1.3)
        panel.set_title(title, fontsize=9)
        panel.set(xlabel="recall@10", xlim=(0.9, 1), yscale="log")
        panel.set(ylabel="queries a second, one thread")
        panel.grid(alpha=0.3, which="both")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=7)
    figure.savefig(path, dpi=90)


def _beside_ours(value: float, ours: float) -> str:
    return (
        "not reached" if np.isnan(value) else f"{value:,.{int(value < 100)}f} ({value / ours:.1f}x)"
    )


def _corpora(bench: Bench, skipped: Table) -> Iterator[tuple[str, int | None, list[str]]]:
    """Those that were asked for, and that the folder has or we can make."""
    for name, rows, others in CORPORA:
        if bench.sets and name not in bench.sets:
            continue
        if name in templated.SETS:
            templated.embed_missing(bench.vectors, [name])
        files = [f"{part}.npy" for part in (name, *others)]
        if missing := [file for file in files if not (bench.vectors / file).exists()]:
            skipped.add(name, f"the folder has no {missing[0]}")
        else:
            yield name, rows, others


def run(bench: Bench) -> Iterator[Table]:
    names = dict.fromkeys(name for name, *_ in CORPORA)
    for unknown in set(bench.sets) - set(names):
        raise SystemExit(f"There is no set {unknown!r}. Choose from {', '.join(names)}.")
    skipped, builders = Table("Left out", ["Set or peer", "Why"]), {}
    corpora = [*_corpora(bench, skipped)]
    for peer, variants in BUILDERS.items():
        if why := why_unavailable(peer):
            skipped.add(peer, " ".join(why.split()))
        else:
            builders[peer] = variants
    if skipped.rows:
        yield skipped
    speed = Table("Search: mean microseconds (times ours)", ["Set", "Recall", *builders])
    builds = Table("Quickest build: seconds (times ours)", ["Set", *builders])
    default = Table("Default settings", ["Set", "Recall", "Worst group", "p50 / p95 / p99 ms"])
    curves = {}
    for name, rows, others in corpora:
        corpus = bench.corpus(name, rows)
        name, indexes, seconds = f"{name}, {len(corpus.vectors):,}", {}, {}
        build_hei(corpus.vectors[:20_000])  # compiling is timed on its own
        for peer, variants in builders.items():
            for build in variants:
                start = time.perf_counter()
                indexes.setdefault(peer, []).append(index := build(corpus.vectors))
                took = (
                    index.build_seconds
                    if isinstance(index, Worker)
                    else time.perf_counter() - start
                )
                seconds[peer] = min(took, seconds.get(peer, np.inf))
        builds.add(name, *(_beside_ours(s, seconds[OURS]) for s in seconds.values()))
        asked = {f"{name}, {other}": bench.corpus(other).queries for other in others}
        for title, queries in ({name: corpus.queries} | asked).items():
            truth = tied_top(corpus.vectors, queries)
            curves[title] = _curves(indexes, queries, truth)
            for target in TARGETS:
                times = {peer: _time_at(curve, target) for peer, curve in curves[title].items()}
                speed.add(
                    title, str(target), *(_beside_ours(t, times[OURS]) for t in times.values())
                )
            timing = indexes[OURS][0].time(None, queries, np.inf)
            each = tied_recalls(timing.results, truth)
            worst = min(each[group].mean() for group in similar_groups(queries))
            default.add(title, f"{each.mean():.4f}", f"{worst:.4f}", timing.percentiles)
    if bench.plots and curves:
        _plot(curves, bench.plots / "recall-speed.png")
        _plot(dict([*curves.items()][-3:]), bench.plots / "recall-speed-short.png")
    yield from (speed, builds, default)

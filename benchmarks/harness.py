"""What every suite needs: data, exact answers, a stopwatch and a table."""

import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CORES = os.cpu_count() or 1
K = 10  # the hits that a search asks for
SIZES = 10_000, 1_000_000
QUERIES = 1000  # the first rows of each set are held out as its queries


class Corpus(NamedTuple):
    vectors: np.ndarray
    texts: list[str]
    queries: np.ndarray
    questions: list[str]


@dataclass
class Bench:
    vectors: Path
    data: Path | None
    scratch: Path  # emptied after each suite
    scale: float
    plots: Path | None
    documents: Path | None = None  # a real folder to index
    sizes: Sequence[int] = SIZES  # the rows that the `scale` suite compares
    site: Path | None = None  # the manual that the `documents` suite asks about
    sets: Sequence[str] = ()  # those that the `search` suite runs; by default all

    def rows(self, count: int) -> int:
        return max(1, int(count * self.scale))

    def corpus(self, name: str, rows: int | None = None) -> Corpus:
        vectors = np.load(self.vectors / f"{name}.npy", mmap_mode="r")
        texts = json.loads((self.vectors / f"{name}.json").read_text())
        kept = slice(QUERIES, QUERIES + self.rows(rows or len(vectors) - QUERIES))
        return Corpus(
            np.array(vectors[kept]), texts[kept], np.array(vectors[:QUERIES]), texts[:QUERIES]
        )


def exact_top(vectors: np.ndarray, queries: np.ndarray, k: int = 10) -> np.ndarray:
    """Each query's true neighbours among unit vectors, in no order."""
    blocks, k = np.array_split(queries, max(1, len(queries) // 100)), min(k, len(vectors))
    return np.vstack([np.argpartition(block @ vectors.T, -k)[:, -k:] for block in blocks])


def recall(found: Iterable[Iterable[Any]], truth: Iterable[Sequence[int]]) -> float:
    """The mean share of true neighbours found. Ids may be numbers or their digits."""
    pairs = zip(found, truth, strict=False)
    return float(np.mean([len(set(map(int, a)) & set(b)) / len(b) for a, b in pairs]))


def tied_top(vectors: np.ndarray, queries: np.ndarray) -> list[set[int]]:
    """For each query, the rows that score at least as well as its Kth best, up to rounding."""
    truth = []
    for block in np.array_split(queries, max(1, len(queries) // 100)):
        for scores in block @ vectors.T:
            truth.append(set(np.flatnonzero(scores >= np.partition(scores, -K)[-K] - 1e-6)))
    return truth


def tied_recalls(found: Iterable[Iterable[Any]], truth: Iterable[set[int]]) -> np.ndarray:
    """Each query's recall against `tied_top`, so that it is no fault to break a tie another way."""
    pairs = zip(found, truth, strict=True)
    return np.array([len(true.intersection(map(int, rows))) / K for rows, true in pairs])


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Timing(NamedTuple):
    milliseconds: np.ndarray
    results: list[Any]

    @property
    def median(self) -> float:
        return float(np.median(self.milliseconds))

    @property
    def mean(self) -> float:
        return float(self.milliseconds.mean())

    @property
    def percentiles(self) -> str:
        return " / ".join(map(figure, np.percentile(self.milliseconds, [50, 95, 99])))


def time_each(
    call: Callable[[Any], Any],
    inputs: Sequence[Any],
    limit: float = 4,
    before: Callable[[Any], object] = id,
) -> Timing:
    """Time one call an input, but not `before`, after a warm-up. Stop after `limit` seconds."""
    call(inputs[-1])
    times, results, deadline = [], [], time.perf_counter() + limit
    for item in inputs:
        before(item)
        start = time.perf_counter()
        results.append(call(item))
        times.append(time.perf_counter() - start)
        if start > deadline and len(times) >= 20:
            break
    return Timing(np.array(times) * 1000, results)


def rate_on_threads(call: Callable[[Any], Any], inputs: Sequence[Any]) -> tuple[float, float]:
    """Calls a second on one thread and on two, which take turns. Each keeps its best round."""

    def rate(threads: int) -> float:
        parts = [inputs[first::threads] for first in range(threads)]
        with ThreadPoolExecutor(threads) as pool:
            work = partial(pool.map, lambda part: deque(map(call, part), maxlen=0), parts)
            return len(inputs) / seconds(lambda: list(work()))

    one, two = np.max([[rate(1), rate(2)] for _ in range(5)], axis=0).tolist()
    return one, two


def figure(value: Any) -> str:
    """Three significant digits, without exponents."""
    if isinstance(value, int):
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value)
    return "-" if np.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: list[Sequence[Any]] = field(default_factory=list)

    def add(self, *cells: Any) -> None:
        self.rows.append(cells)

    def __str__(self) -> str:
        lines = [self.columns, ["---"] * len(self.columns), *self.rows]
        body = "\n".join(f"| {' | '.join(map(figure, line))} |" for line in lines)
        return f"### {self.title}\n\n{body}"

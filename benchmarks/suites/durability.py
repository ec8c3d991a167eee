"""The store under strain: kills, rival processes, churn, and the costs of writing and opening."""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Bench, Corpus, Table, Timing, exact_top, recall, seconds, time_each
from hei_store import Collection
from tests.store import stress

# Run in a new process. Numba imports most of itself when it first loads a kernel, which is a fixed
# cost: if "started", a one-row search has paid it before the clock starts.
_OPEN = """
import json, sys, time
import numpy as np
from hei_store import Collection

def resident():
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmRSS"))

queries = np.load(sys.argv[2])
if sys.argv[3] == "started":
    from hei_store import HEIIndex
    HEIIndex.build(queries[:1]).search(queries[0])
before, start = resident(), time.perf_counter()
docs = Collection(sys.argv[1])
docs.search(queries[0])
taken = time.perf_counter() - start
times = []
for query in queries[1:]:
    start = time.perf_counter()
    docs.search(query)
    times.append(1000 * (time.perf_counter() - start))
print(json.dumps([taken, resident() - before, times]))
"""


def load(docs: Collection, corpus: Corpus, batch: int | None = None, first: int = 0) -> float:
    """Upsert the corpus with its texts and a little metadata. Return the seconds taken."""
    numbers = range(first, first + len(corpus.vectors))
    columns = [*map(str, numbers)], corpus.vectors, corpus.texts, [{"n": n} for n in numbers]
    step = batch or len(numbers)

    def write() -> None:
        for at in range(0, len(numbers), step):
            docs.upsert(*(column[at : at + step] for column in columns))

    return seconds(write)


def _part(corpus: Corpus, rows: int) -> Corpus:
    return corpus._replace(vectors=corpus.vectors[:rows], texts=corpus.texts[:rows])


class Opened(NamedTuple):
    first_hit: float  # seconds
    memory: int  # bytes gained, after all of the searches
    later: str  # the other searches' percentiles


def reopen(path: Path, queries: np.ndarray, numba: str = "started", cached: bool = True) -> Opened:
    """The best of three new processes. Unless `cached`, the system first forgets the file."""
    np.save(path.with_suffix(".npy"), queries)
    command, runs = [sys.executable, "-c", _OPEN, path, path.with_suffix(".npy"), numba], []
    for _ in range(3):
        for part in (path, *Path(f"{path}-cache").glob("*")):
            with part.open("rb") as file:
                while cached and file.read(2**24):
                    pass
                if not cached:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        taken, memory, times = json.loads(subprocess.check_output(command))
        runs.append(Opened(taken, memory, Timing(np.array(times), []).percentiles))
    return min(runs)


def _failures(bench: Bench) -> Table:
    """The workloads assert as they go, so any lost row or wrong hit ends the run."""
    table = Table("Kills and rival processes: every check passed", ["Trial", "Extent"])
    with stress.lowered_thresholds():
        stages = Counter(islice(stress.kills(bench.scratch / "killed.hei"), bench.rows(200)))
    struck = ", ".join(f"{stages[stage]} in {stage}" for stage in stress.STAGES)
    table.add(f"{stages.total()} kills of a writer", struck)
    with stress.lowered_thresholds(), stress.as_if_large(), stress.in_the_background():
        stages = Counter(islice(stress.kills(bench.scratch / "served.hei"), bench.rows(200)))
    struck = ", ".join(f"{stages[stage]} in {stage}" for stage in stress.STAGES)
    table.add("The same with background upkeep, staging and the cache", struck)
    path, duration = bench.scratch / "shared.hei", bench.rows(60)
    with Collection(path) as docs:
        stress.fill(docs, 20_000)
    rounds = stress.crowd(path, duration)
    writes = " + ".join(f"{2 * done:,}" for done in rounds)
    table.add(f"Four processes for {duration} s", f"{writes} writes, {12 * sum(rounds):,} searches")
    return table


def _costs(bench: Bench, corpus: Corpus, spare: Corpus) -> Table:
    rows, bulk, batched = (
        len(corpus.vectors),
        *(bench.scratch / f"{n}.hei" for n in ("bulk", "100")),
    )
    table = Table(f"Writing and opening {rows:,} rows", ["Measure", "Result", "Target"])
    with Collection(bulk) as one, Collection(batched) as other:
        at_once, in_batches = load(one, corpus), load(other, corpus, 100)
    table.add("Bulk load, s", at_once, "")
    table.add("Load in batches of 100, s", in_batches, "")
    table.add("Batches against bulk", in_batches / at_once, "at most 3")
    table.add("File after the bulk load, bytes a row", bulk.stat().st_size // rows, "")
    table.add("File after the batches, bytes a row", batched.stat().st_size // rows, "")
    fresh, started = (reopen(bulk, corpus.queries, numba) for numba in ("fresh", "started"))
    table.add("Open to first hit, s", fresh.first_hit, "under 1")
    table.add("Memory beyond imports, bytes a row", fresh.memory // rows, "at most 650")
    table.add("The same without Numba's start-up", started.memory // rows, "")
    with Collection(batched) as docs:
        timing = time_each(
            lambda n: docs.upsert([f"new {n}"], spare.vectors[[n]], [spare.texts[n]], [{"n": n}]),
            range(min(5000, len(spare.vectors))),
            limit=20,
        )
    table.add("Durable single upsert, ms: p50 / p95 / p99", timing.percentiles, "p50 under 1.5")
    table.add("The slowest, ms", float(timing.milliseconds.max()), "")
    return table


def _churn(bench: Bench, dictionary: Corpus, qqp: Corpus) -> Table:
    """Each step follows the last, on the store that `_costs` loaded in bulk."""
    table = Table(
        "Default recall@10 through churn (target 0.98)",
        ["After", "Rows", "Dictionary queries", "ms", "QQP queries", "ms"],
    )
    vectors, rng = np.vstack([dictionary.vectors, qqp.vectors]), np.random.default_rng(0)
    live = np.arange(len(vectors))

    def measure(step: str) -> None:
        cells, held = [], vectors[live]
        for queries in (dictionary.queries, qqp.queries):
            timing = time_each(lambda query: [hit.id for hit in docs.search(query)], queries, 30)
            found = recall(timing.results, live[exact_top(held, queries)])
            cells += [f"{found:.4f}", timing.percentiles]
        table.add(step, docs.count(), *cells)

    with Collection(bench.scratch / "bulk.hei") as docs:
        load(docs, qqp, 100, first=len(dictionary.vectors))
        measure("qqp appended in batches of 100")
        half = rng.permutation(live)[: len(live) // 2]
        vectors[half] = vectors[np.roll(half, 1)]  # each takes another's, so the set stays real
        for part in np.array_split(half, 100):
            docs.upsert(map(str, part), vectors[part])
        measure("Half the rows replaced")
        doomed, live = np.split(rng.permutation(live), [int(0.95 * len(live))])
        for part in np.array_split(doomed, 10):
            docs.delete(map(str, part))
        measure("95% deleted")
    return table


def _growth(bench: Bench, dictionary: Corpus, qqp: Corpus) -> Table:
    """The two sets have 491,000 rows between them, so the last few thousand are repeats."""
    both = Corpus(
        np.vstack([dictionary.vectors, qqp.vectors, qqp.vectors[: bench.rows(50_000)]]),
        dictionary.texts + 2 * qqp.texts,
        dictionary.queries,
        [],
    )
    table = Table("Growth (target: at most 12 times)", ["Rows", "Load, s", "Open, MB of memory"])
    for rows in (bench.rows(50_000), bench.rows(500_000)):
        path, taken = bench.scratch / f"growth {rows}.hei", []
        for _ in range(2):  # the disk's speed varies, so each size keeps its better round
            path.unlink(missing_ok=True)
            with Collection(path) as docs:
                taken.append(load(docs, _part(both, rows)))
        table.add(rows, min(taken), reopen(path, both.queries).memory / 1e6)
    table.add("Times", *(large / small for small, large in [*zip(*table.rows, strict=True)][1:]))
    return table


def run(bench: Bench) -> Iterator[Table]:
    yield _failures(bench)
    dictionary, qqp = bench.corpus("dictionary"), bench.corpus("qqp")
    yield _costs(bench, dictionary, qqp)
    yield _churn(bench, dictionary, qqp)
    yield _growth(bench, dictionary, qqp)

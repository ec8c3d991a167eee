"""Ten million rows, a stream of single writes beside a reader, and thousands of tenants.

It needs Linux, 45 GB of disk, and for a minute nearly all of the memory. The real rows of qqp and
the dictionary come first. Each later one blends two of them, with weights 0.8 and 0.6, and takes
the first one's text.
"""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Table, figure, recall, seconds, time_each
from hei_store import Collection
from hei_store.core.vectors import unit
from hei_store.index import segment

BATCH, QUERIES = 20_000, 200
WRITES, TENANTS = 400_000, 5000
SPARE = 3 * 10**9  # bytes; well under the index of ten million rows


class Rows:
    def __init__(self, folder: Path) -> None:
        bench = Bench(folder, None, folder, 1, None)
        real = bench.corpus("qqp"), bench.corpus("dictionary")
        self.vectors = np.vstack([corpus.vectors for corpus in real])
        self.texts = [text for corpus in real for text in corpus.texts]
        self.queries = np.vstack([corpus.queries[: QUERIES // 2] for corpus in real])

    def batches(self, start: int, stop: int) -> Iterator[tuple[range, np.ndarray, list[str]]]:
        for first in range(start, stop, BATCH):
            numbers, known = range(first, min(first + BATCH, stop)), len(self.vectors)
            a, b = np.random.default_rng(first).integers(known, size=(2, len(numbers)))
            real = np.array(numbers)[: max(0, known - first)]
            a[: len(real)] = b[: len(real)] = real
            vectors = unit(0.8 * self.vectors[a] + 0.6 * self.vectors[b])
            yield numbers, vectors, [self.texts[row] for row in a]

    def nearest(self, rows: int) -> np.ndarray:
        scores, best = np.zeros((QUERIES, 0), np.float32), np.zeros((QUERIES, 0), int)
        for numbers, vectors, _ in self.batches(0, rows):
            scores = np.hstack([scores, self.queries @ vectors.T])
            best = np.hstack([best, np.broadcast_to(np.array(numbers), (QUERIES, len(numbers)))])
            top = np.argpartition(scores, -10)[:, -10:]
            scores, best = (np.take_along_axis(of, top, 1) for of in (scores, best))
        return best


def _counter(file: str, name: str) -> int:
    return int(Path("/proc/self", file).read_text().partition(f"\n{name}:")[2].split()[0])


def _private() -> int:
    return 1024 * _counter("status", "RssAnon")


@contextmanager
def _peak(read: Callable[[], int]) -> Iterator[list[int]]:
    """Give a list whose one item is the most that `read` has given."""
    most, done = [read()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            most[0] = max(most[0], read())

    (thread := threading.Thread(target=watch)).start()
    try:
        yield most
    finally:
        done.set()
        thread.join()


def _apart[T](work: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def _start_numba(queries: np.ndarray) -> None:
    with Collection() as docs:
        docs.upsert(map(str, range(len(queries))), queries, ["a text"] * len(queries))
        docs.search(queries[0])


def _load(folder: Path, path: Path, count: int) -> tuple[float, int]:
    """Seconds, without making the rows, and the most private memory beyond the real rows'."""
    rows, making = Rows(folder), 0.0
    before, began = _private(), time.perf_counter()
    with _peak(_private) as most, Collection(path) as docs, docs.bulk():
        resumed = time.perf_counter()
        for numbers, vectors, texts in rows.batches(0, count):
            making += time.perf_counter() - resumed
            docs.upsert(map(str, numbers), vectors, texts, [{"n": n} for n in numbers])
            resumed = time.perf_counter()
    return time.perf_counter() - began - making, most[0] - before


def _search(path: Path, queries: np.ndarray, mapped: bool) -> tuple[float, float, int, list[Any]]:
    """Seconds to the first hit, the warm median, the private memory, and the hits."""
    if not mapped:
        segment.MAP_FROM = 2**62
    _start_numba(queries)
    before, began = _private(), time.perf_counter()
    with Collection(path) as docs:
        docs.search(queries[0])
        first = time.perf_counter() - began
        rounds = [
            time_each(lambda q: [h.id for h in docs.search(q)], queries, 60) for _ in range(5)
        ]
        return first, min(r.median for r in rounds), _private() - before, rounds[0].results


def _forget(path: Path) -> None:
    """Drop a store and its cache from the system's memory."""
    for file in (path, *Path(f"{path}-cache").glob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _short_of_memory(path: Path, queries: np.ndarray) -> tuple[float, list[Any]]:
    """The median and the hits of new queries, while this process takes all memory but `SPARE`."""
    Path("/proc/self/oom_score_adj").write_text("1000")  # if any process must go, it is this one
    _start_numba(queries)
    _forget(path)
    available = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
    _ballast = np.ones(max(1024 * int(available) - SPARE, 0), np.uint8)
    with Collection(path) as docs:
        timing = time_each(lambda q: [hit.id for hit in docs.search(q)], queries, np.inf)
    return timing.median, timing.results


def _cold(path: Path, queries: np.ndarray) -> tuple[float, int, float, int]:
    """Seconds and 4 KiB pages read: to the first hit, and then for the next query."""
    _start_numba(queries)
    _forget(path)
    marks = [(time.perf_counter(), _counter("io", "read_bytes") // 4096)]
    with Collection(path) as docs:
        for query in queries[:2]:
            docs.search(query)
            marks.append((time.perf_counter(), _counter("io", "read_bytes") // 4096))
    (first, pages), (later, more) = np.diff(marks, axis=0).tolist()
    return first, int(pages), later, int(more)


def _at_size(bench: Bench, rows: Rows, path: Path, count: int) -> dict[str, Any]:
    taken, memory = _apart(_load, bench.vectors, path, count)
    loading = {"Load, s": taken, "Private memory while loading, GB": memory / 1e9}
    return loading | _loaded(rows, path, count)


def _loaded(rows: Rows, path: Path, count: int) -> dict[str, Any]:
    _apart(_search, path, rows.queries, True)  # which brings the pages into the system's cache
    first, median, private, found = _apart(_search, path, rows.queries, True)
    copied = _apart(_search, path, rows.queries, False)[1] if count < 2_000_000 else "-"
    cold = _apart(_cold, path, rows.queries)
    short, same = _apart(_short_of_memory, path, rows.queries)
    cached = sum(file.stat().st_blocks * 512 for file in Path(f"{path}-cache").glob("*"))
    return {
        "File / cache, GB": f"{figure(path.stat().st_size / 1e9)} / {figure(cached / 1e9)}",
        "Open to first hit, s": first,
        "Median search, ms": median,
        "The same from a private copy, ms": copied,
        "Recall@10": f"{recall(found, rows.nearest(count)):.3f}",
        "Private memory while searching, bytes a row": private / count,
        "Cold: open to first hit, s (4 KiB pages read)": f"{figure(cold[0])} ({cold[1]:,})",
        "Cold: the next query, s (pages)": f"{figure(cold[2])} ({cold[3]:,})",
        f"Cold, in {SPARE / 1e9:g} GB of memory: median, ms": short,
        "Cold, in that memory: the same hits": str(same == found),
    }


def _read(path: Path, queries: np.ndarray, marker: Path) -> tuple[float, float]:
    """A reader's p99 in ms, before it makes the `marker` and for as long as that then exists."""
    with Collection(path, read_only=True) as docs:

        def turn() -> list[float]:
            return [time.sleep(0.002) or seconds(lambda q=q: docs.search(q)) for q in queries]

        quiet, busy = [turn() for _ in range(11)][1:], []
        marker.touch()
        while marker.exists():
            busy += turn()
    return 1000 * float(np.percentile(quiet, 99)), 1000 * float(np.percentile(busy, 99))


def _write(folder: Path, path: Path, size: int, count: int) -> tuple[np.ndarray, int, Counter[str]]:
    """Replace rows one at a time. Give each write's ms, the longest log, and the upkeep's steps."""
    steps, times, log = Counter[str](), [], Path(f"{path}-wal")
    (logger := logging.getLogger("hei_store")).setLevel(logging.INFO)
    logger.addFilter(lambda record: steps.update([record.getMessage().split()[0]]))
    rows = Rows(folder)
    with Collection(path) as docs, _peak(lambda: log.stat().st_size) as longest:
        for numbers, vectors, texts in rows.batches(size, size + count):
            for n, vector, text in zip(numbers, vectors[:, None], texts, strict=True):
                began = time.perf_counter()
                docs.upsert([str(n % size)], vector, [text], [{"n": n}])
                times.append(time.perf_counter() - began)
        with docs.bulk():  # which waits for the last step, so that it is counted
            pass
    return 1000 * np.array(times), longest[0], steps


def _bare_syncs(path: Path, count: int) -> np.ndarray:
    """The ms to write as much as one small commit to a plain file and sync it, each time."""
    block = os.urandom(40_000)
    with path.open("wb", buffering=0) as file:

        def commit(n: int) -> None:
            os.pwrite(file.fileno(), block, n % 200 * len(block))
            os.fdatasync(file.fileno())

        return time_each(commit, range(count), np.inf).milliseconds


def _under_writes(bench: Bench, rows: Rows, path: Path, size: int) -> Table:
    marker, count = bench.scratch / "writing", bench.rows(WRITES)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        reader = pool.submit(_read, path, rows.queries, marker)
        while not (marker.exists() or reader.done()):
            time.sleep(0.1)
        try:
            times, log, steps = _apart(_write, bench.vectors, path, size, count)
        finally:
            marker.unlink()
        quiet, busy = reader.result()
    table = Table(
        f"{count:,} single writes that replace rows among {size:,}", ["Measure", "Result"]
    )
    bare = _bare_syncs(bench.scratch / "bare", count)
    for what, each in {"A write": times, "As many bare syncs of the disk": bare}.items():
        spread = " / ".join(map(figure, np.percentile(each, [50, 99, 99.9, 100])))
        table.add(f"{what}, ms: p50 / p99 / p99.9 / slowest", spread)
        table.add("Of those, over 50 ms", int((each > 50).sum()))
    table.add(
        "Another process's search, p99 ms: quiet / meanwhile", f"{figure(quiet)} / {figure(busy)}"
    )
    table.add("The longest log, MB", log / 1e6)
    table.add("Upkeep", ", ".join(f"{step.lower()} {n}" for step, n in steps.items()))
    return table


def _tenants(path: Path, vectors: np.ndarray, count: int) -> tuple[int, float, float]:
    """With all open and searched: the descriptors, the MB, and the ms to open one more."""
    _start_numba(vectors)
    before, ids, handles = _private(), [*map(str, range(100))], []
    for tenant in range(count):
        handles.append(docs := Collection(path, f"tenant {tenant}"))
        docs.upsert(ids, vectors[:100], ids)
        docs.search(vectors[0])
    opening = time_each(lambda n: handles.append(Collection(path, f"tenant {n}")), range(count))
    return len(list(Path("/proc/self/fd").iterdir())), (_private() - before) / 1e6, opening.median


def _file_sizes(bench: Bench, rows: Rows) -> Table:
    table = Table("File size over float32 vectors and text", ["Dimensions", "float32", "float16"])
    _, vectors, texts = next(rows.batches(0, bench.rows(BATCH)))
    for copies in (1, 2, 4, 8):
        wide, sizes = np.tile(vectors, copies), []
        for precision in ("float32", "float16"):
            with Collection(bench.scratch / "sized.hei", precision=precision) as docs:
                docs.upsert(map(str, range(len(wide))), wide, texts)
            sizes.append(docs.path.stat().st_size / (wide.nbytes + len("".join(texts).encode())))
            docs.path.unlink()
        table.add(wide.shape[1], *(f"{size:.3f}" for size in sizes))
    return table


def run(bench: Bench) -> Iterator[Table]:
    rows = Rows(bench.vectors)
    yield _file_sizes(bench, rows)
    count = bench.rows(TENANTS)
    table = Table(f"{count:,} open collections of 100 rows", ["Descriptors", "MB", "One more, ms"])
    table.add(*_apart(_tenants, bench.scratch / "tenants.hei", rows.queries, count))
    yield table
    for size in (bench.rows(1_000_000), bench.rows(10_000_000)):
        table = Table(f"{size:,} rows", ["Measure", "Result"])
        table.rows += _at_size(bench, rows, path := bench.scratch / f"{size}.hei", size).items()
        yield table
        if size == bench.rows(1_000_000):
            yield _under_writes(bench, rows, path, size)

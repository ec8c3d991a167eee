"""Small jobs that should cost the same in a large collection as in a small one.

It needs no data: the vectors are synthetic, and the model is a stand-in that costs nothing.
"""

import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.harness import Bench, Table, seconds, time_each
from hei_store import Collection, Embedder, Record
from hei_store.core.vectors import unit
from hei_store.ingest import sync_folder
from hei_store.local_model import LocalModel
from hei_store.model.entries import Entry

DIMENSION, TOPICS = 128, 1000
CHUNKS = 10  # in each document
FILES = 100  # in the folder that is synced; the other rows are another sync's
PROCESSES, QUERIES, BATCH = 5, 300, 50_000
_CENTRES = np.random.default_rng(0).standard_normal((TOPICS, DIMENSION), np.float32)

# Each gives the filter of the query with some number, for a collection of so many rows.
FILTERS: dict[str, Callable[[int, int], dict[str, Any]]] = {
    "a number range, 10%": lambda n, rows: {"stamp": {"$gte": n, "$lt": n + rows // 10}},
    "a lower bound, 90%": lambda n, rows: {"stamp": {"$gte": n + rows // 10}},
    "a string of 10 values": lambda n, rows: {"team": f"team {n % 10}"},
    "`$source`": lambda n, rows: {"$source": _source(n * 7919 % rows)},
    "`source`": lambda n, rows: {"source": _source(n * 7919 % rows)},
}


def _source(row: int) -> str:
    return f"/archive/{row // CHUNKS}.md"


def _vectors(count: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((count, DIMENSION), np.float32)
    return unit(_CENTRES[rng.integers(TOPICS, size=count)] + 0.5 * noise)


def _vector_of(text: str) -> np.ndarray:
    return _vectors(1, zlib.crc32(text.encode()))[0]


def _model() -> LocalModel:
    """Each word is a token, and each paragraph of `_document` is a chunk."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model = LocalModel("stand-in")
    model._transformer = SimpleNamespace(max_seq_length=32, tokenizer=tokenizer, prompts={})
    model.embedder = Embedder(model.name, lambda texts: list(map(_vector_of, texts)), _vector_of)
    return model


def _document(file: int, edition: int = 0) -> str:
    """Only the first paragraph differs between editions."""
    openings = (f"File {file} part {n} edition {0 if n else edition}" for n in range(CHUNKS))
    return "\n\n".join(opening + " and so on" * 6 for opening in openings)


def _build(path: Path, folder: Path, rows: int) -> None:
    folder.mkdir()
    for file in range(FILES):
        (folder / f"{file}.txt").write_text(_document(file))
    with Collection(path) as docs, docs.bulk():
        sync_folder(docs, folder, _model())
        others = rows - docs.count()
        for start in range(0, others, BATCH):
            numbers = range(start, min(start + BATCH, others))
            docs.put(map(_record, numbers, _vectors(len(numbers), start + 1), strict=True))
            docs.entries("sync:name:archive").put(Entry(_source(n)) for n in numbers[::CHUNKS])


def _record(row: int, vector: np.ndarray) -> Record:
    source, text = _source(row), f"Passage {row} is about topic {row % TOPICS}."
    metadata = {"source": source, "stamp": row, "team": f"team {row * 7 % 10}"}
    metadata |= {"year": row % 1000, "tags": [f"tag {row % 47}", f"tag {row % 50}"]}
    return Record(str(row), vector, text, metadata, source, row % CHUNKS, owner="name:archive")


def _sync(path: Path, folder: Path, edition: int) -> float:
    """Seconds to open the store and sync, as `hei index` does once its model has loaded."""
    model = _model()
    with Collection() as warm:  # so that imports and the loading of kernels are not timed
        for number in range(2):
            (folder / "0.txt").write_text(_document(0, -edition - number))
            sync_folder(warm, folder, model)
    (folder / "0.txt").write_text(_document(0, edition))

    def work() -> None:
        with Collection(path) as docs:
            report = sync_folder(docs, folder, model)
        assert (len(report.updated), report.embedded) == (1, 1), report

    return seconds(work)


def _first_use(path: Path, name: str, rows: int) -> float:
    query = _vectors(1, 0)[0]
    with Collection(path) as docs:
        docs.search(query)
        return seconds(partial(docs.search, query, filter=FILTERS[name](1, rows)))


def _first_facets(path: Path) -> float:
    with Collection(path) as docs:
        docs.search(_vectors(1, 0)[0])
        return seconds(partial(docs.facets, "team"))


def _in_new_process(work: Callable[..., float], *arguments: object) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return 1000 * pool.submit(work, *arguments).result()


def _milliseconds(scratch: Path, rows: int) -> dict[str, float]:
    path, folder, times = scratch / f"{rows}.hei", scratch / str(rows), {}
    _build(path, folder, rows)
    others, queries = rows - FILES * CHUNKS, _vectors(QUERIES, 0)
    with Collection(path) as docs:
        times["Search, no filter"] = time_each(docs.search, queries).median
        for name, make in FILTERS.items():
            asked = [(query, 10, make(n, others)) for n, query in enumerate(queries)]
            times[f"Search, {name}"] = time_each(lambda a: docs.search(*a), asked).median
        for key in ("team", "year", "tags"):
            for label, spec in ("", None), (", of 10%", FILTERS["a number range, 10%"](0, others)):
                counting = time_each(partial(docs.facets, key), [spec] * 20)
                times[f"`facets`, {len(docs.facets(key)):,} values{label}"] = counting.median
    for name in FILTERS:
        runs = (_in_new_process(_first_use, path, name, others) for _ in range(PROCESSES))
        times[f"First search in a process, {name}"] = median(runs)
    runs = (_in_new_process(_first_facets, path) for _ in range(PROCESSES))
    times["First `facets` in a process, 10 values"] = median(runs)
    runs = (_in_new_process(_sync, path, folder, edition + 1) for edition in range(PROCESSES))
    times[f"Open, and sync a folder of {FILES} files of which one changed"] = median(runs)
    with Collection(path) as docs:
        docs.search(queries[0])
        times["`update_metadata` of one row"] = time_each(
            lambda n: docs.update_metadata([str(n * 7919 % others)], [{"team": "new"}]), range(100)
        ).median
    return times


def run(bench: Bench) -> Iterator[Table]:
    sizes = [max(bench.rows(size), 2 * FILES * CHUNKS) for size in bench.sizes]
    columns = {rows: _milliseconds(bench.scratch, rows) for rows in dict.fromkeys(sizes)}
    table = Table(
        f"Median ms by the size of the collection, {DIMENSION} dimensions",
        ["Job", *(f"{rows:,} rows" for rows in columns), "Last / first"],
    )
    for job in columns[sizes[0]]:
        times = [column[job] for column in columns.values()]
        table.add(job, *times, times[-1] / times[0])
    yield table

"""The `hei` command: how soon it answers, and where indexing a folder spends its time."""

import random
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import Bench, Table, seconds
from hei_store import Collection
from hei_store.ingest import sync_folder
from hei_store.local_model import LocalModel

FILES = 5000
REAL_BYTES = 3_000_000  # of the real folder, which takes about two minutes on two cores
DEBIAN = "python3*/html/_sources"  # under /usr/share/doc, from the package python3-doc


def run(bench: Bench) -> Iterator[Table]:
    model = LocalModel()
    loading = seconds(lambda: model.transformer)
    yield commands(bench, model)
    yield real_folder(bench, model, loading)


def commands(bench: Bench, model: LocalModel) -> Table:
    folder, store, count = bench.scratch / "notes", bench.scratch / "notes.hei", bench.rows(FILES)
    texts = bench.corpus("dictionary", FILES).texts
    for number in range(count):
        file = folder / str(number % 50) / f"{number}.md"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(texts[number], encoding="utf-8")
    with Collection(store) as collection:
        sync_folder(collection, folder, model)
        collection.search(model.embed_query("compiles the kernels, if this machine has not"))
        collection.search(text="likewise")

    def hei(*arguments: object) -> float:
        command = [sys.executable, "-m", "hei_store.cli", *map(str, arguments)]
        return seconds(lambda: subprocess.run(command, check=True, capture_output=True))

    table = Table("Commands, each in a new process", ["Command", "Median s", "Runs", "Target s"])
    at, question = ("--store", store), "a bird that migrates"
    more = "--mode", "hybrid", "--filter", '{"path": {"$ne": "0/0.md"}}', "--per-source"
    for name, arguments, runs, target in (
        ("hei --help", ["--help"], 5, 0.5),
        ("hei info", ["info", *at], 5, 0.5),
        (f"hei index, {count:,} unchanged files", ["index", folder, *at], 3, 2.0),
        ("hei search --mode keyword", ["search", question, "--mode", "keyword", *at], 3, "-"),
        ("hei search, with loading PyTorch and the model", ["search", question, *at], 3, "-"),
        ("The same, hybrid, filtered and --per-source", ["search", question, *more, *at], 3, "-"),
    ):
        table.add(name, statistics.median(hei(*arguments) for _ in range(runs)), runs, target)
    return table


def real_folder(bench: Bench, model: LocalModel, loading: float) -> Table:
    origin = bench.documents or next(Path("/usr/share/doc").glob(DEBIAN), None)
    if origin is None:
        return Table(
            "Indexing a real folder: skipped; give --documents or install python3-doc", ["Files"]
        )
    files = sorted(file for file in origin.rglob("*") if file.is_file())
    random.Random(0).shuffle(files)
    folder, size = bench.scratch / "real", 0
    while files and size < bench.rows(REAL_BYTES):
        copy = folder / files[-1].relative_to(origin)
        copy.parent.mkdir(parents=True, exist_ok=True)
        size += shutil.copyfile(files.pop(), copy).stat().st_size
    in_model = []

    def timed(texts: list[str]) -> object:
        vectors = []
        in_model.append(seconds(lambda: vectors.append(model.embed_passages(texts))))
        return vectors[0]

    model.embedder, reports = replace(model.embedder, embed_passages=timed), []
    with Collection(bench.scratch / "real.hei") as collection:
        total = seconds(lambda: reports.append(sync_folder(collection, folder, model)))
    (report,) = reports
    table = Table(
        f"Indexing a random sample of the documents, after {loading:.1f} s to load the model",
        ["Files", "MB", "Chunks embedded", "Total s", "In the model s", "In the model %"],
    )
    share = 100 * sum(in_model) / total
    table.add(len(report.added), size / 1e6, report.embedded, total, sum(in_model), share)
    return table

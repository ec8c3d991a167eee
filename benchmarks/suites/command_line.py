"""The `hei` command: how soon it answers, how fast each runtime indexes, and what int8 costs."""

import json
import random
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Table, seconds
from hei_store.analysis.cache import embed_cached
from hei_store.analysis.labels import read_beir
from hei_store.analysis.relevance import score_rankings
from hei_store.embedding.local import DEFAULT_MODEL, LocalModel

FILES = 5000
REAL_BYTES = 800_000  # of the real folder, which takes PyTorch about a minute on two cores
DEBIAN = "python3*/html/_sources"  # under /usr/share/doc, from the package python3-doc
ABSTRACTS = 1500  # of SciFact's 5,183; `--scale 4` takes them all
QUESTION = "a bird that migrates"
BARE = f"""
from sentence_transformers import SentenceTransformer
SentenceTransformer({DEFAULT_MODEL!r}, device="cpu", local_files_only=True).encode({QUESTION!r})
"""
RUNTIMES = {  # the options, and the target as a multiple of PyTorch's speed
    "PyTorch": (["--runtime", "torch", "--device", "cpu"], "-"),
    "ONNX, the default": ([], 3),
    "ONNX int8": (["--int8"], 8),
}


def run(bench: Bench) -> Iterator[Table]:
    for options, _ in RUNTIMES.values():
        hei("warmup", *options)
    yield commands(bench)
    yield real_folder(bench)
    yield cost_of_int8(bench)


def python(*arguments: object) -> tuple[float, str]:
    """The seconds that a new process takes, and what it prints."""
    command, printed = [sys.executable, *map(str, arguments)], []
    return seconds(lambda: printed.append(subprocess.check_output(command, text=True))), printed[0]


def hei(*arguments: object) -> tuple[float, str]:
    return python("-m", "hei_store.cli", *arguments)


def commands(bench: Bench) -> Table:
    folder, count, rng = bench.scratch / "notes", bench.rows(FILES), random.Random(0)
    words = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8").split()
    words = list(filter(str.isalpha, words))
    for number in range(count):
        file = folder / str(number % 50) / f"{number}.md"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(" ".join(rng.choices(words, k=10)), encoding="utf-8")
    at = "--store", bench.scratch / "notes.hei"
    hei("index", folder, *at)
    bare = statistics.median(python("-c", BARE)[0] for _ in range(3))
    table = Table("Commands, each in a new process", ["Command", "Median s", "Runs", "Target s"])
    table.add("One query with bare sentence-transformers, and no store", bare, 3, "-")
    more = "--mode", "hybrid", "--filter", '{"path": {"$ne": "0/0.md"}}', "--per-source"
    for name, arguments, runs, target in (
        ("hei search", ["search", QUESTION, *at], 7, bare / 6),
        ("The same, hybrid, filtered and --per-source", ["search", QUESTION, *more, *at], 3, "-"),
        ("hei search --mode keyword", ["search", QUESTION, "--mode", "keyword", *at], 3, "-"),
        (f"hei index, {count:,} unchanged files", ["index", folder, *at], 3, 2.0),
        ("hei info", ["info", *at], 5, 0.5),
        ("hei --help", ["--help"], 5, 0.5),
    ):
        table.add(name, statistics.median(hei(*arguments)[0] for _ in range(runs)), runs, target)
    return table


def real_folder(bench: Bench) -> Table:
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
    table = Table(
        f"hei index, from start to end, on a random {size / 1e6:.1f} MB of the documents",
        ["Runtime", "Chunks", "Total s", "Chunks a second", "Times PyTorch", "Target"],
    )
    rates = []
    for number, (name, (options, target)) in enumerate(RUNTIMES.items()):
        store = bench.scratch / f"real {number}.hei"
        total, report = hei("index", folder, "--store", store, "--json", *options)
        chunks = json.loads(report)["embedded"]
        rates.append(chunks / total)
        table.add(name, chunks, total, rates[-1], rates[-1] / rates[0], target)
    return table


def cost_of_int8(bench: Bench) -> Table:
    """Exact search, so that the model alone makes the difference."""
    if bench.data is None:
        return Table("The cost of int8: skipped, as it needs --data", ["Model"])
    labels = read_beir(bench.data / "scifact")
    relevant = set().union(*labels.grades.values())
    others = [key for key in labels.documents if key not in relevant]
    random.Random(0).shuffle(others)
    keys = [*sorted(relevant), *others][: max(bench.rows(ABSTRACTS), len(relevant))]
    texts = [labels.documents[key] for key in keys] + list(labels.queries.values())

    def measure(model: LocalModel) -> tuple[np.ndarray, np.ndarray]:
        """The vectors, and each query's nDCG."""
        vectors = embed_cached(model, texts, bench.vectors, "scifact")
        best = np.argsort(-vectors[len(keys) :] @ vectors[: len(keys)].T)[:, :10]
        ndcgs = [
            score_rankings({query: [keys[row] for row in rows]}, {query: labels.grades[query]}).ndcg
            for query, rows in zip(labels.queries, best, strict=True)
        ]
        return vectors, np.array(ndcgs)

    (floats, before), (int8s, after) = measure(LocalModel()), measure(LocalModel(int8=True))
    table = Table(
        f"nDCG@10 on SciFact's {len(before)} queries, among {len(keys):,} of its"
        f" {len(labels.documents):,} abstracts: the relevant ones and a random sample of the rest",
        ["Float", "int8", "Change", "Its standard error", "Least cosine"],
    )
    error = np.std(after - before, ddof=1) / np.sqrt(len(before))
    cosine = (floats * int8s).sum(axis=1).min()
    figures = before.mean(), after.mean(), after.mean() - before.mean(), error, cosine
    table.add(*(f"{figure:.4f}" for figure in figures))
    return table

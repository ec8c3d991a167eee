"""Reproduce Tables 1 to 3 of the paper (arXiv:2608.22980) for any sentence-transformers model.

DATA holds qqp.tsv (question1, question2, is_duplicate) and stsb.tsv (split, sentence1, sentence2,
score), gzipped or not.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hei_store.analysis.cache import embed_cached
from hei_store.analysis.diversity import diagnose
from hei_store.analysis.labels import Labels, find_file, read_pairs
from hei_store.analysis.relevance import Relevance, evaluate_relevance
from hei_store.analysis.tables import table
from hei_store.embedding.local import DEFAULT_MODEL, LocalModel
from hei_store.model.checks import Array
from hei_store.model.config import HEIConfig
from hei_store.model.errors import HEIError

CONFIGS = {
    "Positive": HEIConfig.paper("positive"),
    "Negative": HEIConfig.paper("negative"),
    "Both": HEIConfig.paper("both"),
    "Default": HEIConfig(),
}


class Task(NamedTuple):
    """Labelled pairs, and a vector for each of their documents."""

    labels: Labels
    vectors: Array

    def evaluate(self, config: HEIConfig, recall: float | None = None) -> Relevance:
        labels, vectors = self
        rows = {document: row for row, document in enumerate(labels.documents)}
        queries = vectors[[rows[labels.own[query]] for query in labels.queries]]
        return evaluate_relevance(vectors, labels, queries, recall=recall, config=config)


def read_qqp(data: Path, queries: int = 1000) -> Labels:
    """All the questions, and evenly spaced duplicate pairs as queries."""
    return read_pairs(find_file(data, "qqp.tsv"), limit=queries, verbatim=True)


def read_stsb(data: Path) -> Labels:
    """All the sentences, and the dev pairs scored 4.0 or more as queries."""
    return read_pairs(find_file(data, "stsb.tsv"), threshold=4.0, split="dev", verbatim=True)


def retrieval_table(task: Task) -> str:
    results = {name: task.evaluate(config) for name, config in CONFIGS.items()}
    results["Exact"] = task.evaluate(HEIConfig(), recall=1.0)
    rows = [
        [
            name,
            f"{100 * result.found.hit:.2f}",
            f"{100 * result.quality.gold_recall:.2f}",
            f"{result.quality.candidates:,.0f}",
            f"{result.quality.recall:.3f}",
            f"{result.quality.p50_ms:.3f}",
        ]
        for name, result in results.items()
    ]
    return table(["View", "Hit@10", "Gold recall", "Candidates", "Recall@10", "p50 ms"], rows)


def diversity_table(vectors: Array) -> str:
    diagnosis = diagnose(vectors, CONFIGS["Both"], sample=len(vectors))
    views = *diagnosis.views, diagnosis.combined, diagnosis.learned
    rows = [
        [
            name,
            f"{view.normalised_entropy:.3f}",
            f"{view.gini:.3f}",
            f"{view.cv:.2f}",
            *(f"{count:,.0f}" for count in (view.unused, view.pool, view.predicted_pool)),
        ]
        for name, view in zip(CONFIGS, views, strict=True)
        if view
    ]
    return table(["View", "Normalised entropy", "Gini", "CV", "Unused", "Pool", "Predicted"], rows)


def tables(
    data: Path, model: LocalModel, numbers: Sequence[int], cache: Path | None, queries: int
) -> Iterator[str]:
    """The numbered tables, each as soon as it is ready. Labels are checked before any embedding."""
    wanted = {number: "stsb" if number == 2 else "qqp" for number in sorted(numbers)}
    labels = {
        name: read_stsb(data) if name == "stsb" else read_qqp(data, queries)
        for name in dict.fromkeys(wanted.values())
    }
    tasks: dict[str, Task] = {}
    for number, name in wanted.items():
        if name not in tasks:
            texts = list(labels[name].documents.values())
            tasks[name] = Task(labels[name], embed_cached(model, texts, cache, name))
        task, rows = tasks[name], f"{len(labels[name].documents):,} rows"
        if number == 3:
            yield f"Table 3: QQP diversity, {rows}\n\n{diversity_table(task.vectors)}"
        else:
            title = f"Table {number}: {'QQP' if number == 1 else 'STS-B'} retrieval, {rows}"
            yield f"{title}, {len(task.labels.queries):,} queries\n\n{retrieval_table(task)}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m hei_store.analysis.paper", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA")
    add("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    add("--prompt", help='put before every text, such as "query: " for e5')
    add("--cache", type=Path, metavar="FOLDER", help="keep vectors here, and reuse them")
    add("--tables", type=int, nargs="+", choices=(1, 2, 3), default=(1, 2, 3), help="only these")
    add("--queries", type=int, default=1000, help="QQP pairs to ask (default: %(default)s)")
    options = parser.parse_args(arguments)
    model = LocalModel(options.model, passage_prompt=options.prompt)
    try:
        for text in tables(options.data, model, options.tables, options.cache, options.queries):
            print(text, end="\n\n", flush=True)
    except HEIError as error:
        parser.exit(1, f"Error: {error}\n")


if __name__ == "__main__":
    main()

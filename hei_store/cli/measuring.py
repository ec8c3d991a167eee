"""`hei eval` and `hei diagnose`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from hei_store.cli import options, output
from hei_store.cli.choosing import REMEMBERED, ModelChoice
from hei_store.cli.opening import existing, model_for
from hei_store.model.errors import InputError

Plot = Annotated[Path | None, Option(help="Also draw a chart, as NAME.png, .svg or .pdf.")]
_CURVE = 0.8, 0.9, 0.95, 0.99, 1.0  # the recall targets that a chart shows


def evaluate(
    store: options.Store = options.STORE,
    name: options.Name = None,
    questions: Annotated[
        Path | None, Option(help="A text file of questions, one a line. By default, stored rows.")
    ] = None,
    labels: Annotated[
        Path | None,
        Option(help="Score a model on a BEIR folder or a table of pairs, in place of the store."),
    ] = None,
    k: options.Count = 10,
    recall: options.Recall = None,
    filter: options.Filter = None,
    sample: Annotated[int, Option(min=1, help="How many stored rows to use as queries.")] = 200,
    plot: Plot = None,
    choice: ModelChoice = REMEMBERED,
    as_json: options.Json = False,
) -> None:
    """Measure the recall and latency that searches are getting, against exact search."""
    from hei_store import analysis
    from hei_store.analysis.cache import embed_cached
    from hei_store.ingest.readers.decoding import decoded

    if labels is not None:
        if questions or filter or plot:
            raise InputError("--labels does not combine with --questions, --filter or --plot.")
        chosen = choice.embedding()
        graded = analysis.read_beir(labels) if labels.is_dir() else analysis.read_pairs(labels)
        passages = embed_cached(chosen, list(graded.documents.values()), None, "documents")
        asked = chosen.embed_queries(list(graded.queries.values()))
        relevance = analysis.evaluate_relevance(passages, graded, asked, k=k, recall=recall)
        output.conclude(as_json, asdict(relevance), relevance)
        return
    spec, queries = options.parsed_filter(filter), None
    with existing(store, name) as collection:
        if questions is not None:
            lines = decoded(questions.read_bytes()).split("\n")
            if not (texts := [line.strip() for line in lines if line.strip()]):
                raise InputError(f"{questions} holds no questions.")
            chosen = model_for(collection, choice)
            collection.use_model(chosen.embedder)
            queries = chosen.embed_queries(texts)
        measure = partial(analysis.evaluate, collection, queries, k=k, filter=spec, sample=sample)
        quality = measure(recall=recall)
        output.conclude(as_json, asdict(quality), quality)
        if plot is not None:
            analysis.plot_recall({target: measure(recall=target) for target in _CURVE}, plot)


def diagnose(
    store: options.Store = options.STORE,
    name: options.Name = None,
    sample: Annotated[int, Option(min=2, help="The most rows to study.")] = 200_000,
    plot: Plot = None,
    as_json: options.Json = False,
) -> None:
    """Say how well the stored vectors index, from how evenly they use their features."""
    from hei_store import analysis

    with existing(store, name) as collection:
        diagnosis = analysis.diagnose(collection, sample=sample)
    output.conclude(as_json, asdict(diagnosis), diagnosis)
    if plot is not None:
        analysis.plot_diversity(diagnosis, plot)

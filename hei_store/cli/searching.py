"""`hei search`."""

import atexit
import gc
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from threading import Thread
from typing import Annotated, Any, Literal

from typer import Argument, Option

from hei_store.cli import options, output
from hei_store.cli.choosing import REMEMBERED, ModelChoice
from hei_store.cli.opening import existing, model_in
from hei_store.embedding.local import LocalModel
from hei_store.model.checks import MAX_RECORD_CHARACTERS, Array, checked_text
from hei_store.model.errors import InputError, NotFoundError
from hei_store.model.records import Hit


def search(
    question: Annotated[str, Argument(help="What to look for.")],
    store: options.Store = options.STORE,
    name: options.Name = None,
    k: options.Count = 4,
    mode: Annotated[
        Literal["dense", "keyword", "hybrid"],
        Option(help="By meaning, by words (which needs no model), or by both."),
    ] = "dense",
    filter: options.Filter = None,
    recall: options.Recall = None,
    per_source: Annotated[
        bool, Option("--per-source", help="Give only the best passage of each source.")
    ] = False,
    window: Annotated[int, Option(min=0, help="Show this many chunks on each side.")] = 0,
    rerank: Annotated[
        bool, Option("--rerank", help="Order the best candidates with a cross-encoder.")
    ] = False,
    explain: Annotated[
        bool, Option("--explain", help="Show the plan, and the rows at each stage.")
    ] = False,
    choice: ModelChoice = REMEMBERED,
    as_json: options.Json = False,
) -> None:
    """Find the passages that best answer a question."""
    if not checked_text("The question", question, MAX_RECORD_CHARACTERS).strip():
        raise InputError("The question is empty.")
    atexit.register(_skip_the_last_collection)
    spec, vector = options.parsed_filter(filter), None
    with ExitStack() as stack:
        if mode != "keyword":
            chosen = model_in(store, name, choice)
            ready = stack.enter_context(_embedding(chosen, question))
        collection = stack.enter_context(existing(store, name))
        plan: dict[str, Any] = {"plan": "keyword", "matching": collection.count(spec)}
        if mode != "keyword":
            try:
                with output.err.status("Loading the model, which downloads on first use"):
                    if dimension := collection.info().dimension:  # loads the kernels meanwhile
                        collection.search([1.0] * dimension, 1)
                    vector = ready()
                    collection.use_model(chosen.embedder)
            except NotFoundError as error:
                advice = "(--model names another, and --mode keyword needs none.)"
                raise NotFoundError(f"{error} {advice}") from error
            if explain:
                plan = asdict(collection.explain(vector, k, spec, recall))
        hits = collection.search(
            vector,
            k,
            spec,
            recall,
            text=question,
            mode=mode,
            group_by="$source" if per_source else None,
            window=window,
            rerank=choice.reranker() if rerank else None,
        )
    if as_json:
        output.show_json(
            {"hits": list(map(_fields, hits))} | ({"explain": plan} if explain else {})
        )
        return
    for rank, hit in enumerate(hits, 1):
        heading = output.plain(f"{rank}. {_place(hit)}", "bold cyan")
        output.out.print(heading, output.plain(f" score {hit.score:.3f}", "dim"), soft_wrap=True)
        output.show_passage(hit.passage)
    if not hits:
        output.say("No passages match.")
    if explain:
        output.show_table([key.capitalize() for key in plan], [list(plan.values())])


@contextmanager
def _embedding(model: LocalModel, question: str) -> Iterator[Callable[[], Array]]:
    """Load and run the model while the engine is imported. Gives what waits for the vector."""
    vector = Future[Array]()

    def embed() -> None:
        try:
            _ = model.transformer, model.embedder.fingerprint
            vector.set_result(model.embed_query(question))
        except Exception as error:
            vector.set_exception(error)

    thread = Thread(target=embed, daemon=True)  # so that Ctrl-C need not wait for a download
    thread.start()
    try:
        yield vector.result
    except Exception:
        thread.join()  # a library that is still at work can crash a process as it exits
        raise


def _skip_the_last_collection() -> None:
    """Collecting Numba's objects at exit takes a tenth of a search. PyTorch would report a leak."""
    if "torch" not in sys.modules:
        gc.freeze()


def _fields(hit: Hit) -> dict[str, Any]:
    found = {"id": hit.id, "score": hit.score, "source": hit.source}
    return found | {"text": hit.passage, "metadata": hit.metadata}


def _place(hit: Hit) -> str:
    place = hit.id if hit.source is None else output.short(hit.source)
    if "page" in hit.metadata:
        return f"{place}, page {hit.metadata['page']}"
    return f"{place}:{hit.metadata['line']}" if "line" in hit.metadata else place

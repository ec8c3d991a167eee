"""`hei export`, `import` and `reembed`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from hei_store.cli import options, output
from hei_store.cli.choosing import REMEMBERED, ModelChoice
from hei_store.cli.opening import existing, remember_prompts
from hei_store.model.errors import InputError


def export(
    file: Annotated[Path, Argument(help="The new file: NAME.parquet or NAME.jsonl.")],
    store: options.Store = options.STORE,
    name: options.Name = None,
    as_json: options.Json = False,
) -> None:
    """Write a whole collection to Parquet or JSON Lines."""
    from hei_store.transfer import export_file

    with existing(store, name) as collection, output.bar("Exporting") as on_progress:
        count = export_file(collection, file, on_progress=on_progress)
    output.conclude(as_json, {"file": file, "rows": count}, f"Wrote {count:,} rows to {file}.")


def import_(
    origin: Annotated[Path, Argument(help="A .parquet or .jsonl file, or a Chroma folder.")],
    store: options.Store = options.STORE,
    name: Annotated[
        str | None,
        Option("--collection", "-c", help="The collection to add to. By default its old name."),
    ] = None,
    only: Annotated[
        str | None, Option("--from", help="Import just this one of Chroma's collections.")
    ] = None,
    metric: Annotated[
        Literal["cosine", "dot", "euclidean"] | None,
        Option(help="By default the metric that the vectors had, or else cosine."),
    ] = None,
    choice: ModelChoice = REMEMBERED,
    as_json: options.Json = False,
) -> None:
    """Add the rows of an export or a Chroma folder, with the vectors that they already have."""
    from hei_store.transfer import import_chroma, import_file

    if only is not None and not origin.is_dir():
        raise InputError(f"--from applies to a Chroma folder, and {origin} is not a folder.")
    if choice.model is None and (choice.int8 or choice.revision):
        raise InputError("--int8 and --revision describe the model that --model names.")
    chosen = choice.embedding() if choice.model is not None else None
    embedder = chosen.embedder if chosen else None
    with output.bar("Importing") as tell:
        if origin.is_dir():
            reports = import_chroma(
                origin, store, name, only=only, metric=metric, embedder=embedder, on_progress=tell
            )
        else:
            reports = [
                import_file(origin, store, name, metric=metric, embedder=embedder, on_progress=tell)
            ]
    if chosen:
        for report in reports:
            with existing(store, report.collection) as collection:
                remember_prompts(collection, chosen)
    message = "\n".join(map(str, reports)) or f"{origin} has no collections."
    output.conclude(as_json, {"imported": list(map(asdict, reports))}, message)


def reembed(
    store: options.Store = options.STORE,
    name: options.Name = None,
    choice: ModelChoice = REMEMBERED,
    as_json: options.Json = False,
) -> None:
    """Move a collection to another model. It stays searchable meanwhile; run again to resume."""
    from hei_store import transfer

    if choice.model is None:
        raise InputError("Name the new model with --model.")
    chosen = choice.embedding()
    with existing(store, name) as old:
        name = old.name
    with output.bar("Embedding") as on_progress:
        report = transfer.reembed(store, chosen.embedder, name, on_progress=on_progress)
    with existing(store, name) as collection:
        remember_prompts(collection, chosen)
    output.conclude(as_json, asdict(report), report)

"""`hei index` and `hei forget`."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from hei_store.cli import options, output
from hei_store.cli.choosing import REMEMBERED, ModelChoice
from hei_store.cli.opening import existing, model_for, remember_prompts
from hei_store.model.errors import NotFoundError

if TYPE_CHECKING:
    from hei_store.ingest import SyncReport


def index(
    folder: Annotated[Path, Argument(help="Documents, tables, notebooks and source code.")],
    store: options.Store = options.STORE,
    name: Annotated[str, Option("--collection", "-c", help="The collection.")] = "default",
    exclude: Annotated[
        list[str] | None, Option(help="Leave out names or paths like this, as 'drafts/*'.")
    ] = None,
    chunk_tokens: Annotated[
        int | None, Option(help="The longest chunk. By default the model's limit, up to 512.")
    ] = None,
    encoding: Annotated[
        str | None, Option(help="For text that is not Unicode, such as windows-1252.")
    ] = None,
    ignore: Annotated[
        bool | None,
        Option(help="Leave out what .gitignore lists, and junk and secrets. On by default."),
    ] = None,
    reset: Annotated[
        bool, Option("--reset", help="Drop the four options above, which a folder remembers.")
    ] = False,
    language: Annotated[
        str | None, Option(help="A new collection's, for keyword search. By default english.")
    ] = None,
    dry_run: options.DryRun = False,
    choice: ModelChoice = REMEMBERED,
    as_json: options.Json = False,
) -> None:
    """Make the store match a folder. Run it again after any change: only new text is embedded."""
    from hei_store.collection import Collection
    from hei_store.ingest.folder import existing_folder, sync_folder
    from hei_store.ingest.readers.decoding import check_encoding
    from hei_store.ingest.splitting import Splitter

    existing_folder(folder)
    check_encoding(encoding)
    with ExitStack() as stack:
        on_progress = stack.enter_context(output.bar("Indexing files"))
        try:
            collection = stack.enter_context(
                Collection(store, name, language=language, create=False)
            )
        except NotFoundError:
            # In memory, until the checks pass.
            collection = stack.enter_context(Collection(language=language))
        chosen = model_for(collection, choice)
        if collection.path is None and not dry_run:
            Splitter(chosen, chunk_tokens).check()  # so that a mistake leaves no empty store
            collection = stack.enter_context(Collection(store, name, language=language))
        if choice.query_prompt is not None or choice.passage_prompt is not None:
            collection.use_model(chosen.embedder)
            if not dry_run:  # saved first, so that a rerun need not repeat them
                remember_prompts(collection, chosen)
        report = sync_folder(
            collection,
            folder,
            chosen,
            exclude=exclude or (),
            chunk_tokens=chunk_tokens,
            encoding=encoding,
            ignore=ignore,
            reset=reset,
            dry_run=dry_run,
            on_progress=on_progress,
        )
    _show(report, dry_run, as_json)


def forget(
    folder: Annotated[Path, Argument(help="A folder that was indexed. It need not still exist.")],
    store: options.Store = options.STORE,
    name: options.Name = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Remove from the store all that came from a folder. The folder itself is not touched."""
    from hei_store.ingest import forget_folder

    with existing(store, name) as collection:
        report = forget_folder(collection, folder, dry_run=dry_run)
    _show(report, dry_run, as_json)


def _show(report: SyncReport, dry_run: bool, as_json: bool) -> None:
    for source, reason in report.failed.items():
        output.warn("Cannot read", f"{output.short(source)}: {reason}")
    for source, warning in report.warnings.items():
        output.warn("Warning", f"{output.short(source)}: {warning}")
    if as_json:
        output.show_json(asdict(report) | {"dry_run": dry_run})
    else:
        if dry_run:
            changes = {"add": report.added, "update": report.updated, "remove": report.removed}
            for verb, sources in changes.items():
                for source in sources:
                    output.say(output.plain(f"Would {verb} {output.short(source)}"))
        output.say(f"{report}{' This was a dry run.' if dry_run else ''}")
        if report.excluding:
            output.say(f"Excluded: {', '.join(report.excluding)}")
        if report.ignored:
            some = ", ".join(map(output.short, report.ignored[:3]))
            more = f" and {len(report.ignored) - 3:,} more" * (len(report.ignored) > 3)
            output.say(output.plain(f"Ignored: {some}{more}. --no-ignore takes them."))
        if report.skipped:
            kinds = Counter(Path(source).suffix.lower() or "other" for source in report.skipped)
            common = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(5))
            output.say(f"Skipped, as no reader takes them: {common}{', ...' * (len(kinds) > 5)}")
    if report.failed:
        raise Exit(1)

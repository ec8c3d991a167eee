"""`hei info`, `check`, `compact` and `backup`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from hei_store.cli import options, output
from hei_store.cli.opening import existing
from hei_store.storage.overview import list_collections

Each = Annotated[str | None, Option("--collection", "-c", help="Only this collection.")]


def _size(store: Path) -> int:
    path = store.expanduser().resolve()
    return sum(file.stat().st_size for file in (path, Path(f"{path}-wal")) if file.exists())


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _names(store: Path, name: str | None) -> list[str]:
    return (
        [found.name for found in list_collections(store, hidden=True)] if name is None else [name]
    )


def info(store: options.Store = options.STORE, as_json: options.Json = False) -> None:
    """List the store's collections, with their sizes and models."""
    found, size = list_collections(store), _size(store)
    if as_json:
        output.show_json({"store": store, "bytes": size, "collections": list(map(asdict, found))})
        return
    output.say(f"{store}: {_megabytes(size)}")
    output.show_table(
        ["Collection", "Rows", "Dimensions", "Metric", "Model"],
        [(c.name, c.count, c.dimension, c.config.metric, c.model) for c in found],
    )


def check(
    store: options.Store = options.STORE,
    name: Each = None,
    repair: Annotated[
        bool, Option("--repair", help="Rebuild a damaged index from the records.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Verify the file, the records and the index. Exits with 1 if a problem remains."""
    results, lines, is_sound = {}, [], True
    for each in _names(store, name):
        with existing(store, each) as collection:
            report = collection.check(repair)
        results[each] = {"ok": report.ok} | asdict(report)
        lines += [f"{each}: repaired: {fault}" for fault in report.repaired]
        lines += [f"{each}: {fault}" for fault in report.problems or ["sound"]]
        is_sound &= report.ok
    if not is_sound and not repair:
        lines.append("hei check --repair rebuilds a damaged index. Records need a backup.")
    output.conclude(as_json, {"ok": is_sound, "collections": results}, "\n".join(lines))
    if not is_sound:
        raise Exit(1)


def compact(
    store: options.Store = options.STORE, name: Each = None, as_json: options.Json = False
) -> None:
    """Rebuild the index and shrink the file, leaving no trace of deleted text in it."""
    names, before = _names(store, name), _size(store)
    for each in names:
        with existing(store, each) as collection:
            collection.compact()
    after = _size(store)
    message = f"Compacted {store} from {_megabytes(before)} to {_megabytes(after)}."
    output.conclude(as_json, {"bytes_before": before, "bytes_after": after}, message)


def backup(
    target: Annotated[Path, Argument(help="The new file.")],
    store: options.Store = options.STORE,
    as_json: options.Json = False,
) -> None:
    """Copy the whole store as of one moment. Writers need not stop."""
    with existing(store, next(iter(_names(store, None)), None)) as collection:
        collection.backup(target)
    size = _size(target)
    message = f"Copied {store} to {target} ({_megabytes(size)})."
    output.conclude(as_json, {"backup": target, "bytes": size}, message)

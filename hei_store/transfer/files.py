"""Exporting a collection to a file, and importing one. The file's suffix names its format."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from hei_store.collection import Collection
from hei_store.embedding.embedder import Embedder
from hei_store.model.config import Metric
from hei_store.model.errors import InputError, NotFoundError, StorageError
from hei_store.model.records import Record
from hei_store.runtime.progress import OnProgress
from hei_store.runtime.staging import staged
from hei_store.transfer import rows
from hei_store.transfer.loading import PAGE, ImportReport, Manifest, PathLike, load

_FORMATS = {".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def _format_of(file: Path) -> ModuleType:
    if file.suffix.lower() not in _FORMATS:
        raise InputError(
            f"The name {file.name} must end in .parquet or .jsonl, to give its format."
        )
    return import_module(f"hei_store.transfer.{_FORMATS[file.suffix.lower()]}")


def export_file(
    collection: Collection, file: PathLike, *, on_progress: OnProgress | None = None
) -> int:
    """Write the records, settings, model and bookkeeping, as of one commit. Return the row count.

    The file appears only once it is whole, and one that exists is an `InputError`.
    """
    target = Path(file).expanduser()
    format = _format_of(target)

    def check_is_new() -> None:
        if target.exists():
            raise InputError(f"{os.fspath(file)} already exists. Export to a new path.")

    def write(partial: Path) -> int:
        header = rows.header_of(collection)
        count: int = header["count"]

        def each_row() -> Iterator[dict[str, Any]]:
            for done, record in enumerate(collection.records()):
                if on_progress and not done % PAGE:
                    on_progress(done, count)
                yield rows.row_of(record)

        format.write(partial, header, each_row())
        return count

    check_is_new()
    try:
        with staged(target) as partial:
            count = collection.at_one_commit(lambda: write(partial))
            with partial.open("r+b") as written:
                os.fsync(written.fileno())
            check_is_new()
    except OSError as error:
        raise StorageError(f"Cannot write {os.fspath(file)}: {error.strerror or error}.") from error
    return count


def import_file(
    file: PathLike,
    path: PathLike,
    name: str | None = None,
    *,
    metric: Metric | None = None,
    embedder: Embedder | None = None,
    on_progress: OnProgress | None = None,
) -> ImportReport:
    """Add a file's records to the store at `path`, replacing any with the same ids.

    The collection keeps its exported name unless given another. A file from another tool needs an
    `id` and a `vector` for each row. The whole file is checked first, so an `InputError` means that
    nothing changed. An `embedder` is tried on the first texts, and recorded if it made the vectors.
    """
    origin = Path(file).expanduser()
    if not origin.is_file():
        raise NotFoundError(f"There is no file {os.fspath(file)}.")
    format = _format_of(origin)

    def read() -> Iterator[Record]:
        for number, row in format.read_rows(origin):
            with _naming(f"{format.UNIT.capitalize()} {number:,}"):
                record = rows.record_of(row, is_ours=header is not None)
            yield record

    with _naming(os.fspath(file)):
        header = format.read_header(origin)
        if header is None and next(read(), None) is None:
            raise InputError("It holds no records.")
        manifest = Manifest() if header is None else rows.manifest_of(header)
        return load(manifest, read, path, name, metric, embedder, on_progress)


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from error

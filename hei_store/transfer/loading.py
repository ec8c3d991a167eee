"""Writing records from elsewhere into a collection: what every import ends in."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import batched

from hei_store.collection import Collection
from hei_store.embedding.embedder import Embedder, Fingerprint
from hei_store.embedding.passages import check_made_by
from hei_store.model.batches import check_records
from hei_store.model.checks import Array, as_query, rounded
from hei_store.model.config import HEIConfig, Metric
from hei_store.model.entries import Entry
from hei_store.model.errors import InputError
from hei_store.model.records import Record
from hei_store.runtime.progress import OnProgress

type PathLike = str | os.PathLike[str]
type Read = Callable[[], Iterable[Record]]  # starts from the first record at each call
PAGE = 2000  # records in memory at once


@dataclass
class Manifest:
    """All that a collection holds besides its records, as far as it is known."""

    name: str = "default"
    count: int | None = None
    config: HEIConfig | None = None
    model: Fingerprint | None = None
    entries: dict[str, list[Entry]] = field(default_factory=dict)  # by namespace
    queries: Array | None = None  # those given to `calibrate`


@dataclass(frozen=True)
class ImportReport:
    collection: str
    rows: int
    replaced: int  # rows that had the same ids

    def __str__(self) -> str:
        replaced = f", replacing {self.replaced:,} with the same ids" if self.replaced else ""
        return f"Imported {self.rows:,} rows into {self.collection!r}{replaced}."


def load(
    manifest: Manifest,
    read: Read,
    path: PathLike,
    name: str | None,
    metric: Metric | None,
    embedder: Embedder | None,
    on_progress: OnProgress | None,
) -> ImportReport:
    """Check every record, then `read` them again and write them. Bad input changes nothing."""
    config = manifest.config
    if metric is not None:
        config = replace(config or HEIConfig(), metric=metric)
    count = _checked_count(read(), config or HEIConfig())
    if manifest.count not in (None, count):
        raise InputError(
            f"There are {count:,} records where {manifest.count:,} were exported, so the file may"
            ' be cut short. If you changed it on purpose, delete the "count" from its header.'
        )
    if embedder is not None:
        check_made_by(embedder, read())
    elif manifest.model is not None:
        embedder = Embedder.known_by(manifest.model)
    name = manifest.name if name is None else name
    done = replaced = 0
    with Collection(path, name, config=config, embedder=embedder) as collection, collection.bulk():
        for page in batched(read(), PAGE, strict=False):
            replaced += len(collection.get([record.id for record in page]))
            collection.put(page)
            done += len(page)
            if on_progress:
                on_progress(done, count)
        for namespace, entries in manifest.entries.items():
            collection.entries(namespace).put(entries)
        if count and manifest.queries is not None and collection.calibration_queries() is None:
            collection.calibrate(manifest.queries)
    return ImportReport(name, count, replaced)


def _checked_count(records: Iterable[Record], config: HEIConfig) -> int:
    ids, dimension = set[str](), None
    for record in records:
        try:
            check_records([record])
            if record.id in ids:
                raise InputError("An earlier record has the same id.")
            vector = as_query(record.vector, config.metric, dimension)
            size = rounded(vector[None], config.precision).size
            if dimension is None:
                config.check_fits(dimension := size, 1)
        except InputError as error:
            fault = str(error).removeprefix("Row 0: ")
            fault = fault.replace("The query", "Its vector").replace("Row 0 has", "Its vector has")
            raise InputError(f"Record {len(ids) + 1:,}, {record.id!r}: {fault}") from None
        ids.add(record.id)
    return len(ids)

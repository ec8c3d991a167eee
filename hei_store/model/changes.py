"""The changes that a collection hands to its backend, once their arguments are checked."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hei_store.model import batches, metadata
from hei_store.model.batches import Batch
from hei_store.model.checks import Array
from hei_store.model.entries import Edit
from hei_store.model.errors import InputError, NotFoundError
from hei_store.model.filters import Filter, canonical
from hei_store.model.rows import Row


class Write(NamedTuple):
    """Delete the `replacing` sources, or only an `owner`'s rows of them, then upsert the batch."""

    batch: Batch  # of distinct ids
    matrix: Array
    replacing: Sequence[str] = ()
    owner: str | None = None
    model: str | None = None  # the fingerprint to record, if the collection has none
    entries: Edit | None = None  # committed with the rows


class Deletion(NamedTuple):
    """Delete the records that meet every condition that is not None."""

    ids: list[str] | None
    sources: list[str] | None = None
    filter: Filter | None = None


class Update(NamedTuple):
    """Change the metadata of stored records."""

    batch: Batch  # of ids and metadata alone; an id may repeat
    merge: bool
    source_key: tuple[str, ...]  # the keys that name a chunk's document, which must not change

    def among(self, ids: Mapping[str, object] | set[str]) -> Update:
        rows = [row for row, key in enumerate(self.batch.ids) if key in ids]
        return self._replace(batch=self.batch.part(rows))

    def check_all_among(self, ids: Mapping[str, object] | set[str]) -> None:
        for key in self.batch.ids:
            if key not in ids:
                raise NotFoundError(f"There is no record {key!r} to update.")

    def applied_to(self, stored: Mapping[str, Row]) -> list[tuple[Row, str]]:
        """Each of the rows, which must be exactly the batch's, with its new metadata."""
        self.check_all_among(stored)
        latest: dict[str, dict[str, Any]] = {}
        for key, text in zip(self.batch.ids, self.batch.metadatas, strict=True):
            if key not in latest and (self.merge or self.source_key):
                latest[key] = metadata.loads(stored[key].metadata)
            old = latest.get(key, {})
            latest[key] = (old if self.merge else {}) | metadata.loads(text)
            if stored[key].source and stored[key].payload is None:
                self._check_stays(key, old, latest[key])
        rows = [stored[key] for key in latest]
        columns = list(Batch.of([row[1:-1] for row in rows]).columns)
        columns[batches.Fields._fields.index("metadata")] = list(latest.values())
        return list(zip(rows, batches.checked(*columns).metadatas, strict=True))

    def _check_stays(self, record: str, old: dict[str, Any], new: dict[str, Any]) -> None:
        """A chunk with another tenant in its metadata would still be in the old one's document."""
        for key in self.source_key:
            if _compared(old.get(key)) != _compared(new.get(key)):
                raise InputError(
                    f"{key!r} is in the collection's source_key, so it cannot be updated. To move"
                    f" {record!r} to another document, add it again under the same id."
                )


def _compared(value: Any) -> Any:
    value = canonical(value)
    return value if value == value else None

"""Records on their way into a file: checked, and held by column.

An object for each record would cost more than SQLite's own work, chiefly in garbage collection.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np

from hei_store.model import metadata
from hei_store.model.checks import MAX_RECORD_CHARACTERS, checked_text, in_order
from hei_store.model.errors import InputError
from hei_store.model.plain import mended, without_gaps
from hei_store.model.records import Record


class Fields(NamedTuple):
    """A record without its vector, as the file holds it."""

    id: str
    source: str | None
    position: int | None
    owner: str | None
    metadata: str
    text: str | None
    payload: str | None


@dataclass(slots=True)
class Batch:
    """Records without their vectors, a column for each of `Fields`, as the checks below give."""

    ids: Sequence[str]
    sources: Sequence[str | None]
    positions: Sequence[int | None]
    owners: Sequence[str | None]
    metadatas: Sequence[str]
    texts: Sequence[str | None]
    payloads: Sequence[str | None]

    @classmethod
    def of(cls, rows: Sequence[Sequence[Any]]) -> Self:
        """From rows in the order of `Fields` that are already checked, as stored ones are."""
        return cls(*([row[n] for row in rows] for n in range(len(Fields._fields))))

    @property
    def columns(self) -> tuple[Sequence[Any], ...]:
        return _COLUMNS(self)

    @property
    def longest(self) -> int:
        """The most characters in a text, metadata or payload."""
        values = chain(self.metadatas, self.texts, self.payloads)
        return max(map(len, filter(None, values)), default=0)

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Fields]:
        return map(Fields, *self.columns, strict=True)

    def part(self, rows: Sequence[int]) -> Batch:
        return Batch(*([column[row] for row in rows] for column in self.columns))


_COLUMNS = attrgetter(*Batch.__dataclass_fields__)


def checked(*columns: Sequence[Any]) -> Batch:
    """Check a column for each of `Fields`, with metadata as dicts. An error names the row."""
    row, plain, positions, texts = 0, [], [], []
    try:
        for key, source, position, owner, values, text, payload in zip(*columns, strict=True):
            checked_text("The id", key)
            if source is not None:
                checked_text("The source", source)
            if owner is not None:
                checked_text("The owner", owner)
            if text is not None:
                text = _checked_passage(text)
            texts.append(text)
            if payload is not None:
                checked_text("The payload", payload, MAX_RECORD_CHARACTERS)
            positions.append(None if position is None else _checked_position(position))
            plain.append(metadata.as_json(values))
            row += 1
    except InputError as error:
        raise InputError(f"Row {row}: {error}") from None
    ids, sources, _, owners, _, _, payloads = columns
    encoded = metadata.encode_all(plain)
    for row, (values, text, payload) in enumerate(zip(encoded, texts, payloads, strict=True)):
        if (size := len(values) + len(text or "") + len(payload or "")) > MAX_RECORD_CHARACTERS:
            raise InputError(
                f"Row {row}: The text, metadata and payload have {size:,} characters together;"
                f" the limit is {MAX_RECORD_CHARACTERS:,}."
            )
    return Batch(ids, sources, positions, owners, encoded, texts, payloads)


def _checked_passage(text: object) -> str:
    """Its length is checked with the rest of its record's."""
    return mended(text) if isinstance(text, str) else checked_text("The text", text)


def _checked_position(position: object) -> int:
    if isinstance(position, int | np.integer) and abs(int(position)) < 2**62:
        return int(position)
    raise InputError(f"The position must be a whole number, not {position!r}.")


def check_records(records: Sequence[Record]) -> Batch:
    """Check everything but the vectors, so that a fault shows before an embedder is paid."""
    for record in records:
        if not isinstance(record, Record):
            raise InputError(f"Each record must be a Record, not {type(record).__name__}.")
    return checked(*(without_gaps(list(map(field, records))) for field in _RECORD_FIELDS))


_RECORD_FIELDS = tuple(map(attrgetter, Fields._fields))


def check_columns(
    ids: Iterable[str],
    texts: Iterable[str | None] | None,
    metadatas: Iterable[Mapping[str, Any] | None] | None,
    sources: Iterable[str | None] | None,
) -> Batch:
    """`check_records` for records given as parallel lists."""
    keys = in_order("ids", ids)
    blank = [None] * len(keys)

    def column(name: str, values: Iterable[Any] | None) -> list[Any]:
        items = blank if values is None else in_order(name, values)
        if len(items) != len(keys):
            raise InputError(f"There are {len(keys)} ids but {len(items)} {name}.")
        return items

    origins, values = column("sources", sources), column("metadatas", metadatas)
    return checked(keys, origins, blank, blank, values, column("texts", texts), blank)

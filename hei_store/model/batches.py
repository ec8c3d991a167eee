"""Records on their way into a file: checked, and held by column.

An object for each record would cost more than SQLite's own work, chiefly in garbage collection.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np

from hei_store.model import metadata
from hei_store.model.checks import (
    MAX_NAME_CHARACTERS,
    MAX_RECORD_CHARACTERS,
    checked_text,
    in_order,
)
from hei_store.model.errors import InputError
from hei_store.model.plain import mended, without_gaps
from hei_store.model.records import Record

_FEW = 16  # rows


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


def checked(*columns: Any) -> Batch:
    """Check a column for each of `Fields`, with metadata as dicts. An error names the row."""
    ids, sources, positions, owners, metadatas, texts, payloads = columns
    plain: list[Any] = []
    try:
        if len(ids) > _FEW and _need_no_loop(ids, sources, positions, owners, texts, payloads):
            plain += map(metadata.as_json, metadatas)
        else:
            positions, texts = [], []
            for key, source, at, owner, values, text, payload in zip(*columns, strict=True):
                checked_text("The id", key)
                if source is not None:
                    checked_text("The source", source)
                if owner is not None:
                    checked_text("The owner", owner)
                texts.append(None if text is None else _checked_passage(text))
                if payload is not None:
                    checked_text("The payload", payload, MAX_RECORD_CHARACTERS)
                positions.append(None if at is None else _checked_position(at))
                plain.append(metadata.as_json(values))
    except InputError as error:
        raise InputError(f"Row {len(plain)}: {error}") from None
    batch = Batch(ids, sources, positions, owners, metadata.encode_all(plain), texts, payloads)
    for row, fields in enumerate(batch if 3 * batch.longest > MAX_RECORD_CHARACTERS else ()):
        if (size := sum(len(part or "") for part in fields[-3:])) > MAX_RECORD_CHARACTERS:
            raise InputError(
                f"Row {row}: The text, metadata and payload have {size:,} characters together;"
                f" the limit is {MAX_RECORD_CHARACTERS:,}."
            )
    return batch


def _need_no_loop(*columns: Sequence[Any]) -> bool:
    """Whether all but the metadata is plainly sound, which is quicker to see a column at a time."""
    ids, sources, positions, owners, *passages = columns
    if set(map(type, chain(*columns))) - {str, type(None)} or None in ids:
        return False
    names = list(filter(None, chain(ids, sources, owners)))
    foreign = filterfalse(str.isascii, filter(None, chain(names, *passages)))
    return (
        positions.count(None) == len(ids)
        and max(map(len, names), default=0) <= MAX_NAME_CHARACTERS
        and all(mended(text) is text for text in foreign)
    )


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

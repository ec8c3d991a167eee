"""What a collection holds and returns, and the checks on what goes in."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hei_store import metadata
from hei_store.core.arrays import Array
from hei_store.errors import InputError

T = TypeVar("T")
MAX_RECORD_CHARACTERS = 2**26  # text, metadata and payload together
MAX_NAME_CHARACTERS = 4096  # an id, a source or a collection's name


@dataclass(slots=True)
class Record:
    """One stored chunk."""

    id: str
    vector: Array = field(compare=False, repr=False)
    text: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    source: str | None = None  # the document that it came from
    position: int | None = None  # its order in that document; if None, its old place or the end
    payload: str | None = field(default=None, repr=False)  # an adapter's own data; never searched
    owner: str | None = field(default=None, repr=False)  # the sync that may remove it


@dataclass(slots=True)
class Hit(Record):
    """A record that a search found. A higher score is better."""

    score: float = 0.0
    window: tuple[Record, ...] = field(default=(), repr=False)  # itself and its neighbours

    @property
    def passage(self) -> str:
        """The text of the window in reading order, or the hit's own if none was asked for."""
        return "\n".join(record.text or "" for record in self.window or (self,))


class Fields(NamedTuple):
    """A record without its vector, checked and as the file holds it."""

    id: str
    source: str | None
    position: int | None
    owner: str | None
    metadata: str
    text: str | None
    payload: str | None


_FIELDS = attrgetter(*Fields._fields)


def checked_text(what: str, value: object, limit: int = MAX_NAME_CHARACTERS) -> str:
    """Return `value` if it is text that SQLite can hold, or raise an `InputError`."""
    if not isinstance(value, str):
        raise InputError(f"{what} must be a string, not {type(value).__name__}.")
    if len(value) > limit:
        raise InputError(f"{what} has {len(value):,} characters; the limit is {limit:,}.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{what} is not valid Unicode: character {error.start} is a lone surrogate."
            ) from error
    return value


def listed(name: str, values: Iterable[T]) -> list[T]:
    """Return `values` as a list. One string is refused, as it would pass for its letters."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, not a single {type(values).__name__}.")
    return list(values)


def in_order(name: str, values: Iterable[T]) -> list[T]:
    """`listed` for values that pair up with vectors by position, which a set's would not."""
    if isinstance(values, set | frozenset):
        raise InputError(f"{name} must be a list in the order of the records, not a set.")
    return listed(name, values)


def names(name: str, values: Iterable[str]) -> list[str]:
    """Check a list of ids or sources."""
    return [checked_text(f"Each of {name}", value) for value in listed(name, values)]


def column(name: str, values: Iterable[T] | None, count: int) -> list[T | None]:
    """One value for each of `count` records."""
    if values is None:
        return [None] * count
    items: list[T | None] = in_order(name, values)
    if len(items) != count:
        raise InputError(f"There are {count} ids but {len(items)} {name}.")
    return items


def fields_of(rows: Iterable[tuple[Any, ...]]) -> list[Fields]:
    """Check tuples in the order of `Fields`, with metadata as a dict. Errors name the row."""
    checked = []
    for row, (key, source, position, owner, values, text, payload) in enumerate(rows):
        try:
            if position is not None and not (
                isinstance(position, int | np.integer) and abs(int(position)) < 2**62
            ):
                raise InputError(f"The position must be a whole number, not {position!r}.")
            encoded = metadata.dumps(values)
            room = MAX_RECORD_CHARACTERS - len(encoded)
            if room < 0:
                raise InputError(f"The metadata is over {MAX_RECORD_CHARACTERS:,} characters.")
            text = None if text is None else checked_text("The text", text, room)
            room -= len(text or "")
            checked.append(
                Fields(
                    checked_text("The id", key),
                    None if source is None else checked_text("The source", source),
                    None if position is None else int(position),
                    None if owner is None else checked_text("The owner", owner),
                    encoded,
                    text,
                    None if payload is None else checked_text("The payload", payload, room),
                )
            )
        except InputError as error:
            raise InputError(f"Row {row}: {error}") from None
    return checked


def check_records(records: Iterable[Record]) -> list[Fields]:
    """Check everything but the vectors, so that a fault shows before an embedder is paid."""
    return fields_of(map(_unchecked_fields, records))


def _unchecked_fields(record: Record) -> tuple[Any, ...]:
    if not isinstance(record, Record):
        raise InputError(f"Each record must be a Record, not {type(record).__name__}.")
    return _FIELDS(record)


def check_columns(
    ids: Iterable[str],
    texts: Iterable[str | None] | None,
    metadatas: Iterable[Mapping[str, Any] | None] | None,
    sources: Iterable[str | None] | None,
) -> list[Fields]:
    """`check_records` for records given as parallel lists."""
    keys = in_order("ids", ids)
    given = {"sources": sources, "metadatas": metadatas, "texts": texts}
    columns = (column(name, values, len(keys)) for name, values in given.items())
    return fields_of(
        (key, source, None, None, values, text, None)
        for key, source, values, text in zip(keys, *columns, strict=True)
    )

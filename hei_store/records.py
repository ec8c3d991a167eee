"""What a collection holds and returns, and the checks on what goes in."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hei_store.core.arrays import Array
from hei_store.errors import InputError
from hei_store.plain import without_gaps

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


def listed[T](name: str, values: Iterable[T]) -> list[T]:
    """Return `values` as a list, with None for pandas' gaps.

    One string is refused, as it would pass for its letters, and a table for its columns' names.
    """
    if type(values) not in (list, tuple):
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise InputError(f"{name} must be a list, not a single {type(values).__name__}.")
        if hasattr(type(values), "columns"):
            raise InputError(
                f"{name} must be a list, not a whole table. Pass one column, or for metadata"
                ' its rows, as from frame.to_dict("records").'
            )
    return without_gaps(list(values))


def in_order[T](name: str, values: Iterable[T]) -> list[T]:
    """`listed` for values that pair up with vectors by position, which a set's would not."""
    if isinstance(values, (set, frozenset)):
        raise InputError(f"{name} must be a list in the order of the records, not a set.")
    return listed(name, values)


def names(name: str, values: Iterable[str]) -> list[str]:
    """Check a list of ids or sources."""
    return [checked_text(f"Each of {name}", value) for value in listed(name, values)]

"""The filter columns of a range of rows: choosing, building, merging and storing them."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hei_store.core.arrays import zeros
from hei_store.core.bitmaps import bitmap_of
from hei_store.core.postings import PADDING, Postings
from hei_store.index.filtering.column import Column
from hei_store.index.filtering.keys import Kind, hashes_of
from hei_store.model import metadata, owners
from hei_store.model.checks import Array
from hei_store.model.filters import MISSING, Attribute, Field, value_at
from hei_store.model.rows import Page
from hei_store.storage import blobs
from hei_store.storage.blobs import Paged, Place
from hei_store.storage.database import Database
from hei_store.storage.rows import Heading

MOST_FIELDS = 64  # of metadata, the commonest first
LONGEST_LIST = 64  # items; a field with a longer list, or with nested ones, gets no column
HEADINGS: tuple[Heading, ...] = "source", "owner", "metadata", "text"  # what they are built from
_ATTRIBUTES = Attribute.SOURCE, Attribute.OWNER, Attribute.TEXT
_NO_COLUMN = -1


def heading_of(field: Field) -> Heading:
    """The column of the records that holds a field."""
    return "metadata" if isinstance(field, tuple) else field.value[1:]  # type: ignore[return-value]


def values_in(page: Page, field: Field) -> list[Any]:
    """Each row's value, or `MISSING`."""
    if isinstance(field, tuple):
        return _values_at(metadata.loads_all(page.metadata), field)
    values = getattr(page, heading_of(field))
    if field is Attribute.OWNER:
        return [(owner and owners.first(owner)) or MISSING for owner in values]
    return [MISSING if value is None else value for value in values]


def _values_at(metadatas: Sequence[dict[str, Any]], path: tuple[str, ...]) -> list[Any]:
    if len(path) == 1:
        (key,) = path
        return [values.get(key, MISSING) for values in metadatas]
    return [value_at(values, path) for values in metadatas]


def _name_of(field: Field, salt: bytes) -> int:
    """A hash, since metadata keys are users' text too."""
    spelled = ascii(field) if isinstance(field, tuple) else field.value
    return int(hashes_of([spelled], salt)[0]) >> 1


class Columns(NamedTuple):
    """A field that has no column here is read from the records when a filter first names it."""

    by_name: dict[int, Column | None]  # None if the field's values are too large for one
    complete: bool  # whether every field that occurs is listed

    def get(self, field: Field, salt: bytes) -> Column | None:
        if field is Attribute.ID or (isinstance(field, tuple) and "." in "".join(field)):
            return None
        return self._named(_name_of(field, salt))

    def _named(self, name: int) -> Column | None:
        return self.by_name.get(name, Column({}, 0) if self.complete else None)

    @classmethod
    def of(cls, page: Page, slots: Array, salt: bytes) -> Columns:
        by_name: dict[int, Column | None] = {
            _name_of(field, salt): Column.of(values_in(page, field), slots, salt)
            for field in _ATTRIBUTES
        }
        for count, (path, values) in enumerate(_fields(metadata.loads_all(page.metadata))):
            if count == MOST_FIELDS:
                return cls(by_name, complete=False)
            column = None if _are_large(values) else Column.of(values, slots, salt)
            by_name[_name_of(path, salt)] = column
        return cls(by_name, complete=True)

    @classmethod
    def merged(cls, parts: Sequence[Columns]) -> Columns:
        sizes = Counter[int]()
        for name, column in chain.from_iterable(part.by_name.items() for part in parts):
            sizes[name] += sum(len(of.slots) for of in column.lists.values()) if column else 0
        by_name: dict[int, Column | None] = {}
        for name, _ in sizes.most_common(MOST_FIELDS + len(_ATTRIBUTES)):
            columns = [column for part in parts if (column := part._named(name))]
            by_name[name] = Column.merged(columns) if len(columns) == len(parts) else None
        return cls(by_name, len(by_name) == len(sizes) and all(part.complete for part in parts))

    def without(self, slots: Array) -> Columns:
        kept = {name: column and column.without(slots) for name, column in self.by_name.items()}
        return Columns(kept, self.complete)

    def arrays(self, stop: int) -> dict[str, Array]:
        """The array `lists` has a row for each field and kind: its name, kind, keys and slots."""
        listed, arrays = [], {"complete": np.array([self.complete])}
        for name, column in self.by_name.items():
            if column is None:
                listed.append((name, _NO_COLUMN, 0, 0))
            elif not (column.lists or self.complete):
                listed.append((name, Kind.NULL, 0, 0))
            for kind in column.lists if column else ():
                lists = column.whole(kind)  # type: ignore[union-attr]
                arrays |= {f"{len(listed)} {part}": a for part, a in lists._asdict().items()}
                if _is_common(kind, len(lists.slots) - PADDING, stop):
                    arrays[f"{len(listed)} holders"] = bitmap_of(lists.slots[:-PADDING], stop)
                listed.append((name, kind, len(lists.keys), len(lists.slots) - PADDING))
        return arrays | {"lists": np.array(listed, np.int64)}

    @classmethod
    def read(cls, database: Database, place: Place) -> Columns:
        """Only the list of them. Their arrays are read as filters reach into them."""

        def paged(name: str, length: int, dtype: type, limit: int) -> Any:
            return Paged(database, place, name, zeros(length, dtype), limit)

        by_name: dict[int, Column | None] = {}
        listed = database.read(blobs.read, place, "lists", np.int64, (-1, 4)).tolist()
        for at, (name, kind, keys, slots) in enumerate(listed):
            column = by_name.setdefault(
                name, None if kind == _NO_COLUMN else Column({}, place.stop)
            )
            if column and keys:
                column.lists[Kind(kind)] = Postings(
                    paged(f"{at} keys", keys, np.uint64, 2**64),
                    paged(f"{at} offsets", keys + 1, np.uint32, slots + 1),
                    paged(f"{at} slots", slots + PADDING, np.uint32, place.stop),
                )
                if _is_common(kind, slots, place.stop):
                    words = -(-place.stop // 64)
                    column.holders[Kind(kind)] = paged(f"{at} holders", words, np.uint64, 2**64)
        return cls(by_name, bool(database.read(blobs.read, place, "complete", bool, (1,))[0]))


def _is_common(kind: int, slots: int, stop: int) -> bool:
    """Whether a kind also has a bitmap of its slots. A slot can be in several lists of items."""
    return kind < Kind.ITEM and 2 * slots > stop


def _fields(metadatas: list[dict[str, Any]]) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    """Every path that a filter could find a value at, with the values. Outer keys come first."""
    pending = deque([(tuple[str, ...](), metadatas)])
    while pending:
        prefix, dicts = pending.popleft()
        for key, _ in Counter(chain.from_iterable(dicts)).most_common():
            path, own = (*prefix, *key.split(".")), _values_at(dicts, (key,))
            if dict in map(type, own):
                pending.append((path, [value for value in own if type(value) is dict]))
            yield path, own if len(path) == 1 else _values_at(metadatas, path)


def _are_large(values: list[Any]) -> bool:
    if {dict, list, tuple}.isdisjoint(types := set(map(type, values))):
        return False
    lists = [value for value in values if type(value) in (list, tuple)]
    nested = not {dict, list, tuple}.isdisjoint(map(type, chain.from_iterable(lists)))
    return dict in types or nested or max(map(len, lists)) > LONGEST_LIST

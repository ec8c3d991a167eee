"""One field of some rows: for each kind of value, the slots that have each key."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain, compress, repeat, starmap
from operator import is_not
from typing import Any, NamedTuple

import numpy as np

from hei_store.core import postings
from hei_store.core.arrays import runs
from hei_store.core.bitmaps import bitmap_of_all, holds
from hei_store.core.postings import NO_POSTINGS, PADDING, Postings
from hei_store.index.filtering.keys import Kind, item_kind_of, keys_of, kind_of, nearest_float
from hei_store.model.checks import Array
from hei_store.model.filters import COMPARISONS, MISSING, Condition, canonical

type Reveal = Callable[[Array], list[Any]]  # reads the field's values in the records of slots
_CANONICAL = frozenset({str, int, float, bool, type(None)})
_REMEMBERED = 16  # conditions whose answers a column keeps
_KEYS_PER_PROBE = 2048  # reading this many keys in order costs as much as one binary search


class _Run(NamedTuple):
    """A range of lists."""

    lists: Postings
    first: int
    stop: int
    kind: Kind | None = None  # if the lists are all of that kind's

    def places(self) -> tuple[int, int]:
        return int(self.lists.offsets[self.first]), int(self.lists.offsets[self.stop])


class Column:
    """Its lists never change. They may be `Paged`, so they are only indexed and sliced."""

    def __init__(self, lists: dict[Kind, Postings], size: int) -> None:
        self.lists, self.size = lists, size  # every slot is under `size`
        self.holders: dict[Kind, Array] = {}  # a bitmap for each stored kind that most slots have
        self._answers: dict[Condition, Array] = {}
        self._in_order: dict[Kind, tuple[list[Any], Postings]] = {}
        self._values = defaultdict[Kind, dict[int, Any]](dict)  # those counted so far, by key
        self.revealed_at = 0  # the latest commit whose records `_in_order` was read from

    @classmethod
    def of(cls, values: Sequence[Any], slots: Array, salt: bytes) -> Column:
        """From each slot's value, or `MISSING`."""
        size, types = int(slots.max(initial=-1)) + 1, set(map(type, values))
        if type(MISSING) in types:
            present = list(map(is_not, values, repeat(MISSING)))
            values, slots = list(compress(values, present)), slots[np.array(present)]
        lists = {
            kind: Postings.of(keys_of(kind, of_kind, salt), holders)
            for kind, of_kind, holders in _by_kind(values, slots, types - {type(MISSING)})
        }
        return cls(lists, size)

    @classmethod
    def merged(cls, columns: Sequence[Column]) -> Column:
        kinds = sorted({kind for column in columns for kind in column.lists})
        lists = {kind: postings.merge(*(c.whole(kind) for c in columns)) for kind in kinds}
        return cls(lists, max((column.size for column in columns), default=0))

    def whole(self, kind: Kind) -> Postings:
        return Postings(*(array[:] for array in self.lists.get(kind, NO_POSTINGS)))

    def without(self, slots: Array) -> Column:
        if not len(slots):
            return self
        kept = np.ones(self.size, bool)
        kept[slots[slots < self.size]] = False
        lists = {kind: self.whole(kind).only(kept) for kind in self.lists}
        return Column({kind: of for kind, of in lists.items() if len(of.keys)}, self.size)

    def passing(self, condition: Condition, salt: bytes, usable: Array, reveal: Reveal) -> Array:
        """The bitmap of the slots whose values meet a condition. Dead ones may be among them.

        A test that keys cannot decide reads one `usable` slot's record for each distinct value.
        """
        if (answer := self._answers.pop(condition, None)) is None:
            answer = self._bitmap_of(self._passing(condition, salt, usable, reveal))
            if len(self._answers) >= _REMEMBERED:
                del self._answers[next(iter(self._answers))]
        self._answers[condition] = answer
        return answer

    def _bitmap_of(self, parts: Iterable[Array | _Run]) -> Array:
        """For a run that has most of a kind's slots, only the others are read."""
        slots, bitmaps = [], []
        for part in parts:
            if isinstance(part, _Run):
                (start, stop), every = part.places(), part.lists.slots
                if part.kind in self.holders and 2 * (stop - start) > len(every):
                    failing = bitmap_of_all([every[:start], every[stop:-PADDING]], self.size)
                    bitmaps.append(self.holders[part.kind][:] ^ failing)
                    continue
                part = every[start:stop]
            slots.append(part)
        return reduce(np.bitwise_or, bitmaps, bitmap_of_all(slots, self.size))

    def counts(self, salt: bytes, among: Array, reveal: Reveal) -> Iterator[tuple[Any, int]]:
        """Each value or list item but None, with how many of these slots have it.

        Keys are hashes, so a value is read from a record when it is first counted.
        """
        for kind in self.lists.keys() - {Kind.NULL, Kind.LIST}:
            lists, known = self.whole(kind), self._values[kind]
            counts = lists.holders(lists.offsets[:-1], lists.offsets[1:], among)
            present = np.flatnonzero(counts)
            keys = lists.keys[present].tolist()
            if new := [at for at, key in enumerate(keys) if key not in known]:
                values = reveal(lists.first_holders(present[new], among))
                if kind < Kind.ITEM:
                    known.update(zip(map(keys.__getitem__, new), values, strict=True))
                else:
                    items = list(chain.from_iterable(values))
                    item_keys = keys_of(kind, list(map(canonical, items)), salt).tolist()
                    known.update(zip(item_keys, items, strict=True))
            yield from zip(map(known.get, keys), counts[present].tolist(), strict=True)

    def _passing(
        self, condition: Condition, salt: bytes, usable: Array, reveal: Reveal
    ) -> Iterator[Array | _Run]:
        test, operand = condition.test, condition.operand
        if test == "exists":
            yield from (
                _Run(of, 0, len(of.keys), k) for k, of in self.lists.items() if k < Kind.ITEM
            )
        elif test == "in":
            yield from self._equal_to(operand, kind_of, salt)
        elif test == "any":  # a single value counts as a list of one
            single = (item for item in operand if item is not None and type(item) is not tuple)
            yield from self._equal_to(single, kind_of, salt)
            yield from self._equal_to(operand, item_kind_of, salt)
        elif test in COMPARISONS or test == "range":
            bounds = operand if test == "range" else [(test, operand)]
            yield from self._in_range(bounds, salt, usable, reveal)
        else:
            texts, lists = self._sorted(Kind.TEXT, usable, reveal)
            if test == "isubstring":
                texts, operand = list(map(str.casefold, texts)), operand.casefold()
            yield _gathered(lists, np.flatnonzero([operand in text for text in texts]))

    def _equal_to(
        self, values: Iterable[Hashable], classify: Callable[[Hashable], Kind], salt: bytes
    ) -> Iterator[Array | _Run]:
        by_kind = defaultdict[Kind, list[Hashable]](list)
        for value in values:
            by_kind[classify(value)].append(value)
        for kind in by_kind.keys() & self.lists.keys():
            lists, keys = self.lists[kind], keys_of(kind, by_kind[kind], salt)
            if len(keys) > 4 + len(lists.keys) // _KEYS_PER_PROBE:
                lists = self.whole(kind)
                at = lists.keys.searchsorted(keys)
                yield _gathered(lists, at[lists.keys.take(at, mode="clip") == keys])
                continue
            known: Any = lists.keys[:] if len(lists.keys) <= _KEYS_PER_PROBE else lists.keys
            for key in keys:
                if (i := bisect_left(known, key)) < len(known) and known[i] == key:
                    yield _Run(lists, i, i + 1, kind)

    def _in_range(
        self, bounds: Sequence[tuple[str, Any]], salt: bytes, usable: Array, reveal: Reveal
    ) -> Iterator[Array | _Run]:
        """A range matches only the values of its bounds' kind, where all numbers are one kind."""
        kind = kind_of(bounds[0][1])
        if kind is Kind.INSTANT:
            lists = self.lists.get(kind, NO_POSTINGS)
            keys = [(test, keys_of(kind, [bound], salt)[0]) for test, bound in bounds]
            yield _Run(lists, *_within(lists.keys, keys), kind)
            return
        if kind in (Kind.NUMBER, Kind.LONG_NUMBER):
            lists, kind = self.lists.get(Kind.NUMBER, NO_POSTINGS), Kind.LONG_NUMBER
            floats = starmap(_in_floats, bounds)
            keys = [(test, keys_of(Kind.NUMBER, [near], salt)[0]) for test, near in floats]
            yield _Run(lists, *_within(lists.keys, keys), Kind.NUMBER)
        if kind in self.lists:
            values, lists = self._sorted(kind, usable, reveal)
            yield _Run(lists, *_within(values, bounds))

    def _sorted(self, kind: Kind, usable: Array, reveal: Reveal) -> tuple[list[Any], Postings]:
        """The distinct values of a kind that is hashed, in order, with their lists."""
        if kind not in self._in_order:
            lists = self.whole(kind)
            at = np.flatnonzero(holds(usable, lists.slots[:-PADDING]))
            present, first = np.unique(lists.offsets.searchsorted(at, "right") - 1, True)
            values: list[Any] = list(map(canonical, reveal(lists.slots[at[first]])))
            order = sorted(range(len(values)), key=values.__getitem__)
            present = present[order]
            offsets = np.append(0, np.diff(lists.offsets)[present].cumsum()).astype(np.int64)
            in_order = Postings(lists.keys[present], offsets, _gathered(lists, present))
            self._in_order[kind] = [values[i] for i in order], in_order
        return self._in_order[kind]


def _by_kind(
    values: Sequence[Any], slots: Array, types: set[type]
) -> Iterator[tuple[Kind, Sequence[Any] | Array, Array]]:
    """Each kind's values and slots. A field is usually all text or all numbers, which is quick."""
    if types == {str}:
        yield Kind.TEXT, values, slots
    elif types and types <= {int, float, bool} and (numbers := _exact(values)) is not None:
        yield Kind.NUMBER, numbers, slots
    else:
        found = defaultdict[Kind, list[tuple[Any, int]]](list)
        plain = values if types <= _CANONICAL else map(canonical, values)
        for value, slot in zip(plain, slots.tolist(), strict=True):
            found[kind := kind_of(value)].append((value, slot))
            for item in value if type(value) is tuple else ():
                found[item_kind_of(item)].append((item, slot))
        for kind, pairs in found.items():
            yield kind, [value for value, _ in pairs], np.array([slot for _, slot in pairs])


def _exact(numbers: Sequence[float]) -> Array | None:
    """The numbers as floats, unless one is NaN or may be too long for a float."""
    with suppress(OverflowError):
        if np.abs(floats := np.array(numbers, float)).max() < 2**53:
            return floats
    return None


def _in_floats(test: str, bound: Any) -> tuple[str, float]:
    """The comparison with a float that the same floats pass."""
    if (near := nearest_float(bound)) == bound:
        return test, near
    upwards = test in ("gt", "gte")
    return ("gt" if upwards else "lt") + ("e" if (near > bound) == upwards else ""), near


def _within(ordered: Any, bounds: Iterable[tuple[str, Any]]) -> tuple[int, int]:
    """The range of the `ordered` values that pass every comparison."""
    first, stop = 0, len(ordered)
    for test, limit in bounds:
        cut = (bisect_right if test in ("gt", "lte") else bisect_left)(ordered, limit, first, stop)
        first, stop = (cut, stop) if test in ("gt", "gte") else (first, cut)
    return first, stop


def _gathered(lists: Postings, chosen: Array) -> Array:
    return lists.slots[runs(lists.offsets[chosen], lists.offsets[chosen + 1])]

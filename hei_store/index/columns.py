"""One field of every record, held in memory so that a condition on it needs no SQL.

A column numbers the field's distinct values and keeps one number a slot. A condition picks out
numbers, by lookup or bisection where it can, and so slots.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, count
from operator import ne
from typing import Any

import numpy as np

from hei_store.core.arrays import Array, unpack
from hei_store.model.errors import InputError
from hei_store.model.filters import COMPARISONS, MISSING, Condition, canonical, scale_of, value_at

ABSENT = 0  # the number of `MISSING`
_CANONICAL = frozenset({str, int, float, bool, type(None), type(MISSING)})
_UNSORTED = 256  # new values that ranges test one by one, before all are sorted again


def values_at(metadatas: Sequence[dict[str, Any]], path: tuple[str, ...]) -> list[Any]:
    """`value_at` for many records, without a call for each in the usual case."""
    if len(path) == 1:
        (key,) = path
        return [metadata.get(key, MISSING) for metadata in metadatas]
    return [value_at(metadata, path) for metadata in metadatas]


class Values:
    """A field's distinct values. It only grows, so columns of different ages share one."""

    def __init__(self) -> None:
        self._values: list[Any] = [MISSING]
        self._numbers: dict[Hashable, int] = {MISSING: ABSENT}
        self._gaps = [ABSENT]  # what counts as None besides None: this, and every NaN
        self._lists_with: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._sorted: dict[type | None, tuple[list[Any], Array, int]] = {}

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, number: int) -> Any:
        return self._values[number]

    def numbers_of(self, values: list[Any]) -> Array:
        """Each value's number, which is a new one if the value is."""
        keys = values if _CANONICAL.issuperset(map(type, values)) else list(map(canonical, values))
        new = [key for key in dict.fromkeys(keys) if key not in self._numbers]
        first = len(self._values)
        self._values += new
        self._gaps += compress(count(first), map(ne, new, new, strict=True))
        if keys is not values:
            for number, key in enumerate(new, first):
                for element in key if isinstance(key, tuple) else ():
                    self._lists_with[element].append(number)
        self._numbers.update(zip(new, range(first, len(self)), strict=True))
        return np.fromiter(map(self._numbers.__getitem__, keys), np.int32, len(keys))

    def passing(self, condition: Condition) -> Array | list[int]:
        """The numbers of the values that meet a condition."""
        operand = condition.operand
        if condition.needs_lists:
            self._check_for_lists(condition)
        match condition.test:
            case "exists":
                return np.arange(ABSENT + 1, len(self))
            case "in":
                return [*self._equal_to(operand), *(self._gaps if None in operand else [])]
            case "any":  # a single value counts as a list of one
                single = (item for item in operand if item is not None and type(item) is not tuple)
                holding = (self._lists_with.get(item, ()) for item in operand)
                return [*self._equal_to(single), *chain.from_iterable(holding)]
            case "substring":
                return [n for n, text in self._texts() if operand in text]
            case "isubstring":
                folded = operand.casefold()
                return [n for n, text in self._texts() if folded in text.casefold()]
        return self._in_range(condition.test, operand)

    def _check_for_lists(self, condition: Condition) -> None:
        """A list that nothing here could equal was meant as a choice of values."""
        nested = condition.test == "any"
        if nested:
            has_lists = tuple in map(type, list(self._lists_with))
        else:
            has_lists = bool(self._lists_with) or () in self._numbers
        if not has_lists and (self._lists_with or any(map(scale_of, self._values))):
            key = ".".join(condition.field) if isinstance(condition.field, tuple) else "$source"
            raise InputError(
                f"The filter seeks a whole list {'inside' if nested else 'under'} {key!r}, where"
                " no record has one. To test several values, use $in, $nin, $any or $all"
                " (in LlamaIndex IN, NIN, ANY or ALL)."
            )

    def _equal_to(self, items: Iterable[Hashable]) -> list[int]:
        return [self._numbers[item] for item in items if item in self._numbers]

    def _texts(self) -> Iterable[tuple[int, str]]:
        return ((n, value) for n, value in enumerate(self._values) if isinstance(value, str))

    def _in_range(self, test: str, bound: Any) -> Array:
        scale, values = scale_of(bound), self._values
        ordered, numbers, covered = self._sorted.get(scale) or ([], np.zeros(0, np.intp), 0)
        later = [n for n in range(covered, len(values)) if scale_of(values[n]) is scale]
        if len(values) - covered > _UNSORTED:
            order = sorted([*numbers.tolist(), *later], key=values.__getitem__)
            ordered, numbers, later = [values[n] for n in order], np.array(order, np.intp), []
            self._sorted[scale] = ordered, numbers, len(values)
        cut = (bisect_right if test in ("gt", "lte") else bisect_left)(ordered, bound)
        passing = np.array([n for n in later if COMPARISONS[test](values[n], bound)], np.intp)
        return np.concatenate([numbers[cut:] if test in ("gt", "gte") else numbers[:cut], passing])


@dataclass(frozen=True, eq=False)
class Groups:
    """The slots, dead ones included, divided by a field's value. One without a value is alone."""

    values: Values
    labels: Array  # each slot's group: its value's number, or from `first_alone` on its own
    first_alone: int

    def value(self, slot: int) -> Hashable:
        """What the slot's group has in common, or None if it is alone."""
        label = int(self.labels[slot])
        return self.values[label] if label < self.first_alone else None

    @cached_property
    def _lists(self) -> tuple[Array, Array]:
        """All slots, group by group, and where each group's begin."""
        order = np.argsort(self.labels, kind="stable").astype(np.uint32)
        return order, np.concatenate([[0], np.cumsum(np.bincount(self.labels))])

    def members(self, labels: Array, among: Array) -> Array:
        """The slots of these groups that are in the bitmap `among`, group by group."""
        order, edges = self._lists
        starts, sizes = edges[labels], edges[labels + 1] - edges[labels]
        slots = order[np.arange(sizes.sum()) + np.repeat(starts + sizes - sizes.cumsum(), sizes)]
        return np.compress(holds(among, slots), slots)

    def every_member(self, among: Array) -> Array:
        """The slots of the bitmap `among`, group by group."""
        order, _ = self._lists
        return order[unpack(among, len(order))[order]]


def holds(bitmap: Array, slots: Array) -> Array:
    """Whether the bitmap has each of the slots."""
    held: Array = (bitmap.view(np.uint8)[slots >> 3] >> (slots & 7) & 1) == 1
    return held


@dataclass(frozen=True, eq=False)
class Column:
    values: Values
    numbers: Array  # int32, one a slot

    @cached_property
    def groups(self) -> Groups:
        alone, first = self.mask(Condition((), "in", frozenset([None]))), len(self.values)
        labels = self.numbers.copy()
        labels[alone] = np.arange(first, first + np.count_nonzero(alone))
        return Groups(self.values, labels, first)

    def mask(self, condition: Condition) -> Array:
        """Which slots meet the condition; dead ones may."""
        passing = self.values.passing(condition)
        if len(passing) == 1:
            return self.numbers == int(passing[0])  # type: ignore[no-any-return]
        passes = np.zeros(len(self.values), bool)
        passes[passing] = True
        return passes.take(self.numbers, mode="wrap")

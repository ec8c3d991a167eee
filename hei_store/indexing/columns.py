"""One field of every record, held in memory so that a condition on it needs no SQL.

A column numbers the field's distinct values and keeps one number a slot. A condition picks out
numbers, by lookup or bisection where it can, and so slots.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from hei_store.core.arrays import Array
from hei_store.filters import COMPARISONS, MISSING, Condition, canonical, scale_of

ABSENT = 0  # the number of `MISSING`
_UNSORTED = 256  # new values that ranges test one by one, before all are sorted again


class Values:
    """A field's distinct values. It only grows, so columns of different ages share one."""

    def __init__(self) -> None:
        self._values: list[Any] = [MISSING]
        self._numbers: dict[Hashable, int] = {MISSING: ABSENT}
        self._lists_with: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._sorted: dict[type | None, tuple[list[Any], Array, int]] = {}

    def __len__(self) -> int:
        return len(self._values)

    def number(self, value: Any) -> int:
        key = canonical(value)
        number = self._numbers.get(key)
        if number is None:
            number = len(self._values)
            self._values.append(key)
            for element in key if isinstance(key, tuple) else ():
                self._lists_with[element].append(number)
            self._numbers[key] = number
        return number

    def passing(self, condition: Condition) -> Array | list[int]:
        """The numbers of the values that meet a condition."""
        operand = condition.operand
        match condition.test:
            case "exists":
                return np.arange(ABSENT + 1, len(self))
            case "in":
                return [*self._equal_to(operand), *([ABSENT] if None in operand else [])]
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
    """The slots, dead ones included, divided into groups."""

    labels: Array  # each slot's group

    @cached_property
    def order(self) -> Array:
        """All slots, group by group."""
        return np.argsort(self.labels, kind="stable").astype(np.uint32)


@dataclass(frozen=True, eq=False)
class Column:
    values: Values
    numbers: Array  # int32, one a slot

    @cached_property
    def groups(self) -> Groups:
        """Slots with the same value share a group. One without a value is a group of its own."""
        alone = self.mask(Condition((), "in", frozenset([None])))
        return Groups(np.where(alone, len(self.values) + np.cumsum(alone) - 1, self.numbers))

    def mask(self, condition: Condition) -> Array:
        """Which slots meet the condition; dead ones may."""
        passing = self.values.passing(condition)
        if len(passing) == 1:
            return self.numbers == int(passing[0])  # type: ignore[no-any-return]
        passes = np.zeros(len(self.values), bool)
        passes[passing] = True
        return passes.take(self.numbers, mode="wrap")

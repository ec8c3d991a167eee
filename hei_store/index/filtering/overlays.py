"""One field of a whole collection: the segments' columns, then columns of what changed since."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hei_store.core.bitmaps import bitmap_of
from hei_store.index.filtering.column import Column, Reveal
from hei_store.index.filtering.keys import Kind
from hei_store.model.checks import Array
from hei_store.model.errors import InputError
from hei_store.model.filters import Condition

NO_SLOTS = np.zeros(0, np.int64)
_SCALARS = {Kind.NUMBER, Kind.INSTANT, Kind.TEXT, Kind.LONG_NUMBER, Kind.DURATION, Kind.ITEM}
# An overlay is merged into the one before it, unless that is both large and many times larger.
_SMALL, _RATIO = 128, 8


class Overlay(NamedTuple):
    column: Column
    rows: int  # how many it was made from; 0 for a segment's, which never joins another
    amended: Array = NO_SLOTS  # the slots whose values in earlier overlays it replaces


class Overlays(NamedTuple):
    overlays: tuple[Overlay, ...]
    size: int  # the slots that they cover
    sequence: int  # the commit that they are as of

    @property
    def uses_segments(self) -> bool:
        return any(not overlay.rows for overlay in self.overlays)

    def with_overlay(self, last: Overlay) -> Overlays:
        """Small overlays are merged as they come, so that there are never many."""
        overlays = list(self.overlays)
        while overlays and 0 < overlays[-1].rows < max(_SMALL, _RATIO * last.rows):
            earlier = overlays.pop()
            column = Column.merged([earlier.column.without(last.amended), last.column])
            amended = np.union1d(earlier.amended, last.amended)
            last = Overlay(column, earlier.rows + last.rows, amended)
        return self._replace(overlays=(*overlays, last))

    def _current(self, live: Array) -> Iterator[tuple[Column, Array]]:
        """Each column, with the bitmap of the live slots that it is right about."""
        for column, _, amended in reversed(self.overlays):
            yield column, live
            if len(amended):
                live = live & ~bitmap_of(amended, self.size)

    def passing(self, condition: Condition, salt: bytes, live: Array, reveal: Reveal) -> Array:
        """The bitmap of the `live` slots that meet a condition."""
        if condition.needs_lists:
            self._check_for_lists(condition)
        passing = np.zeros(len(live), np.uint64)
        for column, usable in self._current(live):
            if condition.test not in ("in", "any", "exists"):  # the others may read records
                # A later version's cache leaves out rows that are still live in ours.
                if column.revealed_at > self.sequence:
                    column = Column(column.lists, column.size)
                column.revealed_at = self.sequence
            found = column.passing(condition, salt, usable, reveal)
            passing[: len(found)] |= found & usable[: len(found)]
        if condition.test == "in" and None in condition.operand:  # which a missing value counts as
            passing |= live ^ self.passing(Condition((), "exists", None), salt, live, reveal)
        return passing

    def counts(self, salt: bytes, among: Array, reveal: Reveal) -> list[tuple[Any, int]]:
        each = (column.counts(salt, usable, reveal) for column, usable in self._current(among))
        return list(chain.from_iterable(each))

    def _check_for_lists(self, condition: Condition) -> None:
        """A list that nothing here could equal was meant as a choice of values."""
        nested = condition.test == "any"
        kinds = {kind for overlay in self.overlays for kind in overlay.column.lists}
        if (Kind.LIST_ITEM if nested else Kind.LIST) not in kinds and kinds & _SCALARS:
            key = ".".join(condition.field) if isinstance(condition.field, tuple) else "$source"
            raise InputError(
                f"The filter seeks a whole list {'inside' if nested else 'under'} {key!r}, where"
                " no record has one. To test several values, use $in, $nin, $any or $all"
                " (in LlamaIndex IN, NIN, ANY or ALL)."
            )

    def labels(self) -> Array:
        """A number for each slot, the same for equal values, and 0 for None or no value."""
        whole = Column({}, 0)
        for column, _, amended in self.overlays:
            whole = Column.merged([whole.without(amended), column])
        labels, first = np.zeros(self.size, np.int64), 1
        for kind, (keys, offsets, slots) in whole.lists.items():
            if Kind.NULL < kind < Kind.ITEM:
                numbers = np.arange(first, first := first + len(keys))
                labels[slots[: offsets[-1]]] = np.repeat(numbers, np.diff(offsets))
        return labels

"""Slots: the dense numbers by which the index knows rows."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from hei_store.model.checks import Array


class SlotMap(NamedTuple):
    """Which row each slot holds: the `listed` rows, then every row number from `tail_row` on."""

    listed: Array  # int64, ascending
    tail_row: int

    @classmethod
    def of(cls, base: Array, tail_row: int) -> SlotMap:
        """Rows that run without a gap up to `tail_row`, as a bulk load's do, need no list."""
        listed = bisect_left(
            range(len(base)), True, key=lambda i: base[i] + len(base) - i == tail_row
        )
        return cls(base[:listed].copy(), tail_row - len(base) + listed)

    def slots_before(self, row: int) -> int:
        return len(self.listed) + row - self.tail_row

    def rows(self, slots: Array) -> Array:
        later = slots.astype(np.int64) + (self.tail_row - len(self.listed))
        if not len(self.listed):
            return later
        return np.where(slots < len(self.listed), self.listed.take(slots, mode="clip"), later)

    def few_rows(self, slots: list[int]) -> list[int]:
        """`rows` without NumPy, each of whose calls costs a search as much as fetching a row."""
        listed, shift = len(self.listed), self.tail_row - len(self.listed)
        return [self.listed.item(slot) if slot < listed else slot + shift for slot in slots]

    def slots(self, rows: Array) -> Array:
        """The slots of those of `rows` that have one."""
        later, earlier = rows[rows >= self.tail_row], rows[rows < self.tail_row]
        at = self.listed.searchsorted(earlier if len(self.listed) else earlier[:0])
        known = at[self.listed.take(at, mode="clip") == earlier[: len(at)]]
        return np.concatenate([known, later + (len(self.listed) - self.tail_row)])

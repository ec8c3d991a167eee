"""Posting lists: for each key, the slots that have it."""

from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import Array, copy_of, zeros
from hei_store.core.machine.jit import has, kernel, u64
from hei_store.model.config import KEY_BITS, MAX_POSTINGS
from hei_store.model.errors import HEIError

SLOT_BITS = 64 - KEY_BITS
BATCH = 2**SLOT_BITS  # the most slots that `invert` takes at once
PADDING = 16  # lists are copied a cache line at a time, which reads past the last one


class Postings(NamedTuple):
    keys: Array  # uint64, ascending
    offsets: Array  # uint32: the list of `keys[i]` is `slots[offsets[i] : offsets[i + 1]]`
    slots: Array  # uint32, ascending within a list, then `PADDING` zeros

    @classmethod
    def of(cls, keys: Array, slots: Array) -> Postings:
        """From pairs of any uint64 key and a slot. A list keeps its slots in their given order."""
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        offsets = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))
        offsets = offsets[: len(keys) + 1].astype(np.uint32)
        padded = np.zeros(len(keys) + PADDING, np.uint32)
        padded[:-PADDING] = slots[order]
        return cls(keys[offsets[:-1]], offsets, padded)

    def only(self, kept: Array) -> Postings:
        """The lists of the slots that a boolean mask keeps."""
        slots = self.slots[:-PADDING]
        keys, staying = np.repeat(self.keys, np.diff(self.offsets)), kept[slots]
        return Postings.of(keys[staying], slots[staying])

    def is_sound(self, size: int) -> bool:
        """Whether kernels can walk these lists, for an index of `size` slots, within bounds."""
        keys, offsets, slots = self
        return bool(
            len(offsets) == len(keys) + 1
            and offsets[0] == 0
            and int(offsets[-1]) + PADDING == len(slots)
            and (keys[1:] > keys[:-1]).all()
            and (offsets[1:] > offsets[:-1]).all()
            and slots.max() < max(size, 1)
        )

    def spans(self, keys: Array) -> tuple[Array, Array]:
        """Where the list of each key starts and stops. An unknown key has an empty one."""
        starts, stops = np.empty((2, len(keys)), np.uint32)
        _find(self, keys, starts, stops)
        return starts, stops

    def holders(self, starts: Array, stops: Array, bitmap: Array) -> Array:
        """For each span of `slots`, how many distinct ones are in the bitmap."""
        _count(self.slots, starts, stops, bitmap, counts := np.empty(len(starts), np.uint64))
        return counts

    def first_holders(self, lists: Array, bitmap: Array) -> Array:
        """For each of these lists, its first slot that is in the bitmap. There must be one."""
        _advance(self.slots, cursors := self.offsets[lists], bitmap)
        return self.slots[cursors]

    def directory(self, key_count: int) -> Array:
        """Offsets for every key below `key_count`, so that a lookup is one read."""
        known = np.searchsorted(self.keys, u64(key_count))
        ends = np.zeros(key_count + 1, np.uint32)
        ends[1:][self.keys[:known].view(np.int64)] = self.offsets[1 : known + 1]
        return np.maximum.accumulate(ends, out=ends)

    @classmethod
    def from_directory(cls, directory: Array, slots: Array) -> Postings:
        keys = np.flatnonzero(np.diff(directory))
        return cls(keys.astype(np.uint64), np.append(directory[keys], directory[-1]), slots)


NO_POSTINGS = Postings(np.zeros(0, np.uint64), np.zeros(1, np.uint32), np.zeros(PADDING, np.uint32))


def invert(keys: Array, rows: Array, first_slot: int) -> Postings:
    """Lists from uint64 `keys` and the `rows`, below `BATCH`, that have them. Consumes `keys`."""
    keys <<= u64(SLOT_BITS)
    keys |= rows.astype(np.uint64)
    entries = keys.reshape(-1)
    entries.sort()
    slots = np.zeros(len(entries) + PADDING, np.uint32)
    np.bitwise_and(entries, u64(BATCH - 1), out=slots[:-PADDING], casting="unsafe")
    slots[:-PADDING] += np.uint32(first_slot)
    entries >>= u64(SLOT_BITS)
    edges = np.ones(len(entries) + 1, bool)
    np.not_equal(entries[1:], entries[:-1], out=edges[1:-1])
    offsets = np.flatnonzero(edges)
    return Postings(entries[offsets[:-1]], offsets.astype(np.uint32), slots)


@kernel
def _find(postings: Postings, keys: Array, starts: Array, stops: Array) -> None:
    """Binary searches that advance in step, so that their cache misses overlap."""
    size = len(postings.keys)
    for i in range(len(keys)):
        starts[i] = 0
    while size > 1:
        half = size >> 1
        for i in range(len(keys)):
            starts[i] += half * (postings.keys[u64(starts[i] + half)] <= keys[i])
        size -= half
    for i in range(len(keys)):
        at = starts[i]
        found = size == 1 and postings.keys[at] == keys[i]
        starts[i], stops[i] = postings.offsets[at], postings.offsets[at + found]


@kernel
def _count(slots: Array, starts: Array, stops: Array, bitmap: Array, counts: Array) -> None:
    for i in range(len(starts)):
        count, previous = u64(0), -1
        for slot in slots[starts[i] : stops[i]]:
            count += has(bitmap, slot) & u64(slot != previous)
            previous = slot
        counts[i] = count


@kernel
def _advance(slots: Array, cursors: Array, bitmap: Array) -> None:
    for i in range(len(cursors)):
        while not has(bitmap, slots[cursors[i]]):
            cursors[i] += 1


@kernel
def _merge(a: Postings, b: Postings, out: Postings) -> int:
    i, j, count, filled = 0, 0, 0, u64(0)
    while i < len(a.keys) or j < len(b.keys):
        from_a = j == len(b.keys) or (i < len(a.keys) and a.keys[i] <= b.keys[j])
        key = a.keys[i] if from_a else b.keys[j]
        if from_a:
            for at in range(a.offsets[i], a.offsets[i + 1]):
                out.slots[filled] = a.slots[u64(at)]
                filled += u64(1)
            i += 1
        if j < len(b.keys) and b.keys[j] == key:
            for at in range(b.offsets[j], b.offsets[j + 1]):
                out.slots[filled] = b.slots[u64(at)]
                filled += u64(1)
            j += 1
        out.keys[count], out.offsets[count + 1] = key, filled
        count += 1
    return count


def merge(*parts: Postings) -> Postings:
    """Join postings that cover successive ranges of slots."""
    parts = tuple(part for part in parts if len(part.keys))
    if len(parts) < 2:
        return parts[0] if parts else NO_POSTINGS
    a, b = merge(*parts[: len(parts) // 2]), merge(*parts[len(parts) // 2 :])
    most, total = len(a.keys) + len(b.keys), int(a.offsets[-1]) + int(b.offsets[-1])
    if total > MAX_POSTINGS:
        raise HEIError(f"An index holds at most {MAX_POSTINGS:,} postings of one kind.")
    slots = zeros(total + PADDING, np.uint32)
    out = Postings(zeros(most, np.uint64), zeros(most + 1, np.uint32), slots)
    count = _merge(a, b, out)
    return Postings(copy_of(out.keys[:count]), copy_of(out.offsets[: count + 1]), slots)

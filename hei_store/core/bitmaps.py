"""Sets of slots, one bit each: bit `s % 64` of word `s // 64` stands for slot `s`."""

from collections.abc import Iterable

import numpy as np

from hei_store.core.arrays import Array, round_up
from hei_store.core.machine.jit import kernel, u64


def pack(mask: Array) -> Array:
    bitmap = np.zeros(round_up(len(mask), 64) // 64, np.uint64)
    packed = np.packbits(mask, bitorder="little")
    bitmap.view(np.uint8)[: len(packed)] = packed
    return bitmap


def unpack(bitmap: Array, size: int) -> Array:
    return np.unpackbits(bitmap.view(np.uint8), count=size, bitorder="little").view(bool)


@kernel
def _set(bitmap: Array, slots: Array) -> None:
    for slot in slots:
        if u64(slot) >> u64(6) < len(bitmap):
            bitmap[u64(slot) >> u64(6)] |= u64(1) << (u64(slot) & u64(63))


def bitmap_of(slots: Array, size: int) -> Array:
    return bitmap_of_all([slots], size)


def bitmap_of_all(parts: Iterable[Array], size: int) -> Array:
    bitmap = np.zeros(round_up(size, 64) // 64, np.uint64)
    for slots in parts:
        _set(bitmap, np.ascontiguousarray(slots, np.uint32))
    return bitmap


def holds(bitmap: Array, slots: Array) -> Array:
    """Whether the bitmap has each of the slots."""
    held: Array = (bitmap.view(np.uint8)[slots >> 3] >> (slots & 7) & 1) == 1
    return held


def members(bitmap: Array) -> Array:
    """A bitmap's slots, in ascending order."""
    words = np.flatnonzero(bitmap)
    bits = np.flatnonzero(unpack(bitmap[words], 64 * len(words)))
    slots: Array = 64 * words[bits >> 6] + (bits & 63)
    return slots


def population(bitmap: Array) -> int:
    return int(np.bitwise_count(bitmap).sum())

"""Cache-line aligned arrays, and bitmaps of slots."""

import mmap
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from hei_store.model.checks import Array as Array

LINE = 64  # bytes in a cache line, and in the widest vector register


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Zeros that start on a cache line. Pages that are never written take no memory."""
    size = prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def sparse(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """`aligned` for an array that is mostly never written, which huge pages would swell."""
    pages = mmap.mmap(-1, prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.ndarray(shape, dtype, pages)


def pack(mask: Array) -> Array:
    """The bitmap of a boolean mask: bit `s % 64` of word `s // 64` stands for slot `s`."""
    bitmap = np.zeros(round_up(len(mask), 64) // 64, np.uint64)
    packed = np.packbits(mask, bitorder="little")
    bitmap.view(np.uint8)[: len(packed)] = packed
    return bitmap


def unpack(bitmap: Array, size: int) -> Array:
    return np.unpackbits(bitmap.view(np.uint8), count=size, bitorder="little").view(bool)


def bitmap_of(slots: Array, size: int) -> Array:
    if len(slots) > size // 512:  # a mask takes time for every slot, but less for each one set
        mask = np.zeros(size, bool)
        mask[slots.astype(np.intp)] = True
        return pack(mask)
    bitmap = np.zeros(round_up(size, 64) // 64, np.uint64)
    np.bitwise_or.at(bitmap, slots >> 6, np.uint64(1) << (slots & 63).astype(np.uint64))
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


def runs(starts: Array, stops: Array) -> Array:
    """The numbers from each start up to its stop, end to end."""
    sizes = stops.astype(np.int64) - starts
    joined: Array = np.arange(sizes.sum()) + np.repeat(stops - sizes.cumsum(), sizes)
    return joined


def population(bitmap: Array) -> int:
    return int(np.bitwise_count(bitmap).sum())

"""Cache-line aligned arrays."""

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


def runs(starts: Array, stops: Array) -> Array:
    """The numbers from each start up to its stop, end to end."""
    sizes = stops.astype(np.int64) - starts
    joined: Array = np.arange(sizes.sum()) + np.repeat(stops - sizes.cumsum(), sizes)
    return joined

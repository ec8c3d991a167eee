"""Allocating arrays: aligned to cache lines, and if need be backed by temporary files."""

import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from math import prod
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import DTypeLike

from hei_store.model.checks import Array as Array

LINE = 64  # bytes in a cache line, and in the widest vector register


# While this is set, large arrays are in temporary files there, so they need not fit in memory.
SPILL_FOLDER = ContextVar[Path | None]("spill folder", default=None)
SPILL_FROM = 2**24  # bytes
_AT_ONCE = 8  # parts that `piled` merges


def zeros(length: int, dtype: DTypeLike) -> Array:
    """In a temporary file if `SPILL_FOLDER` asks for that, and its disk has room."""
    if (folder := SPILL_FOLDER.get()) and (size := length * np.dtype(dtype).itemsize) >= SPILL_FROM:
        with suppress(OSError), TemporaryFile(dir=folder, prefix=".hei-") as file:
            if hasattr(os, "posix_fallocate"):  # or a full disk would show only as a crash
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.writelines(bytes(SPILL_FROM) for _ in range(0, size, SPILL_FROM))
                file.flush()
            return np.ndarray((length,), dtype, mmap.mmap(file.fileno(), size))
    return np.zeros(length, dtype)


def copy_of(array: Array) -> Array:
    (copy := zeros(len(array), array.dtype))[:] = array
    return copy


def piled[T](parts: Iterable[T], merge: Callable[[Sequence[T]], T]) -> T:
    """Merge parts in order as they come, so that only a few small ones are held at a time."""
    pile: list[T] = []
    for count, part in enumerate(parts, 1):
        pile.append(part)
        while count % _AT_ONCE == 0:
            pile[-_AT_ONCE:], count = [merge(pile[-_AT_ONCE:])], count // _AT_ONCE
    return merge(pile)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Zeros that start on a cache line. Pages that are never written take no memory."""
    size = prod(shape) * np.dtype(dtype).itemsize
    raw = zeros(size + LINE, np.uint8)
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

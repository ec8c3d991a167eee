"""Splitting text at its spaces and numbering the distinct words, without a string for each."""

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.machine.jit import kernel, u64

_SPACE = ord(" ")


@kernel
def _number(text: Array, seed: int, table: Array, words: Array, distinct: Array) -> tuple[int, int]:
    """`table` is an open hash table of where in `distinct` each word starts, and its number."""
    count, known, filled, start, mixed = 0, 0, 0, 0, u64(seed)
    for stop in range(len(text)):
        if text[stop] != _SPACE:
            mixed = (mixed ^ text[stop]) * u64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> u64(32)
            continue
        same, length = start == stop, stop + 1 - start
        while not same:
            entry = table[mixed & u64(len(table) - 1)]
            if not entry[1]:
                known += 1
                entry[0], entry[1] = filled, known
                for i in range(length):
                    distinct[filled + i] = text[start + i]
                filled += length
            i = 0
            while i < length and distinct[entry[0] + i] == text[start + i]:
                i += 1
            same, mixed = i == length, mixed + u64(1)
            words[0, count], words[1, count] = entry[1] - 1, start
            count += same
        start, mixed = stop + 1, u64(seed)
    return count, filled


def numbered(text: bytes) -> tuple[list[bytes], Array, Array]:
    """The distinct words, then each word's number among them and the place where it starts.

    The text must end with a space, and be under 4 GB.
    """
    letters, most = np.frombuffer(text, np.uint8), len(text) // 2
    table = np.zeros((2 << text.count(b" ").bit_length(), 2), np.uint32)
    words, distinct = np.empty((2, most), np.uint32), np.empty_like(letters)
    # Python's own hash is salted, so no one can craft words that all collide.
    count, filled = _number(letters, hash(b"seed"), table, words, distinct)
    return distinct[:filled].tobytes().split(), words[0, :count], words[1, :count]

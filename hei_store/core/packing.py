"""Unsigned numbers in as few bits as their neighbours allow, which is how posting lists are stored.

The packed form is 64-bit words. The first two are the count and the bytes of each number. Then each
block of 256 numbers has its least, a width in bits, and every number's excess over that least.
"""

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.machine.jit import i64, kernel, u64

_BLOCK = 256


@kernel
def _pack(numbers: Array, words: Array) -> int:
    at = 0
    for start in range(0, len(numbers), _BLOCK):
        block, least, most, width = numbers[start : start + _BLOCK], ~u64(0), u64(0), u64(1)
        for i in range(len(block)):
            least, most = min(least, block[i]), max(most, block[i])
        while width < 64 and (most - least) >> width:
            width += u64(1)
        words[at], words[at + 1], bit, held = least, width, u64(64 * (at + 2)), u64(0)
        for i in range(len(block)):
            excess, shift = block[i] - least, bit & u64(63)
            words[bit >> u64(6)] = held = held | excess << shift
            held = excess >> u64(1) >> (u64(63) - shift) if shift + width >= 64 else held
            bit += width
        words[bit >> u64(6)], at = held, i64(bit + u64(63) >> u64(6))
    return at


@kernel
def _unpack(words: Array, numbers: Array) -> bool:
    """Return whether the words, of which the last is spare, were enough."""
    at = 0
    for start in range(0, len(numbers), _BLOCK):
        if at + 2 >= len(words):
            return False
        block, least, width = numbers[start : start + _BLOCK], words[at], words[at + 1]
        bit, mask = u64(64 * (at + 2)), ~u64(0) >> (u64(64) - width & u64(63))
        at += 2 + (len(block) * i64(width) + 63) // 64
        if not 0 < width <= 64 or at >= len(words):
            return False
        for i in range(len(block)):
            word, shift = bit >> u64(6), bit & u64(63)
            spill = words[word + u64(1)] << u64(1) << (u64(63) - shift)
            block[i], bit = least + ((words[word] >> shift | spill) & mask), bit + width
    return True


def packed(numbers: Array) -> memoryview:
    """From 32-bit or 64-bit numbers."""
    words = np.empty(len(numbers) + 2 * (len(numbers) // _BLOCK) + 5, np.uint64)
    words[:2] = len(numbers), numbers.itemsize
    return words[: 2 + _pack(numbers.astype(np.uint64), words[2:])].view(np.uint8).data


def unpacked(data: bytes) -> memoryview | None:
    """The numbers' bytes, or None if `data` is malformed."""
    words = np.frombuffer(bytearray(data + bytes(8)), np.uint64, len(data) // 8 + 1)
    count, size = words[:2].tolist() if len(words) > 2 else (0, 0)
    if size not in (4, 8) or count > 64 * len(words):
        return None
    if not _unpack(words[2:], numbers := np.empty(count, np.uint64)):
        return None
    return numbers.astype(f"u{size}", copy=False).view(np.uint8).data

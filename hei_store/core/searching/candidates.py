"""Where candidates come from: posting lists, or the bitmap of slots that a scan has yet to see."""

from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.machine.jit import i64, step, u64
from hei_store.core.machine.simd import copy_line, lowest_bit, prefetch, take_eight
from hei_store.core.postings import NO_POSTINGS, PADDING
from hei_store.core.searching.narrowing import CHUNK, Funnel


class PairLists(NamedTuple):
    """A segment's posting lists, by pair key."""

    directory: Array  # uint32 (pairs + 1,), or empty if the segment is
    slots: Array


NO_LISTS = PairLists(np.zeros(0, np.uint32), NO_POSTINGS.slots)


@step
def take_unseen(funnel: Funnel, postings: int) -> int:
    """Make candidates of those of the postings at hand that are allowed and new."""
    source, kept = funnel.slots[1], 0
    for p in range(u64(postings), u64(postings + 7)):
        source[p] = source[0]  # a repeat, which is not taken
    for start in range(0, postings, 8):
        kept = take_eight(funnel.unseen, source, start, funnel.slots[0], kept)
    return kept


@step
def list_unseen(funnel: Funnel, first: int, size: int) -> tuple[int, int]:
    """Make candidates of a chunk of the unseen slots from `first` on. Return where to go on."""
    slots, count = funnel.slots[0], u64(0)
    word, wanted = first >> 6, ~u64(0) << u64(first & 63)
    while 64 * word < size and count < CHUNK:
        bits, base = funnel.unseen[word] & wanted, u64(64 * word)
        funnel.unseen[word] ^= bits
        if bits == ~u64(0):
            run = slots[i64(count) :]
            for bit in range(64):
                run[bit] = base + u64(bit)
            count += u64(64)
        else:
            while bits:
                slots[count] = lowest_bit(bits, base)
                bits, count = bits & (bits - u64(1)), count + u64(1)
        word, wanted = word + 1, ~u64(0)
    return i64(count), 64 * word


@step
def count_postings(keys: Array, segments: tuple[PairLists, PairLists]) -> int:
    """How many postings these keys have. Their lists start loading meanwhile."""
    postings = 0
    for directory, slots in segments:
        if len(directory):
            for key in keys:
                start, stop = directory[key], directory[key + u64(1)]
                prefetch(slots, start, 0)
                prefetch(slots, start + u64(PADDING - 1), 0)
                for end in range(start + u64(2 * PADDING - 1), stop + u64(PADDING - 1), PADDING):
                    prefetch(slots, end, 0)
                postings += i64(stop) - i64(start)
    return postings


@step
def _span(directory: Array, key: int) -> tuple[int, int]:
    """Where a key's list starts, and its length."""
    return i64(directory[key]), i64(directory[key + u64(1)]) - i64(directory[key])


@step
def copy_lists(
    keys: Array, segments: tuple[PairLists, PairLists], out: Array, most: int
) -> tuple[int, int]:
    """Copy posting lists until `most` slots are held. Return the slots and the keys used."""
    total, used, count = 0, 0, 0
    while used < len(keys) and total < most:
        for directory, _ in segments:
            total += _span(directory, keys[u64(used)])[1] if len(directory) else 0
        used += 1
    for directory, slots in segments:
        if len(directory):
            following = _span(directory, keys[0])
            for n in range(u64(1), u64(used + 1)):  # a span is read one copy ahead
                start, length = following
                following = _span(directory, keys[min(n, u64(used - 1))])
                copy_line(out, count, slots, start)
                for done in range(PADDING, length, PADDING):
                    copy_line(out, count + done, slots, start + done)
                count += length
    return count, used

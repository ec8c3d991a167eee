"""Where candidates come from: posting lists, or the bitmap of slots that a scan has yet to see."""

from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.machine.jit import i64, step, u64
from hei_store.core.machine.simd import copy_line, lowest_bit, prefetch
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
    source, slots, unseen, kept = funnel.slots[1], funnel.slots[0], funnel.unseen, u64(0)
    for p in range(u64(postings)):
        slot = u64(source[p])
        word, bit = unseen[slot >> u64(6)], u64(1) << (slot & u64(63))
        unseen[slot >> u64(6)], slots[kept] = word & ~bit, slot
        kept += u64((word & bit) != 0)
    return i64(kept)  # type: ignore[no-any-return]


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
def copy_lists(
    keys: Array, segments: tuple[PairLists, PairLists], out: Array, most: int
) -> tuple[int, int]:
    """Copy posting lists until `most` slots are held. Return the slots and the keys used."""
    count = 0
    for used in range(len(keys)):
        key = u64(keys[used])
        for directory, slots in segments:
            if len(directory):
                start = i64(directory[key])
                length = i64(directory[key + u64(1)]) - start
                copy_line(out, count, slots, start)
                for done in range(PADDING, length, PADDING):
                    copy_line(out, count + done, slots, start + done)
                count += length
        if count >= most:
            return count, used + 1
    return count, len(keys)

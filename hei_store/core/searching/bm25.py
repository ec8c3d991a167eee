"""BM25 over posting lists in which a slot repeats once for each time that its word occurs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.machine import heap
from hei_store.core.machine.jit import f32, has, kernel, u64
from hei_store.core.postings import Postings

K1, B = 1.2, 0.75
_BLOCK = 8192  # slots whose scores are summed together, in the first-level cache


class Words(NamedTuple):
    """The keyword index of a range of slots."""

    postings: Postings
    start: int
    lengths: Array  # uint32: how many words each slot has, from `start` on


class Statistics(NamedTuple):
    """What BM25 knows of the live rows. Each part adds up over shards."""

    rows: int
    words: int  # in all of those rows
    holders: Array  # uint64: how many rows have each word of the query


@kernel
def _offer_matches(
    words: Words,
    spans: tuple[Array, Array],
    weights: Array,
    per_word: float,
    allowed: Array,
    room: tuple[Array, Array],
    best: tuple[Array, Array],
) -> None:
    """Offer each allowed slot in the lists to the heap `best`, a block of slots at a time.

    Only the postings are visited, so the time does not depend on the number of rows.
    """
    (cursors, stops), (sums, touched), slots = spans, room, words.postings.slots
    while True:
        first, count = u64(heap.EMPTY), u64(0)
        for word in range(len(cursors)):
            if cursors[word] < stops[word]:
                first = min(first, u64(slots[cursors[word]]))
        if first == u64(heap.EMPTY):
            return
        for word in range(len(cursors)):
            at, stop, occurrences = u64(cursors[word]), u64(stops[word]), f32(0)
            while at < stop and u64(slots[at]) - first < u64(_BLOCK):
                slot, place = slots[at], u64(slots[at]) - first
                at, occurrences = at + u64(1), occurrences + f32(1)
                if at == stop or slots[at] != slot:
                    length = f32(words.lengths[u64(slot) - u64(words.start)])
                    saturation = f32(K1 * (1 - B)) + f32(per_word) * length
                    touched[count], count = place, count + u64(sums[place] == 0)
                    sums[place] += weights[word] * occurrences / (occurrences + saturation)
                    occurrences = f32(0)
            cursors[word] = at
        for place in touched[:count]:
            if sums[place] >= best[0][0] and has(allowed, first + place):
                heap.offer(best[0], best[1], sums[place], first + place)
            sums[place] = 0


def holders(keys: Array, parts: Sequence[Words], live: Array) -> Array:
    """How many of the slots in the `live` bitmap have each of the words in `keys`."""
    counts = np.zeros(len(keys), np.uint64)
    for postings, _, _ in parts:
        counts += postings.holders(*postings.spans(keys), live)
    return counts


def best(
    keys: Array, parts: Sequence[Words], known: Statistics, allowed: Array, k: int
) -> tuple[Array, Array]:
    """Up to `k` allowed slots that have any of the words, and their scores, best first."""
    rarity = np.maximum((known.rows + 1) / (known.holders + 0.5), 1 + 1e-12)
    weights = ((K1 + 1) * np.log(rarity)).astype(np.float32)  # Lucene's, which are always positive
    per_word = K1 * B * max(known.rows, 1) / max(known.words, 1)
    room = np.zeros(_BLOCK, np.float32), np.empty(_BLOCK + 1, np.uint32)
    top = scores, slots = np.full(k, -np.inf, np.float32), np.full(k, heap.EMPTY)
    for part in parts:
        _offer_matches(part, part.postings.spans(keys), weights, per_word, allowed, room, top)
    order = np.lexsort((slots, -scores))[: np.count_nonzero(slots != heap.EMPTY)]
    return slots[order], scores[order]

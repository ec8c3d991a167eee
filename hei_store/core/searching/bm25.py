"""BM25 over posting lists in which a slot repeats once for each time that its word occurs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.machine import heap
from hei_store.core.machine.jit import f32, has, kernel, u64
from hei_store.core.postings import Postings

K1, B = 1.2, 0.75


class Statistics(NamedTuple):
    """What BM25 knows of the live rows. Each part adds up over shards."""

    rows: int
    words: int  # in all of those rows
    holders: Array  # uint64: how many rows have each word of the query


@kernel
def _count_rows(slots: Array, starts: Array, stops: Array, live: Array, counts: Array) -> None:
    for word in range(len(starts)):
        count, previous = u64(0), -1
        for slot in slots[starts[word] : stops[word]]:
            count += has(live, slot) & u64(slot != previous)
            previous = slot
        counts[word] += count


@kernel
def _add_scores(
    slots: Array,
    spans: tuple[Array, Array],
    weights: Array,
    lengths: Array,
    mean_length: float,
    scores: Array,
) -> None:
    (starts, stops), per_word = spans, f32(K1 * B / mean_length)
    for word in range(len(starts)):
        occurrences = f32(0)
        for at in range(u64(starts[word]), u64(stops[word])):
            slot, occurrences = slots[at], occurrences + f32(1)
            if at + u64(1) == stops[word] or slots[at + u64(1)] != slot:
                saturation = f32(K1 * (1 - B)) + per_word * f32(lengths[slot])
                scores[slot] += weights[word] * occurrences / (occurrences + saturation)
                occurrences = f32(0)


def holders(keys: Array, parts: Sequence[Postings], live: Array) -> Array:
    """How many of the slots in the `live` bitmap have each of the words in `keys`."""
    counts = np.zeros(len(keys), np.uint64)
    for part in parts:
        _count_rows(part.slots, *part.spans(keys), live, counts)
    return counts


def scores_of(keys: Array, parts: Sequence[Postings], lengths: Array, known: Statistics) -> Array:
    """Every slot's score for the words in `keys`, with Lucene's never-negative weights."""
    weights = ((K1 + 1) * np.log((known.rows + 1) / (known.holders + 0.5))).astype(np.float32)
    mean_length = max(known.words, 1) / max(known.rows, 1)
    scores = np.zeros(len(lengths), np.float32)
    for part in parts:
        _add_scores(part.slots, part.spans(keys), weights, lengths, mean_length, scores)
    return scores


@kernel
def _best(values: Array, allowed: Array, scores: Array, slots: Array) -> None:
    heap.clear(scores, slots)
    bar = f32(0)
    for slot in range(len(values)):
        if values[slot] > bar and has(allowed, slot):
            heap.offer(scores, slots, values[slot], slot)
            bar = max(bar, scores[0])
    heap.sort(scores, slots)


def best(values: Array, allowed: Array, k: int) -> tuple[Array, Array]:
    """Up to `k` allowed slots with a positive score, and those scores, best first."""
    scores, slots = np.empty(k, np.float32), np.empty(k, np.int64)
    _best(values, allowed, scores, slots)
    return slots[slots != heap.EMPTY], scores[slots != heap.EMPTY]

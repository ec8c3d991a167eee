"""From candidates to a shortlist: the sketch first, then the int8 code.

The *bar* is the k-th best lower bound that int8 codes have given so far. A candidate goes on only
while its own upper bound reaches the bar, so the shortlist is the top `k` and their near-ties.
"""

from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import LINE, Array, aligned, sparse
from hei_store.core.learning.codes import BIAS, NORM, Codes
from hei_store.core.machine import heap
from hei_store.core.machine.jit import f32, i32, i64, routine, step, u64
from hei_store.core.machine.simd import at_least, count_at_least, lowest_bit, prefetch, prefetch_row
from hei_store.core.searching.query import Query, bound_by_sketch, code_score

# What `Funnel.tally` counts.
PATH, PROBES, CANDIDATES, REFINED, SHORTLISTED = range(5)
CHUNK = 4096  # candidates that are narrowed together, and stay in the first-level cache
_CODE_LINES_AHEAD = 96


class Funnel(NamedTuple):
    """Room for one search's rows at each stage."""

    slots: Array  # uint32 (3, room): candidates; postings, or those to refine; the shortlist
    bounds: Array  # float32 (3, room): their upper bounds
    heap_scores: Array  # float32 (k,): the lower bounds of the hits so far
    heap_slots: Array  # int64 (k,)
    unseen: Array  # uint64 bitmap of the slots that may still become candidates
    tally: Array  # int64 (5,)


def funnel(slots: int, k: int) -> Funnel:
    room = max(slots, CHUNK) // 1024 * 1024 + 1024 + 5 * LINE  # rows start in different cache sets
    return Funnel(
        sparse((3, room), np.uint32),
        sparse((3, room), np.float32),
        aligned((k,), np.float32),
        aligned((k,), np.int64),
        aligned((room // 64,), np.uint64),
        aligned((5,), np.int64),
    )


@step
def begin(funnel: Funnel, allowed: Array, k: int) -> None:
    heap.clear(funnel.heap_scores[:k], funnel.heap_slots[:k])
    for word in range(len(allowed)):
        funnel.unseen[word] = allowed[word]
    for i in range(len(funnel.tally)):
        funnel.tally[i] = 0


@step
def _refine(query: Query, codes: Codes, funnel: Funnel, count: int, k: int, spread: float) -> None:
    """Score the `count` chosen candidates by int8 code, to raise the bar and fill the shortlist."""
    slots, bounds, lines = funnel.slots[1], funnel.bounds[1], codes.int8.shape[1] // LINE
    hits, hit_slots = funnel.heap_scores[:k], funnel.heap_slots[:k]
    kept, refined, ahead = u64(funnel.tally[SHORTLISTED]), 0, _CODE_LINES_AHEAD // lines + 1
    for c in range(count + ahead):
        if c < count and bounds[c] >= hits[0]:
            prefetch_row(codes.int8, slots[c])
            prefetch(codes.terms, slots[c], 0)
        at = u64(c - ahead)
        if c >= ahead and bounds[at] >= hits[0]:
            score, error = code_score(query, codes, slots[at], spread)
            refined += 1
            if score + error >= hits[0]:
                funnel.slots[2, kept], funnel.bounds[2, kept] = slots[at], score + error
                kept += u64(1)
                heap.offer(hits, hit_slots, score - error, slots[at])
    funnel.tally[SHORTLISTED] = kept
    funnel.tally[REFINED] += refined


@step
def _choose(funnel: Funnel, count: int, least: float) -> int:
    """Move the candidates whose bound reaches `least` to those to refine. Return how many."""
    slots, bounds, chosen = funnel.slots[0], funnel.bounds[0], u64(0)
    for start in range(0, count, 64):
        bits = at_least(bounds, start, least)
        while bits:
            at = lowest_bit(bits, start)
            funnel.slots[1, chosen], funnel.bounds[1, chosen] = slots[at], bounds[at]
            bits, bounds[at], chosen = bits & (bits - u64(1)), np.nan, chosen + u64(1)
    return i64(chosen)  # type: ignore[no-any-return]


@step
def _cut(bounds: Array, count: int, low: float, high: float, wanted: int) -> float:
    """A bound from `low` to `high` that about `wanted` candidates reach, and no fewer."""
    for _ in range(16):
        middle = f32(0.5) * low + f32(0.5) * high
        reached = count_at_least(bounds, count, middle)
        low, high = (middle, high) if reached >= wanted else (low, middle)
        if wanted <= reached <= wanted + wanted // 2:
            break
    return low


@step
def _span(values: Array) -> tuple[float, float]:
    """The least and greatest of some floats, by way of integers that order as they do."""
    bits, low, high = values.view(np.int32), i32(2**31 - 1), i32(-(2**31))
    for i in range(len(bits)):
        low, high = i32(min(low, _ordered(bits[i]))), i32(max(high, _ordered(bits[i])))
    return i32(_ordered(low)).view(np.float32), i32(_ordered(high)).view(np.float32)


@step
def _ordered(bits: int) -> int:
    return i32(bits ^ i32(i32(bits >> 31) & i32(0x7FFFFFFF)))  # type: ignore[no-any-return]


@routine
def narrow(query: Query, codes: Codes, funnel: Funnel, count: int, k: int, slack: float) -> None:
    """Take the first `count` candidates through both approximations.

    A sketch's bound is `slack` standard errors above its estimate. Infinite slack skips the
    sketch, and takes the int8 code's error at its worst, which makes the search exact.
    """
    if not count:
        return
    bounds, spread = funnel.bounds[0], f32(1)
    funnel.tally[CANDIDATES] += count
    if slack == np.inf:
        for c in range(count):
            bounds[c] = np.inf
    else:
        spread = f32(min(1.0, (slack + 2) / codes.int8.shape[1] ** 0.5))
        bound_by_sketch(query, codes.sketches, funnel.slots[0], count, slack, bounds)
    for c in range(count, count + 64):
        bounds[c] = np.nan  # reaches nothing
    # The best go first, in growing tiers, so that the bar has risen before the rest are tried.
    low, high = _span(bounds[:count])
    wanted = k + k // 2 + 4
    while True:
        least = low = max(low, funnel.heap_scores[0])
        if low < high and count_at_least(bounds, count, low) > 2 * wanted:
            least = high = _cut(bounds, count, low, high, wanted)
        chosen = _choose(funnel, count, least)
        _refine(query, codes, funnel, chosen, k, spread)
        if least <= low:
            break
        wanted *= 3


@step
def needed_closeness(query: Query, codes: Codes, funnel: Funnel, k: int) -> float:
    """The least closeness at which a row like one of the hits would have reached the bar.

    *Closeness* is the cosine between the centred query and a centred row. A row with a favourable
    norm or bias needs less of it than others. The answer is -1 while there are under `k` hits.
    """
    least, bar = f32(1), funnel.heap_scores[0]
    if bar == -np.inf:
        return f32(-1)  # type: ignore[no-any-return]
    for slot in funnel.heap_slots[:k]:
        terms = codes.terms[u64(slot)]
        least = min(least, (bar - terms[BIAS]) / max(query.norm * terms[NORM], f32(1e-30)))
    return max(least, f32(-1))  # type: ignore[no-any-return]


@step
def finish(funnel: Funnel, k: int, asked: int) -> int:
    """Cut the shortlist to what may be among the top `asked <= k`. Return its length."""
    bar = funnel.heap_scores[0]
    if asked < k:
        heap.sort(funnel.heap_scores[:k], funnel.heap_slots[:k])
        bar = funnel.heap_scores[asked - 1]
    slots, bounds, kept = funnel.slots[2], funnel.bounds[2], u64(0)
    for c in range(funnel.tally[SHORTLISTED]):
        slots[kept] = slots[c]
        kept += u64(bounds[c] >= bar)
    funnel.tally[SHORTLISTED] = kept
    return i64(kept)  # type: ignore[no-any-return]

"""From candidates to a shortlist: the sketch first, then the int8 code.

The *bar* is the k-th best lower bound that int8 codes have given so far. A candidate goes on only
while its own upper bound reaches the bar, so the shortlist is the top `k` and their near-ties.
"""

from typing import NamedTuple

import numpy as np

from hei_store.core import heap
from hei_store.core.arrays import LINE, Array, aligned
from hei_store.core.codes import Codes
from hei_store.core.jit import f32, i64, step, u64
from hei_store.core.postings import PADDING
from hei_store.core.query import Query, closeness, code_score, sketch_score
from hei_store.core.simd import prefetch

# What `Funnel.tally` counts.
PATH, PROBES, CANDIDATES, REFINED, SHORTLISTED = range(5)
_SKETCHES_AHEAD, _CODES_AHEAD = 32, 6


class Funnel(NamedTuple):
    """Room for one search's rows at each stage."""

    slots: Array  # uint32 (2, room): the candidates at hand, and the shortlist
    bounds: Array  # float32 (2, room): their upper bounds
    heap_scores: Array  # float32 (3 * k,): the leaders' lower bounds, then a heap of seeds
    heap_slots: Array  # int64 (3 * k,)
    unseen: Array  # uint64 bitmap of the slots that may still become candidates
    tally: Array  # int64 (5,)


def funnel(slots: int, k: int) -> Funnel:
    room = slots + LINE + PADDING
    return Funnel(
        aligned((2, room), np.uint32),
        aligned((2, room), np.float32),
        aligned((3 * k,), np.float32),
        aligned((3 * k,), np.int64),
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
def _prefetch_row(rows: Array, slot: int) -> None:
    for line in range(rows.shape[1] * rows.itemsize // LINE):
        prefetch(rows, slot, line)


@step
def _refine(query: Query, codes: Codes, funnel: Funnel, count: int, k: int, spread: float) -> None:
    """Score the first `count` candidates by int8 code, to raise the bar and fill the shortlist."""
    slots, bounds = funnel.slots[0], funnel.bounds[0]
    leaders, leader_slots = funnel.heap_scores[:k], funnel.heap_slots[:k]
    kept, refined = u64(funnel.tally[SHORTLISTED]), 0
    for c in range(count + _CODES_AHEAD):
        if c < count and bounds[c] >= leaders[0]:
            _prefetch_row(codes.int8, slots[c])
            prefetch(codes.terms, slots[c], 0)
        at = u64(c - _CODES_AHEAD)
        if c >= _CODES_AHEAD and bounds[at] >= leaders[0]:
            score, error = code_score(query, codes, slots[at], spread)
            refined += 1
            if score + error >= leaders[0]:
                funnel.slots[1, kept], funnel.bounds[1, kept] = slots[at], score + error
                kept += u64(1)
                heap.offer(leaders, leader_slots, score - error, slots[at])
    funnel.tally[SHORTLISTED] = kept
    funnel.tally[REFINED] += refined


@step
def _bound_by_sketch(
    query: Query, sketches: Array, funnel: Funnel, count: int, slack: float
) -> None:
    slots, bounds, margin = funnel.slots[0], funnel.bounds[0], f32(slack) * query.norm
    for c in range(min(count, _SKETCHES_AHEAD)):
        _prefetch_row(sketches, slots[c])
    for c in range(count):
        _prefetch_row(sketches, slots[c + _SKETCHES_AHEAD])
        estimate, error = sketch_score(query, sketches, slots[c])
        bounds[c] = estimate + margin * error + query.slop


@step
def _bring_best_forward(funnel: Funnel, count: int, k: int) -> None:
    """Swap the `2 * k` best bounds to the front, so that the bar starts high."""
    slots, bounds = funnel.slots[0], funnel.bounds[0]
    best, places = funnel.heap_scores[k : 3 * k], funnel.heap_slots[k : 3 * k]
    heap.clear(best, places)
    for c in range(count):
        heap.offer(best, places, bounds[c], c)
    front = u64(0)
    for c in range(count):
        if bounds[c] >= best[0]:
            slots[front], slots[c] = slots[c], slots[front]
            bounds[front], bounds[c] = bounds[c], bounds[front]
            front += u64(1)


@step
def _keep_reaching(slots: Array, bounds: Array, start: int, stop: int, bar: float) -> int:
    """Move to the front those of a range whose bound reaches the bar. Return how many."""
    kept = u64(0)
    for c in range(u64(start), u64(stop)):
        slot, bound = slots[c], bounds[c]
        slots[kept], bounds[kept] = slot, bound
        kept += u64(bound >= bar)
    return i64(kept)  # type: ignore[no-any-return]


@step
def narrow(query: Query, codes: Codes, funnel: Funnel, count: int, k: int, slack: float) -> None:
    """Take `count` new candidates through both approximations.

    A sketch's bound is `slack` standard errors above its estimate. Infinite slack skips the
    sketch, and takes the int8 code's error at its worst, which makes the search exact.
    """
    slots, bounds, seeds, spread = funnel.slots[0], funnel.bounds[0], 0, f32(1)
    funnel.tally[CANDIDATES] += count
    if slack == np.inf:
        for c in range(count):
            bounds[c] = np.inf
    else:
        spread = f32(min(1.0, (slack + 2) / codes.int8.shape[1] ** 0.5))
        _bound_by_sketch(query, codes.sketches, funnel, count, slack)
        if funnel.heap_scores[0] == -np.inf and count > 2 * k:
            _bring_best_forward(funnel, count, k)
            seeds = 2 * k
    for start, stop in ((0, seeds), (seeds, count)):
        reaching = _keep_reaching(slots, bounds, start, stop, funnel.heap_scores[0])
        _refine(query, codes, funnel, reaching, k, spread)


@step
def least_closeness(query: Query, codes: Codes, funnel: Funnel, k: int) -> float:
    """The lowest `closeness` among the leaders, or -1 while there are fewer than `k`."""
    least = f32(1)
    for slot in funnel.heap_slots[:k]:
        least = min(least, f32(-1) if slot == heap.EMPTY else closeness(query, codes, slot))
    return least  # type: ignore[no-any-return]


@step
def finish(funnel: Funnel) -> int:
    """Drop from the shortlist what the final bar has passed. Return its length."""
    listed = funnel.tally[SHORTLISTED]
    kept = _keep_reaching(funnel.slots[1], funnel.bounds[1], 0, listed, funnel.heap_scores[0])
    funnel.tally[SHORTLISTED] = kept
    return kept

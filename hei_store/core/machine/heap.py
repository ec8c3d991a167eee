"""The best few of a stream: a fixed-size heap over float32 `scores` and int64 `slots`.

The root is the worst entry. Of equal scores the lower slot is the better, which is how ties
break everywhere.
"""

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.machine.jit import i64, kernel, step, u64

EMPTY = 2**62  # the slot of an entry that nothing has filled


@step
def clear(scores: Array, slots: Array) -> None:
    for i in range(len(scores)):
        scores[i], slots[i] = -np.inf, EMPTY


@step
def _worse(score: float, slot: int, other_score: float, other_slot: int) -> bool:
    return (score < other_score) | ((score == other_score) & (slot > other_slot))


@step
def _replace_root(scores: Array, slots: Array, size: int, score: float, slot: int) -> None:
    parent, child = u64(0), u64(1)
    while child < u64(size):
        right = min(child + u64(1), u64(size - 1))
        child += u64(_worse(scores[right], slots[right], scores[child], slots[child]))
        if not _worse(scores[child], slots[child], score, slot):
            break
        scores[parent], slots[parent] = scores[child], slots[child]
        parent, child = child, u64(2) * child + u64(1)
    scores[parent], slots[parent] = score, slot


@step
def offer(scores: Array, slots: Array, score: float, slot: int) -> None:
    if score >= scores[0] and _worse(scores[0], slots[0], score, i64(slot)):
        _replace_root(scores, slots, len(scores), score, i64(slot))


@step
def sort(scores: Array, slots: Array) -> None:
    """Turn the heap into a list, best first."""
    for size in range(len(scores) - 1, 0, -1):
        score, slot = scores[size], slots[size]
        scores[size], slots[size] = scores[0], slots[0]
        _replace_root(scores, slots, size, score, slot)


@kernel
def _select(values: Array, labels: Array, scores: Array, slots: Array) -> None:
    clear(scores, slots)
    for i in range(len(values)):
        offer(scores, slots, values[i], labels[i])
    sort(scores, slots)


def best_of(values: Array, labels: Array, count: int) -> tuple[Array, Array]:
    """The uint32 `labels` of the `count` highest float32 `values`, and those values, best first."""
    count = min(count, len(values))
    scores, slots = np.empty(count, np.float32), np.empty(count, np.int64)
    if count:
        _select(values, labels, scores, slots)
    return slots, scores

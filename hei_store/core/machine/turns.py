"""Letting searches on different threads take turns at the GIL without sleeping.

A thread that leaves a kernel while another holds the GIL goes to sleep, and waking it takes longer
than a whole search. If the holder is only passing from one search to its next, it is far cheaper
to wait for it in the kernel. This is a hint: races on it cost time, never correctness.
"""

import sys

import numpy as np

from hei_store.core.arrays import Array, aligned
from hei_store.core.machine.jit import step
from hei_store.core.machine.simd import reread

_BETWEEN = aligned((1,), np.int64)  # names the thread that is between two searches, or is 0
_PATIENCE = 30_000  # reads, which take several microseconds


def between() -> Array:
    """The word that threads take turns by. Without a GIL each has its own, and never waits."""
    return _BETWEEN if sys._is_gil_enabled() else aligned((1,), np.int64)


@step
def enter(between: Array, me: int) -> int:
    """Return who was between searches already, and so is not worth waiting for."""
    if reread(between) == me:
        between[0] = 0
    return reread(between)  # type: ignore[no-any-return]


@step
def leave(between: Array, me: int, lingering: int) -> None:
    for _ in range(_PATIENCE):
        other = reread(between)
        if other == 0 or other == lingering:
            break
    between[0] = me

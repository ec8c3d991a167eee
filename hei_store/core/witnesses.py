"""Noticing a group of rows that a search's probes have missed altogether.

A query between two subjects can find convincing hits in one, while better ones lie in the other,
whose atoms it activates less. The hits give no sign of that. So before it stops, a search scores
an even sample of the rows. The best that no probe has reached are its *witnesses*: if one scores
nearly as well as the hits, rows like it may score better.
"""

from typing import NamedTuple

import numpy as np

from hei_store.core import heap
from hei_store.core.arrays import Array, aligned
from hei_store.core.codes import Codes
from hei_store.core.jit import has, step, u32
from hei_store.core.narrowing import Funnel
from hei_store.core.query import Query, bound_by_sketch
from hei_store.core.simd import prefetch, prefetch_row

_WITNESSES = 4
_FEWEST, _ONE_IN = 256, 512  # the sample's size at the default recall: whichever is more


class Witnesses(NamedTuple):
    """A heap, which may be partly `heap.EMPTY`."""

    estimates: Array
    slots: Array


def room() -> Witnesses:
    return Witnesses(aligned((_WITNESSES,), np.float32), aligned((_WITNESSES,), np.int64))


@step
def call(
    query: Query, codes: Codes, funnel: Funnel, sealed: int, caution: float, out: Witnesses
) -> None:
    """Fill `out` from the slots below `sealed`. The sample never varies, so it stays in cache."""
    heap.clear(out.estimates, out.slots)
    wanted = max(_FEWEST, sealed // _ONE_IN) * caution * caution
    stride = int(sealed / max(wanted, 1.0)) | 1  # odd, so that the sketches use every cache set
    count, slots, estimates = sealed // stride, funnel.slots[0], funnel.bounds[0]
    if not count:
        return
    for c in range(count):
        slots[c] = u32(c) * u32(stride) + u32(stride >> 1)
    bound_by_sketch(query, codes.sketches, slots, count, 0.0, estimates)
    for c in range(count):
        if estimates[c] > out.estimates[0] and has(funnel.unseen, slots[c]):
            heap.offer(out.estimates, out.slots, estimates[c], slots[c])
    for slot in out.slots:
        prefetch_row(codes.int8, slot)
        prefetch(codes.terms, slot, 0)
        prefetch(codes.features, slot, 0)

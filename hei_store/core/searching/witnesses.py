"""Noticing a group of rows that a search's probes have missed altogether.

A query between two subjects can find convincing hits in one, while better ones lie in the other,
whose atoms it activates less. The hits give no sign of that. So before it stops, a search scores
an even sample of the rows. The best that no probe has reached are its *witnesses*: if one scores
nearly as well as the hits, rows like it may score better.
"""

from hei_store.core.learning.codes import Codes
from hei_store.core.machine.jit import f32, has, i64, step, u32, u64
from hei_store.core.machine.simd import at_least, lowest_bit, prefetch, prefetch_row
from hei_store.core.searching.narrowing import Funnel
from hei_store.core.searching.query import Query, bound_by_sketch

_PARTS = 8  # of the sample, each of which gives one witness
_FEWEST, _ONE_IN = 256, 1024  # the sample's size at the default recall: whichever is more


@step
def call(
    query: Query, codes: Codes, funnel: Funnel, sealed: int, caution: float, least: float
) -> int:
    """List in `funnel.slots[1]` the witnesses among the slots below `sealed`. Return how many.

    A witness's estimated score is at least `least`. The sample is the same for every query, so it
    stays in cache.
    """
    slots, estimates, found = funnel.slots[0], funnel.bounds[0], 0
    wanted = max(_FEWEST, sealed // _ONE_IN) * caution * caution
    size = min(int(wanted) // _PARTS + 1, sealed // _PARTS)
    if size == 0:
        return 0
    stride = (sealed // (size * _PARTS) - 1) | 1  # odd, so that the sketches use every cache set
    for c in range(size * _PARTS):
        slots[c] = u32(sealed - 1) - u32(c) * u32(stride)
    bound_by_sketch(query, codes.sketches, slots, size * _PARTS, 0.0, estimates)
    for part in range(_PARTS):
        best, witness, stop = f32(least), -1, (part + 1) * size
        for start in range(part * size, stop, 64):
            bits = at_least(estimates, start, best)
            while bits:
                at, bits = lowest_bit(bits, start), bits & (bits - u64(1))
                if at < stop and estimates[at] >= best and has(funnel.unseen, slots[at]):
                    best, witness = estimates[at], i64(slots[at])
        if witness >= 0:
            prefetch_row(codes.int8, witness)
            prefetch(codes.terms, witness, 0)
            prefetch(codes.features, witness, 0)
            funnel.slots[1, found], found = witness, found + 1
    return found

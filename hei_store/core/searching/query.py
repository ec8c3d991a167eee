"""A query in a frame's terms, and its two approximate scores against a slot."""

from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import Array, aligned
from hei_store.core.learning.codes import (
    BIAS,
    NORM,
    RESIDUAL,
    SCALE,
    Codes,
    Frame,
    enter_frame,
    peak,
)
from hei_store.core.machine.jit import boolean, f32, i32, step, u64
from hei_store.core.machine.simd import dot_code, prefetch_row
from hei_store.core.machine.sketching import (
    MOST_AT_ONCE,
    SKETCHES_AHEAD,
    digest_for,
    digest_levels,
    score_sketches,
)
from hei_store.core.vectors import EUCLIDEAN, dot

SKETCH_ROOM = SKETCHES_AHEAD + MOST_AT_ONCE
_WORD_TOP = 2047  # 127 * 2047 * 8192 dimensions just fits in 31 bits
_ROUNDING = 1e-6  # covers a few float32 roundings, the final score's included


class QuerySpace(NamedTuple):
    """Room for one query at each precision."""

    floats: Array  # float32 (2, width)
    bytes: Array  # int8 (2, width): 8 bits to meet the atoms, then 4-bit levels
    words: Array  # int16 (width,), to meet the int8 codes
    digest: Array  # the levels again, to meet the sketches
    factors: Array  # float32 (5,), for `score_sketches`


class Query(NamedTuple):
    """A filled `QuerySpace`, with the float32 factors that undo its scaling."""

    space: QuerySpace
    norm: float
    peak: float
    level_sum: int
    word_loss: float  # at least the norm of what rounding to words lost
    slop: float  # the float error in any score


def query_space(width: int) -> QuerySpace:
    return QuerySpace(
        aligned((2, width), np.float32),
        aligned((2, width), np.int8),
        aligned((width,), np.int16),
        digest_for(width),
        aligned((5,), np.float32),
    )


@step
def prepare(frame: Frame, vector: Array, space: QuerySpace) -> Query:
    q, levels = space.floats[0], space.bytes[1]
    along_mean = enter_frame(frame, vector, boolean(True), q, space.floats[1])
    energy, top, level_sum = dot(q, q), peak(q), i32(0)
    inverse = f32(1) / top
    for i in range(len(q)):
        share = q[i] * inverse
        space.bytes[0, i] = np.rint(share * f32(127))
        space.words[i] = np.rint(share * f32(_WORD_TOP))
        levels[i] = i32(share * f32(7.5) + f32(8))
        level_sum = i32(level_sum + levels[i])
    for word in range(len(q) // 64):
        digest_levels(levels, word, space.digest)
    # What ranking scores leave out of the true score, and so what its rounding is relative to.
    offset = energy if frame.metric == EUCLIDEAN else abs(along_mean) + dot(frame.mean, frame.mean)
    word_loss = top / (2 * _WORD_TOP) * len(q) ** 0.5
    return Query(
        space, f32(energy**0.5), top, level_sum, f32(word_loss), f32(_ROUNDING * offset + 1e-36)
    )


@step
def bound_by_sketch(
    query: Query, sketches: Array, slots: Array, count: int, slack: float, out: Array
) -> None:
    """Estimate the ranking scores of `count > 0` slots without bias, plus `slack` standard errors.

    `slots` and `out` have `SKETCH_ROOM` more entries, which are overwritten.
    """
    by, unit = query.space.factors, query.peak * f32(1 / 7.5)
    by[0], by[1], by[2] = 2 * unit, -query.peak, -query.level_sum * unit
    # A sketch errs only across its row, so at cosine `c` the error is at most `1 - c * c / 2` of
    # its usual size. The query times a row's signs is about `c * norm * sqrt(2 * width / pi)`.
    width = len(query.space.words)
    by[3] = slack * query.norm
    by[4] = (np.pi / 4 * slack / (width * max(query.norm, f32(1e-30)))) ** 0.5
    last = slots[count - 1]
    for c in range(u64(count), u64(count + SKETCH_ROOM)):
        slots[c] = last
    for c in range(min(count, SKETCHES_AHEAD)):
        prefetch_row(sketches, slots[c])
    start = 0
    while start < count:
        start += score_sketches(sketches, slots, start, query.space.digest, by, out)
    for c in range(count):
        out[c] += query.slop


@step
def code_product(query: Query, codes: Codes, slot: int) -> float:
    """The centred query times the centred row, from its int8 code."""
    scale = codes.terms[u64(slot), SCALE] * (query.peak * f32(1 / _WORD_TOP))
    return scale * f32(dot_code(codes.int8, slot, query.space.words))  # type: ignore[no-any-return]


@step
def code_score(query: Query, codes: Codes, slot: int, spread: float) -> tuple[float, float]:
    """The ranking score from the int8 code, and its error: the worst case when `spread` is 1."""
    terms = codes.terms[u64(slot)]
    loss = query.norm * terms[RESIDUAL] + query.word_loss * (terms[NORM] + terms[RESIDUAL])
    error = spread * loss + f32(_ROUNDING) * abs(terms[BIAS]) + query.slop
    return code_product(query, codes, slot) + terms[BIAS], error

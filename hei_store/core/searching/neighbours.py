"""The true neighbours of sample queries, and what it takes for a search to find each.

To scan for many queries at once, they are treated as atoms, which rows activate four at a time.
That is accurate to 4 bits, so it keeps spare rows, and int8 codes then put them in order.
"""

import numpy as np

from hei_store.core.arrays import Array, aligned, round_up
from hei_store.core.learning.atoms import Atoms, atom_norm, code_offset, tiles_of
from hei_store.core.learning.codes import BIAS, NORM, SCALE, Codes, Frame, enter_frame
from hei_store.core.learning.generation import Generation
from hei_store.core.machine import heap
from hei_store.core.machine.jit import boolean, f32, has, i32, kernel, u64
from hei_store.core.machine.simd import TILE_ROWS, activate_rows, at_least, lowest_bit
from hei_store.core.searching import probes
from hei_store.core.searching.probes import NO_PROMISE, ProbeSpace
from hei_store.core.searching.query import QuerySpace, code_product, prepare, query_space
from hei_store.core.vectors import unit
from hei_store.runtime.threads import in_chunks

# The facts about a neighbour: its ranking score, its closeness, its best promise, and its norm
# times the query's, which turns a closeness into a score.
SCORE, CLOSENESS, PROMISE, NORMS = range(4)
_KEPT = 128
_DUPLICATE = 0.975  # a closer row is the query itself or a copy, which would flatter the result


@kernel
def _enter(frame: Frame, queries: Array, out: Array, spare: Array) -> None:
    for q in range(len(queries)):
        enter_frame(frame, queries[q], boolean(True), out[q], spare)


@kernel
def _scan(
    tiles: Array, codes: Codes, live: Array, work: Array, floats: Array, best: tuple[Array, Array]
) -> None:
    """Fill each query's heap in `best`. `floats` has the queries' norms, their bars, and room."""
    (scores, slots), norms, bars, leads = best, floats[0], floats[1], floats[2]
    for q in range(len(scores)):
        heap.clear(scores[q], slots[q])
    for row in range(len(codes.terms)):
        if row % TILE_ROWS == 0:
            activate_rows(tiles, codes.int8, row, work)
        if not has(live, row):
            continue
        raw, offset, terms = work[row % TILE_ROWS], code_offset(codes.int8[row]), codes.terms[row]
        scale, bias = f32(terms[SCALE] / atom_norm(codes.int8.shape[1])), terms[BIAS]
        for q in range(len(leads)):
            leads[q] = f32(i32(raw[q] - offset)) * scale * norms[q] + bias - bars[q]
        for start in range(0, len(leads), 64):
            bits = at_least(leads, start, f32(0))
            while bits:
                at, bits = lowest_bit(bits, start), bits & (bits - u64(1))
                along = f32(i32(raw[at] - offset)) * scale
                if along <= _DUPLICATE * terms[NORM]:
                    heap.offer(scores[at], slots[at], along * norms[at] + bias, row)
                    bars[at] = scores[at, 0]


def _nearest(frame: Frame, codes: Codes, live: Array, queries: Array) -> Array:
    """Each query's `_KEPT` nearest slots, in no order, padded with `heap.EMPTY`."""
    count, width = len(queries), len(frame.shuffle)
    framed = np.zeros((round_up(count, 64), width), np.float32)
    _enter(frame, queries, framed, np.empty(width, np.float32))
    floats = aligned((3, len(framed)), np.float32)
    floats[0] = np.linalg.norm(framed.astype(np.float64), axis=1)
    floats[1] = np.where(np.arange(len(framed)) < count, -np.inf, np.inf)
    best = np.empty((count, _KEPT), np.float32), np.empty((count, _KEPT), np.int64)
    work = aligned((TILE_ROWS, len(framed)), np.int32)
    _scan(tiles_of(unit(framed)), codes, live, work, floats, best)
    return best[1]


@kernel
def _observe(
    index: tuple[Frame, Codes, Atoms, int],
    queries: Array,
    neighbours: Array,
    spaces: tuple[QuerySpace, ProbeSpace],
    fits: Array,
    facts: Array,
) -> None:
    frame, codes, atoms, selected = index
    for q in range(len(queries)):
        query, slots, out = prepare(frame, queries[q], spaces[0]), neighbours[q], facts[q]
        per_cosine, fits[q] = probes.activate(atoms, query, spaces[1])
        for n in range(_KEPT):
            promise = probes.best_promise(atoms, spaces[1], codes.features[slots[n], :selected])
            product, terms = code_product(query, codes, slots[n]), codes.terms[slots[n]]
            out[SCORE, n] = product + terms[BIAS]
            out[NORMS, n] = max(query.norm * terms[NORM], f32(1e-30))
            out[CLOSENESS, n] = product / out[NORMS, n]
            out[PROMISE, n] = (
                (promise - NO_PROMISE) / per_cosine if promise > NO_PROMISE else -np.inf
            )


def survey(
    generation: Generation, codes: Codes, live: Array, queries: Array
) -> tuple[Array, Array]:
    """The queries' fits, and (fact, query, neighbour) with the nearest neighbour first.

    Queries with too few neighbours other than copies are left out.
    """
    frame, atoms = generation.frame, generation.pair_atoms
    index = frame, codes, atoms, generation.config.views[0].k

    def study(part: slice) -> tuple[Array, Array]:
        nearest = _nearest(frame, codes, live, queries[part])
        full = (nearest != heap.EMPTY).all(1)
        slots = nearest[full].astype(np.uint32)
        fits, facts = np.empty(len(slots)), np.empty((len(slots), 4, _KEPT), np.float32)
        spaces = query_space(generation.width), probes.probe_space(len(atoms.gram))
        _observe(index, queries[part][full], slots, spaces, fits, facts)
        order = np.argsort(-facts[:, None, SCORE], kind="stable")
        return fits, np.take_along_axis(facts, order, 2)

    parts = in_chunks(len(queries), 256, study) or [study(slice(0))]
    fits, facts = map(np.concatenate, zip(*parts, strict=True))
    return fits, facts.astype(np.float64).swapaxes(0, 1)

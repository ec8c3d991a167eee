"""Fitting atoms to a corpus, by gradient descent on what each row's own picks leave unexplained.

Rows pick as they will in the index. No step uses BLAS, whose threads would spin against ours, and
whose results differ from one CPU to another.
"""

from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import Array, aligned
from hei_store.core.learning.atoms import Atoms, atom_norm, code_offset, select, tiles_of
from hei_store.core.learning.codes import NORM, SCALE, Codes
from hei_store.core.machine.jit import f32, i32, kernel
from hei_store.core.machine.simd import TILE_ROWS, activate_rows
from hei_store.core.vectors import unit
from hei_store.runtime.threads import in_chunks

_PICKS = 6
_SHRINK = 0.7  # damped picks overlap, so their plain sum would overshoot the row
_ROWS_PER_ATOM = 8  # in one round
_PASSES, _FEWEST_ROUNDS, _MOST_ROUNDS = 2.5, 24, 96
_FIRST_RATE, _LAST_RATE = 6.0, 0.15  # how many times a round replaces what an atom knew


class _Picks(NamedTuple):
    """Some rows, taken as unit vectors, and the atoms that they picked."""

    int8: Array
    scales: Array  # from a code to its unit vector
    features: Array
    weights: Array


@kernel
def _cosines(tiles: Array, rows: Array, scale: float, work: Array, out: Array) -> None:
    for row in range(len(rows)):
        if row % TILE_ROWS == 0:
            activate_rows(tiles, rows, row, work)
        raw, offset, cosines = work[row % TILE_ROWS], code_offset(rows[row]), out[row]
        for a in range(len(raw)):
            cosine = i32(np.rint(f32(i32(raw[a] - offset)) * f32(scale)))
            cosines[a] = min(max(cosine, i32(-127)), i32(127))


def _quantise(directions: Array) -> Atoms:
    count, width = directions.shape
    length = 25 * width**0.5  # a byte then holds five standard deviations
    rows = np.rint(directions * length).clip(-127, 127).astype(np.int8)
    atoms = Atoms(tiles_of(directions), aligned((count, count), np.int8))
    scale = 127 / (length * atom_norm.py_func(width))  # type: ignore[attr-defined]
    _cosines(atoms.tiles, rows, scale, aligned((TILE_ROWS, count), np.int32), atoms.gram)
    return atoms


@kernel
def _descend(picks: _Picks, rates: Array, directions: Array, rest: Array) -> None:
    """Move each row's atoms towards the part of it that their weighted sum misses."""
    for row in range(len(picks.features)):
        code, scale, features = picks.int8[row], picks.scales[row], picks.features[row]
        for i in range(len(rest)):
            rest[i] = scale * f32(code[i])
        for pick in range(_PICKS):
            weight, atom = f32(_SHRINK) * picks.weights[row, pick], directions[features[pick]]
            for i in range(len(rest)):
                rest[i] -= weight * atom[i]
        for pick in range(_PICKS):
            weight, atom = picks.weights[row, pick], directions[features[pick]]
            size = weight / (f32(1) / rates[features[pick]] + weight * weight)  # never overshoots
            for i in range(len(rest)):
                atom[i] += size * rest[i]


def _improve(directions: Array, codes: Codes, slots: Array, rate: float) -> Array:
    atoms = _quantise(directions)

    def pick(part: slice) -> _Picks:
        rows = codes.part(slots[part])
        features, values = select(atoms, rows, _PICKS)
        norms = np.maximum(rows.terms[:, NORM], 1e-20)
        return _Picks(rows.int8, rows.terms[:, SCALE] / norms, features, values / norms[:, None])

    parts = in_chunks(len(slots), 2048, pick)
    usage = np.full(len(directions), 0.01)
    for picks in parts:
        usage += np.bincount(picks.features.ravel(), picks.weights.ravel() ** 2, len(usage))
    rates, rest = (rate / usage).astype(np.float32), aligned(directions.shape[1:], np.float32)
    for picks in parts:
        _descend(picks, rates, directions, rest)
    return unit(directions)


def learn(codes: Codes, count: int, rng: np.random.Generator) -> Atoms:
    """Fit `count` atoms to any number of rows, none included."""
    rows, width = codes.int8.shape
    directions = rng.standard_normal((count, width), np.float32)  # the noise parts equal seeds
    order, size = rng.permutation(rows), min(rows, _ROWS_PER_ATOM * count)
    directions[:rows] += codes.int8[order[:count]]
    directions = unit(directions)
    rounds = int(np.clip(_PASSES * rows / size, _FEWEST_ROUNDS, _MOST_ROUNDS)) if rows else 0
    for n, rate in enumerate(np.geomspace(_FIRST_RATE, _LAST_RATE, rounds).tolist()):
        slots = order[np.arange(n * size, (n + 1) * size) % rows]
        directions = _improve(directions, codes, slots, rate)
    return _quantise(directions)

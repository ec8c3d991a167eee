"""The learned view: unit directions fitted to the data so that its activations are diverse."""

from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import LINE, Array, aligned
from hei_store.core.codes import NORM, SCALE, Codes
from hei_store.core.jit import f32, i32, in_chunks, kernel, step
from hei_store.core.simd import TILE_ATOMS, TILE_ROWS, activate_rows
from hei_store.core.vectors import unit

SAMPLES_PER_ATOM = 48
DAMPING = 0.5  # no damping, or full damping, needs 1.5 to 2 times the candidates
ZERO = 8  # atoms are stored as 4-bit unsigned numbers around this
_SPARSITY = (1, 1) + (4,) * 8  # atoms a row in each round: k-means, then sparse coding
_TAKEN = -(2**30)


class Atoms(NamedTuple):
    tiles: Array  # uint8 (atoms / 16, width / 8, 64), laid out for `simd.activate_one`
    gram: Array  # int8 (atoms, atoms): 127 times the cosine of each pair


NO_ATOMS = Atoms(np.zeros((0, 0, LINE), np.uint8), np.zeros((0, 0), np.int8))


def atom_count(rows: int) -> int:
    """How many atoms suit a collection of this size."""
    return 512 << sum(rows >= size for size in (2**16, 2**19, 2**22))


@step
def atom_norm(width: int) -> float:
    """The length of a stored atom, at which its 4 bits lose least."""
    return 2.7 * width**0.5  # type: ignore[no-any-return]


def tiles_of(directions: Array) -> Array:
    """Unit vectors, a multiple of 64 of them, as `Atoms.tiles`."""
    count, width = directions.shape
    levels = np.clip(np.rint(directions * atom_norm.py_func(width)), 1 - ZERO, ZERO - 1)  # type: ignore[attr-defined]
    tiles = aligned((count // TILE_ATOMS, width // 8, LINE), np.uint8)
    halves = (levels + ZERO).astype(np.uint8).reshape(-1, TILE_ATOMS, width // 8, 2, 4)
    tiles[:] = (halves[..., 0, :] | halves[..., 1, :] << 4).swapaxes(1, 2).reshape(tiles.shape)
    return tiles


def _quantise(directions: Array) -> Atoms:
    return Atoms(tiles_of(directions), np.rint(directions @ directions.T * 127).astype(np.int8))


@step
def code_offset(code: Array) -> int:
    """What the atoms' unsigned storage adds to each activation of this code."""
    total = i32(0)
    for i in range(len(code)):
        total = i32(total + code[i])
    return i32(total * ZERO)  # type: ignore[no-any-return]


@kernel
def _select(
    atoms: Atoms, codes: Codes, damping: float, features: Array, values: Array, work: Array
) -> None:
    """Pick each row's atoms greedily; a pick takes `damping` of its share from similar atoms."""
    count, width = len(atoms.gram), codes.int8.shape[1]
    # An argmax vectorises if the index rides in the value's low bits. `gain` makes room for it.
    gain, high_bits = i32(max(1, 2**26 // (127 * ZERO * width))), i32(-count)
    for row in range(len(features)):
        if row % TILE_ROWS == 0:
            activate_rows(atoms.tiles, codes.int8, row, work)
        strength, offset, best = work[row % TILE_ROWS], code_offset(codes.int8[row]), i32(_TAKEN)
        for a in range(count):
            strength[a] = i32(i32(strength[a] - offset) * gain)
            best = i32(max(best, i32((strength[a] & high_bits) | a)))
        for pick in range(features.shape[1]):
            atom = best & (count - 1)
            features[row, pick] = atom
            values[row, pick] = strength[atom] * codes.terms[row, SCALE] / (gain * atom_norm(width))
            if pick == features.shape[1] - 1:
                break
            share, like = i32(max(strength[atom], 0) * damping / 127), atoms.gram[atom]
            strength[atom], best = _TAKEN, i32(-(2**31))
            for a in range(count):
                strength[a] = i32(strength[a] - i32(share * like[a]))
                best = i32(max(best, i32((strength[a] & high_bits) | a)))


def select(atoms: Atoms, codes: Codes, k: int, damping: float = DAMPING) -> tuple[Array, Array]:
    """Each row's `k` atoms and their activations."""
    shape = len(codes.int8), k
    features, values = np.empty(shape, np.uint16), np.empty(shape, np.float32)
    work = aligned((TILE_ROWS, len(atoms.gram)), np.int32)
    _select(atoms, codes, damping, features, values, work)
    return features, values


@kernel
def _accumulate(codes: Codes, features: Array, values: Array, usage: Array, fit: Array) -> None:
    """Add up the normal equations of fitting atoms to the rows' directions."""
    for row in range(len(features)):
        norm = codes.terms[row, NORM]
        if norm < 1e-30:
            continue
        code = codes.int8[row]
        for pick in range(features.shape[1]):
            weight, atom = values[row, pick] / norm, features[row, pick]
            for other in range(features.shape[1]):
                usage[atom, features[row, other]] += weight * (values[row, other] / norm)
            total, factor = fit[atom], f32(weight * (codes.terms[row, SCALE] / norm))
            for i in range(len(code)):
                total[i] += factor * f32(code[i])


def _refit(directions: Array, sample: Codes, sparsity: int) -> Array:
    atoms, ridge = _quantise(directions), np.float32(1e-2)  # the ridge holds an unused atom still
    picks = in_chunks(
        len(sample.int8), 4096, lambda rows: select(atoms, sample.part(rows), sparsity, 1.0)
    )
    features, values = (np.concatenate(arrays) for arrays in zip(*picks, strict=True))
    usage, fit = ridge * np.eye(len(directions), dtype=np.float32), ridge * directions
    _accumulate(sample, features, values, usage, fit)
    return unit(fit if sparsity == 1 else np.linalg.solve(usage, fit))


def learn(sample: Codes, count: int, rng: np.random.Generator) -> Atoms:
    """Fit `count` atoms to a sample of any size, none included."""
    rows, width = sample.int8.shape
    directions = rng.standard_normal((count, width), np.float32)  # the noise parts equal seeds
    seeds = rng.permutation(rows)[:count]
    directions[: len(seeds)] += sample.int8[seeds]
    directions = unit(directions)
    for sparsity in _SPARSITY if rows else ():
        directions = _refit(directions, sample, sparsity)
    return _quantise(directions)

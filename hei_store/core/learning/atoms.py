"""The learned view: unit directions fitted to the data so that its activations are diverse."""

from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import LINE, Array, aligned
from hei_store.core.learning.codes import SCALE, Codes
from hei_store.core.machine.jit import i32, kernel, step
from hei_store.core.machine.simd import TILE_ATOMS, TILE_ROWS, activate_rows

# At 0.5 or 0.8 a search needs about a tenth more candidates. Queries and new rows must pick as the
# stored rows did, so a change to it is a change of format.
DAMPING = 0.65
ZERO = 8  # atoms are stored as 4-bit unsigned numbers around this
_TAKEN = -(2**30)


class Atoms(NamedTuple):
    tiles: Array  # uint8 (atoms / 16, width / 8, 64), laid out for `simd.activate_one`
    gram: Array  # int8 (atoms, atoms): 127 times the cosine of each pair


NO_ATOMS = Atoms(np.zeros((0, 0, LINE), np.uint8), np.zeros((0, 0), np.int8))


def atom_count(rows: int) -> int:
    """How many atoms suit a collection of this size."""
    return 256 << sum(rows >= size for size in (2**14, 2**16, 2**19, 2**22))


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


@step
def code_offset(code: Array) -> int:
    """What the atoms' unsigned storage adds to each activation of this code."""
    total = i32(0)
    for i in range(len(code)):
        total = i32(total + code[i])
    return i32(total * ZERO)  # type: ignore[no-any-return]


@step
def _gain(width: int) -> int:
    """An argmax vectorises if the index rides in the value's low bits. This makes room for it."""
    return i32(max(1, 2**26 // (127 * ZERO * width)))  # type: ignore[no-any-return]


@step
def first_pick(strength: Array, code: Array) -> int:
    """The strongest atom. `strength` has the code's raw activations, and is left to `next_pick`."""
    count, offset, gain, best = len(strength), code_offset(code), _gain(len(code)), i32(_TAKEN)
    for a in range(count):
        strength[a] = i32(i32(strength[a] - offset) * gain)
        best = i32(max(best, i32((strength[a] & i32(-count)) | a)))
    return best & (count - 1)  # type: ignore[no-any-return]


@step
def next_pick(atoms: Atoms, strength: Array, last: int) -> int:
    """The strongest atom once the `last` takes `DAMPING` of its share from similar ones."""
    count, like = len(strength), atoms.gram[last]
    share, best = i32(max(strength[last], 0) * DAMPING / 127), i32(-(2**31))
    strength[last] = _TAKEN
    for a in range(count):
        strength[a] = i32(strength[a] - i32(share * like[a]))
        best = i32(max(best, i32((strength[a] & i32(-count)) | a)))
    return best & (count - 1)  # type: ignore[no-any-return]


@kernel
def _select(atoms: Atoms, codes: Codes, features: Array, values: Array, work: Array) -> None:
    width = codes.int8.shape[1]
    unit = _gain(width) * atom_norm(width)
    for row in range(len(features)):
        if row % TILE_ROWS == 0:
            activate_rows(atoms.tiles, codes.int8, row, work)
        strength = work[row % TILE_ROWS]
        atom = first_pick(strength, codes.int8[row])
        for pick in range(features.shape[1]):
            if pick:
                atom = next_pick(atoms, strength, atom)
            features[row, pick] = atom
            values[row, pick] = strength[atom] * codes.terms[row, SCALE] / unit


def select(atoms: Atoms, codes: Codes, k: int) -> tuple[Array, Array]:
    """Each row's `k` atoms and their activations."""
    shape = len(codes.int8), k
    features, values = np.empty(shape, np.uint16), np.empty(shape, np.float32)
    work = aligned((TILE_ROWS, len(atoms.gram)), np.int32)
    _select(atoms, codes, features, values, work)
    return features, values

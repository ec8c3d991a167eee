"""Which pairs of atoms a query probes.

The query activates every atom, to one of 256 levels. A pair's *promise* is the sum of its two
levels, less what the stronger atom already explains of the weaker: the same damping by which rows
pick their atoms. A search probes every pair whose promise reaches a *floor*, so nothing is sorted.
"""

from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import Array, aligned
from hei_store.core.atoms import Atoms, atom_norm, code_offset
from hei_store.core.hyperedges import pair_key
from hei_store.core.jit import f32, i32, i64, step, u64
from hei_store.core.query import Query
from hei_store.core.simd import (
    activate_one,
    at_least,
    count_at_least,
    count_bits,
    damp,
    lowest_bit,
    prefetch_row,
)

MAX_PROBES = 32_768  # in one round
NO_FLOOR = 511  # above any promise
_DAMPING = 1.3
_STRONGEST, _ROWS_AHEAD = 8, 6

# Across models, corpora, values of k and kinds of query, the floor that reaches a given recall
# rises with two cosines: the query's to its k-th neighbour, and to its strongest atoms. So
# calibration has only an offset to find, and easy queries stop early. Stored calibrations depend
# on these two and on `_DAMPING`, so a change to any of them is a change of format.
_PER_CLOSENESS, _PER_FIT = 0.55, 0.85


class ProbeSpace(NamedTuple):
    """Room to choose one query's pairs."""

    activations: Array  # int32 (atoms,)
    levels: Array  # uint8 (2, atoms): each atom's own, and damped by one stronger atom
    strong: Array  # uint16 (atoms,): atoms that can lead a pair
    masks: Array  # uint64 (2, room): sets of 64 partners, and `leader << 32 | first partner`
    keys: Array  # uint32 (room,)


class Activation(NamedTuple):
    per_cosine: float  # levels
    fit: float  # the query's mean cosine to its strongest atoms


def probe_space(atoms: int) -> ProbeSpace:
    room = MAX_PROBES + atoms if atoms else 0
    return ProbeSpace(
        aligned((atoms,), np.int32),
        aligned((2, atoms), np.uint8),
        aligned((atoms,), np.uint16),
        aligned((2, room), np.uint64),
        aligned((room,), np.uint32),
    )


@step
def expected_promise(closeness: float, fit: float) -> float:
    """What the floor is measured down from, as a sum of cosines."""
    return _PER_CLOSENESS * closeness + _PER_FIT * fit


@step
def _mean_of_strongest(levels: Array) -> float:
    low, high = 0, 256  # at least `_STRONGEST` atoms reach the one, and fewer the other
    while high - low > 1:
        middle = (low + high) >> 1
        reached = count_at_least(levels, len(levels), middle)
        low, high = (middle, high) if reached >= _STRONGEST else (low, middle)
    excess = i32(0)
    for a in range(len(levels)):
        excess = i32(excess + max(i32(i32(levels[a]) - i32(low)), i32(0)))
    return low + excess / _STRONGEST  # type: ignore[no-any-return]


@step
def activate(atoms: Atoms, query: Query, space: ProbeSpace) -> Activation:
    """Fill `space.levels[0]`."""
    code, raw, levels = query.space.bytes[0], space.activations, space.levels[0]
    activate_one(atoms.tiles, code, raw)
    offset, top = code_offset(code), i32(1)
    for a in range(len(raw)):
        top = i32(max(top, i32(raw[a] - offset)))
    to_level = f32(255.5) / f32(top)
    for a in range(len(raw)):
        levels[a] = i32(max(f32(i32(raw[a] - offset)) * to_level, f32(0)))
    per_cosine = to_level * 127.0 * atom_norm(len(code)) * max(query.norm / query.peak, 1.0)
    return Activation(per_cosine, _mean_of_strongest(levels) / per_cosine)


@step
def _damp_by(atoms: Atoms, space: ProbeSpace, leader: int) -> None:
    level = i64(space.levels[0, leader])
    damp(space.levels, atoms.gram[leader], level, int(level * (_DAMPING * 128 / 127)))


@step
def best_promise(atoms: Atoms, space: ProbeSpace, features: Array) -> int:
    """The highest floor at which a row with these atoms is a candidate; 0 if there is none."""
    best = 0
    for leader in features:
        _damp_by(atoms, space, leader)
        for partner in features:
            if partner != leader and space.levels[1, partner]:
                best = max(best, i64(space.levels[0, leader]) + i64(space.levels[1, partner]))
    return best


@step
def _list_leaders(space: ProbeSpace, floor: int) -> int:
    count = u64(0)
    for start in range(0, len(space.strong), 64):
        bits = at_least(space.levels[0], start, (floor + 1) >> 1)
        while bits:
            space.strong[count] = lowest_bit(bits, start)
            bits, count = bits & (bits - u64(1)), count + u64(1)
    return i64(count)  # type: ignore[no-any-return]


@step
def pairs_between(atoms: Atoms, space: ProbeSpace, floor: int, ceiling: int) -> int:
    """List in `space.keys` the pairs with `1 <= floor <= promise < ceiling`.

    Returns how many, or -1 if there are more than `MAX_PROBES`.
    """
    levels, damped = space.levels[0], space.levels[1]
    masks, origins = space.masks[0], space.masks[1]
    leaders, listed, pairs = space.strong[: _list_leaders(space, floor)], u64(0), 0
    for i in range(-_ROWS_AHEAD, len(leaders)):
        if i + _ROWS_AHEAD < len(leaders):
            prefetch_row(atoms.gram, leaders[i + _ROWS_AHEAD])
        if i < 0:
            continue
        leader = leaders[i]
        _damp_by(atoms, space, leader)
        least, most = max(floor - i64(levels[leader]), 1), max(ceiling - i64(levels[leader]), 1)
        for start in range(0, len(levels), 64):
            bits = at_least(damped, start, least) & ~at_least(damped, start, most)
            masks[listed], origins[listed] = bits, u64(leader) << u64(32) | u64(start)
            listed += u64(bits != 0)
            pairs += count_bits(bits)
        if pairs > MAX_PROBES:
            return -1
    # One flat loop, as a loop for each mask would be mispredicted each time.
    at, kept, bits = u64(0), u64(0), masks[0]
    for _ in range(pairs):
        leader, partner = origins[at] >> u64(32), lowest_bit(bits, origins[at] & u64(0xFFFF))
        space.keys[kept] = pair_key(leader, partner)
        kept += u64((levels[partner] < levels[leader]) | (partner < leader))  # once for a tie
        bits &= bits - u64(1)
        following, done = masks[at + u64(1)], u64(bits == 0)
        at, bits = at + done, bits | (following & (u64(0) - done))
    return i64(kept)  # type: ignore[no-any-return]

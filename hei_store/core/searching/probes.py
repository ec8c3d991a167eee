"""Which pairs of atoms a query probes.

The query activates every atom, to one of 256 levels. A pair's *promise* is the sum of its two
levels, less what the stronger atom, its *leader*, already explains of the weaker: the same damping
by which rows pick their atoms. A search probes every pair whose promise reaches a *floor*, so
nothing is sorted.

Damping stops growing once two atoms are `simd.MOST_ALIKE`. Templated text gives atoms that are
nearly equal, and a row that has two of them must not lose its promise for it.
"""

from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import Array, aligned
from hei_store.core.learning.atoms import Atoms, atom_norm, code_offset, first_pick, next_pick
from hei_store.core.learning.hyperedges import pair_key
from hei_store.core.machine.jit import f32, i32, i64, step, u64
from hei_store.core.machine.simd import (
    MOST_ALIKE,
    activate_one,
    at_least,
    count_at_least,
    count_bits,
    damped_between,
    lowest_bit,
    prefetch,
    prefetch_row,
)
from hei_store.core.searching.query import Query

MAX_PROBES = 32_768  # in one round
_REST = 32  # the level of no activation; a strong leader can carry a partner that is below it
NO_PROMISE = 2 * _REST  # that of two atoms at rest, from which promises in cosines are measured
NO_FLOOR = 511  # above any promise
_DAMPING = 1.1 * 128 / 127  # raising this, or `MOST_ALIKE`, would undermine stored calibrations
_STRONGEST, _ROWS_AHEAD = 8, 6


class ProbeSpace(NamedTuple):
    """Room to choose one query's pairs."""

    activations: Array  # int32 (atoms,)
    levels: Array  # uint8 (atoms,)
    strong: Array  # uint16 (atoms,): atoms that can lead a pair
    masks: Array  # uint64 (2, room): sets of 64 partners, and `leader << 32 | first partner`
    partners: Array  # uint64 (atoms / 64,): a bitmap of one leader's partners
    keys: Array  # uint32 (room,)


class Activation(NamedTuple):
    per_cosine: float  # levels
    fit: float  # the query's mean cosine to its strongest atoms


def probe_space(atoms: int) -> ProbeSpace:
    room = MAX_PROBES + atoms if atoms else 0
    return ProbeSpace(
        aligned((atoms,), np.int32),
        aligned((atoms,), np.uint8),
        aligned((atoms,), np.uint16),
        aligned((2, room), np.uint64),
        aligned((atoms // 64,), np.uint64),
        aligned((room,), np.uint32),
    )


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
    return low - _REST + excess / _STRONGEST  # type: ignore[no-any-return]


@step
def activate(atoms: Atoms, query: Query, space: ProbeSpace) -> Activation:
    """Fill `space.levels`."""
    code, raw, levels = query.space.bytes[0], space.activations, space.levels
    activate_one(atoms.tiles, code, raw)
    offset, top = code_offset(code), i32(1)
    for a in range(len(raw)):
        top = i32(max(top, i32(raw[a] - offset)))
    to_level = f32(255.5 - _REST) / f32(top)
    for a in range(len(raw)):
        levels[a] = i32(max(f32(i32(raw[a] - offset)) * to_level + f32(_REST), f32(0)))
    per_cosine = to_level * 127.0 * atom_norm(len(code)) * max(query.norm / query.peak, 1.0)
    return Activation(per_cosine, _mean_of_strongest(levels) / per_cosine)


@step
def _share(level: int) -> int:
    """What a leader takes from a partner, in 128ths of a level for each unit of likeness."""
    return int(max(level - _REST, 0) * _DAMPING)


@step
def _damped(atoms: Atoms, levels: Array, leader: int, partner: int) -> int:
    """What damping leaves of one partner's level, or less than 0 in place of 0."""
    like = min(max(i64(atoms.gram[u64(leader), u64(partner)]), 0), MOST_ALIKE)
    return i64(levels[u64(partner)]) - (like * _share(i64(levels[u64(leader)])) >> 7)  # type: ignore[no-any-return]


@step
def best_promise(atoms: Atoms, space: ProbeSpace, features: Array) -> int:
    """A floor at which a row with these atoms is a candidate, or 0.

    Only the pairs of its strongest atom are tried. They nearly always include the best.
    """
    levels, strongest, left = space.levels, 0, 0
    for atom in features:
        strongest = max(strongest, i64(levels[u64(atom)]) << 16 | i64(atom))
    leader = strongest & 0xFFFF
    for atom in features:
        left = max(left, _damped(atoms, levels, leader, i64(atom)) * i64(atom != leader))
    return (strongest >> 16) + left if left else 0


@step
def add_own_pair(atoms: Atoms, query: Query, space: ProbeSpace, pairs: int, floor: int) -> int:
    """Add to the `pairs` above `floor` one that the query would be filed under as a row.

    So a stored row always finds itself. Returns the new count, and spends `space.activations`.
    """
    first = first_pick(space.activations, query.space.bytes[0])
    second = next_pick(atoms, space.activations, first)
    space.keys[pairs] = pair_key(first, second)
    left = _damped(atoms, space.levels, first, second)
    return pairs + int(left < max(floor - i64(space.levels[first]), 1))


@step
def _list_leaders(space: ProbeSpace, floor: int) -> int:
    count = u64(0)
    for start in range(0, len(space.strong), 64):
        bits = at_least(space.levels, start, (floor + 1) >> 1)
        while bits:
            space.strong[count] = lowest_bit(bits, start)
            bits, count = bits & (bits - u64(1)), count + u64(1)
    return i64(count)  # type: ignore[no-any-return]


@step
def _mark_partners(atoms: Atoms, space: ProbeSpace, leader: int, floor: int, ceiling: int) -> bool:
    """Fill `space.partners` with the weaker atoms that `pairs_between` wants, if there can be any.

    Of two atoms at the same level, the later leads.
    """
    levels, likeness, level = space.levels, atoms.gram[leader], i64(space.levels[leader])
    least, most, share = max(floor - level, 1), min(ceiling - level - 1, 255), _share(level)
    if least > most:
        return False
    for word in range(len(space.partners)):
        start, lower = 64 * word, (u64(1) << u64(leader & 63)) - u64(1)
        earlier = ~u64(0) if word < leader >> 6 else lower * u64(word == leader >> 6)
        stronger = at_least(levels, start, level + 1) | at_least(levels, start, level) & ~earlier
        within = damped_between(levels, likeness, start, share, least, most)
        space.partners[word] = within & ~stronger
    return True


@step
def pairs_between(
    atoms: Atoms, space: ProbeSpace, floor: int, ceiling: int, directories: tuple[Array, Array]
) -> int:
    """List in `space.keys` the pairs with `NO_PROMISE < floor <= promise < ceiling`.

    Returns how many, or -1 if there are more than `MAX_PROBES`. Their entries in the segments'
    `directories` start loading meanwhile.
    """
    masks, origins = space.masks[0], space.masks[1]
    leaders, listed, pairs = space.strong[: _list_leaders(space, floor)], u64(0), 0
    for i in range(-_ROWS_AHEAD, len(leaders)):
        if i + _ROWS_AHEAD < len(leaders):
            prefetch_row(atoms.gram, leaders[i + _ROWS_AHEAD])
        if i < 0 or not _mark_partners(atoms, space, i64(leaders[i]), floor, ceiling):
            continue
        for word in range(len(space.partners)):
            bits = space.partners[word]
            masks[listed], origins[listed] = bits, u64(leaders[i]) << u64(32) | u64(64 * word)
            listed += u64(bits != 0)
            pairs += count_bits(bits)
        if pairs > MAX_PROBES:
            return -1
    # One flat loop, as a loop for each mask would be mispredicted each time.
    at, bits = u64(0), masks[0]
    for pair in range(pairs):
        leader, partner = origins[at] >> u64(32), lowest_bit(bits, origins[at] & u64(0xFFFF))
        space.keys[pair] = key = pair_key(leader, partner)
        for directory in directories:
            if len(directory):
                prefetch(directory, key, 0)
        bits &= bits - u64(1)
        following, done = masks[at + u64(1)], u64(bits == 0)
        at, bits = at + done, bits | (following & (u64(0) - done))
    return pairs

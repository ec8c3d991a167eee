"""The order in which a query probes pairs of atoms, and how many it needs.

A pair's promise is the query's cosine to the sum of its two atoms, `(s_a + s_b) / |a + b|`.
Strengths are rounded to 256 levels so that counting sorts can do all of the ordering.
"""

from math import comb
from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import Array, aligned
from hei_store.core.atoms import Atoms, atom_norm, code_offset
from hei_store.core.hyperedges import pair_key
from hei_store.core.jit import f32, i32, i64, step, u64
from hei_store.core.query import Query
from hei_store.core.simd import activate_one

MIN_PROBES, MAX_PROBES = 16, 16_384
_POOL = 2  # pairs weighed for each one wanted; the rest are too weak to gain enough by it
_LEVELS = 256
# 128 / |a + b|, by the atoms' entry in the Gram matrix plus 128.
_WEIGHTS = np.rint(128 / np.sqrt(np.maximum(2 + np.arange(-128, 128) / 63.5, 1))).astype(np.uint8)

# Across models, corpora, values of k and kinds of query, the probes that reach a given recall fall
# exponentially with two cosines: the query's to its k-th neighbour, and to its best pair. So
# calibration has only the factor in front to find, and easy queries stop early.
_PER_CLOSENESS, _PER_FIT = 8.0, 3.0


class ProbeSpace(NamedTuple):
    """Room to rank one query's pairs."""

    strengths: Array  # int32 (2, atoms): each atom's level, and the atoms worth sorting
    ranked: Array  # uint16 (2, atoms): atoms by falling level, and those levels
    counts: Array  # uint32 (2, 514): atoms at or above each level, and a sort's buckets
    pairs: Array  # uint32 (3, pool): the keys in order, then the pool's keys and buckets
    probed: Array  # uint64 bitmap of keys


def probe_space(atoms: int) -> ProbeSpace:
    return ProbeSpace(
        aligned((2, atoms), np.int32),
        aligned((2, atoms), np.uint16),
        aligned((2, 2 * _LEVELS + 2), np.uint32),
        aligned((3, 2 * _POOL * MAX_PROBES), np.uint32),
        aligned((comb(atoms, 2) // 64 + 1,), np.uint64),
    )


@step
def difficulty(closeness: float, fit: float) -> float:
    """What a query needs of probes, relative to others."""
    return np.exp(-_PER_CLOSENESS * closeness - _PER_FIT * fit)  # type: ignore[no-any-return]


@step
def rank_atoms(atoms: Atoms, query: Query, space: ProbeSpace) -> float:
    """Sort the atoms that the query activates. Return its fit: its cosine to its best pair."""
    code, levels, active = query.space.bytes[0], space.strengths[0], space.strengths[1]
    activate_one(atoms.tiles, code, levels)
    offset, top = code_offset(code), i32(1)
    for a in range(len(levels)):
        top = i32(max(top, i32(levels[a] - offset)))
    to_level = f32(_LEVELS - 0.5) / f32(top)
    for a in range(len(levels)):
        levels[a] = i32(max(f32(i32(levels[a] - offset)) * to_level, f32(0)))
    count = u64(0)
    for a in range(len(levels)):
        active[count] = a
        count += u64(levels[a] > 0)
    above, cursor = space.counts[0], space.counts[1]
    for level in range(len(above)):
        above[level] = 0
    for i in range(count):
        above[u64(levels[u64(active[i])])] += 1
    for level in range(_LEVELS - 1, -1, -1):
        cursor[level] = above[level + 1]
        above[level] += above[level + 1]
    for i in range(count):
        level = u64(levels[u64(active[i])])
        space.ranked[0, cursor[level]], space.ranked[1, cursor[level]] = active[i], level
        cursor[level] += 1
    if count < 2:
        return 0.0
    weight = _WEIGHTS[atoms.gram[space.ranked[0, 0], space.ranked[0, 1]] + 128] / 128
    strength = (i64(space.ranked[1, 0]) + space.ranked[1, 1]) / to_level * query.peak / 127
    return strength * weight / (query.norm * atom_norm(len(code)))  # type: ignore[no-any-return]


@step
def _partners(space: ProbeSpace, i: int, least_sum: int) -> int:
    """How many ranked atoms reach `least_sum` together with the `i`-th."""
    return i64(space.counts[0, u64(max(least_sum - i64(space.ranked[1, u64(i)]), 0))])  # type: ignore[no-any-return]


@step
def _least_sum(space: ProbeSpace, pairs: int) -> int:
    """The highest sum of two levels that at least this many pairs reach."""
    low, high, active = 0, 2 * _LEVELS, i64(space.counts[0, 0])
    while high - low > 1:
        middle, reached = (low + high) >> 1, 0
        for i in range(active):
            more = _partners(space, i, middle) - i - 1
            if more <= 0 or reached >= pairs:
                break
            reached += more
        low, high = (middle, high) if reached >= pairs else (low, middle)
    return low


@step
def rank_pairs(atoms: Atoms, space: ProbeSpace, count: int) -> int:
    """Put the keys of up to `count` pairs in `space.pairs[0]`, best first. Return how many."""
    ordered, keys, buckets = space.pairs[0], space.pairs[1], space.pairs[2]
    atom, level, cursor = space.ranked[0], space.ranked[1], space.counts[1]
    least_sum, size = _least_sum(space, _POOL * count), u64(0)
    for bucket in range(len(cursor)):
        cursor[bucket] = 0
    for i in range(space.counts[0, 0]):
        stop = min(_partners(space, i, least_sum), i + 1 + len(keys) - i64(size))
        if stop <= i + 1:
            break
        like = atoms.gram[atom[i]]
        for j in range(u64(i + 1), u64(stop)):
            promise = (u64(level[i]) + level[j]) * _WEIGHTS[u64(like[atom[j]] + 128)] >> u64(7)
            keys[size], buckets[size] = pair_key(atom[i], atom[j]), u64(2 * _LEVELS) - promise
            size += u64(1)
    for p in range(size):
        cursor[buckets[p] + u64(1)] += 1
    total = u64(0)
    for bucket in range(len(cursor)):
        total += cursor[bucket]
        cursor[bucket] = total
    for p in range(size):
        ordered[cursor[buckets[p]]] = keys[p]
        cursor[buckets[p]] += 1
    return min(count, i64(size))

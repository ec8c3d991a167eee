"""Hyperedge keys: each `r`-subset of a view's features, numbered densely.

Ascending features `f1 < f2 < ... < fr` have the number `C(f1, 1) + C(f2, 2) + ... + C(fr, r)`.
Each view's numbers start where the previous view's end, so views never share a key.
"""

from functools import cache
from itertools import combinations
from math import comb

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.machine.jit import kernel, step, u64
from hei_store.model.config import KEY_BITS, View


@cache
def subsets(k: int, r: int) -> Array:
    """The positions, within a selection of `k`, of each hyperedge: (hyperedges, r)."""
    return np.array(list(combinations(range(k), r)), np.uint16)


@cache
def _binomials(features: int, r: int) -> Array:
    table = [[min(comb(f, n + 1), 2**KEY_BITS) for f in range(features)] for n in range(r)]
    return np.array(table, np.uint64)


@step
def pair_key(a: int, b: int) -> int:
    """The key of two features of the first view, in either order."""
    high = u64(max(a, b))
    return (high * (high - u64(1)) >> u64(1)) + u64(min(a, b))  # type: ignore[no-any-return]


@kernel
def _number(selections: Array, positions: Array, binomials: Array, first: int, keys: Array) -> None:
    for row in range(len(selections)):
        for edge in range(len(positions)):
            key = u64(first)
            for n in range(positions.shape[1]):
                key += binomials[n, selections[row, positions[edge, n]]]
            keys[row, edge] = key


def keys_of(selections: Array, view: View, features: int, first_key: int) -> Array:
    """The keys of ascending `selections`, in the order of `subsets`: uint64 (rows, hyperedges)."""
    keys = np.empty((len(selections), view.hyperedges), np.uint64)
    positions, binomials = subsets(view.k, view.r), _binomials(features, view.r)
    _number(np.ascontiguousarray(selections), positions, binomials, first_key, keys)
    return keys

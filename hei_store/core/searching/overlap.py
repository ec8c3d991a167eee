"""The paper's first stage: candidates share a hyperedge with the query, and score by overlap.

A candidate's score sums, over each shared hyperedge `h`, the weight `log(N / (1 + |I(h)|))` times
`sum(|q_i * d_i| for i in h)`. `N` and `|I(h)|` count live rows, whatever the filter.
"""

from collections.abc import Sequence

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.learning.codes import Codes
from hei_store.core.learning.generation import FittedView
from hei_store.core.learning.hyperedges import subsets
from hei_store.core.machine.jit import f32, has, kernel, u64
from hei_store.core.machine.simd import prefetch
from hei_store.core.postings import Postings

_AHEAD = 12


@kernel
def _gather(
    slots: Array, starts: Array, stops: Array, masks: tuple[Array, Array], sizes: Array, out: Array
) -> int:
    """List the allowed postings as `slot << 16 | hyperedge`, and count the live ones."""
    (live, allowed), count = masks, u64(0)
    for start in starts:
        prefetch(slots, start, 0)
    for edge in range(len(starts)):
        size = u64(0)
        for slot in slots[starts[edge] : stops[edge]]:
            out[count] = u64(slot) << u64(16) | u64(edge)
            size += has(live, slot)
            count += has(allowed, slot)
        sizes[edge] += size
    return count  # type: ignore[no-any-return]


@kernel
def _score(
    codes: Codes,
    shared: Array,
    edges: tuple[Array, Array],
    places: tuple[Array, Array],
    products: Array,
    totals: Array,
    found: Array,
    scores: Array,
) -> int:
    """Add up `shared` postings into one score a candidate. Return the number of candidates.

    `edges` gives each hyperedge's weight and its features' columns in the query's selection,
    padded with a spare column. `places` maps a row's column and feature to the query's column.
    """
    (weights, columns), (first_feature, query_column), count = edges, places, u64(0)
    for i in range(len(shared)):
        ahead = shared[min(i + _AHEAD, len(shared) - 1)] >> u64(16)
        prefetch(codes.features, ahead, 0)
        prefetch(codes.activations, ahead, 0)
        prefetch(codes.activations, ahead, 1)
        slot, edge = shared[i] >> u64(16), shared[i] & u64(0xFFFF)
        for n in range(columns.shape[1]):
            totals[columns[edge, n]] += weights[edge]
        if i + 1 < len(shared) and shared[i + 1] >> u64(16) == slot:
            continue
        score = f32(0)
        for c in range(codes.features.shape[1]):
            column = query_column[first_feature[c] + codes.features[slot, c]]
            score += totals[column] * products[column] * codes.activations[slot, c]
        for c in range(len(totals)):
            totals[c] = 0
        found[count], scores[count] = slot, score
        count += u64(1)
    return count  # type: ignore[no-any-return]


def shared_postings(
    keys: Array, segments: Sequence[Postings], live: Array, allowed: Array
) -> tuple[Array, Array]:
    """The allowed postings of `keys`, as sorted `slot << 16 | key index`, and each list's size."""
    sizes, parts = np.zeros(len(keys), np.uint64), [np.zeros(0, np.uint64)]
    for postings in segments:
        if len(postings.keys):
            starts, stops = postings.spans(keys)
            out = np.empty(int((stops - starts).sum()) + 1, np.uint64)
            parts.append(out[: _gather(postings.slots, starts, stops, (live, allowed), sizes, out)])
    shared = np.concatenate(parts)
    shared.sort()
    return shared, sizes


class Overlap:
    """The overlap score for one generation's views."""

    def __init__(self, views: Sequence[FittedView]) -> None:
        self._spare = views[-1].columns.stop
        widest = max(fitted.view.r for fitted in views)
        self._columns = np.vstack(
            [
                np.pad(
                    subsets(view.k, view.r) + columns.start,
                    ((0, 0), (0, widest - view.r)),
                    constant_values=self._spare,
                )
                for view, _, _, columns, _ in views
            ]
        ).astype(np.uint32)
        starts = np.cumsum([0, *(fitted.features for fitted in views)], dtype=np.uint32)
        self._first_feature = np.repeat(starts[:-1], [fitted.view.k for fitted in views])
        self._feature_count = int(starts[-1])

    def score(
        self, query: Codes, codes: Codes, shared: Array, sizes: Array, rows: int
    ) -> tuple[Array, Array]:
        """The candidates among `shared_postings`, in ascending order, and their scores."""
        query_column = np.full(self._feature_count, self._spare, np.uint32)
        query_column[self._first_feature + query.features[0]] = np.arange(self._spare)
        products, totals = np.zeros((2, self._spare + 1), np.float32)
        products[:-1] = query.activations[0]
        edges = np.log(max(rows, 1) / (1.0 + sizes)).astype(np.float32), self._columns
        found, scores = np.empty(len(shared), np.uint32), np.empty(len(shared), np.float32)
        places = self._first_feature, query_column
        count = _score(codes, shared, edges, places, products, totals, found, scores)
        return found[:count], scores[:count]

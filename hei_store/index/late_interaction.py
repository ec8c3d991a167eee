"""Late interaction (Khattab and Zaharia, 2020): documents ranked by MaxSim.

A document's score is the sum, over the query vectors, of each one's best match among the
document's allowed rows. Each query vector's nearest rows nominate documents, int8 codes bound
those documents' scores, and the few that can still reach the top are scored exactly.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import log10
from typing import NamedTuple

import numpy as np

from hei_store.core import vectors
from hei_store.core.arrays import Array, runs
from hei_store.core.bitmaps import bitmap_of, holds, unpack
from hei_store.core.searching import maxsim
from hei_store.core.snapshot import Allowed, Snapshot
from hei_store.index.version import Version
from hei_store.model.filters import Attribute, Field
from hei_store.model.rows import matrix_of

_SCAN_BELOW = 16_384  # rows; bounding them all costs no more than nominating some
_PAIRS, _ROWS = 2**18, 8192  # of a query vector and a row, and of rows, held at once
_LEAST_WATCHED = 10  # leaders; fewer could all come early by luck
_LEAST_RECALL = 0.8  # of one query vector's nearest rows
_FEW_VECTORS, _MOST_CHANCES = 3, 8
_SAMPLED = 16  # documents, for the typical score
_STANDARD_ERRORS = 6  # allowed to an int8 score, unless the search is exact


class _Bounded(NamedTuple):
    """Documents, each with a floor and a ceiling that order as its score does."""

    labels: Array
    floors: Array
    ceilings: Array


class Groups:
    """A version's slots, dead ones too, divided by their values. One that lacks any is alone."""

    def __init__(self, version: Version, fields: Sequence[Field]) -> None:
        labels = version.overlays(fields[0]).labels()
        alone = labels == 0
        for field in fields[1:]:
            if (others := version.overlays(field).labels()).any():
                _, labels = np.unique(others << 32 | labels, return_inverse=True)
            if field is not Attribute.OWNER:
                alone |= others == 0
        labels[alone] = labels.max() + 1 + np.arange(np.count_nonzero(alone))
        self.labels = labels.astype(np.int32)  # each slot's group
        self._order = np.argsort(self.labels, kind="stable").astype(np.uint32)
        self._edges = np.concatenate([[0], np.cumsum(np.bincount(labels))])

    def members(self, labels: Array, among: Array) -> Array:
        """The slots of these groups that are in the bitmap `among`, group by group."""
        slots = self._order[runs(self._edges[labels], self._edges[labels + 1])]
        return np.compress(holds(among, slots), slots)

    def every_member(self, among: Array) -> Array:
        """The slots of the bitmap `among`, group by group."""
        return self._order[unpack(among, len(self._order))[self._order]]


def best(
    version: Version,
    queries: Array,
    fields: tuple[Field, ...],
    k: int,
    recall: float,
    allowed: Allowed,
) -> tuple[Array, Array]:
    """The `k` best documents: each one's slot closest to any query vector, and its score."""
    if (groups := version.groups.get(fields)) is None:
        groups = version.groups[fields] = Groups(version, fields)
    documents = _Documents(version.snapshot(), queries, groups, recall)
    labels, floors, ceilings = _candidates(documents, max(k, _LEAST_WATCHED), recall, allowed)
    finalists = groups.members(labels[ceilings >= np.sort(floors)[-k:][0]], allowed.bitmap)
    exact = [documents.scored(version, slots) for slots in documents.batches(finalists)]
    closest, totals = map(np.concatenate, zip(*exact, strict=True))
    order = np.lexsort((closest, -totals))[:k]
    return closest[order], totals[order]


def _candidates(documents: _Documents, watched: int, recall: float, left: Allowed) -> _Bounded:
    """Documents that include the best `watched`, with the given recall.

    Nominees are taken in order until two tests pass. The last leader to arrive must lie far
    behind, which speaks for the nominees not taken. And the leaders must score most of the way from
    a typical document to the limit for one that nothing nominated; all the way would be a proof.
    Where documents match many query vectors weakly they do not, and the search ends as a scan.
    """
    groups, scan_below = documents.groups, max(_SCAN_BELOW, 7 * left.size // 8)
    if recall == 1 or left.size < scan_below:
        return documents.bounded(groups.every_member(left.bitmap))
    nines = -log10(1 - recall)
    wanted, patience, share = 6 * watched * max(1, nines), 1 + nines / 2, 0.45 + 0.075 * nines
    typical = documents.typical_score(left)
    nominees, limit = documents.nominees(6 * watched, left)
    found = _joined([])
    while True:
        taken, nominees = np.split(nominees, [max(int(wanted) - len(found.labels), watched)])
        slots = groups.members(taken, left.bitmap)
        found = _joined([found, documents.bounded(slots)])
        left = Allowed(left.bitmap ^ bitmap_of(slots, len(groups.labels)), left.size - len(slots))
        leaders = np.argsort(-found.floors, kind="stable")[:watched]
        wanted = max(wanted, patience * leaders.max())
        if len(found.labels) >= int(wanted):
            if found.floors[leaders[-1]] - typical >= share * (limit - typical):
                return found
            wanted = 4 * len(found.labels)
        if left.size < scan_below:
            return _joined([found, documents.bounded(groups.every_member(left.bitmap))])
        if not len(nominees):
            nominees, limit = documents.nominees(max(6 * watched, len(found.labels) // 2), left)


def _joined(parts: list[_Bounded]) -> _Bounded:
    nothing = np.zeros(0, np.int32), np.zeros(0), np.zeros(0)
    return _Bounded(*map(np.concatenate, zip(nothing, *parts, strict=True)))


class _Documents:
    """One query against a snapshot's groups. Methods take slots that lie group by group."""

    def __init__(self, snapshot: Snapshot, queries: Array, groups: Groups, recall: float) -> None:
        self.snapshot, self.queries, self.groups = snapshot, queries, groups
        self._frame, width = snapshot.generation.frame, snapshot.generation.width
        # With a few query vectors a good document may match only one. More give it more chances.
        chances = min(max(1, len(queries) / _FEW_VECTORS) ** 2, _MOST_CHANCES)
        self._recall_each = max(_LEAST_RECALL, 1 - (1 - recall) * chances)
        self._spread = 1.0 if recall == 1 else min(1.0, _STANDARD_ERRORS / width**0.5)

    def nominees(self, depth: int, among: Allowed) -> tuple[Array, float]:
        """The groups of each query vector's nearest rows, those that most vectors name first.

        Also the limit to any other group's score: that of every vector's last nearest row.
        """
        snapshot, labels, depth = self.snapshot, self.groups.labels, min(depth, among.size)
        plan = snapshot.plan(self._recall_each)
        nearest = [snapshot.shortlist(query, depth, plan, among).copy() for query in self.queries]
        named = np.concatenate([np.unique(labels[slots]) for slots in nearest])
        distinct, votes = np.unique(named, return_counts=True)
        last = maxsim.lowest(self._frame, snapshot.codes, self.queries, nearest)
        limit = maxsim.summed(self._frame, self.queries, last[:, None]).item()
        return distinct[np.argsort(-votes, kind="stable")], limit

    def typical_score(self, among: Allowed) -> float:
        """The mean floor of a few evenly spaced groups."""
        at = np.flatnonzero(among.bitmap)
        at = at[:: max(1, len(at) // _SAMPLED)]
        words = among.bitmap[at]
        slots = 64 * at + np.bitwise_count(words ^ (words - 1)) - 1  # the first in each word
        sample = self.groups.members(np.unique(self.groups.labels[slots]), among.bitmap)
        return float(self.bounded(sample).floors.mean())

    def batches(self, slots: Array) -> Iterator[Array]:
        """Runs of whole groups, short enough for their scores to stay in cache."""
        size = min(_ROWS, 1 + _PAIRS // len(self.queries))
        starts = self._starts(slots)
        cuts = starts[np.flatnonzero(np.diff(starts // size, prepend=-1))].tolist()
        return (slots[start:stop] for start, stop in pairwise([*cuts, len(slots)]))

    def bounded(self, slots: Array) -> _Bounded:
        return _joined([self._bounded(batch) for batch in self.batches(slots)])

    def _bounded(self, slots: Array) -> _Bounded:
        starts = self._starts(slots)
        floors, ceilings = (
            maxsim.summed(self._frame, self.queries, np.maximum.reduceat(bound, starts, axis=1))
            for bound in self._bounds(slots)
        )
        return _Bounded(self.groups.labels[slots[starts]], floors, ceilings)

    def scored(self, version: Version, slots: Array) -> tuple[Array, Array]:
        """Each group's closest slot and exact score. Only possible best matches are read."""
        (low, high), starts = self._bounds(slots), self._starts(slots)
        floors = np.maximum.reduceat(low, starts, axis=1)
        slots = slots[(high >= floors.repeat(np.diff(starts, append=len(slots)), axis=1)).any(0)]
        ascending, starts = np.sort(slots), self._starts(slots)
        metric = self.snapshot.generation.config.metric
        stored = [row.vector for row in version.fetch(ascending)]
        matrix = matrix_of(stored, version.header.vector_type)
        scores = vectors.similarities(self.queries, matrix, metric)
        scores = scores[:, ascending.searchsorted(slots)]
        totals = np.maximum.reduceat(scores, starts, axis=1).sum(0).astype(np.float32)
        group_at = starts.searchsorted(np.arange(len(slots)), "right")
        return slots[np.lexsort((-scores.max(0), group_at))[starts]], totals

    def _bounds(self, slots: Array) -> maxsim.Bounds:
        return maxsim.bounds(self._frame, self.snapshot.codes, self.queries, slots, self._spread)

    def _starts(self, slots: Array) -> Array:
        return np.flatnonzero(np.diff(self.groups.labels[slots], prepend=-1))

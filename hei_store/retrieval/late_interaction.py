"""Late interaction (Khattab and Zaharia, 2020): documents ranked by MaxSim.

A document's score is the sum, over the query vectors, of each one's best match among the
document's allowed rows. Each query vector's nearest rows nominate documents, int8 codes bound
those documents' scores, and the few that can still reach the top are scored exactly.
"""

from collections.abc import Iterator
from itertools import pairwise
from math import log10

import numpy as np

from hei_store.core import maxsim, vectors
from hei_store.core.arrays import Array, bitmap_of
from hei_store.core.snapshot import Allowed, Snapshot
from hei_store.indexing.columns import Groups
from hei_store.indexing.reader import Found, Reader
from hei_store.retrieval.grouping import labelled

_SCAN_BELOW = 16_384  # rows; bounding them all costs no more than nominating some
_PAIRS = 2**18  # of a query vector and a row, held at once
_LEAST_WATCHED = 10  # leaders; fewer could all come early by luck
_NOMINATING_RECALL = 0.8  # a good document has many chances to be nominated
_STANDARD_ERRORS = 6  # allowed to an int8 score, unless the search is exact


def best_documents(
    reader: Reader, queries: Array, groups: Groups, k: int, recall: float, allowed: Allowed
) -> list[Found]:
    """The `k` best documents, each as its row that is closest to any query vector."""
    documents = _Documents(reader.state.snapshot, queries, groups, recall)
    labels, floors, ceilings = _candidates(documents, max(k, _LEAST_WATCHED), recall, allowed)
    finalists = groups.members(labels[ceilings >= np.sort(floors)[-k:][0]], allowed.bitmap)
    exact = [documents.scored(reader, slots) for slots in documents.batches(finalists)]
    closest, totals = map(np.concatenate, zip(*exact, strict=True))
    best = np.lexsort((closest, -totals))[:k]
    return labelled(reader.found(closest[best], totals[best]), groups)


def _candidates(
    documents: "_Documents", watched: int, recall: float, left: Allowed
) -> tuple[Array, Array, Array]:
    """The labels of documents that include the best, and the floors and ceilings of their scores.

    Nominees are taken in order until the last of the `watched` leaders lies far behind. Where
    nominations say little about MaxSim that never happens, and the search ends as a scan.
    """
    groups, everything = documents.groups, left.size
    nines = -log10(1 - recall) if recall < 1 else 0.0
    wanted, patience = int(watched * max(4, 4 * nines)), 1 + nines / 2
    labels, floors, ceilings = np.zeros(0, np.int32), np.zeros(0), np.zeros(0)
    nominees = labels
    while left.size and len(labels) < wanted:
        if recall == 1 or left.size < max(_SCAN_BELOW, 7 * everything // 8):
            slots = groups.every_member(left.bitmap)
        else:
            if not len(nominees):
                nominees = documents.nominees(max(6 * watched, len(labels) // 2), left)
            taken, nominees = np.split(nominees, [max(wanted - len(labels), watched)])
            slots = groups.members(taken, left.bitmap)
        bounded = [(labels, floors, ceilings), *map(documents.bounded, documents.batches(slots))]
        labels, floors, ceilings = map(np.concatenate, zip(*bounded, strict=True))
        if len(slots) == left.size:
            break
        left = Allowed(left.bitmap ^ bitmap_of(slots, len(groups.labels)), left.size - len(slots))
        last_leader = np.argsort(-floors, kind="stable")[:watched].max()
        wanted = max(wanted, int(patience * last_leader))
    return labels, floors, ceilings


class _Documents:
    """One query against a snapshot's groups. Methods take slots that lie group by group."""

    def __init__(self, snapshot: Snapshot, queries: Array, groups: Groups, recall: float) -> None:
        self.snapshot, self.queries, self.groups = snapshot, queries, groups
        self._frame, width = snapshot.generation.frame, snapshot.generation.width
        self._spread = 1.0 if recall == 1 else min(1.0, _STANDARD_ERRORS / width**0.5)

    def nominees(self, depth: int, among: Allowed) -> Array:
        """The groups of each query vector's nearest rows, those that most vectors name first."""
        snapshot, labels = self.snapshot, self.groups.labels
        plan = snapshot.plan(_NOMINATING_RECALL)
        named = [np.unique(labels[snapshot.shortlist(q, depth, plan, among)]) for q in self.queries]
        distinct, votes = np.unique(np.concatenate(named), return_counts=True)
        return distinct[np.argsort(-votes, kind="stable")]

    def batches(self, slots: Array) -> Iterator[Array]:
        """Runs of whole groups, short enough for their scores to stay in cache."""
        starts, size = self._starts(slots), max(1, _PAIRS // len(self.queries))
        cuts = starts[np.flatnonzero(np.diff(starts // size, prepend=-1))].tolist()
        return (slots[start:stop] for start, stop in pairwise([*cuts, len(slots)]))

    def bounded(self, slots: Array) -> tuple[Array, Array, Array]:
        """Each group's label, and a floor and a ceiling that order as its score does."""
        starts = self._starts(slots)
        floors, ceilings = (
            maxsim.summed(self._frame, self.queries, np.maximum.reduceat(bound, starts, axis=1))
            for bound in self._bounds(slots)
        )
        return self.groups.labels[slots[starts]], floors, ceilings

    def scored(self, reader: Reader, slots: Array) -> tuple[Array, Array]:
        """Each group's closest slot and exact score. Only rows that may be a best match are read."""
        (low, high), starts = self._bounds(slots), self._starts(slots)
        floors = np.maximum.reduceat(low, starts, axis=1)
        slots = slots[(high >= floors.repeat(np.diff(starts, append=len(slots)), axis=1)).any(0)]
        ascending, starts = np.sort(slots), self._starts(slots)
        metric = self.snapshot.generation.config.metric
        scores = vectors.similarities(self.queries, reader.fetch(ascending)[1], metric)
        scores = scores[:, ascending.searchsorted(slots)]
        totals = np.maximum.reduceat(scores, starts, axis=1).sum(0).astype(np.float32)
        group_at = starts.searchsorted(np.arange(len(slots)), "right")
        return slots[np.lexsort((-scores.max(0), group_at))[starts]], totals

    def _bounds(self, slots: Array) -> maxsim.Bounds:
        return maxsim.bounds(self._frame, self.snapshot.codes, self.queries, slots, self._spread)

    def _starts(self, slots: Array) -> Array:
        return np.flatnonzero(np.diff(self.groups.labels[slots], prepend=-1))

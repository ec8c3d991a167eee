"""Late interaction (Khattab and Zaharia, 2020): documents ranked by MaxSim.

A document's score is the sum, over the query vectors, of each one's best match among the
document's allowed rows.
"""

import numpy as np

from hei_store.core import vectors
from hei_store.core.arrays import Array, unpack
from hei_store.core.snapshot import Allowed
from hei_store.indexing.columns import Groups
from hei_store.indexing.reader import Found, Reader
from hei_store.retrieval import draft_bounds as maxsim


def best_documents(
    reader: Reader, queries: Array, groups: Groups, k: int, recall: float, allowed: Allowed
) -> list[Found]:
    """The `k` best documents, each as its row that is closest to any query vector."""
    snapshot = reader.state.snapshot
    frame, metric = snapshot.generation.frame, snapshot.generation.config.metric
    slots = groups.order[unpack(allowed.bitmap, snapshot.size)[groups.order]]
    starts = np.flatnonzero(np.diff(groups.labels[slots], prepend=-1))
    sizes = np.diff(starts, append=len(slots))
    low, high = maxsim.bounds(frame, snapshot.codes, queries, slots, 1.0)
    floors, ceilings = (np.maximum.reduceat(bound, starts, axis=1) for bound in (low, high))
    bar = np.sort(maxsim.summed(frame, queries, floors))[-k:][0]
    finalists = np.repeat(maxsim.summed(frame, queries, ceilings) >= bar, sizes)
    slots = np.sort(slots[finalists & (high >= np.repeat(floors, sizes, axis=1)).any(0)])
    scores = vectors.similarities(queries, reader.fetch(slots)[1], metric)
    labels, ranked = groups.labels[slots], []
    for label in np.unique(labels):
        own = scores[:, labels == label]
        ranked.append((-np.float32(own.max(1).sum()), slots[labels == label][own.max(0).argmax()]))
    totals, best = map(np.array, zip(*sorted(ranked)[:k], strict=True))
    return reader.found(best, -totals)

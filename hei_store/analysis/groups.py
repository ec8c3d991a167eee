"""Groups of similar queries, since a good mean can hide one kind of question that does badly."""

import numpy as np

from hei_store.core.vectors import unit
from hei_store.model.checks import Array

SMALLEST = 20  # queries; the recall of fewer is mostly chance
_MOST_GROUPS, _ROUNDS = 10, 20


def similar_groups(queries: Array) -> list[Array]:
    """Positions in `queries`, by k-means on direction. Each group has at least `SMALLEST`."""
    count = min(len(queries) // SMALLEST, _MOST_GROUPS)
    if count < 2:
        return [np.arange(len(queries))]
    directions = unit(queries)
    directions = unit(directions - directions.mean(0))
    # Each first centre is the query least like those before it, so that a minority gets its own.
    centres = directions[:1]
    while len(centres) < count:
        centres = np.vstack([centres, directions[(directions @ centres.T).max(1).argmin()]])
    for _ in range(_ROUNDS):
        labels = (directions @ centres.T).argmax(1)
        centres = unit(np.array([directions[labels == n].sum(0) for n in np.unique(labels)]))
    while True:
        labels = (directions @ centres.T).argmax(1)
        sizes = np.bincount(labels, minlength=len(centres))
        if sizes.min() >= SMALLEST:
            return [np.flatnonzero(labels == n) for n in range(len(centres))]
        centres = np.delete(centres, sizes.argmin(), 0)

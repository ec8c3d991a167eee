"""Maximal marginal relevance (Carbonell and Goldstein, 1998)."""

import numpy as np

from hei_store.core.vectors import unit
from hei_store.model.checks import Array


def pick(relevance: Array, vectors: Array, k: int, weight: float) -> list[int]:
    """Up to `k` positions in pick order: relevant, and by cosine unlike those already picked."""
    directions, picks = unit(vectors), [int(relevance.argmax())]
    redundancy = np.full(len(relevance), -np.inf)
    while len(picks) < min(k, len(relevance)):
        redundancy = np.maximum(redundancy, directions @ directions[picks[-1]])
        merit = weight * relevance - (1 - weight) * redundancy
        merit[picks] = -np.inf
        picks.append(int(merit.argmax()))
    return picks

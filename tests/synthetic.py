"""Seeded vectors with the kind of structure that embeddings have, and an exact oracle."""

import numpy as np


def topical(rows, dimension=96, seed=0, topics=600, world=0):
    """Each row mixes a few of one `world`'s topics, on top of noise and a common offset."""
    shared = np.random.default_rng([world, dimension])
    directions = shared.standard_normal((topics, dimension), np.float32)
    offset = shared.standard_normal(dimension, np.float32)
    rng = np.random.default_rng([seed, world, 1])
    vectors = 0.35 * rng.standard_normal((rows, dimension), np.float32) + 0.5 * offset
    for weight in (1.0, 0.6, 0.35):
        vectors += weight * directions[rng.integers(topics, size=rows)]
    return vectors


def exact_scores(vectors, query, metric="cosine"):
    vectors, query = np.asarray(vectors, np.float64), np.asarray(query, np.float64)
    if metric == "euclidean":
        return -np.linalg.norm(vectors - query, axis=1)
    norms = np.linalg.norm(vectors, axis=1) * np.linalg.norm(query) if metric == "cosine" else 1
    return (vectors * query).sum(1) / np.where(norms > 0, norms, 1)


def exact_top(vectors, query, k=10, metric="cosine"):
    """Ties, after rounding to float32, go to the earlier row."""
    return np.argsort(-exact_scores(vectors, query, metric).astype(np.float32), kind="stable")[:k]


def recall_of(found, truth):
    return np.mean([len(set(a) & set(b)) / len(b) for a, b in zip(found, truth, strict=True)])

"""The paper's index, stated in plain NumPy: the oracle for the engine and the diagnostics."""

from collections import defaultdict
from itertools import combinations

import numpy as np

from tests.synthetic import exact_top

SIGNS = {"positive": 1, "negative": -1}


def unit(vectors):
    norms = np.linalg.norm(np.asarray(vectors, np.float64), axis=-1, keepdims=True)
    return (vectors / np.where(norms > 0, norms, 1)).astype(np.float32)


def selection(vector, view):
    return np.sort(np.argsort(-SIGNS[view.kind] * vector, kind="stable")[: view.k]).tolist()


class PlainIndex:
    def __init__(self, vectors, config):
        self.config, self.vectors, self.lists = config, vectors, defaultdict(list)
        self.activations = self.scaled(vectors)
        for row, vector in enumerate(self.activations):
            for hyperedge in self.hyperedges(vector):
                self.lists[hyperedge].append(row)

    def scaled(self, vectors):
        return unit(vectors) if self.config.metric == "cosine" else vectors

    def hyperedges(self, vector):
        views = enumerate(self.config.views)
        return [(n, h) for n, view in views for h in combinations(selection(vector, view), view.r)]

    def stage1(self, query):
        """Each candidate's score, by row."""
        query, scores = self.scaled(query).astype(np.float64), defaultdict(float)
        for view, h in self.hyperedges(query):
            rows = self.lists.get((view, h), [])
            weight = np.log(len(self.vectors) / (1 + len(rows)))
            overlaps = np.abs(query[list(h)] * self.activations[rows][:, h]).sum(1)
            for row, overlap in zip(rows, overlaps, strict=True):
                scores[row] += weight * overlap
        return dict(sorted(scores.items()))

    def search(self, query, k=10, allowed=None):
        scores = self.stage1(query)
        rows = [row for row in scores if allowed is None or allowed[row]]
        best = sorted(sorted(rows, key=lambda row: -scores[row])[: max(self.config.rerank, k)])
        return [best[i] for i in exact_top(self.vectors[best], query, k, self.config.metric)]

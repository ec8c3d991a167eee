"""`HEIIndex`: the engine over a matrix in memory."""

from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from hei_store.core.arrays import Array, aligned
from hei_store.core.machine.pinning import Pinned
from hei_store.core.searching import calibration
from hei_store.core.searching.plan import Plan
from hei_store.core.snapshot import Explanation, Snapshot
from hei_store.model.checks import (
    as_floats,
    as_matrix,
    as_query,
    recall_target,
    rounded,
    whole_number,
)
from hei_store.model.config import DEFAULT_RECALL, HEIConfig
from hei_store.model.errors import InputError
from hei_store.runtime.threads import in_chunks


class HEIIndex:
    """Nearest-neighbour search over a fixed matrix, with no file. Safe to share between threads.

    For rows that change, or that have text and metadata, use `Collection`.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.vectors = snapshot, snapshot.vectors
        self.config, self.dimension = snapshot.generation.config, snapshot.generation.dimension

    @classmethod
    def build(cls, vectors: ArrayLike, config: HEIConfig | None = None) -> Self:
        """Index a copy of `vectors`, one row each, and calibrate it.

        Raises `InputError` for a bad row, or a configuration whose hyperedges would not fit.
        """
        config = config or HEIConfig()
        given = as_floats(vectors, "Vectors")
        if given.ndim == 2:  # before reading every value
            config.check_fits(given.shape[1], len(given))
        given = rounded(as_matrix(given, config.metric), config.precision)
        matrix = aligned(given.shape, np.float32)
        in_chunks(len(given), 16_384, lambda part: np.copyto(matrix[part], given[part]))
        return cls(replace(Snapshot.learn(config, matrix), vectors=matrix))

    def __len__(self) -> int:
        return len(self.vectors)

    def search(
        self, query: ArrayLike, k: int = 10, recall: float | None = None, budget: int | None = None
    ) -> tuple[Array, Array]:
        """The rows nearest to `query` and their exact scores, best first.

        `recall` (0.99 by default) is the share of the true top `k` to find; 1.0 is exact. Or give
        a `budget` of candidates. A matrix of queries gives matrices, computed on a thread pool,
        in which row -1 and score -inf pad any answer that the paper's views leave short.
        """
        k, plan = whole_number("k", k), self._plan(recall, budget)
        queries = as_floats(query, "The query")
        if queries.ndim == 1 and len(queries) == self.dimension:
            return self.snapshot.nearest(queries, k, plan)
        if queries.ndim != 2:
            self._query(queries)  # says what is wrong with the shape
        return self._search_many(as_matrix(queries, self.config.metric, self.dimension), k, plan)

    def _search_many(self, queries: Array, k: int, plan: Pinned[Plan]) -> tuple[Array, Array]:
        k, snapshot = min(k, len(self)), self.snapshot
        rows = np.full((len(queries), k), -1, np.int64)
        scores = np.full((len(queries), k), -np.inf, np.float32)

        def answer(part: slice) -> None:
            for q in range(part.start, part.stop):
                found, exact = snapshot.nearest(queries[q], k, plan)
                rows[q, : len(found)], scores[q, : len(found)] = found, exact

        in_chunks(len(queries), 64, answer)
        return rows, scores

    def candidates(
        self, query: ArrayLike, k: int = 10, recall: float | None = None, budget: int | None = None
    ) -> Array:
        """The rows that stage 1 scores for this search, in ascending order."""
        k, plan = whole_number("k", k), self._plan(recall, budget)
        found = self.snapshot.candidates(self._query(query), k, plan, self.snapshot.live)
        return found.astype(np.int64)

    def explain(
        self, query: ArrayLike, k: int = 10, recall: float | None = None, budget: int | None = None
    ) -> Explanation:
        """The plan that this search takes, and how many rows reach each stage."""
        k, plan = whole_number("k", k), self._plan(recall, budget)
        return self.snapshot.explain(self._query(query), k, plan, self.snapshot.live)

    def calibrate(self, queries: ArrayLike) -> None:
        """Make recall targets hold for queries like these; a few hundred are ideal."""
        checked = calibration.as_queries(queries, self.config.metric, self.dimension)
        self.snapshot = self.snapshot.calibrated(checked)

    def _query(self, query: ArrayLike) -> Array:
        return as_query(query, self.config.metric, self.dimension)

    def _plan(self, recall: float | None, budget: int | None) -> Pinned[Plan]:
        if budget is None:
            return self.snapshot.plan(DEFAULT_RECALL if recall is None else recall_target(recall))
        if recall is not None:
            raise InputError("Give either recall or budget, not both.")
        return self.snapshot.plan(DEFAULT_RECALL, min(whole_number("budget", budget), 2**32))

"""The part of a search that reads an index. Its result is plain data, so shards' results merge."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from hei_store.core.bm25 import Statistics
from hei_store.core.snapshot import Allowed
from hei_store.index.reader import Found, Reader
from hei_store.model.request import Request
from hei_store.retrieval import grouping, late_interaction
from hei_store.retrieval.grouping import Ranker


class Rankings(NamedTuple):
    """Up to `Request.depth` rows or groups by each measure, best first; none by an unused one."""

    dense: list[Found]  # by vector, or by MaxSim
    keyword: list[Found]


def rank(
    reader: Reader, request: Request, allowed: Allowed, known: Statistics | None = None
) -> Rankings:
    """Rank the allowed rows. For shards' keyword scores to compare, give all their statistics."""
    depth, field, vector = min(request.depth, allowed.size), request.grouped_by, request.vector
    if not depth:
        return Rankings([], [])
    groups = None if field is None else reader.groups(field)

    def top(ranker: Ranker) -> list[Found]:
        if groups is None:
            return ranker(depth, allowed)
        return grouping.best_of_each(ranker, groups, depth, allowed)

    dense, keyword, mode = [], [], request.mode
    if mode == "maxsim":
        assert vector is not None and groups is not None
        dense = late_interaction.best_documents(
            reader, vector, groups, depth, request.recall, allowed
        )
    if mode == "dense" or (mode == "hybrid" and request.alpha > 0):
        assert vector is not None
        dense = top(lambda k, among: reader.dense(vector, k, request.recall, among))
    if mode == "keyword" or (mode == "hybrid" and request.alpha < 1):
        assert request.text is not None
        keyword = top(partial(reader.best_scored, reader.keyword_scores(request.text, known)))
    return Rankings(dense, keyword)


def merge(parts: Sequence[Rankings], request: Request) -> Rankings:
    """What one collection of all the parts' rows would give. MaxSim needs documents kept whole."""
    sides = (part.dense for part in parts), (part.keyword for part in parts)
    return Rankings(*(grouping.best_distinct(chain(*side), request.depth) for side in sides))

"""One search from end to end: filter, rank, group, fuse, rerank, threshold, diversify, widen.

Every step sees only the rows that the filter allows.
"""

from functools import partial

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.snapshot import Allowed
from hei_store.core.vectors import unit
from hei_store.errors import InputError
from hei_store.filters import field_of
from hei_store.indexing.reader import Found, Reader
from hei_store.records import Hit
from hei_store.retrieval import fusion, grouping, late_interaction, mmr
from hei_store.retrieval.grouping import Ranker
from hei_store.retrieval.request import Request


def retrieve(reader: Reader, request: Request) -> list[Hit]:
    allowed = reader.allowed(request.filter)
    if not allowed.size:
        return []
    ranking = _rank(reader, request, allowed)
    if request.rerank and ranking:
        ranking = _rerank(request, ranking)
    if request.min_score is not None:
        ranking = [found for found in ranking if found.score >= request.min_score]
    if request.mmr is not None and ranking:
        vectors = np.array([found.vector for found in ranking])
        picks = mmr.pick(_relevance(request, ranking, vectors), vectors, request.k, request.mmr)
        ranking = [ranking[position] for position in picks]
    hits = [found.hit() for found in ranking[: request.k]]
    if request.window:
        for hit, found in zip(hits, ranking, strict=False):
            hit.window = reader.window(found, request.window, allowed)
    return hits


def _rank(reader: Reader, request: Request, allowed: Allowed) -> list[Found]:
    if request.mode == "maxsim":
        assert request.vector is not None
        documents = reader.groups(field_of(request.group_by or "$source"))
        return late_interaction.best_documents(
            reader, request.vector, documents, request.pool, request.recall, allowed
        )
    groups = None if request.group_by is None else reader.groups(field_of(request.group_by))

    def dense(k: int, among: Allowed) -> list[Found]:
        assert request.vector is not None
        return reader.dense(request.vector, k, request.recall, among)

    def keyword() -> Ranker:
        return partial(reader.best_scored, reader.keyword_scores(request.text or ""))

    def top(rank: Ranker, k: int) -> list[Found]:
        k = min(k, allowed.size)
        return (
            rank(k, allowed) if groups is None else grouping.best_of_each(rank, groups, k, allowed)
        )

    if request.mode != "hybrid":
        return top(dense if request.mode == "dense" else keyword(), request.pool)
    depth, alpha = request.fetch_k or max(fusion.DEPTH, request.pool), request.alpha
    rankings = [
        (alpha, top(dense, depth) if alpha > 0 else []),
        (1 - alpha, top(keyword(), depth) if alpha < 1 else []),
    ]
    identity = _slot if groups is None else partial(grouping.group_of, groups=groups)
    return fusion.fuse(rankings, request.fusion, identity)[: request.pool]


def _slot(found: Found) -> int:
    return found.slot


def _rerank(request: Request, ranking: list[Found]) -> list[Found]:
    assert request.rerank is not None
    passages = [found.hit().text or "" for found in ranking]
    scores = np.asarray(request.rerank(request.text or "", passages), float)
    if scores.shape != (len(ranking),) or np.isnan(scores).any():
        raise InputError(f"The reranker must give one number for each of {len(ranking)} passages.")
    rescored = (found._replace(score=s) for found, s in zip(ranking, scores.tolist(), strict=True))
    return sorted(rescored, key=lambda found: -found.score)


def _relevance(request: Request, ranking: list[Found], vectors: Array) -> Array:
    """Relevance on the scale of the cosines that MMR weighs it against."""
    if request.mode == "dense" and request.vector is not None and not request.rerank:
        return (unit(vectors) @ unit(request.vector)).astype(float)
    scores = np.array([found.score for found in ranking])
    return (scores - scores.min()) / (np.ptp(scores) or 1.0)  # type: ignore[no-any-return]

"""The last steps of a search: fuse, rerank, cut at a score, and diversify."""

import numpy as np

from hei_store.core.vectors import unit
from hei_store.model.checks import Array
from hei_store.model.errors import InputError
from hei_store.model.plain import mended
from hei_store.model.records import Hit
from hei_store.model.request import Request, Reranker
from hei_store.retrieval import fusion, mmr
from hei_store.retrieval.ranking import Found, Rankings, hits_of


def finish(request: Request, rankings: Rankings) -> list[Hit]:
    hits = hits_of(choose(request, rankings))
    for hit in hits:
        hit.window = rankings.windows.get(hit.id, ())
    return hits


def choose(request: Request, rankings: Rankings) -> list[Found]:
    """The final `k`, in order."""
    if request.mode == "hybrid":
        ranking = fusion.fuse(request, rankings.dense, rankings.keyword)
    else:
        ranking = rankings.dense or rankings.keyword
    if request.rerank is not None and ranking:
        ranking = _reranked(request.rerank, request.text or "", ranking)
    if request.min_score is not None:
        ranking = [found for found in ranking if found.score >= request.min_score]
    if request.mmr is not None and ranking:
        vectors = np.array([found.vector for found in ranking])
        picks = mmr.pick(_relevance(request, ranking, vectors), vectors, request.k, request.mmr)
        ranking = [ranking[position] for position in picks]
    return ranking[: request.k]


def _reranked(rerank: Reranker, question: str, ranking: list[Found]) -> list[Found]:
    given = rerank(mended(question), [hit.text or "" for hit in hits_of(ranking)])
    try:
        scores = np.array(given, float).reshape(len(ranking))
    except TypeError, ValueError:
        scores = np.array([np.nan])
    if not np.isfinite(scores).all():
        raise InputError(
            f"The reranker must give one finite number for each of {len(ranking)} passages."
        )
    rescored = (found._replace(score=s) for found, s in zip(ranking, scores.tolist(), strict=True))
    return sorted(rescored, key=lambda found: -found.score)


def _relevance(request: Request, ranking: list[Found], vectors: Array) -> Array:
    """Relevance on the scale of the cosines that MMR weighs it against."""
    if request.mode == "dense" and request.vector is not None and request.rerank is None:
        return (unit(vectors) @ unit(request.vector)).astype(float)
    scores = np.array([found.score for found in ranking])
    return (scores - scores.min()) / (np.ptp(scores) or 1.0)  # type: ignore[no-any-return]

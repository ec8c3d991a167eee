"""The last steps of a search: fuse, rerank, cut at a score, diversify, and take a page."""

from collections.abc import Hashable

import numpy as np

from hei_store.core.vectors import unit
from hei_store.model.checks import Array
from hei_store.model.errors import InputError
from hei_store.model.plain import mended
from hei_store.model.records import Hit
from hei_store.model.request import Request, Reranker
from hei_store.retrieval import fusion, mmr
from hei_store.retrieval.ranking import Found, Rankings, Round, hits_of


def finish(request: Request, rankings: Rankings) -> list[Hit]:
    hits = hits_of(choose(request, rankings.rounds))
    for hit in hits:
        hit.window = rankings.windows.get(hit.id, ())
    return hits


def choose(request: Request, rounds: list[Round]) -> list[Found]:
    """The final `k`, in order.

    A deeper search may find a row that a shallower one missed, or fuse its rows in another order.
    So each round only fills the places after those of the rounds before it, and every page of a
    search sees one order.
    """
    if not request.offset:
        return _refined(request, _ranking(request, rounds[0]), request.k)
    page: list[Found] = []
    placed, ceiling = set[Hashable](), 1.0
    for number, ranked in enumerate(rounds):
        asked, first = request.in_round(number), request.offset - len(placed)
        new = [found for found in _ranking(asked, ranked) if found.identity not in placed]
        new = new[: asked.pool - len(placed)]
        placed.update(found.identity for found in new)
        if request.mode == "hybrid" and new:  # each round's scores are on a scale of its own
            if number and (top := new[0].score) > ceiling:
                new = [found._replace(score=found.score / top * ceiling) for found in new]
            ceiling = new[-1].score
        if first < len(new) or request.min_score is not None:
            kept = _refined(request, new, first + request.k)
            page += kept[max(first, 0) :]
            if len(kept) < len(new):  # going on past the threshold would leave a gap
                break
    return page


def _ranking(request: Request, ranked: Round) -> list[Found]:
    if request.mode == "hybrid":
        return fusion.fuse(request, *ranked)
    return ranked.dense or ranked.keyword


def _refined(request: Request, ranking: list[Found], k: int) -> list[Found]:
    if request.rerank is not None and ranking:
        ranking = _reranked(request.rerank, request.text or "", ranking)
    if request.min_score is not None:
        ranking = [found for found in ranking if found.score >= request.min_score]
    if request.mmr is not None and ranking:
        vectors = np.array([found.vector for found in ranking])
        picks = mmr.pick(_relevance(request, ranking, vectors), vectors, k, request.mmr)
        ranking = [ranking[position] for position in picks]
    return ranking[:k]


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

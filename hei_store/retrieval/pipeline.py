"""One search from end to end: filter, rank, group, fuse, rerank, threshold, diversify, widen.

Every step sees only the rows that the filter allows.
"""

from typing import NamedTuple

import numpy as np

from hei_store.core.bm25 import Statistics
from hei_store.core.vectors import unit
from hei_store.index.reader import Found, Reader, hits_of
from hei_store.model.checks import Array
from hei_store.model.errors import InputError
from hei_store.model.plain import mended
from hei_store.model.records import Hit, Record
from hei_store.model.request import Request, Reranker
from hei_store.retrieval import fusion, mmr
from hei_store.retrieval.ranking import Rankings, rank


class Ranked(NamedTuple):
    """All that the last steps need, so that they can run once the transaction is over."""

    rankings: Rankings
    windows: dict[str, tuple[Record, ...]]  # by id, from the same commit as the rankings


def retrieve(reader: Reader, request: Request) -> list[Hit]:
    """`ranked` and `finish` in one transaction, which lets it widen only the final hits."""
    allowed = reader.allowed(request.filter)
    chosen = choose(request, rank(reader, request, allowed))
    hits = hits_of(chosen)
    if request.window:
        for hit, found in zip(hits, chosen, strict=True):
            hit.window = reader.window(found, request.window, allowed)
    return hits


def ranked(reader: Reader, request: Request, known: Statistics | None = None) -> Ranked:
    allowed, reach = reader.allowed(request.filter), request.window
    rankings = rank(reader, request, allowed, known)
    widened = {found.row[1]: found for side in rankings for found in side} if reach else {}
    return Ranked(rankings, {key: reader.window(f, reach, allowed) for key, f in widened.items()})


def finish(request: Request, candidates: Ranked) -> list[Hit]:
    hits = hits_of(choose(request, candidates.rankings))
    for hit in hits:
        hit.window = candidates.windows.get(hit.id, ())
    return hits


def choose(request: Request, rankings: Rankings) -> list[Found]:
    """The final `k`, in order. This reads no index, so the rankings may come from many shards."""
    if request.mode == "hybrid":
        ranking = fusion.fuse(request, *rankings)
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

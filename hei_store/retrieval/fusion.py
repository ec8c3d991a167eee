"""Joining a dense and a keyword ranking into one, with scores from 0 to 1."""

from collections.abc import Hashable

from hei_store.model.request import Request
from hei_store.retrieval.ranking import Found

# Less than the customary 60, which lets agreement far down both rankings bury the top of either.
_RANK_OFFSET = 10


def _by_rank(ranking: list[Found]) -> list[float]:
    return [_RANK_OFFSET / (_RANK_OFFSET + rank) for rank in range(len(ranking))]


def _by_score(ranking: list[Found], floor: float | None) -> list[float]:
    """Scale the scores so that the best is 1, and `floor`, or else the worst, is 0."""
    if not ranking:
        return []
    top, bottom = ranking[0].score, ranking[-1].score if floor is None else floor
    return [(found.score - bottom) / (top - bottom) if top > bottom else 1.0 for found in ranking]


def fuse(request: Request, dense: list[Found], keyword: list[Found]) -> list[Found]:
    """Add up each row's or group's weighted merits. The row that earned more stands for a group."""
    if request.fusion == "rrf":
        merits = _by_rank(dense), _by_rank(keyword)
    else:
        # A short keyword ranking lists every match, so its worst still beats the rows it lacks.
        floor = 0.0 if len(keyword) < request.depth else None
        merits = _by_score(dense, None), _by_score(keyword, floor)
    earned: dict[Hashable, tuple[float, Found]] = {
        found.identity: (request.alpha * merit, found)
        for found, merit in zip(dense, merits[0], strict=True)
    }
    for found, merit in zip(keyword, merits[1], strict=True):
        share = (1 - request.alpha) * merit
        other, rival = earned.get(found.identity, (0.0, found))
        earned[found.identity] = share + other, found if share > other else rival
    best = sorted(earned.values(), key=lambda pair: -pair[0])[: request.pool]
    return [Found(float(score), *found[1:]) for score, found in best]

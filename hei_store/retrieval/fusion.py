"""Joining a dense and a keyword ranking into one, with scores from 0 to 1."""

from collections.abc import Callable, Hashable

from hei_store.indexing.reader import Found
from hei_store.retrieval.request import Fusion

DEPTH = 50  # the least that is taken from each ranking, unless `fetch_k` says otherwise
_RANK_OFFSET = 10  # keeps the first few ranks from outweighing agreement between the rankings


def _merits(ranking: list[Found], fusion: Fusion) -> list[float]:
    if fusion == "rrf":
        return [_RANK_OFFSET / (_RANK_OFFSET + rank) for rank in range(len(ranking))]
    top, bottom = ranking[0].score, ranking[-1].score
    return [(found.score - bottom) / (top - bottom) if top > bottom else 1.0 for found in ranking]


def fuse(
    weighted: list[tuple[float, list[Found]]], fusion: Fusion, identity: Callable[[Found], Hashable]
) -> list[Found]:
    """Add up weighted merits by `identity`. The row that earned the most stands for each."""
    shares: dict[Hashable, list[tuple[float, Found]]] = {}
    for weight, ranking in weighted:
        for found, merit in zip(ranking, _merits(ranking, fusion) if ranking else (), strict=True):
            shares.setdefault(identity(found), []).append((weight * merit, found))
    fused = (
        max(earned, key=lambda share: share[0])[1]._replace(score=sum(s for s, _ in earned))
        for earned in shares.values()
    )
    return sorted(fused, key=lambda found: -found.score)

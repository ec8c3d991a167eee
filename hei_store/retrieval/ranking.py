"""Ranked rows. They are plain data, so the rankings of several shards can be merged."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from hei_store.model import metadata, owners
from hei_store.model.checks import Array
from hei_store.model.filters import MISSING, Attribute, Field, canonical, value_at
from hei_store.model.records import Hit, Record
from hei_store.model.request import Request
from hei_store.model.rows import Row, as_hits


class Found(NamedTuple):
    """A ranked row, not yet decoded."""

    score: float
    row: Row
    vector: Array
    group: tuple[Hashable, ...] | None = None  # in a search by groups, its group's values

    @property
    def identity(self) -> Hashable:
        """Equal for the rows that a search may return only one of."""
        return self.row.id if self.group is None else self.group


class Round(NamedTuple):
    """Up to `Request.depth` rows or groups by each measure, best first; none by an unused one."""

    dense: list[Found]  # by vector, or by MaxSim
    keyword: list[Found]


def in_rounds(request: Request, rank: Callable[[int, Request], Round]) -> list[Round]:
    """Call `rank` with each round's number and request, until they cover the page or all rows."""
    rounds, asked = [rank(0, request)], request
    while asked.pool < request.offset + request.k and max(map(len, rounds[-1])) >= asked.pool:
        asked = request.in_round(len(rounds))
        rounds.append(rank(len(rounds), asked))
    return rounds


class Rankings(NamedTuple):
    rounds: list[Round]
    windows: dict[str, tuple[Record, ...]]  # by id

    @classmethod
    def merged(cls, parts: Sequence[Rankings], request: Request) -> Rankings:
        """What one collection of all the parts' rows would give, if no document is split."""

        def merge(number: int, asked: Request) -> Round:
            # A part that ran out of rows has fewer rounds, and its last has them all.
            each = zip(*(part.rounds[: number + 1][-1] for part in parts), strict=True)
            return Round(*(best_distinct(chain(*rankings), asked.depth) for rankings in each))

        windows = dict(chain.from_iterable(part.windows.items() for part in parts))
        return cls(in_rounds(request, merge), windows)


def best_distinct(found: Iterable[Found], k: int) -> list[Found]:
    """The `k` best, with no row or group twice. Ties keep their order."""
    best: dict[Hashable, Found] = {}
    for item in sorted(found, key=lambda item: -item.score):
        best.setdefault(item.identity, item)
    return list(best.values())[:k]


def with_groups(ranking: list[Found], fields: Sequence[Field]) -> list[Found]:
    """A row that lacks any of the values is a group of its own."""
    rows = [found.row for found in ranking]
    needs_metadata = any(isinstance(field, tuple) for field in fields)
    metadatas = metadata.loads_all([row.metadata for row in rows]) if needs_metadata else []
    groups = zip(*(_values_of(rows, metadatas, field) for field in fields), strict=True)
    return [
        Found(*found[:-1], None if None in group else group)
        for found, group in zip(ranking, groups, strict=True)
    ]


def _values_of(rows: list[Row], metadatas: list[dict[str, Any]], field: Field) -> Iterable[Any]:
    if field is Attribute.OWNER:
        return (owners.first(row.owner) for row in rows)
    if isinstance(field, Attribute):
        return map(attrgetter(field.value[1:]), rows)
    values = (canonical(value_at(values, field)) for values in metadatas)
    return (value if value is not MISSING and value == value else None for value in values)


def hits_of(ranking: list[Found]) -> list[Hit]:
    scores, rows, vectors, _ = zip(*ranking, strict=True) if ranking else ((),) * 4
    return as_hits(rows, vectors, scores)

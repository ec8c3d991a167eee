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
from hei_store.model.rows import Row, decoded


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


def in_rounds(request: Request, rank: Callable[[int, int], Round]) -> list[Round]:
    """Call `rank` with each round's number and depth, until they cover the page or all rows."""
    rounds, pool = [rank(0, request.depth)], request.pool
    while pool < request.offset + request.k and max(map(len, rounds[-1])) >= pool:
        rounds.append(rank(len(rounds), request.depth << len(rounds)))
        pool *= 2
    return rounds


class Rankings(NamedTuple):
    rounds: list[Round]
    windows: dict[str, tuple[Record, ...]]  # by id

    @classmethod
    def merged(cls, parts: Sequence[Rankings], request: Request) -> Rankings:
        """What one collection of all the parts' rows would give, if no document is split."""

        def merge(number: int, depth: int) -> Round:
            # A part that ran out of rows has fewer rounds, and its last has them all.
            each = zip(*(part.rounds[: number + 1][-1] for part in parts), strict=True)
            return Round(*(best_distinct(chain(*rankings), depth) for rankings in each))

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
    groups = zip(*(_values_of(rows, field) for field in fields), strict=True)
    return [
        Found(*found[:-1], None if None in group else group)
        for found, group in zip(ranking, groups, strict=True)
    ]


def _values_of(rows: list[Row], field: Field) -> Iterable[Any]:
    if field is Attribute.OWNER:
        return (owners.first(row.owner) for row in rows)
    if isinstance(field, Attribute):
        return map(attrgetter(field.value[1:]), rows)
    metadatas = metadata.loads_all([row.metadata for row in rows])
    values = (canonical(value_at(values, field)) for values in metadatas)
    return (value if value is not MISSING and value == value else None for value in values)


def hits_of(ranking: list[Found]) -> list[Hit]:
    hits = decoded(Hit, [found.row for found in ranking], [found.vector for found in ranking])
    for hit, found in zip(hits, ranking, strict=True):
        hit.score = found.score
    return hits

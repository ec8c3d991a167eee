"""Ranked rows. They are plain data, so the rankings of several shards can be merged."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from hei_store.model import metadata, owners
from hei_store.model.checks import Array
from hei_store.model.filters import MISSING, Attribute, Field, canonical, value_at
from hei_store.model.records import Hit, Record
from hei_store.model.rows import Row, decoded


class Found(NamedTuple):
    """A ranked row, not yet decoded."""

    score: float
    row: Row
    vector: Array
    group: Hashable = None  # in a search by groups, the value that its group shares, if any

    @property
    def identity(self) -> Hashable:
        """Equal for the rows that a search may return only one of."""
        return self.row.id if self.group is None else (self.group,)


class Rankings(NamedTuple):
    """Up to `Request.depth` rows or groups by each measure, best first; none by an unused one."""

    dense: list[Found]  # by vector, or by MaxSim
    keyword: list[Found]
    windows: dict[str, tuple[Record, ...]]  # by id, if they were read with the rankings

    @classmethod
    def merged(cls, parts: Sequence[Rankings], depth: int) -> Rankings:
        """What one collection of all the parts' rows would give, if no document is split."""
        dense, keyword, windows = zip(*parts, strict=True)
        joined = dict(chain.from_iterable(part.items() for part in windows))
        return cls(
            best_distinct(chain(*dense), depth), best_distinct(chain(*keyword), depth), joined
        )


def best_distinct(found: Iterable[Found], k: int) -> list[Found]:
    """The `k` best, with no row or group twice. Ties keep their order."""
    best: dict[Hashable, Found] = {}
    for item in sorted(found, key=lambda item: -item.score):
        best.setdefault(item.identity, item)
    return list(best.values())[:k]


def with_groups(ranking: list[Found], field: Field) -> list[Found]:
    """A row without a value is a group of its own. By source, a group is an owner and a source."""
    rows = [found.row for found in ranking]
    groups: Iterable[Hashable]
    if field is Attribute.SOURCE:
        groups = (None if r.source is None else (owners.first(r.owner), r.source) for r in rows)
    elif isinstance(field, tuple):
        metadatas = metadata.loads_all([row.metadata for row in rows])
        values = (canonical(value_at(values, field)) for values in metadatas)
        groups = (value if value is not MISSING and value == value else None for value in values)
    else:
        groups = (getattr(row, field.value[1:]) for row in rows)
    return [Found(*found[:-1], group) for found, group in zip(ranking, groups, strict=True)]


def hits_of(ranking: list[Found]) -> list[Hit]:
    hits = decoded(Hit, [found.row for found in ranking], [found.vector for found in ranking])
    for hit, found in zip(hits, ranking, strict=True):
        hit.score = found.score
    return hits

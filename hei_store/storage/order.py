"""Where a chunk that is written without a position goes in its source.

One that replaces a chunk takes its place. A new one goes where its batch or its metadata shows that
it belongs, or else at the end. That matters to callers that write only the chunks that changed.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from sqlite3 import Connection
from typing import Any, NamedTuple

import numpy as np

from hei_store.model import metadata, owners
from hei_store.model.batches import Batch

# What loaders and splitters number chunks by, coarsest first. The last two can restart in a source.
_COUNTERS = "page", "page_number", "row", "seq_num", "chunk_index", "start_index"
_TAIL = 16  # chunks, which are usually enough to show that new ones only carry on from them
# An indexer adds a changed chunk before it deletes the old one, but never under a random id.
_RANDOM_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")
_IN_SOURCE = "collection = ? AND source = ?"
_UNOWNED = f"{_IN_SOURCE} AND owner IS NULL"
type _Source = tuple[int, str]  # a collection's number, and a source


class _Mark(NamedTuple):
    """A chunk's metadata, divided into its counters and the rest."""

    counters: tuple[int, ...]  # -1 for each that it lacks
    rest: frozenset[tuple[str, str]]
    position: int = 0

    @classmethod
    def of(cls, text: str, position: int = 0) -> _Mark:
        values = metadata.loads(text)
        counters = (values.pop(key, None) for key in _COUNTERS)
        numbers = tuple(int(n) if isinstance(n, int | np.integer) else -1 for n in counters)
        return cls(numbers, frozenset((key, repr(v)) for key, v in values.items()), position)


class _Run(NamedTuple):
    """Consecutive chunks that count upwards: a section, or one tenant's document."""

    marks: list[_Mark]
    shared: set[tuple[str, str]]


def place(
    sql: Connection, collection: int, batch: Batch, old: list[tuple[Any, ...]]
) -> tuple[list[int | None], list[str | None]]:
    """The batch's positions and owners. Stored chunks are renumbered to make room.

    `old` has the number, id, source, position and owner of each row that the batch replaces.
    """
    positions, owned = list(batch.positions), list(batch.owners)
    places = {(key, source): (position, owner) for _, key, source, position, owner in old}
    unplaced: defaultdict[str, list[int]] = defaultdict(list)
    for row, source in enumerate(batch.sources):
        if source is not None and positions[row] is None:
            if places and (batch.ids[row], source) in places:
                positions[row], owner = places[batch.ids[row], source]
                if owner is not None and owned[row] is None:
                    owned[row] = owners.joined([*owners.split(owner), owners.EDITED])
            unplaced[source].append(row)
    for name, rows in unplaced.items():
        new = [row for row in rows if positions[row] is None]
        if not new:
            continue
        statement = f"SELECT max(position) FROM records WHERE {_IN_SOURCE}"
        (last,) = sql.execute(statement, (collection, name)).fetchone()
        if last is None:
            for position, row in enumerate(_unshuffled(new, batch.metadatas)):
                positions[row] = position
            continue
        kept = {row: at for row in rows if (at := positions[row]) is not None and not owned[row]}
        gaps = [last + 1] * len(new)  # the position that each new chunk goes before
        if not owned[new[0]]:
            metadatas = [batch.metadatas[row] for row in new]
            marked = _by_metadata(sql, (collection, name), metadatas, batch.ids[new[0]])
            listed = _by_batch(new, kept)
            found = (b if a is None else a for a, b in zip(listed, marked, strict=True))
            gaps = list(accumulate((last + 1 if gap is None else gap for gap in found), max))
        if gaps[0] <= last:
            _make_room(sql, (collection, name), gaps)
            for row, at in kept.items():
                positions[row] = at + bisect_right(gaps, at)
        for count, (row, gap) in enumerate(zip(new, gaps, strict=True)):
            positions[row] = gap + count
    return positions, owned


def _unshuffled(rows: list[int], metadatas: Sequence[str]) -> list[int]:
    """A new source's rows by their offsets, if those are clearly all into one text."""
    if len(rows) == 1 or '"start_index"' not in metadatas[rows[0]]:
        return rows
    marks = {row: _Mark.of(metadatas[row]) for row in rows}
    offsets = {mark.counters for mark in marks.values() if mark.counters[-1] >= 0}
    if len(offsets) < len(rows) or len({mark.rest for mark in marks.values()}) > 1:
        return rows
    return sorted(rows, key=lambda row: marks[row].counters)


def _by_batch(new: list[int], kept: dict[int, int]) -> list[int | None]:
    """If a batch lists stored chunks in their order, each new one goes before the next of them."""
    rows, places = list(kept), list(kept.values())
    following = [*places, None] if len(kept) > 1 and places == sorted(places) else None
    return [following[bisect_right(rows, row)] if following else None for row in new]


def _by_metadata(
    sql: Connection, source: _Source, metadatas: list[str], first_id: str
) -> list[int | None]:
    nowhere: list[int | None] = [None] * len(metadatas)
    if max(_Mark.of(metadatas[0]).counters) < 0:
        return nowhere
    marks, tail = list(map(_Mark.of, metadatas)), _runs(sql, source, _TAIL)
    if not tail or _gap(_alike(tail, marks[0]), marks[0]) == tail[-1].marks[-1].position + 1:
        return nowhere
    runs = _runs(sql, source, -1)
    alike = {rest: _alike(runs, mark) for rest, mark in {m.rest: m for m in marks}.items()}
    if _RANDOM_ID.fullmatch(first_id) and _is_taken(alike[marks[0].rest], marks[0]):
        return nowhere  # a further section, whose numbers start again
    return [_gap(alike[mark.rest], mark) for mark in marks]


def _is_taken(alike: list[_Mark], mark: _Mark) -> bool:
    """Whether a stored chunk has this very offset or index."""
    return max(mark.counters[-2:]) >= 0 and any(mark.counters == o.counters for o in alike)


def _runs(sql: Connection, source: _Source, limit: int) -> list[_Run]:
    """The runs of a source's last `limit` chunks that have no owner."""
    statement = (
        f"SELECT metadata, position FROM records WHERE {_UNOWNED}"
        " ORDER BY position DESC, row DESC LIMIT ?"
    )
    runs: list[_Run] = []
    for stored in reversed(sql.execute(statement, (*source, limit)).fetchall()):
        mark = _Mark.of(*stored)
        if max(mark.counters) < 0:
            continue
        if not runs or _restarts(runs[-1].marks[-1], mark):
            runs.append(_Run([], set(mark.rest)))
        runs[-1].marks.append(mark)
        runs[-1].shared.intersection_update(mark.rest)
    return runs


def _restarts(before: _Mark, mark: _Mark) -> bool:
    if mark.counters != before.counters:
        return mark.counters < before.counters
    return max(mark.counters[-2:]) >= 0 and mark.rest != before.rest


def _alike(runs: list[_Run], mark: _Mark) -> list[_Mark]:
    """The chunks that a new one's counters compare with. There are none if that is unclear."""
    marks = [other for run in runs if run.shared <= mark.rest for other in run.marks]
    return marks if all(a.counters <= b.counters for a, b in pairwise(marks)) else []


def _gap(alike: list[_Mark], mark: _Mark) -> int | None:
    if not alike or max(mark.counters) < 0:
        return None
    earlier = bisect_right(alike, mark.counters, key=lambda other: other.counters)
    return alike[earlier - 1].position + 1 if earlier else alike[0].position


def _make_room(sql: Connection, source: _Source, gaps: list[int]) -> None:
    statement = f"SELECT row, position FROM records WHERE {_UNOWNED} AND position >= ?"
    later = sql.execute(statement, (*source, gaps[0])).fetchall()
    moves = ((bisect_right(gaps, position), row) for row, position in later)
    sql.executemany(
        "UPDATE records SET position = position + ?1, checksum = checksum + ?1 WHERE row = ?2",
        moves,
    )

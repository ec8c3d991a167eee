"""One transaction's view of a collection: the rows that pass a filter, and rows ranked."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from inspect import iscoroutine
from sqlite3 import Connection
from typing import Any, NamedTuple

import numpy as np

from hei_store.core import bm25, vectors
from hei_store.core.arrays import Array, bitmap_of, pack, unpack
from hei_store.core.snapshot import Allowed
from hei_store.index import words
from hei_store.index.columns import Column, Groups, Values, holds
from hei_store.index.planning import plan_among
from hei_store.index.state import PAGE, State
from hei_store.model import owners
from hei_store.model.errors import InputError
from hei_store.model.filters import And, Attribute, Condition, Field, Filter, Not, Or, Predicate
from hei_store.model.records import Hit, Record
from hei_store.storage import rows
from hei_store.storage.rows import Row

_DOCUMENT: Field = ()  # the key of the column of documents, which no filter can name


class Found(NamedTuple):
    """A ranked row, not yet decoded. All but its slot means the same in any process."""

    slot: int
    score: float
    row: Row
    vector: Array
    group: Hashable = None  # in a search by groups, the value that its group shares, if any

    @property
    def identity(self) -> Hashable:
        """Equal for the rows that a search may return only one of."""
        return self.row[1] if self.group is None else (self.group,)


def hits_of(ranking: list[Found]) -> list[Hit]:
    hits = rows.decoded(Hit, [found.row for found in ranking], [found.vector for found in ranking])
    for hit, found in zip(hits, ranking, strict=True):
        hit.score = found.score
    return hits


@dataclass(slots=True)
class Reader:
    sql: Connection
    state: State
    lock: AbstractContextManager[Any]  # guards what states load lazily, and share

    def allowed(self, tree: Filter | None) -> Allowed:
        """The live slots that pass a filter."""
        live = self.state.snapshot.live
        return live if tree is None else Allowed.of(self._passing(tree, live.bitmap))

    def _passing(self, tree: Filter, among: Array) -> Array:
        """The slots of a bitmap that pass. A function sees only those that its siblings leave."""
        state = self.state
        match tree:
            case And(children):
                for child in sorted(children, key=lambda child: isinstance(child, Predicate)):
                    among = self._passing(child, among)
                return among
            case Or(children):
                failing = among
                for child in children:
                    failing = failing ^ self._passing(child, failing)
                return among ^ failing
            case Not(child):
                return among ^ self._passing(child, among)
            case Predicate(accepts):
                return self._accepted(accepts, among)
            case Condition(Attribute.ID | Attribute.SOURCE as key, "in", wanted) if (
                None not in wanted
            ):
                names = [name for name in wanted if isinstance(name, str) and _is_unicode(name)]
                found = rows.numbers_where(
                    self.sql, state.header, "id" if key is Attribute.ID else "source", names
                )
                slots = state.layout.slots(np.array(found, np.int64))
                return among & bitmap_of(slots, state.snapshot.size)
        with self.lock:
            return among & pack(state.column(self.sql, tree.field).mask(tree))

    def _accepted(self, accepts: Callable[[Record], bool], among: Array) -> Array:
        state = self.state
        mask = unpack(among, state.snapshot.size)
        asked = np.flatnonzero(mask)
        for start in range(0, len(asked), PAGE):
            slots = asked[start : start + PAGE]
            records = rows.records_of(state.fetch(self.sql, slots), state.header.dimension)
            mask[slots] = [_verdict(accepts(record)) for record in records]
        return pack(mask)

    def groups(self, key: Field) -> Groups:
        """By a field's value. Two owners' sources of one name are two groups."""
        with self.lock:
            if key is Attribute.SOURCE:
                return self._documents().groups
            return self.state.column(self.sql, key).groups

    def _documents(self) -> Column:
        state = self.state
        column = state.columns.get(_DOCUMENT) or Column(Values(), np.zeros(0, np.int32))
        if (known := len(column.numbers)) < state.snapshot.size:
            numbers = np.pad(column.numbers, (0, state.snapshot.size - known))
            for slots, page in state.pages(self.sql, "source, owner", known):
                numbers[slots] = column.values.numbers_of([_document(*row[1:]) for row in page])
            column = state.columns[_DOCUMENT] = Column(column.values, numbers)
        return column

    def fetch(self, slots: Array) -> tuple[list[Row], Array]:
        """The whole rows of ascending slots, and their vectors."""
        found = self.state.fetch(self.sql, slots)
        return found, rows.vectors_of(found, self.state.snapshot.generation.dimension)

    def dense(self, query: Array, k: int, recall: float, allowed: Allowed) -> list[Found]:
        """The `k` nearest allowed rows, by exact score."""
        snapshot = self.state.snapshot
        plan = plan_among(snapshot, query, recall, allowed)
        shortlist = np.sort(snapshot.shortlist(query, k, plan, allowed))
        metric, ranked, step = snapshot.generation.config.metric, [], max(4096, 2 * k)
        for start in range(0, len(shortlist), step):  # many copies of a row make a long shortlist
            slots = shortlist[start : start + step]
            found, matrix = self.fetch(slots)
            best, scores = vectors.rank(matrix, query, metric, k)
            ranked += [
                Found(slot, score, found[i], vector)
                for i, slot, score, vector in zip(
                    best.tolist(), slots[best].tolist(), scores.tolist(), matrix[best], strict=True
                )
            ]
            if start:
                ranked = sorted(ranked, key=lambda found: -found.score)[:k]
        return ranked

    def word_statistics(self, keys: Array) -> bm25.Statistics:
        """How common the words of `words.question_keys` are, whatever the filter."""
        with self.lock:
            index, total = self.state.keyword_index(self.sql)
        live = self.state.snapshot.live
        return bm25.Statistics(live.size, total, bm25.holders(keys, index.parts, live.bitmap))

    def keyword_scores(self, question: str, known: bm25.Statistics | None = None) -> Array:
        """Every slot's BM25 score, by this collection's own statistics unless others are given."""
        keys = words.question_keys(question)
        with self.lock:
            index, _ = self.state.keyword_index(self.sql)
        return bm25.scores_of(keys, index.parts, index.lengths, known or self.word_statistics(keys))

    def best_scored(self, scores: Array, k: int, allowed: Allowed) -> list[Found]:
        """Up to `k` allowed rows with the highest positive `keyword_scores`."""
        return self.found(*bm25.best(scores, allowed.bitmap, max(1, min(k, allowed.size))))

    def found(self, slots: Array, scores: Array) -> list[Found]:
        """Fetch the rows of a ranking."""
        ascending = np.sort(slots)
        found, matrix = self.fetch(ascending)
        places = ascending.searchsorted(slots).tolist()
        return [
            Found(slot, score, found[i], matrix[i])
            for slot, score, i in zip(slots.tolist(), scores.tolist(), places, strict=True)
        ]

    def window(self, found: Found, reach: int, allowed: Allowed) -> tuple[Record, ...]:
        """A row and its allowed neighbours in its document, in reading order."""
        state = self.state
        numbers = rows.neighbours(self.sql, state.header, found.row, reach)
        slots = state.layout.slots(np.sort(numbers))
        slots = slots[holds(allowed.bitmap, slots)]
        by_number = {row[0]: row for row in state.fetch(self.sql, slots)}
        in_order = [by_number[number] for number in numbers if number in by_number]
        return tuple(rows.records_of(in_order, state.header.dimension))


def _document(source: str | None, owner: str | None) -> str | None:
    return None if source is None else owners.first(owner) + owners.SEPARATOR + source


def _verdict(answer: object) -> bool:
    if iscoroutine(answer):  # which is true, and so would let every record through
        answer.close()
        raise InputError("A filter function cannot be async. Give one that returns True or False.")
    return bool(answer)


def _is_unicode(text: str) -> bool:
    return text.encode(errors="ignore").decode() == text

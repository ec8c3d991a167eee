"""One transaction's view of a collection: the rows that pass a filter, and rows ranked."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import reduce
from sqlite3 import Connection
from typing import Any, NamedTuple

import numpy as np

from hei_store.core import bm25, vectors
from hei_store.core.arrays import Array, bitmap_of, pack
from hei_store.core.snapshot import Allowed
from hei_store.filters import And, Attribute, Condition, Field, Filter, Not, Or, Predicate
from hei_store.indexing import words
from hei_store.indexing.columns import Groups
from hei_store.indexing.state import State
from hei_store.records import Hit, Record
from hei_store.storage import rows
from hei_store.storage.rows import Row


class Found(NamedTuple):
    """A ranked row, not yet decoded."""

    slot: int
    score: float
    row: Row
    vector: Array

    def hit(self) -> Hit:
        return Hit(*rows.record_fields(self.row, self.vector), self.score)


@dataclass(slots=True)
class Reader:
    sql: Connection
    state: State
    lock: AbstractContextManager[Any]  # guards what states load lazily, and share

    def allowed(self, tree: Filter | None) -> Allowed:
        """The live slots that pass a filter."""
        live = self.state.snapshot.live
        return live if tree is None else Allowed.of(self._bitmap(tree) & live.bitmap)

    def _bitmap(self, tree: Filter) -> Array:
        state, live = self.state, self.state.snapshot.live.bitmap
        match tree:
            case And(children):
                return reduce(np.bitwise_and, map(self._bitmap, children), live)
            case Or(children):
                return reduce(np.bitwise_or, map(self._bitmap, children), np.zeros_like(live))
            case Not(child):
                return ~self._bitmap(child)
            case Predicate(accepts):
                mask = np.zeros(state.snapshot.size, bool)
                for slots, page in state.pages(self.sql, "whole"):
                    records = rows.records_of(page, state.header.dimension)
                    mask[slots] = [bool(accepts(record)) for record in records]
                return pack(mask)
            case Condition(Attribute() as key, "in", wanted) if None not in wanted:
                names = [name for name in wanted if isinstance(name, str) and _is_unicode(name)]
                found = rows.numbers_where(
                    self.sql, state.header, "id" if key is Attribute.ID else "source", names
                )
                return bitmap_of(state.layout.slots(np.array(found, np.int64)), state.snapshot.size)
        with self.lock:
            return pack(state.column(self.sql, tree.field).mask(tree))

    def groups(self, key: Field) -> Groups:
        with self.lock:
            return self.state.column(self.sql, key).groups

    def fetch(self, slots: Array) -> tuple[list[Row], Array]:
        """The whole rows of ascending slots, and their vectors."""
        found = self.state.fetch(self.sql, slots)
        return found, rows.vectors_of(found, self.state.snapshot.generation.dimension)

    def dense(self, query: Array, k: int, recall: float, allowed: Allowed) -> list[Found]:
        """The `k` nearest allowed rows, by exact score."""
        snapshot = self.state.snapshot
        shortlist = np.sort(snapshot.shortlist(query, k, snapshot.plan(recall), allowed))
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

    def keyword_scores(self, text: str) -> Array:
        """Every slot's BM25 score. All of `text` is words; none of it is syntax."""
        with self.lock:
            index, mean_length = self.state.keyword_index(self.sql)
        keys = words.keys_of(words.words_of(text))
        return bm25.scores_of(
            keys, index.parts, index.lengths, mean_length, *self.state.snapshot.live
        )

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
        """A row and its allowed neighbours in its source, in reading order."""
        state = self.state
        numbers = rows.neighbours(self.sql, state.header, found.row, reach)
        slots = state.layout.slots(np.sort(numbers))
        slots = slots[(allowed.bitmap[slots >> 6] >> (slots & 63).astype(np.uint64) & 1) == 1]
        by_number = {row[0]: row for row in state.fetch(self.sql, slots)}
        in_order = [by_number[number] for number in numbers if number in by_number]
        return tuple(rows.records_of(in_order, state.header.dimension))


def _is_unicode(text: str) -> bool:
    return text.encode(errors="ignore").decode() == text

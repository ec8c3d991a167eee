"""One shard: an ordinary file's backend, with the extra steps that the coordinator joins up."""

from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from hei_store.core.postings import NO_POSTINGS
from hei_store.core.searching.bm25 import Statistics
from hei_store.embedding.vectors import NO_VECTOR
from hei_store.file.backend import FileBackend
from hei_store.index.searcher import Searcher
from hei_store.model.batches import Batch
from hei_store.model.changes import Deletion, Update, Write
from hei_store.model.checks import Array
from hei_store.model.entries import Entry, Wanted
from hei_store.model.info import Terms
from hei_store.model.records import Record
from hei_store.model.request import Request
from hei_store.model.rows import Row, VectorType, matrix_of
from hei_store.retrieval.ranking import Found, Rankings, Round
from hei_store.sharding.vocabulary import Counted
from hei_store.storage import catalog, rows

_LEAVING = "sharding/leaving"  # ids that a write in progress is putting on another shard
_PAGE = 8192
# Plain tuples, which are pickled many times as fast as named ones and arrays.
type PackedRankings = tuple[list[list[Any]], dict[str, tuple[Record, ...]], VectorType]


class ShardFile(FileBackend):
    # Set while a thread holds up the shard's other writes. It leaves indexing to a later `tend`.
    deferring = ContextVar("deferring", default=False)

    @property
    def _indexes_now(self) -> bool:
        return not self.deferring.get()

    # Searching

    def word_statistics(self, keys: Array) -> Statistics:
        return self._read(Searcher.word_statistics, keys)

    def rankings(self, requests: list[Request], known: Statistics | None) -> list[PackedRankings]:
        def rank(searcher: Searcher, request: Request) -> PackedRankings:
            rounds, windows = searcher.rankings(request, known)
            plain = [_packed(request.in_round(n), ranked) for n, ranked in enumerate(rounds)]
            return plain, windows, searcher.version.header.vector_type

        return self._read(lambda searcher: [rank(searcher, request) for request in requests])

    def rankings_and_statistics(
        self, requests: list[Request], guess: Statistics, keys: Array
    ) -> tuple[list[PackedRankings], Statistics]:
        return self._read(lambda it: (self.rankings(requests, guess), it.word_statistics(keys)))

    def vocabulary(self) -> Counted:
        def count(searcher: Searcher) -> Counted:
            lists = [NO_POSTINGS, *(part.postings for part in searcher.version.words()[0])]
            keys = np.unique(np.concatenate([postings.keys for postings in lists]))
            return keys, searcher.word_statistics(keys)

        return self._read(count)

    # Writing

    def settle(self, dimension: int | None, model: str | None) -> Terms:
        """Record the dimension and the model, where there is none yet. Return what now holds."""
        self._fit_pages(dimension or 0)
        return self._shelf.write(catalog.record_terms, dimension, model).terms

    def store(self, change: Write) -> None:
        if change.batch or change.replacing:
            self.write(change, None)

    def holding(self, ids: Sequence[str]) -> list[str]:
        stamps = self._shelf.read(
            lambda tx, header: rows.stamps_of(tx, rows.numbers_where(tx, header, "id", ids))
        )
        return list(stamps)

    def try_update(self, change: Update) -> set[str]:
        """Raise what updating this shard's share would. Return the ids of that share."""
        stored = self._shelf.read(rows.by_id, change.batch.ids)
        change.among(stored).applied_to(stored)
        return set(stored)

    def note_leaving(self, ids: list[str]) -> bool:
        """Note which of these ids, bound for other shards, are here. Return whether any is."""
        if held := self.holding(ids):
            self.change_entries(_LEAVING, list(map(Entry, held)), [])
        return bool(held)

    def leaving(self) -> list[str]:
        return [entry.key for entry in self.entries(_LEAVING, Wanted())]

    def release(self, arrived: set[str]) -> None:
        """Delete the leaving rows that have arrived elsewhere. The others stay."""
        if leaving := self.leaving():
            self.delete(Deletion(list(arrived.intersection(leaving))))
            self.change_entries(_LEAVING, [], leaving)

    # Copying

    def page(self, start: int) -> tuple[Write, int]:
        """Some rows as they are stored, from this number on, and the number to go on from."""
        found = self._shelf.read(rows.following, start, _PAGE)
        matrix = matrix_of([row.vector for row in found], self._shelf.header().vector_type)
        batch = Batch.of([row[1:-1] for row in found])
        return Write(batch, matrix), found[-1].number + 1 if found else start

    def back_up_into(self, folder: str) -> None:
        assert self.path is not None
        self.backup(Path(folder, self.path.name))


def _packed(request: Request, ranked: Round) -> list[list[Any]]:
    """A row that cannot win sends only its id, since fusion still needs its score.

    Such a row is in just one of the two rankings, and there has a whole pool of rows above it.
    """
    dense, keyword = ({found.row.id for found in ranking} for ranking in ranked)
    whole = dense | keyword if request.group_by else dense & keyword
    return [
        [
            (score, tuple(row) if rank < request.pool or row.id in whole else row.id, group)
            for rank, (score, row, _, group) in enumerate(ranking)
        ]
        for ranking in ranked
    ]


def unpacked(rankings: PackedRankings) -> Rankings:
    def found(ranking: list[Any]) -> list[Found]:
        vectors = iter(matrix_of([row[-1] for _, row, _ in ranking if type(row) is tuple], stored))
        return [
            Found(score, Row(*row), next(vectors), group)
            if type(row) is tuple
            else Found(score, Row(0, row, None, None, None, "", None, None, b""), NO_VECTOR)
            for score, row, group in ranking
        ]

    rounds, windows, stored = rankings
    return Rankings([Round(*map(found, both)) for both in rounds], windows)

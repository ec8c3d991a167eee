"""Searching one version, and keeping this process's version level with the file."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from typing import Any, Concatenate

import numpy as np

from hei_store.core import vectors
from hei_store.core.bitmaps import bitmap_of, holds, members
from hei_store.core.searching import bm25
from hei_store.core.searching.bm25 import Statistics
from hei_store.core.snapshot import Allowed, Explanation
from hei_store.index import late_interaction, wording
from hei_store.index.passing import passing
from hei_store.index.version import Reader, Version
from hei_store.model.checks import Array
from hei_store.model.errors import DamagedIndexError
from hei_store.model.filters import And, Attribute, Condition, Field, Filter, Not, Or, leaves_of
from hei_store.model.records import Hit, Record
from hei_store.model.request import Request
from hei_store.model.rows import as_hits, matrix_of, records_of
from hei_store.retrieval import pipeline
from hei_store.retrieval.ranking import (
    Found,
    Rankings,
    Round,
    best_distinct,
    hits_of,
    in_rounds,
    with_groups,
)
from hei_store.runtime import forks
from hei_store.storage import rows
from hei_store.storage.cache import Cache
from hei_store.storage.catalog import Header, Shelf
from hei_store.storage.database import Transaction

LONG_TAIL = 8192  # slots
_FILTERS_KEPT = 8
_as_found = partial(tuple.__new__, Found)
type Ranker = Callable[[int, Allowed], list[Found]]  # gives up to so many of these rows, best first
type Scored[R] = tuple[list[float], list[R], Iterable[Array]]  # scores, rows, vectors; best first


class Searchers:
    """Hands out a `Searcher` of the latest commit."""

    def __init__(self, shelf: Shelf, label: str) -> None:
        self.shelf, self._database, self._label = shelf, shelf.database, label
        self.cache = Cache(shelf.database)
        self.latest: Searcher | None = None
        self._had_vectors = False  # whether the last generation's were in use
        self._distrusted: int | None = None  # a generation whose stored index proved damaged
        self._lock = threading.RLock()  # never held across a fork, as reads make that wait

    def read[**P, T](
        self, work: Callable[Concatenate[Searcher, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        """Call `work` in a transaction, with a searcher of the commit that the transaction sees.

        Inside a write transaction, call this before changing anything.
        """
        database = self._database
        if tx := database.current:
            return work(self._searcher(tx, renew=False), *args, **kw)
        with forks.this_thread.lock, database.turn:
            try:
                result = work(self._searcher(database.begin(), renew=True), *args, **kw)
                database.end()
            except BaseException as error:  # which may have interrupted `end` itself
                database.end(error)
                raise
        return result

    def _searcher(self, tx: Transaction, renew: bool) -> Searcher:
        if self._database.mapping_is_stale():
            self.latest = None
        latest = self.latest
        if latest and latest.version.header.sequence == tx.sequence_of(self.shelf.id):
            return latest
        del latest  # so that it can be freed before a new generation loads
        if renew:  # another thread may move past our commit, and waiting must not hold up the log
            self._database.end()
        with self._lock:
            if renew:
                self._database.begin()
            header, ahead = self.shelf.header(), None
            if (latest := self.latest) and latest.version.header.generation < header.generation:
                del latest
                self.release()
            if renew and self._had_vectors and not self.latest:
                self._had_vectors, tail = False, header.slots - header.sealed
                if tail > LONG_TAIL and header.generation != self._distrusted:
                    ahead, header = self._loaded_in_steps(header), self.shelf.header()
            return self._caught_up(header, ahead)

    def release(self) -> None:
        """Free a generation that has been replaced."""
        if latest := self.latest:
            self._had_vectors, self.latest = bool(latest.version.loaded_snapshot), None

    def _loaded_in_steps(self, header: Header) -> Version:
        """Encode the tail in short transactions, since one long one would stall every writer.

        Rows that are deleted meanwhile get no codes, so only a later version can be searched.
        """
        version = Version(self._database, header, None, self.cache)
        self._database.end()
        with suppress(DamagedIndexError):  # its segments may be replaced meanwhile
            version.snapshot()
        self._database.begin()
        return version

    def _caught_up(self, header: Header, ahead: Version | None) -> Searcher:
        latest = self.latest
        if latest and latest.version.header.sequence == header.sequence:
            return latest
        is_older = latest and latest.version.header.sequence > header.sequence
        earlier = latest.version if latest and not is_older else ahead
        if earlier and _epoch(earlier.header) != _epoch(header):
            self.latest = latest = earlier = None
        trusted = header.generation != self._distrusted
        version = Version(self._database, header, earlier, self.cache, trusted)
        searcher = Searcher(version, self._label)
        if not is_older:  # as is a search from within a transaction that began earlier
            self.latest = searcher
        return searcher

    def distrust(self) -> None:
        """Serve this generation from the records alone, since its stored index is damaged."""

        def mark(_: Transaction, header: Header) -> None:
            with self._lock:
                self._distrusted, self.latest = header.generation, None

        self.shelf.read(mark)


def _epoch(header: Header) -> tuple[int, int | None]:
    return header.generation, header.dimension


class Searcher:
    """Every step sees only the rows that the request's filter allows."""

    def __init__(self, version: Version, label: str) -> None:
        self.version, self._label = version, label
        self._filtered: dict[Filter, Allowed] = {}  # the answers to recent filters

    def search(self, request: Request) -> list[Hit]:
        """The whole search in one transaction, which lets it read only the final hits' windows."""
        if request.is_plain:
            scores, nearest, matrix = self._plain(request, rows.by_number)
            return as_hits(nearest, matrix, scores)
        allowed = self._allowed_by(request)
        chosen = pipeline.choose(request, self._rounds(request, allowed, None))
        hits = hits_of(chosen)
        if request.window:
            for hit, found in zip(hits, chosen, strict=True):
                hit.window = self._window(found, request.window, allowed)
        return hits

    def search_ids(self, request: Request) -> list[tuple[str, float]]:
        scores, found, _ = self._plain(request, rows.ids_and_vectors)
        return [(key, score) for (key, _), score in zip(found, scores, strict=True)]

    def _plain[R: tuple[Any, ...]](self, request: Request, reader: Reader[R]) -> Scored[R]:
        assert request.vector is not None
        allowed = self._allowed_by(request)
        return self._scored(request.vector, request.recall, request.k, allowed, reader)

    def rankings(self, request: Request, known: Statistics | None = None) -> Rankings:
        """All that `pipeline.finish` needs. Shards must be given their joint word statistics."""
        allowed = self._allowed_by(request)
        rankings = Rankings(self._rounds(request, allowed, known), {})
        for found in chain(*chain(*rankings.rounds)) if request.window else ():
            if found.row.id not in rankings.windows:
                rankings.windows[found.row.id] = self._window(found, request.window, allowed)
        return rankings

    def explain(self, request: Request) -> Explanation:
        return self.version.snapshot().explain(*self._planned(request))

    def candidates_among(self, ids: list[str], request: Request) -> set[str]:
        slots = self.version.snapshot().candidates(*self._planned(request))
        return set(self._stamps_of(slots[holds(self.version.with_ids(ids), slots)]))

    def allowed(self, tree: Filter | None) -> Allowed:
        """The live slots that pass a filter."""
        if tree is None:
            return self.version.live
        if (allowed := self._filtered.get(tree)) is None:
            allowed = Allowed.of(passing(self.version, tree, self.version.live.bitmap))
            if all(isinstance(leaf, Condition) for leaf in leaves_of(tree)):
                known = self._filtered if len(self._filtered) < _FILTERS_KEPT else {}
                self._filtered = known | {tree: allowed}
        return allowed

    def listing(self, tree: Filter | None, part: slice) -> dict[str, int]:
        return self._stamps_of(members(self.allowed(tree).bitmap)[part])

    def facets(self, field: Field, tree: Filter | None) -> list[tuple[Any, int]]:
        return self.version.counts(field, self.allowed(tree).bitmap)

    def rows_passing(self, tree: Filter, among: set[int] | None) -> set[int]:
        """The numbers of the rows that pass a filter, which sees only those `among` if given."""
        slot_map, asked = self.version.slot_map, self.version.live.bitmap
        if among is not None:
            asked = bitmap_of(slot_map.slots(np.fromiter(among, np.int64)), self.version.size)
        return set(slot_map.rows(members(passing(self.version, tree, asked))).tolist())

    def _stamps_of(self, slots: Array) -> dict[str, int]:
        return self.version.database.read(
            rows.stamps_of, self.version.slot_map.rows(slots).tolist()
        )

    def word_statistics(self, keys: Array) -> Statistics:
        """How common the words of `wording.question_keys` are, whatever the filter."""
        (parts, total), live = self.version.words(), self.version.live
        return Statistics(live.size, total, bm25.holders(keys, parts, live.bitmap))

    def _allowed_by(self, request: Request) -> Allowed:
        header = self.version.header
        if request.vector is not None and request.vector.shape[-1] != header.dimension:
            header.terms.check_dimension(self._label, request.vector.shape[-1], "the query")
        return self.allowed(request.filter)

    def _planned(self, request: Request) -> tuple[Array, int, Any, Allowed]:
        """A dense request as the arguments of a snapshot's search."""
        assert request.vector is not None
        allowed = self._allowed_by(request)
        plan = self.version.snapshot().plan_among(allowed, request.vector, request.recall)
        return request.vector, request.k, plan, allowed

    def _rounds(self, request: Request, allowed: Allowed, known: Statistics | None) -> list[Round]:
        if not request.offset:
            return [self._rank(request, allowed, known)]
        return in_rounds(request, lambda _, asked: self._rank(asked, allowed, known))

    def _rank(self, request: Request, allowed: Allowed, known: Statistics | None) -> Round:
        depth, mode, fields = min(request.depth, allowed.size), request.mode, request.group_by
        vector, recall, dense, keyword = request.vector, request.recall, [], []
        if depth and vector is not None:
            if mode == "maxsim":
                best = late_interaction.best(self.version, vector, fields, depth, recall, allowed)
                dense = with_groups(self._found(*best), fields)
            elif mode == "dense" or (mode == "hybrid" and request.alpha > 0):
                dense = self._top(partial(self._nearest, vector, recall), fields, depth, allowed)
        if depth and (mode == "keyword" or (mode == "hybrid" and request.alpha < 1)):
            keyword = self._top(self._by_words(request.text or "", known), fields, depth, allowed)
        return Round(dense, keyword)

    def _nearest(self, query: Array, recall: float, k: int, allowed: Allowed) -> list[Found]:
        scored = self._scored(query, recall, k, allowed, rows.by_number)
        return list(map(_as_found, zip(*scored, repeat(None))))

    def _scored[R: tuple[Any, ...]](
        self, query: Array, recall: float, k: int, allowed: Allowed, reader: Reader[R]
    ) -> Scored[R]:
        """The `k` nearest by exact score. Each row that `reader` gives ends in its vector."""
        version, shortlist, found = self.version, [], []
        if k := min(k, allowed.size):
            snapshot = version.loaded_snapshot or version.snapshot()
            plan = snapshot.plan_among(allowed, query, recall)
            shortlist = sorted(snapshot.shortlist(query, k, plan, allowed).tolist())
        if not shortlist:
            return [], [], ()
        metric, step = snapshot.generation.config.metric, max(4096, 2 * k)
        for start in range(0, len(shortlist), step):  # many copies of a row make a long shortlist
            found += version.read(reader, shortlist[start : start + step])
            matrix = matrix_of([row[-1] for row in found], version.header.vector_type)
            best, scores = vectors.rank(matrix, query, metric, k)
            found = [found[i] for i in best.tolist()]
        return scores.tolist(), found, matrix.take(best, 0)

    def _by_words(self, question: str, known: Statistics | None) -> Ranker:
        """Ranks by BM25, with this collection's own statistics unless others are given."""
        keys = wording.question_keys(question, self.version.header.parsed_config().language)
        parts, _ = self.version.words()
        best = partial(bm25.best, keys, parts, known or self.word_statistics(keys))
        return lambda k, among: self._found(*best(among.bitmap, max(1, min(k, among.size))))

    def _found(self, slots: Array, scores: Array) -> list[Found]:
        """Fetch the rows of a ranking."""
        ranked = slots.tolist()
        found = self.version.read(rows.by_number, ascending := sorted(ranked))
        matrix = matrix_of([row.vector for row in found], self.version.header.vector_type)
        places = map({slot: i for i, slot in enumerate(ascending)}.__getitem__, ranked)
        pairs = zip(scores.tolist(), places, strict=True)
        return [_as_found((score, found[i], matrix[i], None)) for score, i in pairs]

    def _top(self, rank: Ranker, fields: Sequence[Field], k: int, left: Allowed) -> list[Found]:
        """The best `k` rows, or with `fields` the best row of each of the best `k` groups.

        Each pass leaves out the groups already found, so a huge one cannot crowd out others.
        """
        if not fields:
            return rank(k, left)
        best: list[Found] = []
        while True:
            depth = 2 * (k - len(best)) + 8
            ranking = with_groups(rank(depth, left), fields)
            best = best_distinct([*best, *ranking], k)
            if len(best) == k or len(ranking) < depth:
                return best
            left = Allowed.of(passing(self.version, Not(_groups_of(ranking, fields)), left.bitmap))

    def _window(self, found: Found, reach: int, allowed: Allowed) -> tuple[Record, ...]:
        """A row and its allowed neighbours in its document, in reading order."""
        version = self.version
        numbers = version.database.read(rows.neighbours, version.header, found.row, reach)
        slots = version.slot_map.slots(np.sort(numbers))
        by_number = {row.number: row for row in version.fetch(slots[holds(allowed.bitmap, slots)])}
        in_order = [by_number[number] for number in numbers if number in by_number]
        return tuple(records_of(in_order, version.header.vector_type))


def _groups_of(ranking: list[Found], fields: Sequence[Field]) -> Filter:
    """The filter for every row in the groups of these."""

    def among(field: Field, *values: Hashable) -> Filter:
        if field is Attribute.OWNER:
            values = tuple(owner or None for owner in values)
        return Condition(field, "in", frozenset(values))

    firsts = defaultdict[tuple[Hashable, ...], list[Hashable]](list)
    for group in filter(None, (found.group for found in ranking)):
        firsts[group[1:]].append(group[0])
    groups = (
        And((among(fields[0], *own), *map(among, fields[1:], rest, strict=True)))
        for rest, own in firsts.items()
    )
    return Or((among(Attribute.ID, *(f.row.id for f in ranking if f.group is None)), *groups))

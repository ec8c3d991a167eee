"""An index at one moment. It never changes, so any number of threads can search it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import comb
from typing import Any, NamedTuple

import numpy as np

from hei_store.core import calibration, heap, narrowing, overlap, probes, search
from hei_store.core.arrays import Array, bitmap_of, population, unpack
from hei_store.core.calibration import EXACT, Calibration
from hei_store.core.codes import Codes
from hei_store.core.generation import Generation
from hei_store.core.postings import NO_POSTINGS, Postings
from hei_store.core.query import query_space
from hei_store.core.search import Lists, Plan, Scratch, Tables

NO_SLOTS = np.zeros(0, np.uint32)
_NO_LISTS = Lists(NO_SLOTS, NO_POSTINGS.slots)
_threads = threading.local()


@dataclass(frozen=True)
class Explanation:
    """How one search went: the plan taken, and the rows that reached each stage."""

    plan: str  # "hyperedges", "sketch scan" or "exact scan"
    hyperedges: int  # probed; a scan may have begun with some
    matching: int  # live rows that pass the filter
    candidates: int  # scored by stage 1
    refined: int  # scored by int8 code
    reranked: int  # scored exactly


class Segment(NamedTuple):
    """The postings of a range of slots."""

    start: int
    stop: int
    postings: Postings
    lists: Lists

    @classmethod
    def of(cls, generation: Generation, start: int, stop: int, postings: Postings) -> "Segment":
        pairs = comb(len(generation.pair_atoms.gram), 2)
        lists = Lists(postings.directory(pairs), postings.slots) if pairs else _NO_LISTS
        return cls(start, stop, postings, lists)


class Allowed(NamedTuple):
    """The slots that a search may return."""

    bitmap: Array
    size: int

    @classmethod
    def of(cls, bitmap: Array) -> "Allowed":
        return cls(bitmap, population(bitmap))


def _scratch(width: int, atoms: int, slots: int, k: int) -> Scratch:
    """This thread's working memory, with at least the room asked for."""
    kept: dict[Any, tuple[int, int, Scratch]] = _threads.__dict__
    held = kept.get((width, atoms))
    if held is None or held[0] < slots or held[1] < k:
        slots, k = max(2 * slots, held[0] if held else 0), max(k, 128)
        scratch = Scratch(query_space(width), probes.probe_space(atoms), narrowing.funnel(slots, k))
        held = kept[width, atoms] = slots, k, scratch
    return held[2]


@dataclass(frozen=True, eq=False)
class Snapshot:
    generation: Generation
    codes: Codes
    live: Allowed
    segments: Sequence[Segment]  # at most two, which cover the slots before the tail
    calibration: Calibration | None = None

    @property
    def size(self) -> int:
        """The number of slots, dead ones included."""
        return len(self.codes.terms)

    @property
    def sealed(self) -> int:
        return self.segments[-1].stop if self.segments else 0

    def invert_tail(self) -> Postings:
        live = unpack(self.live.bitmap, self.size)[self.sealed :]
        return self.generation.invert(self.codes.features[self.sealed :], self.sealed, live)

    @cached_property
    def postings(self) -> list[Postings]:
        """Posting lists for every slot, the tail's included."""
        return [*(segment.postings for segment in self.segments), self.invert_tail()]

    @cached_property
    def _tables(self) -> Tables:
        first, second, *_ = *(segment.lists for segment in self.segments), _NO_LISTS, _NO_LISTS
        frame, atoms = self.generation.frame, self.generation.pair_atoms
        return Tables(frame, self.codes, atoms, (first, second), self.sealed)

    @cached_property
    def _overlap(self) -> overlap.Overlap:
        return overlap.Overlap(self.generation.views)

    def live_slots(self) -> Array:
        return np.flatnonzero(unpack(self.live.bitmap, self.size)).astype(np.uint32)

    def calibrated(self, queries: Array) -> "Snapshot":
        found = calibration.calibrate(self.generation, self.codes, self.live_slots(), queries)
        return replace(self, calibration=found)

    def plan(self, recall: float, budget: int = 0) -> Plan:
        trained = len(self.generation.pair_atoms.gram)
        return calibration.plan_for(self.calibration, recall, budget if trained else 0)

    def shortlist(self, query: Array, k: int, plan: Plan, allowed: Allowed) -> Array:
        """Slots that include the top `k`, for stage 2. Valid until this thread's next search."""
        return self._search(query, k, plan, allowed)[0]

    def explain(self, query: Array, k: int, plan: Plan, allowed: Allowed) -> Explanation:
        path, *counts = self._search(query, k, plan, allowed)[1].tolist()
        return Explanation(search.PATHS[path], counts[0], allowed.size, *counts[1:])

    def candidates(self, query: Array, k: int, plan: Plan, allowed: Allowed) -> Array:
        """The slots that stage 1 scores in this search, in ascending order."""
        if self._by_overlap(plan):
            return self.overlap_scores(query, allowed)[0]
        self._search(query, k, plan, allowed)
        unseen = self._scratch(k).funnel.unseen[: len(allowed.bitmap)]
        return np.flatnonzero(unpack(allowed.bitmap & ~unseen, self.size))

    def overlap_scores(self, query: Array, allowed: Allowed) -> tuple[Array, Array]:
        """The paper's candidates, in ascending order, and their stage-1 scores."""
        own, shared, sizes = self._shared(query, allowed, first_view=0)
        return self._overlap.score(own, self.codes, shared, sizes, self.live.size)

    def _shared(
        self, query: Array, allowed: Allowed, first_view: int
    ) -> tuple[Codes, Array, Array]:
        own, views = self.generation.encode(query[None]), self.generation.views[first_view:]
        keys = np.concatenate([fitted.keys(own.features)[0] for fitted in views])
        return own, *overlap.shared_postings(keys, self.postings, self.live.bitmap, allowed.bitmap)

    def _by_overlap(self, plan: Plan) -> bool:
        return self.generation.config.stage1 == "overlap" and plan is not EXACT

    def _scratch(self, k: int) -> Scratch:
        tables = self._tables
        return _scratch(len(tables.frame.shuffle), len(tables.atoms.gram), self.size, k)

    def _search(self, query: Array, k: int, plan: Plan, allowed: Allowed) -> tuple[Array, Array]:
        """The shortlist, and the tally of how it came about."""
        if self._by_overlap(plan):
            return self._search_by_overlap(query, k, allowed)
        k = min(k, allowed.size)
        if not k:
            return NO_SLOTS, np.zeros(5, np.int64)
        extra, scratch = NO_SLOTS, self._scratch(k)
        if len(self.generation.views) > 1 and plan is not EXACT:
            extra = np.unique(self._shared(query, allowed, first_view=1)[1] >> 16).astype(np.uint32)
        count = search.search(self._tables, scratch, plan, query, k, *allowed, extra)
        return scratch.funnel.slots[1, :count], scratch.funnel.tally

    def _search_by_overlap(self, query: Array, k: int, allowed: Allowed) -> tuple[Array, Array]:
        config = self.generation.config
        found, scores = self.overlap_scores(query, allowed)
        best, _ = heap.best_of(scores, found, max(config.rerank, k))
        slots, tally = self._search(query, k, EXACT, Allowed(bitmap_of(best, self.size), len(best)))
        tally[: narrowing.REFINED] = search.HYPEREDGES, config.hyperedges, len(found)
        return slots, tally

"""An index at one moment. It never changes, so any number of threads can search it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import comb
from typing import NamedTuple, Self

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.bitmaps import bitmap_of, holds, pack, population, unpack
from hei_store.core.learning import strays
from hei_store.core.learning.codes import Codes
from hei_store.core.learning.generation import Generation
from hei_store.core.machine import heap
from hei_store.core.machine.pinning import Pinned
from hei_store.core.postings import Postings
from hei_store.core.searching import calibration, narrowing, overlap, search
from hei_store.core.searching.calibration import Calibration
from hei_store.core.searching.candidates import NO_LISTS, PairLists
from hei_store.core.searching.narrowing import Funnel
from hei_store.core.searching.plan import EXACT, PLAN, Plan, filter_needs_scan
from hei_store.core.searching.search import NO_VECTORS, Arrays, Scratch
from hei_store.model.checks import as_query
from hei_store.model.config import HEIConfig

NO_SLOTS = np.zeros(0, np.uint32)


@dataclass(frozen=True)
class Explanation:
    """How one search went: the plan taken, and the rows that reached each stage."""

    plan: str  # "hyperedges", "sketch scan" or "exact scan"
    hyperedges: int  # probed; a scan may have begun with some
    matching: int  # live rows that pass the filter
    candidates: int  # scored by stage 1
    refined: int  # scored by int8 code
    reranked: int  # scored exactly


class Hyperedges(NamedTuple):
    """A segment's hyperedge postings, in the form that the kernel probes."""

    start: int
    stop: int
    lists: PairLists
    keyed: Postings | None  # None if `lists` has them all, as keeping both costs 18 bytes a row

    @classmethod
    def of(cls, generation: Generation, start: int, stop: int, postings: Postings) -> Hyperedges:
        pairs = comb(len(generation.pair_atoms.gram), 2)
        lists = PairLists(postings.directory(pairs), postings.slots) if pairs else NO_LISTS
        return cls(start, stop, lists, None if pairs and len(generation.views) == 1 else postings)

    def arrays(self) -> dict[str, Array]:
        return self.lists._asdict() | (self.keyed._asdict() if self.keyed else {})

    @classmethod
    def from_arrays(cls, start: int, stop: int, arrays: Mapping[str, Array]) -> Hyperedges:
        keyed = Postings(*map(arrays.__getitem__, Postings._fields)) if "keys" in arrays else None
        return cls(start, stop, PairLists(arrays["directory"], arrays["slots"]), keyed)

    @property
    def postings(self) -> Postings:
        return self.keyed or Postings.from_directory(*self.lists)


class Allowed(NamedTuple):
    """The slots that a search may return."""

    bitmap: Array
    size: int

    @classmethod
    def of(cls, bitmap: Array) -> Allowed:
        return cls(bitmap, population(bitmap))

    @classmethod
    def every(cls, size: int) -> Allowed:
        return cls(pack(np.ones(size, bool)), size)


class _Room(NamedTuple):
    """One thread's working memory."""

    slots: int
    k: int
    scratch: Pinned[Scratch]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.rooms: dict[tuple[int, int], _Room] = {}


_thread = _Thread()


def _room(shape: tuple[int, int], slots: int, k: int) -> _Room:
    """Give this thread more working memory for indexes of this width and number of atoms."""
    old = _thread.rooms.get(shape)
    slots, k = max(2 * slots, old.slots if old else 0), max(k, 128)
    scratch = search.scratch(*shape, slots + narrowing.CHUNK, k)
    room = _Room(slots, k, Pinned(scratch, search.SCRATCH))
    _thread.rooms[shape] = room
    return room


@lru_cache(maxsize=32)
def _plans_of(fitted: Calibration | None, trained: bool) -> Callable[[float, int], Pinned[Plan]]:
    """A cache of plans that later snapshots with the same calibration share."""

    @lru_cache(maxsize=64)
    def plan(recall: float, budget: int) -> Pinned[Plan]:
        return Pinned(calibration.plan_for(fitted, recall, budget if trained else 0), PLAN)

    return plan


@dataclass(frozen=True, eq=False)
class Snapshot:
    generation: Generation
    codes: Codes
    live: Allowed
    segments: Sequence[Hyperedges]  # at most two, which cover the slots before the tail
    calibration: Calibration | None = None
    vectors: Array = field(default_factory=lambda: NO_VECTORS)  # only if `nearest` is to be used

    @classmethod
    def sealing(cls, learned: Generation, codes: Codes) -> Self:
        """All of these slots, live and in one segment."""
        size = len(codes.terms)
        segment = Hyperedges.of(learned, 0, size, learned.invert(codes, 0))
        return cls(learned, codes, Allowed.every(size), [segment])

    @classmethod
    def learn(cls, config: HEIConfig, matrix: Array) -> Snapshot:
        """A calibrated index of checked vectors, in a new generation."""
        snapshot = cls.sealing(*Generation.learn(config, matrix))
        return snapshot.calibrated(matrix[calibration.sample_queries(len(matrix))], stored=True)

    @cached_property
    def size(self) -> int:
        """The number of slots, dead ones included."""
        return len(self.codes.terms)

    @property
    def sealed(self) -> int:
        return self.segments[-1].stop if self.segments else 0

    def invert_tail(self) -> Postings:
        """The postings with which to seal the tail."""
        atoms, tail = self.generation.pair_atoms, self.codes.part(slice(self.sealed, None))
        earlier = self._settled_sample() if len(atoms.gram) else NO_SLOTS
        if not len(earlier):
            return self._invert_tail(None)
        least = strays.least_fit(atoms, self.codes.part(earlier))
        return self._invert_tail(strays.unlike(atoms, tail, least))

    def _invert_tail(self, unlike: Array | None) -> Postings:
        tail = slice(self.sealed, None)
        live = unpack(self.live.bitmap, self.size)[tail]
        return self.generation.invert(self.codes.part(tail), self.sealed, live, unlike)

    def _settled_sample(self) -> Array:
        """An even sample of the sealed rows that are live and not strays."""
        settled = unpack(self.live.bitmap, self.sealed)
        for directory, slots in (segment.lists for segment in self.segments):
            settled[slots[directory[strays.UNLIKE] : directory[strays.UNLIKE + 1]]] = False
        found = np.flatnonzero(settled)
        return found[:: len(found) // strays.SAMPLE or 1]

    @cached_property
    def postings(self) -> list[Postings]:
        """Posting lists for every slot, the tail's included."""
        return [*(segment.postings for segment in self.segments), self._invert_tail(None)]

    @cached_property
    def _arrays(self) -> Pinned[Arrays]:
        first, second, *_ = *(segment.lists for segment in self.segments), NO_LISTS, NO_LISTS
        frame, atoms = self.generation.frame, self.generation.pair_atoms
        picks, lists, live = self.generation.config.views[0].k, (first, second), self.live.size
        arrays = Arrays(frame, self.codes, atoms, picks, lists, self.sealed, live, self.vectors)
        return Pinned(arrays, search.ARRAYS)

    @cached_property
    def _shape(self) -> tuple[int, int]:
        return self.generation.width, len(self.generation.pair_atoms.gram)

    @cached_property
    def _plans(self) -> Callable[[float, int], Pinned[Plan]]:
        return _plans_of(self.calibration, bool(len(self.generation.pair_atoms.gram)))

    @cached_property
    def _pairs_only(self) -> bool:
        return self.generation.config.stage1 == "sketch" and len(self.generation.views) <= 1

    @cached_property
    def _overlap(self) -> overlap.Overlap:
        return overlap.Overlap(self.generation.views)

    def live_slots(self) -> Array:
        return np.flatnonzero(unpack(self.live.bitmap, self.size)).astype(np.uint32)

    def calibrated(self, queries: Array, *, stored: bool = False) -> Snapshot:
        """Calibrated on real queries, or on `stored` rows that stand in for them."""
        live = self.live.bitmap
        found = calibration.calibrate(self.generation, self.codes, live, queries, stored)
        return replace(self, calibration=found)

    def plan(self, recall: float, budget: int = 0) -> Pinned[Plan]:
        return self._plans(recall, budget)

    def plan_among(self, allowed: Allowed, query: Array, recall: float) -> Pinned[Plan]:
        """The plan that meets `recall` for this query among the `allowed` rows."""
        live = self.live
        if allowed.size < live.size and recall < 1 and self.calibration:

            def nearest_pass(count: int) -> Array:
                return holds(allowed.bitmap, self.shortlist(query, count, self.plan(0.5), live))

            if filter_needs_scan(allowed.size, live.size, nearest_pass):
                return _plans_of(None, False)(recall, 0)
        return self._plans(recall, 0)

    def shortlist(self, query: Array, k: int, plan: Pinned[Plan], allowed: Allowed) -> Array:
        """Slots that include the top `k`, for stage 2. Valid until this thread's next search."""
        count, funnel = self._search(query, k, plan, allowed)
        return funnel.slots[2, :count]

    def nearest(self, query: Array, k: int, plan: Pinned[Plan]) -> tuple[Array, Array]:
        """The top `k` live slots and their exact scores, from a snapshot that has `vectors`."""
        count, funnel = self._search(query, k, plan, self.live)
        best = slice(k if k < count else count)
        return funnel.heap_slots[best].copy(), funnel.heap_scores[best].copy()

    def explain(self, query: Array, k: int, plan: Pinned[Plan], allowed: Allowed) -> Explanation:
        path, *counts = self._search(query, k, plan, allowed)[1].tally.tolist()
        return Explanation(search.PATHS[path], counts[0], allowed.size, *counts[1:])

    def candidates(self, query: Array, k: int, plan: Pinned[Plan], allowed: Allowed) -> Array:
        """The slots that stage 1 scores in this search, in ascending order."""
        if self._by_overlap(plan):
            return self.overlap_scores(query, allowed)[0]
        unseen = self._search(query, k, plan, allowed)[1].unseen[: len(allowed.bitmap)]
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

    def _by_overlap(self, plan: Pinned[Plan]) -> bool:
        return self.generation.config.stage1 == "overlap" and plan.value is not EXACT

    def _search(
        self, query: Array, k: int, plan: Pinned[Plan], allowed: Allowed
    ) -> tuple[int, Funnel]:
        """The length of the shortlist, and the funnel that holds it."""
        bitmap, matching = allowed
        k, extra = k if k < matching else matching, NO_SLOTS
        room = _thread.rooms.get(self._shape)
        if room is None or room.slots < self.size or room.k < k:
            room = _room(self._shape, self.size, k)
        scratch = room.scratch
        funnel = scratch.value.funnel
        if not (self._pairs_only and k):
            self._check(query)
            if not k:
                funnel.tally[:] = 0
                return 0, funnel
            if self._by_overlap(plan):
                return self._search_by_overlap(query, k, allowed)
            if plan.value is not EXACT:
                found = np.unique(self._shared(query, allowed, first_view=1)[1] >> 16)
                extra = found.astype(np.uint32)
        # A local keeps this alive, should another thread cache its own copy meanwhile.
        arrays = self._arrays
        count = search.search(
            arrays.address, scratch.address, plan.address, query, k, bitmap, matching, extra
        )
        if count == search.UNSOUND:
            self._check(query)
        return count, funnel

    def _check(self, query: Array) -> None:
        as_query(query, self.generation.config.metric, None)

    def _search_by_overlap(self, query: Array, k: int, allowed: Allowed) -> tuple[int, Funnel]:
        config = self.generation.config
        found, scores = self.overlap_scores(query, allowed)
        best, _ = heap.best_of(scores, found, max(config.rerank, k))
        reranked = Allowed(bitmap_of(best, self.size), len(best))
        count, funnel = self._search(query, k, self.plan(1.0), reranked)
        funnel.tally[: narrowing.REFINED] = search.HYPEREDGES, config.hyperedges, len(found)
        return count, funnel

"""One search, compiled: find candidates by hyperedges or by a scan, whichever costs less."""

from typing import NamedTuple

import numpy as np

from hei_store.core import vectors
from hei_store.core.arrays import LINE, Array
from hei_store.core.learning import codes, strays
from hei_store.core.learning.atoms import NO_ATOMS, Atoms
from hei_store.core.learning.codes import BIAS, NORM, Codes, Frame
from hei_store.core.machine import turns
from hei_store.core.machine.jit import i64, kernel, passage, step, u64
from hei_store.core.machine.pinning import kind_of, unpin
from hei_store.core.machine.simd import prefetch, prefetch_row
from hei_store.core.searching import narrowing, probes, witnesses
from hei_store.core.searching.candidates import (
    NO_LISTS,
    PairLists,
    copy_lists,
    count_postings,
    list_unseen,
    take_unseen,
)
from hei_store.core.searching.narrowing import CANDIDATES, CHUNK, PATH, PROBES, Funnel
from hei_store.core.searching.plan import (
    KS,
    PLAN,
    Plan,
    evident_floor,
    expected_promise,
    greatest_shortfall,
    is_doubtful,
    needs_witnesses,
    settings_for,
    witness_floor,
)
from hei_store.core.searching.probes import NO_FLOOR, NO_PROMISE, ProbeSpace
from hei_store.core.searching.query import Query, QuerySpace, code_product, prepare, query_space

PATHS = "exact scan", "sketch scan", "hyperedges"
EXACT_SCAN, SKETCH_SCAN, HYPEREDGES = range(3)
UNSOUND = -1  # what `search` returns for a query that `as_query` refuses

# Costs, in units of scanning one cache line of sketches. They are the same on every CPU, so that
# every CPU takes the same path to the same hits.
_EXACT_BELOW = 256  # rows; so few that sketches save nothing
_START_COST, _PROBE_COST, _POSTING_COST = 3000, 3, 0.4
_NEW_SHARE = 0.6  # of postings, those that are not repeats
_STRIDE = 0.1  # the most that the floor falls in a round, in cosines
_TOLERANCE = 0.005  # how far off either way the last floor may be, which saves slim rounds
_HEAD_START = 0.015  # of the first floor; a second round costs less than probing too deep


class Arrays(NamedTuple):
    """Everything that a search reads."""

    frame: Frame
    codes: Codes
    atoms: Atoms
    picks: int  # how many of each row's features are these atoms
    segments: tuple[PairLists, PairLists]
    sealed: int  # the slots from here on are the tail, which has no postings and is scanned
    live: int
    vectors: Array  # float32 (slots, dimension), or empty if the caller does stage 2


class Scratch(NamedTuple):
    query: QuerySpace
    probes: ProbeSpace
    funnel: Funnel
    between: Array  # from `turns.between`


class _Search(NamedTuple):
    """One search in progress."""

    arrays: Arrays
    plan: Plan
    query: Query
    space: ProbeSpace
    funnel: Funnel
    k: int
    depth: float
    slack: float


def scratch(width: int, atoms: int, slots: int, k: int) -> Scratch:
    funnel = narrowing.funnel(slots, k)
    return Scratch(query_space(width), probes.probe_space(atoms), funnel, turns.between())


NO_VECTORS = np.zeros((0, 0), np.float32)
SCRATCH = kind_of(scratch(64, 0, 0, 0))
_NO_CODES = codes.allocate(0, 64, 0, False)
ARRAYS = kind_of(Arrays(codes.NO_FRAME, _NO_CODES, NO_ATOMS, 0, (NO_LISTS,) * 2, 0, 0, NO_VECTORS))


@step
def _budget_is_spent(run: _Search) -> bool:
    has_k = run.funnel.heap_scores[0] > -np.inf
    return has_k and 0 < run.plan.budget <= run.funnel.tally[CANDIDATES]


@passage
def _walk(run: _Search, keys: Array) -> None:
    """Take the posting lists of these keys as candidates."""
    budget, tally = run.plan.budget, run.funnel.tally
    while len(keys) and not _budget_is_spent(run):
        most = min(CHUNK, max(budget - tally[CANDIDATES], run.k)) if budget else CHUNK
        postings, used = copy_lists(keys, run.arrays.segments, run.funnel.slots[1], most)
        count = take_unseen(run.funnel, postings)
        narrowing.narrow(run.query, run.arrays.codes, run.funnel, count, run.k, run.slack)
        tally[PROBES] += used
        keys = keys[used:]


@passage
def _take_strays(run: _Search, doubtful: bool) -> None:
    """Take the lists of strays that this search needs as candidates."""
    keys, by_dot = run.space.keys[:1], run.arrays.frame.metric == vectors.DOT
    for key in range(strays.UNLIKE if doubtful else strays.OVERLONG, strays.OVERLONG + by_dot):
        keys[0] = key
        postings, _ = copy_lists(keys, run.arrays.segments, run.funnel.slots[1], i64(CHUNK))
        if key == strays.OVERLONG or postings >= strays.FEWEST:
            count = take_unseen(run.funnel, postings)
            narrowing.narrow(run.query, run.arrays.codes, run.funnel, count, run.k, run.slack)
            run.funnel.tally[PROBES] += 1


@step
def _promise_of(run: _Search, slot: int) -> int:
    """A row's best promise, in levels above none."""
    features = run.arrays.codes.features[u64(slot), : run.arrays.picks]
    return max(probes.best_promise(run.arrays.atoms, run.space, features) - NO_PROMISE, 0)


@step
def _mean_promise(run: _Search) -> float:
    """That of the hits. Their vectors start loading too, as most of them will reach stage 2."""
    hits, total = run.funnel.heap_slots[: run.k], 0
    for slot in hits:
        prefetch(run.arrays.codes.features, slot, 0)
    for slot in hits[: vectors.ROWS_AHEAD]:
        prefetch_row(run.arrays.vectors, slot)
    for slot in hits:
        total += _promise_of(run, slot)
    return total / run.k


@step
def _witnessed_floor(run: _Search, per_cosine: float, closeness: float, reached: float) -> float:
    """The lowest floor that any witness calls for."""
    codes, query, floor = run.arrays.codes, run.query, np.inf
    bar, last = run.funnel.heap_scores[0], run.funnel.heap_slots[0]
    least = bar - greatest_shortfall(reached, closeness) * query.norm * codes.terms[last, NORM]
    count = witnesses.call(query, codes, run.funnel, run.arrays.sealed, run.plan.caution, least)
    for slot in run.funnel.slots[1, :count]:
        terms = codes.terms[u64(slot)]
        gap = bar - code_product(query, codes, slot) - terms[BIAS]
        shortfall = gap / max(query.norm * terms[NORM], 1e-30)
        promise = _promise_of(run, i64(slot)) / per_cosine
        floor = min(floor, witness_floor(run.plan, promise, shortfall, closeness))
    return floor


@passage
def _probe(run: _Search, scan_cost: int) -> bool:
    """Lower the floor in rounds until the plan is met. Return False if it takes a scan."""
    arrays, plan, space = run.arrays, run.plan, run.space
    per_cosine, fit = probes.activate(arrays.atoms, run.query, space)
    easy = expected_promise(plan.easy * fit, fit) - run.depth + _HEAD_START
    wanted = 2 * fit if plan.budget else easy
    floor, spent = i64(NO_FLOOR), 0.0
    directories = arrays.segments[0].directory, arrays.segments[1].directory
    per_posting = _POSTING_COST + _NEW_SHARE * scan_cost / len(arrays.codes.terms)
    while floor > NO_PROMISE + 1:
        ceiling = floor
        floor = NO_PROMISE + int(max(min(wanted * per_cosine, floor - NO_PROMISE - 1.0), 1.0))
        pairs = probes.pairs_between(arrays.atoms, space, floor, ceiling, directories)
        if pairs < 0:
            break
        keys, reached = space.keys[:pairs], (floor - NO_PROMISE) / per_cosine
        cost = _PROBE_COST * pairs + per_posting * count_postings(keys, arrays.segments)
        spent += cost
        if not plan.budget and (cost > scan_cost or spent > 2 * scan_cost):
            break
        if ceiling == NO_FLOOR:  # here, as the other lists are still loading
            pairs = probes.add_own_pair(arrays.atoms, run.query, space, pairs, floor)
        _walk(run, space.keys[:pairs])
        if plan.budget:
            if _budget_is_spent(run):
                return True
            far = 4 * run.funnel.tally[CANDIDATES] < plan.budget
            wanted = reached - (_STRIDE / 2 if far else _STRIDE / 8)
            continue
        closeness = narrowing.needed_closeness(run.query, arrays.codes, run.funnel, run.k)
        wanted = expected_promise(closeness, fit) - run.depth
        enough = reached - _TOLERANCE
        if closeness > -1 and wanted > reached - _STRIDE:
            promise = _mean_promise(run) / per_cosine
            wanted = min(wanted, evident_floor(plan, promise, closeness, fit))
            if wanted >= enough and needs_witnesses(plan, closeness):
                wanted = _witnessed_floor(run, per_cosine, closeness, reached)
            if wanted >= enough:
                if closeness >= plan.hardest:
                    _take_strays(run, is_doubtful(plan, closeness, fit))
                return closeness >= plan.hardest
        wanted = max(wanted - _TOLERANCE, reached - _STRIDE)
    return False


@kernel
def search(
    pinned_arrays: int,
    pinned_scratch: int,
    pinned_plan: int,
    vector: Array,
    k: int,
    allowed: Array,
    matching: int,
    extra: Array,
) -> int:
    """Leave in the funnel a shortlist that holds the top `k`, and return its length.

    If the arrays have vectors, the funnel's heap then lists that top `k`, with exact scores.
    `allowed` is a bitmap of `matching` slots, at least `k`. The slots in `extra` are candidates
    whichever pairs are probed.
    """
    arrays, plan = unpin(pinned_arrays, ARRAYS), unpin(pinned_plan, PLAN)
    query_space, space, funnel, between = unpin(pinned_scratch, SCRATCH)
    if not vectors.is_sound(vector, arrays.frame.metric):
        return UNSOUND
    lingering = turns.enter(between, pinned_scratch)
    query, size = prepare(arrays.frame, vector, query_space), len(arrays.codes.terms)
    asked, k = k, min(max(k, KS[0]), matching)
    narrowing.begin(funnel, allowed, k)
    scan_cost, first = matching * (arrays.codes.sketches.strides[0] // LINE), 0
    exact = plan.scan_slack == np.inf or matching < max(_EXACT_BELOW, 8 * k)
    path, slack = (EXACT_SCAN, np.inf) if exact else (SKETCH_SCAN, plan.scan_slack)
    depth, probe_slack = settings_for(plan, k, matching / arrays.live)
    run = _Search(arrays, plan, query, space, funnel, k, depth, probe_slack)
    worth_probing = plan.budget or (depth < np.inf and scan_cost > 2 * _START_COST)
    if worth_probing and _probe(run, scan_cost):
        path, slack, first = HYPEREDGES, probe_slack, arrays.sealed
        for p in range(len(extra)):
            funnel.slots[1, p] = extra[p]
        narrowing.narrow(query, arrays.codes, funnel, take_unseen(funnel, len(extra)), k, slack)
    while first < size:
        count, first = list_unseen(funnel, first, size)
        narrowing.narrow(query, arrays.codes, funnel, count, k, slack)
    funnel.tally[PATH] = path
    listed = narrowing.finish(funnel, k, asked)
    if len(arrays.vectors):
        best, scores = funnel.heap_slots[:asked], funnel.heap_scores[:asked]
        vectors.rank_slots(
            arrays.vectors, funnel.slots[2, :listed], vector, arrays.frame.metric, best, scores
        )
    turns.leave(between, pinned_scratch, lingering)
    return listed

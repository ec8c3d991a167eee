"""One search, compiled: find candidates by hyperedges or by a scan, whichever costs less."""

from typing import NamedTuple

import numpy as np

from hei_store.core import codes, narrowing, probes, vectors
from hei_store.core.arrays import Array
from hei_store.core.atoms import NO_ATOMS, Atoms
from hei_store.core.codes import Codes, Frame
from hei_store.core.jit import i64, kernel, step, u64
from hei_store.core.narrowing import CANDIDATES, CHUNK, PATH, PROBES, Funnel
from hei_store.core.pinning import kind_of, unpin
from hei_store.core.postings import NO_POSTINGS, PADDING
from hei_store.core.probes import NO_FLOOR, ProbeSpace
from hei_store.core.query import Query, QuerySpace, prepare, query_space
from hei_store.core.simd import copy_line, lowest_bit, prefetch

PATHS = "exact scan", "sketch scan", "hyperedges"
EXACT_SCAN, SKETCH_SCAN, HYPEREDGES = range(3)
UNSOUND = -1  # what `search` returns for a query that `vectors.as_query` refuses

# Costs, in units of scanning one cache line of sketches. They are the same on every CPU, so that
# every CPU takes the same path to the same hits.
_EXACT_BELOW = 256  # rows; so few that sketches save nothing
_START_COST, _PROBE_COST, _POSTING_COST = 3000, 3, 0.4
_NEW_SHARE = 0.6  # of postings, those that are not repeats
_STRIDE = 0.12  # the most that the floor falls in a round, in cosines


class Lists(NamedTuple):
    """A segment's posting lists, by pair key."""

    directory: Array  # uint32 (pairs + 1,), or empty if the segment is
    slots: Array


class Tables(NamedTuple):
    """Everything that a search reads."""

    frame: Frame
    codes: Codes
    atoms: Atoms
    segments: tuple[Lists, Lists]
    sealed: int  # the slots from here on are the tail, which has no postings and is scanned
    vectors: Array  # float32 (slots, dimension), or empty if the caller does stage 2


KS = 10, 30, 100  # a smaller k is searched as the first, and its nearer rows are easier to find
ByK = tuple[float, float, float]  # a setting at each of `KS`


class Plan(NamedTuple):
    """What one recall target asks of a search."""

    depths: ByK  # of the floor, below `probes.expected_promise`; infinite to scan
    budget: int  # if positive, probe up to this many candidates instead; scan if pairs run out
    easy: float  # the closeness that the first round assumes, as a multiple of the query's fit
    hardest: float  # the least closeness that calibration speaks for
    slacks: ByK  # standard errors allowed to a candidate's sketch
    scan_slack: float  # the same in a scan; infinite for an exact one


class Scratch(NamedTuple):
    query: QuerySpace
    probes: ProbeSpace
    funnel: Funnel


class _Run(NamedTuple):
    """One search in progress."""

    tables: Tables
    plan: Plan
    query: Query
    space: ProbeSpace
    funnel: Funnel
    k: int
    depth: float
    slack: float


def scratch(width: int, atoms: int, slots: int, k: int) -> Scratch:
    return Scratch(query_space(width), probes.probe_space(atoms), narrowing.funnel(slots, k))


NO_LISTS = Lists(np.zeros(0, np.uint32), NO_POSTINGS.slots)
NO_VECTORS = np.zeros((0, 0), np.float32)
NEVER: ByK = np.inf, np.inf, np.inf
EXACT = Plan(NEVER, 0, 0.0, 0.0, NEVER, np.inf)
PLAN, SCRATCH = kind_of(EXACT), kind_of(scratch(64, 0, 0, 0))
TABLES = kind_of(
    Tables(
        codes.NO_FRAME, codes.allocate(0, 64, 0, False), NO_ATOMS, (NO_LISTS,) * 2, 0, NO_VECTORS
    )
)


@step
def _at(settings: ByK, k: int) -> float:
    """The setting for this `k`, interpolated in its logarithm."""
    if k <= KS[0] or k >= KS[2]:
        return settings[0 if k <= KS[0] else 2]
    low = int(k >= KS[1])
    share = np.log(k / KS[low]) / np.log(KS[low + 1] / KS[low])
    return (1 - share) * settings[low] + (share * settings[low + 1] if share else 0.0)  # type: ignore[no-any-return]


@step
def _take_unseen(funnel: Funnel, postings: int) -> int:
    """Make candidates of those of the postings at hand that are allowed and new."""
    source, slots, unseen, kept = funnel.slots[1], funnel.slots[0], funnel.unseen, u64(0)
    for p in range(u64(postings)):
        slot = u64(source[p])
        word, bit = unseen[slot >> u64(6)], u64(1) << (slot & u64(63))
        unseen[slot >> u64(6)], slots[kept] = word & ~bit, slot
        kept += u64((word & bit) != 0)
    return i64(kept)  # type: ignore[no-any-return]


@step
def _list_unseen(funnel: Funnel, first: int, size: int) -> tuple[int, int]:
    """Make candidates of a chunk of the unseen slots from `first` on. Return where to go on."""
    slots, count = funnel.slots[0], u64(0)
    word, wanted = first >> 6, ~u64(0) << u64(first & 63)
    while 64 * word < size and count < CHUNK:
        bits, base = funnel.unseen[word] & wanted, u64(64 * word)
        funnel.unseen[word] ^= bits
        if bits == ~u64(0):
            run = slots[i64(count) :]
            for bit in range(64):
                run[bit] = base + u64(bit)
            count += u64(64)
        else:
            while bits:
                slots[count] = lowest_bit(bits, base)
                bits, count = bits & (bits - u64(1)), count + u64(1)
        word, wanted = word + 1, ~u64(0)
    return i64(count), 64 * word


@step
def _count_postings(keys: Array, segments: tuple[Lists, Lists]) -> int:
    postings = 0
    for directory, slots in segments:
        if len(directory):
            for key in keys:
                prefetch(directory, key, 0)
            for key in keys:
                start, stop = directory[key], directory[key + u64(1)]
                prefetch(slots, start, 0)
                prefetch(slots, start + u64(PADDING - 1), 0)
                prefetch(slots, stop + u64(8), 0)
                prefetch(slots, (start + stop) >> u64(1), 1 if stop - start > 32 else 0)
                postings += i64(stop) - i64(start)
    return postings


@step
def _copy_lists(
    keys: Array, segments: tuple[Lists, Lists], out: Array, most: int
) -> tuple[int, int]:
    """Copy posting lists until `most` slots are held. Return the slots and the keys used."""
    count = 0
    for used in range(len(keys)):
        key = u64(keys[used])
        for directory, slots in segments:
            if len(directory):
                start = i64(directory[key])
                length = i64(directory[key + u64(1)]) - start
                copy_line(out, count, slots, start)
                for done in range(PADDING, length, PADDING):
                    copy_line(out, count + done, slots, start + done)
                count += length
        if count >= most:
            return count, used + 1
    return count, len(keys)


@step
def _budget_is_spent(run: _Run) -> bool:
    has_k = run.funnel.heap_scores[0] > -np.inf
    return has_k and 0 < run.plan.budget <= run.funnel.tally[CANDIDATES]


@step
def _walk(run: _Run, keys: Array) -> None:
    """Take the posting lists of these keys as candidates."""
    budget, tally = run.plan.budget, run.funnel.tally
    while len(keys) and not _budget_is_spent(run):
        most = min(CHUNK, max(budget - tally[CANDIDATES], run.k)) if budget else CHUNK
        postings, used = _copy_lists(keys, run.tables.segments, run.funnel.slots[1], most)
        count = _take_unseen(run.funnel, postings)
        narrowing.narrow(run.query, run.tables.codes, run.funnel, count, run.k, run.slack)
        tally[PROBES] += used
        keys = keys[used:]


@step
def _probe(run: _Run, scan_cost: int) -> bool:
    """Lower the floor in rounds until the plan is met. Return False if a scan is now cheaper."""
    tables, plan, space = run.tables, run.plan, run.space
    per_cosine, fit = probes.activate(tables.atoms, run.query, space)
    wanted = probes.expected_promise(plan.easy * fit, fit) - run.depth
    if plan.budget:
        wanted = 2 * fit
    floor, spent = NO_FLOOR, 0.0
    per_posting = _POSTING_COST + _NEW_SHARE * scan_cost / len(tables.codes.terms)
    while floor > 1:
        ceiling, floor = floor, int(max(min(wanted * per_cosine, floor - 1.0), 1.0))
        pairs = probes.pairs_between(tables.atoms, space, floor, ceiling)
        if pairs < 0:
            break
        keys, reached = space.keys[:pairs], floor / per_cosine
        cost = _PROBE_COST * pairs + per_posting * _count_postings(keys, tables.segments)
        spent += cost
        if not plan.budget and (cost > scan_cost or spent > 2 * scan_cost):
            break
        _walk(run, keys)
        if plan.budget:
            if _budget_is_spent(run):
                return True
            far = 4 * run.funnel.tally[CANDIDATES] < plan.budget
            wanted = reached - (_STRIDE / 2 if far else _STRIDE / 8)
            continue
        closeness = narrowing.least_closeness(run.query, tables.codes, run.funnel, run.k)
        wanted = probes.expected_promise(closeness, fit) - run.depth
        if closeness >= plan.hardest and wanted >= reached:
            return True
        wanted = max(wanted if closeness >= plan.hardest else 0.0, reached - _STRIDE)
    return False


@kernel
def search(
    pinned_tables: int,
    pinned_scratch: int,
    pinned_plan: int,
    vector: Array,
    k: int,
    allowed: Array,
    matching: int,
    extra: int,
) -> int:
    """Leave in the funnel a shortlist that holds the top `k`, and return its length.

    If the tables have vectors, the funnel's heap then lists that top `k`, with exact scores.
    `allowed` is a bitmap of `matching` slots, at least `k`. The funnel's first `extra` postings are
    candidates whichever pairs are probed.
    """
    tables, plan = unpin(pinned_tables, TABLES), unpin(pinned_plan, PLAN)
    query_space, space, funnel = unpin(pinned_scratch, SCRATCH)
    if not vectors.is_sound(vector, tables.frame.metric):
        return UNSOUND
    query, size = prepare(tables.frame, vector, query_space), len(tables.codes.terms)
    asked, k = k, min(max(k, KS[0]), matching)
    narrowing.begin(funnel, allowed, k)
    scan_cost, first = matching * len(query_space.planes), 0
    exact = plan.scan_slack == np.inf or matching < max(_EXACT_BELOW, 8 * k)
    path, slack = (EXACT_SCAN, np.inf) if exact else (SKETCH_SCAN, plan.scan_slack)
    run = _Run(tables, plan, query, space, funnel, k, _at(plan.depths, k), _at(plan.slacks, k))
    if plan.budget or (run.depth < np.inf and scan_cost > 2 * _START_COST):
        narrowing.narrow(query, tables.codes, funnel, _take_unseen(funnel, extra), k, run.slack)
        if _probe(run, scan_cost):
            path, slack, first = HYPEREDGES, run.slack, tables.sealed
    while first < size:
        count, first = _list_unseen(funnel, first, size)
        narrowing.narrow(query, tables.codes, funnel, count, k, slack)
    funnel.tally[PATH] = path
    listed = narrowing.finish(funnel, k, asked)
    if len(tables.vectors):
        best, scores = funnel.heap_slots[:asked], funnel.heap_scores[:asked]
        vectors.rank_slots(
            tables.vectors, funnel.slots[2, :listed], vector, tables.frame.metric, best, scores
        )
    return listed

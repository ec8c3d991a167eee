"""One search, compiled: find candidates by hyperedges or by a scan, whichever costs less."""

from typing import NamedTuple

import numpy as np

from hei_store.core import narrowing, probes
from hei_store.core.arrays import Array
from hei_store.core.atoms import Atoms
from hei_store.core.codes import Codes, Frame
from hei_store.core.jit import i64, kernel, step, u64
from hei_store.core.narrowing import CANDIDATES, PATH, PROBES, Funnel
from hei_store.core.postings import PADDING
from hei_store.core.probes import MAX_PROBES, MIN_PROBES, ProbeSpace
from hei_store.core.query import Query, QuerySpace, prepare
from hei_store.core.simd import copy_line, lowest_bit, prefetch

PATHS = "exact scan", "sketch scan", "hyperedges"
EXACT_SCAN, SKETCH_SCAN, HYPEREDGES = range(3)

# Costs, in units of scanning one cache line of sketches. They are the same on every CPU, so that
# every CPU takes the same path to the same hits.
_EXACT_BELOW = 1024  # rows; so few that sketches save nothing
_START_COST, _PROBE_COST, _POSTING_COST = 3000, 10, 1
_GROWTH = 6  # the most that one round of probes exceeds the last by
_SCAN_CHUNK = 4096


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


class Plan(NamedTuple):
    """What one recall target asks of a search."""

    effort: float  # probes for each unit of `probes.difficulty`; infinite to scan
    budget: int  # if positive, probe up to this many candidates instead; scan if pairs run out
    easy: float  # the closeness that the first round of probes assumes
    hardest: float  # the least closeness that calibration speaks for
    slack: float  # standard errors allowed to a candidate's sketch
    scan_slack: float  # the same in a scan; infinite for an exact one


class Scratch(NamedTuple):
    query: QuerySpace
    probes: ProbeSpace
    funnel: Funnel


@step
def _take_unseen(funnel: Funnel, count: int) -> int:
    """Keep each of the first `count` candidates once, and only if it is allowed and new."""
    slots, unseen, kept = funnel.slots[0], funnel.unseen, u64(0)
    for c in range(count):
        slot = u64(slots[c])
        word, bit = unseen[slot >> u64(6)], u64(1) << (slot & u64(63))
        unseen[slot >> u64(6)], slots[kept] = word & ~bit, slot
        kept += u64((word & bit) != 0)
    return i64(kept)  # type: ignore[no-any-return]


@step
def _list_unseen(funnel: Funnel, word: int, words: int) -> tuple[int, int]:
    """Make candidates of a chunk of the unseen slots from `word` on. Return where to go on."""
    slots, count = funnel.slots[0], u64(0)
    while word < words and count < _SCAN_CHUNK:
        bits, first = funnel.unseen[word], u64(64 * word)
        if bits == ~u64(0):
            for bit in range(64):
                slots[count + u64(bit)] = first + u64(bit)
            count += u64(64)
        else:
            while bits:
                slots[count] = lowest_bit(bits, first)
                bits, count = bits & (bits - u64(1)), count + u64(1)
        funnel.unseen[word] = 0
        word += 1
    return i64(count), word


@step
def _new_keys(keys: Array, segments: tuple[Lists, Lists], probed: Array) -> tuple[int, int]:
    """Drop the keys that earlier rounds probed. Return how many are left, and their postings."""
    kept, postings = u64(0), 0
    for key in keys:
        word, bit = u64(key) >> u64(6), u64(1) << (u64(key) & u64(63))
        keys[kept] = key
        kept += u64((probed[word] & bit) == 0)
        probed[word] |= bit
        prefetch(segments[0].directory, key, 0)
    for directory, slots in segments:
        if len(directory):
            for key in keys[: i64(kept)]:
                prefetch(slots, directory[key], 0)
                postings += i64(directory[key + u64(1)]) - i64(directory[key])
    return i64(kept), postings


@step
def _copy_lists(
    keys: Array, segments: tuple[Lists, Lists], funnel: Funnel, most: int
) -> tuple[int, int]:
    """Copy posting lists until `most` slots are held. Return the slots and the keys used."""
    out, count = funnel.slots[0], 0
    for used in range(len(keys)):
        key, before = u64(keys[used]), count
        for directory, slots in segments:
            if len(directory):
                start = i64(directory[key])
                length = i64(directory[key + u64(1)]) - start
                if count + length + PADDING > len(out):  # one key's lists always fit alone
                    return before, used
                copy_line(out, count, slots, start)
                for done in range(PADDING, length, PADDING):
                    copy_line(out, count + done, slots, start + done)
                count += length
        if count >= most:
            return count, used + 1
    return count, len(keys)


@step
def _probe(
    tables: Tables, query: Query, scratch: Scratch, k: int, plan: Plan, scan_cost: int
) -> bool:
    """Probe in growing rounds until the plan is met. Return False if a scan is now cheaper."""
    space, funnel, tally = scratch.probes, scratch.funnel, scratch.funnel.tally
    fit = probes.rank_atoms(tables.atoms, query, space)
    for word in range(len(space.probed)):
        space.probed[word] = 0
    wanted = plan.budget / 12 if plan.budget else plan.effort * probes.difficulty(plan.easy, fit)
    spent = 0
    while True:
        count = int(min(max(wanted, MIN_PROBES), MAX_PROBES))
        ranked = probes.rank_pairs(tables.atoms, space, count)
        fresh, postings = _new_keys(space.pairs[0, :ranked], tables.segments, space.probed)
        keys = space.pairs[0, :fresh]
        spent += _PROBE_COST * len(keys) + _POSTING_COST * postings
        if not plan.budget and spent > scan_cost:
            return False
        while len(keys):
            most = plan.budget - tally[CANDIDATES] if plan.budget else postings + 1
            held, used = _copy_lists(keys, tables.segments, funnel, most)
            narrowing.narrow(query, tables.codes, funnel, _take_unseen(funnel, held), k, plan.slack)
            keys = keys[used:]
            tally[PROBES] += used
            if 0 < plan.budget <= tally[CANDIDATES] and funnel.heap_scores[0] > -np.inf:
                return True
        exhausted = ranked < count or count == MAX_PROBES
        if plan.budget:
            wanted = 3.0 * count
            if exhausted:
                return False
            continue
        closeness = narrowing.least_closeness(query, tables.codes, funnel, k)
        needed = plan.effort * probes.difficulty(closeness, fit)
        if closeness >= plan.hardest and needed <= ranked:
            return True
        if exhausted or (count >= _GROWTH * MIN_PROBES and _PROBE_COST * needed > 4 * scan_cost):
            return False
        wanted = min(needed + 1, _GROWTH * count) if closeness >= plan.hardest else _GROWTH * count


@kernel
def search(
    tables: Tables,
    scratch: Scratch,
    plan: Plan,
    vector: Array,
    k: int,
    allowed: Array,
    matching: int,
    extra: Array,
) -> int:
    """Leave in `scratch.funnel` a shortlist that holds the top `k`. Return its length.

    `allowed` is a bitmap of `matching` slots, at least `k`. The slots in `extra` are candidates
    whichever pairs are probed.
    """
    funnel, query = scratch.funnel, prepare(tables.frame, vector, scratch.query)
    narrowing.begin(funnel, allowed, k)
    scan_cost = matching * len(query.space.planes)
    worth_probing = plan.budget > 0 or (plan.effort < np.inf and scan_cost > 2 * _START_COST)
    word, count = 0, 0
    if worth_probing and _probe(tables, query, scratch, k, plan, scan_cost):
        funnel.tally[PATH], slack = HYPEREDGES, plan.slack
        for c in range(len(extra)):
            funnel.slots[0, c] = extra[c]
        count, word = _take_unseen(funnel, len(extra)), tables.sealed >> 6
        if word < len(allowed):
            funnel.unseen[word] &= ~u64(0) << u64(tables.sealed & 63)
    else:
        exact = plan.scan_slack == np.inf or matching < max(_EXACT_BELOW, 8 * k)
        funnel.tally[PATH] = EXACT_SCAN if exact and not funnel.tally[PROBES] else SKETCH_SCAN
        slack = np.inf if exact else plan.scan_slack
    while count or word < len(allowed):
        if not count:
            count, word = _list_unseen(funnel, word, len(allowed))
        narrowing.narrow(query, tables.codes, funnel, count, k, slack)
        count = 0
    return narrowing.finish(funnel)

"""Workloads that the tests run briefly, and the durability benchmark at length."""

import multiprocessing
import random
import time
from contextlib import contextmanager
from functools import partial
from itertools import count
from unittest.mock import patch

import numpy as np

from hei_store import Collection, HEIConfig, Record, View
from hei_store.core import arrays
from hei_store.core.learning import generation
from hei_store.file import backend
from hei_store.index import segment, upkeep
from hei_store.storage import places
from tests.synthetic import exact_top, topical

FORK = multiprocessing.get_context("fork")
SMALL = HEIConfig(views=(View(atoms=64),))
STAGES = "write", "seal", "recalibrate", "relearn"
DIMENSION = 32
_SOURCES, _CHUNKS = 30, 16


@contextmanager
def lowered_thresholds():
    """A few hundred rows then reach every stage of an index's life."""
    with (
        patch.object(generation, "TRAIN_AT", 200),
        patch.object(upkeep, "FIRST_GENERATION", 16),
        patch.object(upkeep, "TAIL", 24),
    ):
        yield


@contextmanager
def as_if_large():
    """With `lowered_thresholds`, an index is then mapped, spilled and written in many steps."""
    with (
        patch.object(segment, "MAP_FROM", 1),
        patch.object(segment, "SPILL_FROM", 1),
        patch.object(arrays, "SPILL_FROM", 2**14),
        patch.object(places, "STEP", 2**14),
    ):
        yield


def in_the_background():
    return patch.object(backend, "QUICK_BELOW", 0)


def vectors_for(rows, seed=0):
    return topical(rows, DIMENSION, seed, topics=40)


def fill(docs, rows, start=0):
    """Add rows with numbers for ids, and return their vectors."""
    numbers, vectors = range(start, start + rows), vectors_for(rows, seed=start)
    texts, metadatas = [f"text word{n}" for n in numbers], [{"n": n} for n in numbers]
    docs.upsert(map(str, numbers), vectors, texts, metadatas)
    return vectors


def ids_of(records):
    return [record.id for record in records]


def in_children(*jobs, timeout=120):
    """Run each job in a forked process, all at once, and require that none fails."""
    children = [FORK.Process(target=job) for job in jobs]
    try:
        for child in children:
            child.start()
        for child in children:
            child.join(timeout)
        assert [child.exitcode for child in children] == [0] * len(jobs)
    finally:
        for child in children:
            child.kill()


def _batch(number):
    source, vectors = f"source {number % _SOURCES}", vectors_for(_CHUNKS, number)
    return [
        Record(f"{number}/{i}", vector, f"batch{number}", {"batch": number}, source, i)
        for i, vector in enumerate(vectors)
    ]


def _write_until_killed(path, first, acknowledged, stage):
    def announcing(name, step):
        def announced(*arguments):
            before, stage.value = stage.value, STAGES.index(name)
            result = step(*arguments)
            stage.value = before
            return result

        return announced

    for name in STAGES[1:]:
        setattr(upkeep.Upkeep, name, announcing(name, getattr(upkeep.Upkeep, name)))
    docs = Collection(path, config=SMALL)
    for number in count(first):
        batch = _batch(number)
        docs.put(batch, replacing=[batch[0].source])
        acknowledged.value = number


def _verify_after_kill(path, acknowledged):
    """Return the last batch that the store holds, which the kill may have left unacknowledged."""
    with Collection(path, read_only=True) as docs:
        assert docs.check().problems == ()
        stored = list(docs.records())
        last = stored[-1].metadata["batch"]
        assert last in (acknowledged, acknowledged + 1)
        expected = [r for n in range(max(0, last - _SOURCES + 1), last + 1) for r in _batch(n)]
        vectors = np.array([record.vector for record in expected])
        assert stored == expected
        assert np.array_equal([record.vector for record in stored], vectors)
        for query in vectors[[0, -1]]:
            nearest = [expected[row] for row in exact_top(vectors, query)]
            assert ids_of(docs.search(query, recall=1.0)) == ids_of(nearest)
            assert docs.search(query, 1)[0].id == nearest[0].id
        assert set(ids_of(docs.search(text=f"batch{last}", k=99))) == set(ids_of(_batch(last)))
    return last


def kills(path, seed=0):
    """Kill a writer at a random moment, verify the store, and yield the stage that it was in."""
    with Collection(config=SMALL) as warm:  # so that no child spends its life loading kernels
        for start in range(0, 500, 100):
            fill(warm, 100, start)
    moments, last = random.Random(seed), -1
    while True:
        acknowledged, stage = FORK.RawValue("q", last), FORK.RawValue("q", 0)
        writer = FORK.Process(
            target=_write_until_killed, args=(path, last + 1, acknowledged, stage), daemon=True
        )
        writer.start()
        while acknowledged.value == last and writer.is_alive():
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 0.15))
        writer.kill()
        writer.join()
        assert writer.exitcode == -9
        last = _verify_after_kill(path, acknowledged.value)
        yield STAGES[stage.value]


def take_part(docs, me, rounds, carry_on):
    """Write, then look for what each of the others has had acknowledged, as `rounds` tells.

    A round adds one lasting record, and replaces the four chunks of the worker's source.
    """

    def vectors_of(worker, number):
        return np.random.default_rng([worker, number]).standard_normal((5, DIMENSION))

    while carry_on():
        number = rounds[me] + 1
        lasting, *chunks = vectors_of(me, number)
        docs.upsert([f"lasting {me} {number}"], [lasting])
        ids, stamps = [f"{me} {number} {i}" for i in range(4)], [{"by": me, "round": number}] * 4
        docs.replace_source(str(me), ids, chunks, metadatas=stamps)
        rounds[me] = number
        seen = list(rounds)
        for other, latest in enumerate(seen):
            if not latest:
                continue
            lasting, chunk, *_ = vectors_of(other, latest)
            assert docs.search(lasting, 1)[0].id == f"lasting {other} {latest}", "stale"
            found = [hit.metadata["round"] for hit in docs.search(chunk, 10, {"by": other})]
            assert found == [max(found[0], latest)] * 4, "stale, or half a batch"
            for hit in docs.search(vectors_of(other, latest - 1)[1]):
                if "by" in hit.metadata:
                    assert hit.metadata["round"] >= seen[hit.metadata["by"]], "dead"


def verify_crowd(docs, rounds):
    lasting = [f"lasting {w} {n + 1}" for w, done in enumerate(rounds) for n in range(done)]
    assert ids_of(docs.get(lasting)) == lasting
    assert docs.check().problems == ()


def crowd(path, seconds, least_rounds=1):
    """Four processes `take_part` on one file. Return how many rounds each made."""
    rounds, deadline = FORK.RawArray("q", 4), time.monotonic() + seconds

    def work(me):
        with Collection(path) as docs:
            take_part(
                docs, me, rounds, lambda: time.monotonic() < deadline or rounds[me] < least_rounds
            )

    in_children(*(partial(work, me) for me in range(4)), timeout=seconds + 120)
    with Collection(path) as docs:
        verify_crowd(docs, rounds)
    return list(rounds)

"""An agent's memory: `HEIStore` beside LangGraph's `SqliteStore`. The model is a table.

Each store syncs every put to disk. `SqliteStore` leaves SQLite at its defaults, a rollback journal
with `synchronous = FULL`. Ours has a write-ahead log, also with FULL, which syncs less often. So
a copy of their file is given such a log too, and timed beside the others.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np
from langchain_core.embeddings import Embeddings
from langgraph.store.base import BaseStore, PutOp
from langgraph.store.sqlite import SqliteStore

from benchmarks.harness import Bench, Corpus, Table, Timing, exact_top, recall, seconds
from hei_store.adapters.langgraph import HEIStore

ROWS = 100_000
USERS, TOPICS = 100, 7
BATCH = 1000  # puts; SqliteStore makes one statement of a batch, so it cannot take many more
CALLS = 300
TURN = 10  # calls that one store makes before the next
SECONDS = 2  # after which a store takes no more turns at one kind of call


class Lookup(Embeddings):
    """A text begins with the number of its vector, unless it is one of our model check's."""

    def __init__(self, corpus: Corpus) -> None:
        self._vectors = np.vstack([corpus.vectors, corpus.queries])

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        numbers = (text.partition(" ")[0] for text in texts)
        return self._vectors[[int(n) if n.isdigit() else 0 for n in numbers]].tolist()

    def embed_query(self, text: str) -> list[float]:
        return self.embed_documents([text])[0]


def memory(corpus: Corpus, row: int) -> PutOp:
    value = {"text": f"{row} {corpus.texts[row]}", "topic": f"topic {row % TOPICS}"}
    return PutOp(("memories", f"user {row % USERS}"), str(row), value)


def load(store: BaseStore, corpus: Corpus) -> float:
    ops = (memory(corpus, row) for row in range(len(corpus.texts)))
    return seconds(lambda: [store.batch(part) for part in batched(ops, BATCH, strict=False)])


def in_turns(
    stores: Sequence[BaseStore], call: Callable[[BaseStore, Any], Any], inputs: Sequence[Any]
) -> list[Timing]:
    """The stores take turns, so that a slow spell of the disk or the CPU falls on them all."""
    timings = [([], []) for _ in stores]
    for store in stores:
        call(store, inputs[-1])
    for turn in batched(inputs[:-1], TURN, strict=False):
        for store, (times, results) in zip(stores, timings, strict=True):
            for item in turn if sum(times) < SECONDS else ():
                start = time.perf_counter()
                results.append(call(store, item))
                times.append(time.perf_counter() - start)
    return [Timing(np.array(times) * 1000, results) for times, results in timings]


def measure(stores: Sequence[BaseStore], corpus: Corpus, table: Table) -> None:
    count, user, topic = len(corpus.texts), ("memories", "user 0"), {"topic": "topic 3"}
    questions = [f"{count + n} {text}" for n, text in enumerate(corpus.questions[:CALLS])]
    ops = [memory(corpus, row) for row in np.random.default_rng(0).integers(count, size=10 * CALLS)]

    def add(name: str, call: Callable[[BaseStore, Any], Any], inputs: list[Any]) -> list[Timing]:
        timings = in_turns(stores, call, inputs)
        table.add(name, *(timing.median for timing in timings))
        return timings

    def search(prefix: tuple[str, ...], **options: Any) -> Callable[[BaseStore, str], Any]:
        return lambda store, question: store.search(prefix, query=question, **options)

    def put(suffix: str, **options: Any) -> Callable[[BaseStore, PutOp], None]:
        return lambda store, op: store.put(op.namespace, op.key + suffix, op.value, **options)

    timings = add("Search all", search(("memories",)), questions)
    truth = exact_top(corpus.vectors, corpus.queries[:CALLS])
    found = ([[item.key for item in items] for items in timing.results] for timing in timings)
    table.add("Its recall@10", *(recall(keys, truth) for keys in found))
    add(f"Search all, filtered to 1 in {TOPICS}", search((), filter=topic), questions)
    add(f"Search one user of {USERS}", search(user), questions)
    add("List one user's, filtered", lambda store, _: store.search(user, filter=topic), questions)
    add("List the namespaces", lambda store, _: store.list_namespaces(), questions)
    add("Get", lambda store, op: store.get(op.namespace, op.key), ops)
    add("Put a new item", put(" new"), ops[:CALLS])
    add("Put over an old one", put(""), ops[:CALLS])
    add("Put without a vector", put(" plain", index=False), ops[:CALLS])


def run(bench: Bench) -> Iterator[Table]:
    corpus = bench.corpus("qqp", ROWS)
    # SqliteStore has its own name for the fields, and ignores LangGraph's.
    index = {"embed": Lookup(corpus), "dims": corpus.vectors.shape[1]}
    their_index, file = index | {"text_fields": ["text"]}, bench.scratch / "memory.sqlite"
    table = Table(
        f"{len(corpus.texts):,} memories, median ms",
        ["Call", "HEIStore", "SqliteStore", "SqliteStore with a write-ahead log"],
    )
    with (
        HEIStore(bench.scratch / "memory.hei", index=index | {"fields": ["text"]}) as ours,
        SqliteStore.from_conn_string(str(file), index=their_index) as theirs,
    ):
        start = time.perf_counter()
        with ours.collection.bulk():
            load(ours, corpus)
        loads = time.perf_counter() - start, load(theirs, corpus)
        copied = file.copy(bench.scratch / "logged.sqlite")
        with copied.open("r+b") as written:
            os.fsync(written.fileno())
        with SqliteStore.from_conn_string(str(copied), index=their_index) as logged:
            logged.conn.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            measure([ours, theirs, logged], corpus, table)
    table.add(f"Load in batches of {BATCH:,}, and index, s", *loads, "-")
    yield table

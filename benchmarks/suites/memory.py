"""An agent's memory: `HEIStore` beside LangGraph's `SqliteStore`. The model is a table.

Each store syncs every put to disk. `SqliteStore` leaves SQLite at its defaults, a rollback journal
with `synchronous = FULL`. Ours has a write-ahead log, also with FULL, which syncs less often. So
their file is then switched to such a log too, and timed again.
"""

from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any

import numpy as np
from langchain_core.embeddings import Embeddings
from langgraph.store.base import BaseStore, PutOp
from langgraph.store.sqlite import SqliteStore

from benchmarks.harness import Bench, Corpus, Table, exact_top, recall, seconds, time_each
from hei_store.adapters.langgraph import HEIStore

ROWS = 100_000
USERS, TOPICS = 100, 7
BATCH = 1000  # puts; SqliteStore makes one statement of a batch, so it cannot take many more
CALLS = 300
SECONDS = 2  # for each kind of call, once it has been made 20 times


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
    batches = batched(
        (memory(corpus, row) for row in range(len(corpus.texts))), BATCH, strict=False
    )
    return seconds(lambda: [store.batch(batch) for batch in batches])


def measure(store: BaseStore, corpus: Corpus, new: str) -> dict[str, float]:
    """`new` begins the keys that are added, and then deleted."""
    count, user = len(corpus.texts), ("memories", "user 0")
    questions = [f"{count + n} {text}" for n, text in enumerate(corpus.questions[:CALLS])]
    ops = [memory(corpus, row) for row in np.random.default_rng(0).integers(count, size=CALLS)]
    added = [op._replace(key=f"{new} {n}") for n, op in enumerate(ops)]
    plain = [op._replace(key=f"{op.key}, plain") for op in added]

    def search(prefix: tuple[str, ...], **options: Any) -> Callable[[str], Any]:
        return lambda question: store.search(prefix, query=question, **options)

    def median(call: Callable[[Any], Any], inputs: list[Any]) -> float:
        return time_each(call, inputs, SECONDS).median

    everyone = time_each(search(("memories",)), questions, SECONDS)
    found = [[item.key for item in items] for items in everyone.results]
    topic = {"topic": "topic 3"}
    figures = {
        "Search all": everyone.median,
        "Its recall@10": recall(found, exact_top(corpus.vectors, corpus.queries[: len(found)])),
        f"Search all, filtered to 1 in {TOPICS}": median(search((), filter=topic), questions),
        f"Search one user of {USERS}": median(search(user), questions),
        "List one user's, filtered": median(lambda _: store.search(user, filter=topic), ops),
        "List the namespaces": median(lambda _: store.list_namespaces(), ops),
        "Get": median(lambda op: store.get(op.namespace, op.key), ops * 10),
        "Put a new item": median(lambda op: store.put(*op[:3]), added),
        "Put over an old one": median(lambda op: store.put(*op[:3]), ops),
        "Put without a vector": median(lambda op: store.put(*op[:3], index=False), plain),
    }
    store.batch([op._replace(value=None) for op in added + plain])
    return figures


def run(bench: Bench) -> Iterator[Table]:
    corpus = bench.corpus("qqp", ROWS)
    index = {"embed": Lookup(corpus), "dims": corpus.vectors.shape[1]}
    path, fields = bench.scratch / "memory.hei", {"fields": ["text"]}
    with HEIStore(path, index=index | fields) as ours:
        loads = [load(ours, corpus)]
        columns = [measure(ours, corpus, "new")]
    path, fields = bench.scratch / "memory.sqlite", {"text_fields": ["text"]}
    with SqliteStore.from_conn_string(str(path), index=index | fields) as theirs:
        loads.append(load(theirs, corpus))
        columns.append(measure(theirs, corpus, "new"))
        theirs.conn.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        columns.append(measure(theirs, corpus, "newer"))
    table = Table(
        f"{len(corpus.texts):,} memories, median ms",
        ["Call", "HEIStore", "SqliteStore", "SqliteStore with a write-ahead log"],
    )
    for call in columns[0]:
        table.add(call, *(column[call] for column in columns))
    table.add(f"Load in batches of {BATCH:,}, s", *loads, "-")
    yield table

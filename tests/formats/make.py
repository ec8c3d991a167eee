"""Write the stored file of today's format: `python -m tests.formats.make`.

Once a format is released, its file never changes. A new format adds a file beside it.
"""

import hashlib
from datetime import date
from pathlib import Path

import numpy as np
from langchain_core.documents import Document

from hei_store import Collection, Embedder, Record
from hei_store.adapters.langchain import HEIByteStore, HEIDocStore
from hei_store.adapters.langgraph import HEIStore
from hei_store.model.entries import Entry
from hei_store.storage import schema
from tests.store.stress import DIMENSION, SMALL, lowered_thresholds, vectors_for

ROWS, DELETED = 435, "5"


def embed(text):
    return np.frombuffer(hashlib.shake_128(text.encode()).digest(DIMENSION), np.int8)


MODEL = Embedder("hashes", lambda texts: [*map(embed, texts)], embed)
INDEX = {"embed": lambda texts: [embed(text).tolist() for text in texts], "fields": ["text"]}
PARENT = Document("A whole page", id="p", metadata={"day": date(2024, 5, 1)})


def record(n, vector=None):
    metadata = {"n": n, "day": date.fromordinal(737_000 + n)}
    return Record(str(n), vector, f"Swallows café part{n}", metadata, f"{n // 10}.txt", n % 10)


def make(path):
    """Learned atoms, a calibration, two segments, a tail, a tombstone, a model and an entry."""
    records = [record(n, vector) for n, vector in enumerate(vectors_for(ROWS))]
    path.unlink(missing_ok=True)
    with lowered_thresholds(), Collection(path, config=SMALL, embedder=MODEL) as docs:
        for batch in (records[:400], records[400:430], records[430:]):
            docs.put(batch)
        docs.delete([DELETED])
        docs.entries("notes").put([Entry("key", "value", "label", 1.5)])


def make_application(path):
    """Half-size vectors in another language, parent documents, bytes and an agent's memory."""
    path.unlink(missing_ok=True)
    texts = [f"Les chevaux de getUserName{n} en C#" for n in range(300)]
    with Collection(path, precision="float16", language="french") as docs:
        docs.upsert(map(str, range(300)), vectors_for(300), texts, [{"n": n} for n in range(300)])
    with HEIDocStore(path) as parents, HEIByteStore(path, "cache") as cache:
        parents.mset([("p", PARENT)])
        cache.mset([("b", b"\0\xff")])
    with HEIStore(path, index=INDEX) as memory:
        memory.put(("users", "1"), "food", {"text": "nuts", "day": date(2024, 5, 1)})
        memory.put(("users", "2"), "home", {"text": "sea"})


if __name__ == "__main__":
    make_application(Path(__file__).with_name(f"format-{schema.today()}-application.hei"))
    make(Path(__file__).with_name(f"format-{schema.today()}.hei"))

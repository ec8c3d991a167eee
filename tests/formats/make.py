"""Write the stored file of today's format: `python -m tests.formats.make`.

Once a format is released, its file never changes. A new format adds a file beside it.
"""

import hashlib
from datetime import date
from pathlib import Path

import numpy as np

from hei_store import Collection, Embedder, Record
from hei_store.model.entries import Entry
from hei_store.storage import schema
from tests.store.stress import DIMENSION, SMALL, lowered_thresholds, vectors_for

ROWS, DELETED = 435, "5"


def embed(text):
    return np.frombuffer(hashlib.shake_128(text.encode()).digest(DIMENSION), np.int8)


MODEL = Embedder("hashes", lambda texts: [*map(embed, texts)], embed)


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


if __name__ == "__main__":
    make(Path(__file__).with_name(f"format-{schema.today()}.hei"))

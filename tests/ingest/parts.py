"""Small documents and a quick model, for the tests of syncing, moving and the command line."""

import random
import zlib

import numpy as np

from hei_store import Embedder, Record
from hei_store.local_model import LocalModel

WORDS = ("harbour", "tide", "ship", "yeast", "dough", "loaf", "compiler", "bank", "glacier", "oak")


def vector_of(text, seed=0, dimension=8):
    rng = np.random.default_rng([seed, zlib.crc32(text.encode())])
    return rng.standard_normal(dimension).astype(np.float32)


class Counting:
    """A model that notes what it embeds, and calls `before` ahead of each batch."""

    def __init__(self, seed=0, dimension=8):
        self.seed, self.dimension, self.seen, self.before = seed, dimension, [], lambda: None
        self.embedder = Embedder(f"counting-{seed}", self.embed, self.vector)
        assert self.embedder.fingerprint
        self.seen.clear()

    def vector(self, text):
        return vector_of(text, self.seed, self.dimension)

    def embed(self, texts):
        self.before()
        self.seen += texts
        return [self.vector(text) for text in texts]


def quick(minilm):
    """MiniLM's real tokenizer and limit, with vectors that cost nothing."""
    model, counting = LocalModel(), Counting()
    model._transformer, model.embedder = minilm.transformer, counting.embedder
    return model, counting


def count_reads(collection, monkeypatch):
    """A list that gains the id of each record that the collection hands out."""
    read, get, records = [], collection.get, collection.records

    def noted(found):
        for record in found:
            read.append(record.id)
            yield record

    monkeypatch.setattr(collection, "get", lambda ids: list(noted(get(ids))))
    monkeypatch.setattr(collection, "records", lambda *a, **k: noted(records(*a, **k)))
    return read


def chunks(**sources):
    return [Record("", [], text, source=name) for name, texts in sources.items() for text in texts]


def texts_by_source(collection):
    found = {}
    for record in sorted(collection.records(), key=lambda record: record.position or 0):
        found.setdefault(record.source, []).append(record.text)
    return found


def prose(sentences, seed=0, joiner=" "):
    rng = random.Random(seed)
    made = (" ".join(rng.choices(WORDS, k=rng.randint(5, 20))) + "." for _ in range(sentences))
    return joiner.join(made)


def write_pdf(path, *pages):
    from matplotlib import rc_context
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    with rc_context({"pdf.fonttype": 42}), PdfPages(path) as pdf:
        for text in pages:
            figure = Figure()
            figure.text(0.1, 0.5, text)
            pdf.savefig(figure)

"""Shorthand for tests on a handful of records."""

import numpy as np

from hei_store import Collection


def holding(*, texts=None, metadatas=None, sources=None, vectors=None, path=None, **options):
    """A collection whose ids are "0", "1" and so on. By default, earlier rows are nearer [1, 0]."""
    count = len(next(part for part in (texts, metadatas, sources, vectors) if part is not None))
    if vectors is None:
        angles = np.linspace(0, 1.5, count)
        vectors = np.column_stack([np.cos(angles), np.sin(angles)])
    docs = Collection(path, **options)
    docs.upsert(map(str, range(count)), vectors, texts, metadatas, sources)
    return docs


def rows_of(records):
    return [int(record.id) for record in records]

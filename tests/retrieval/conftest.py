from typing import NamedTuple

import numpy as np
import pytest

from hei_store import Collection
from tests.synthetic import topical

ROWS, CHUNKS = 50_000, 8


class Library(NamedTuple):
    """A trained collection, and what went into it. Row `n` has the id `str(n)`."""

    docs: Collection
    vectors: np.ndarray
    queries: np.ndarray


@pytest.fixture(scope="package")
def library():
    """Tests only read it. Sources hold 8 consecutive rows, and "region" follows the geometry."""
    vectors, queries = topical(ROWS), topical(200, seed=1)
    regions = (vectors @ (queries[:12] - vectors.mean(0)).T).argmax(1).tolist()
    words = np.random.default_rng(0).zipf(1.3, (ROWS, 6)) % 5000
    with Collection() as docs:
        docs.upsert(
            map(str, range(ROWS)),
            vectors,
            texts=[" ".join(f"w{word}" for word in row) for row in words.tolist()],
            metadatas=[
                {"n": n, "tenant": n % 100, "parity": n % 2, "region": regions[n]}
                for n in range(ROWS)
            ],
            sources=[f"doc{n // CHUNKS}" for n in range(ROWS)],
        )
        yield Library(docs, vectors, queries)

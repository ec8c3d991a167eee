"""Compiling the kernels ahead of their use, by using them on small stores in a scratch folder."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from hei_store.collection import Collection
from hei_store.core.learning.generation import TRAIN_AT
from hei_store.core.machine.compiler import Cache
from hei_store.core.machine.jit import kernel
from hei_store.index.upkeep import FIRST_GENERATION
from hei_store.model.config import HEIConfig

_FILTER = {"n": {"$gt": 3}, "kind": {"$ne": 1}}


def _mark() -> None:
    """Compiled after the common kernels, so the cache has them all if it has this one."""


def is_cached() -> bool:
    """Whether `common` has run, for this code on this CPU."""
    mark: Any = kernel(_mark)
    return isinstance(mark._cache, Cache) and mark._cache.holds((), mark.targetctx)


def can_be_cached() -> bool:
    mark: Any = kernel(_mark)
    return isinstance(mark._cache, Cache) and mark._cache.is_writable


def common(scratch: Path) -> None:
    """Compile what a collection needs until it is large enough for hyperedges."""
    _use(scratch / "tiny.hei", 8, HEIConfig())
    _use(scratch / "small.hei", FIRST_GENERATION, HEIConfig())
    kernel(_mark)()


def everything(scratch: Path) -> None:
    common(scratch)
    _use(scratch / "large.hei", TRAIN_AT, HEIConfig())
    _use(scratch / "overlap.hei", FIRST_GENERATION, HEIConfig(stage1="overlap"))


def _use(path: Path, rows: int, config: HEIConfig) -> None:
    vectors = np.random.default_rng(0).standard_normal((rows, 32), np.float32)
    ids = list(map(str, range(rows)))
    metadata = [{"n": row, "kind": row % 3} for row in range(rows)]
    with Collection(path, config=config) as written:
        written.upsert(ids, vectors, [f"row {key}" for key in ids], metadata, sources=ids)
        written.search(vectors[0], text="row 1")
        written.delete(ids[:1])
        written.upsert(["late"], vectors[:1], ["a late row"])
    with Collection(path) as read:
        for spec in None, _FILTER:
            read.search(vectors[1], filter=spec, text="row 1", group_by="$source")
        read.search(vectors[1], mmr=0.5)
        read.search(vectors[:2], mode="maxsim")


if __name__ == "__main__":
    common(Path(sys.argv[1]))

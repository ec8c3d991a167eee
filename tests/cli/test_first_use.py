"""A first use, with an empty cache of compiled code."""

import os
import subprocess
import sys


def test_only_the_first_index_compiles_and_warmup_covers_a_large_store(tmp_path):
    def python(*arguments):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr.count("compiling")

    hei, at = ("-m", "hei_store.cli"), ("--store", tmp_path / "docs.hei")
    (notes := tmp_path / "notes").mkdir()
    (notes / "birds.md").write_text("Swallows fly south.")
    assert python(*hei, "index", notes, *at) == 1
    assert python(*hei, "search", "birds", "--mode", "hybrid", "--per-source", *at) == 0
    assert python(*hei, "warmup", "--no-model") == 1
    assert python("-c", LARGE, tmp_path / "large.hei") == 0


LARGE = """
import sys
from hei_store import Collection
from tests.synthetic import topical

vectors = topical(26_000, 48)
with Collection(sys.argv[1], metric="dot", precision="float16") as docs:
    docs.upsert(map(str, range(len(vectors))), vectors)
with Collection(sys.argv[1]) as docs:
    docs.search(vectors[0], recall=0.9)
    docs.search(vectors[0], recall=1)
"""

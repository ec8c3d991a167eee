"""What only another process can show: other CPUs, the cache, and what importing loads."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

SEARCH = """
import json
from hei_store import HEIIndex
from tests.synthetic import topical

index, queries = HEIIndex.build(topical(17_000, 200)), topical(40, 200, seed=1)
options = {"recall": 0.9}, {"budget": 300}, {"recall": 0.9999}, {"recall": 1.0}
print(json.dumps([
    [index.explain(queries[0], **o).plan, *(a.tolist() for a in index.search(queries, **o))]
    for o in options
]))
"""
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+fma,+popcnt"}


def run(program, **environment):
    return subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=True,
    )


@pytest.fixture(scope="module")
def native():
    return json.loads(run(SEARCH).stdout)


@pytest.mark.parametrize("cpu", [{"NUMBA_CPU_NAME": "generic"}, AVX2], ids=["generic", "avx2"])
def test_other_cpus_give_the_same_hits_and_scores(native, cpu):
    if cpu is AVX2 and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("AVX2 code runs only on x86")
    assert {plan for plan, *_ in native} == {"hyperedges", "sketch scan", "exact scan"}
    assert json.loads(run(SEARCH, **cpu).stdout) == native


def test_the_first_process_says_that_it_compiles_and_the_second_compiles_nothing(tmp_path):
    program = (
        "import gc; from hei_store import HEIIndex\n"
        "HEIIndex.build([[1, 0]]).search([1, 0]); assert gc.isenabled()"
    )
    assert "compiling" in run(program, NUMBA_CACHE_DIR=str(tmp_path)).stderr
    assert run(program, NUMBA_CACHE_DIR=str(tmp_path)).stderr == ""


def test_kernels_run_where_no_cache_can_be_written():
    program = (
        "import numpy as np; from hei_store.core.vectors import rank\n"
        "rows = np.eye(2, dtype=np.float32); print(rank(rows, rows[1], 'dot', 1)[0])"
    )
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}  # applies only in a notebook
    assert run(program, **nowhere).stdout == "[1]\n"

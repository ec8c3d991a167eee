import subprocess
import sys


def output_of(program):
    return subprocess.run(
        [sys.executable, "-c", program], check=True, capture_output=True, text=True
    ).stdout


def test_nothing_else_imports_ray():
    program = """
import sys
from hei_store import *
import hei_store.adapters.llama_index
Collection().upsert(["a"], [[1, 0]])
print("ray" in sys.modules)
"""
    assert output_of(program) == "False\n"


def test_the_missing_extra_is_named():
    program = """
import sys
sys.modules["ray"] = None
import hei_store
try:
    from hei_store import ShardedCollection
except hei_store.MissingExtraError as error:
    print(error)
"""
    assert 'pip install "hei-store[ray]"' in output_of(program)


def test_ray_is_never_started_unasked():
    program = """
import ray
from hei_store import InputError, ShardedCollection
try:
    ShardedCollection("folder", shards=2)
except InputError as error:
    print(error, ray.is_initialized())
"""
    assert output_of(program).endswith("Call ray.init() first. False\n")

"""Whatever befalls the cache of compiled code costs one compilation, and never a wrong result."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory

import numba
import pytest

from hei_store.core.machine import compiler
from hei_store.core.machine.jit import kernel


def halved(number):
    return number / 2


def doubled(number):
    return number * 2


def compilations():
    """Call kernels that start from nothing but the cache, as those of a new process do."""
    half, double = kernel(halved), kernel(doubled)
    assert (half(3), half(0.5), double(3)) == (1.5, 0.25, 6)
    return half.stats.cache_misses.total() + double.stats.cache_misses.total()


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    numba.config.reload_config()
    assert (compilations(), compilations()) == (3, 0)
    yield sorted(file for file in tmp_path.rglob("*") if file.is_file())
    monkeypatch.undo()
    numba.config.reload_config()


def flipped(contents):
    rng = random.Random(0)
    for content in map(bytearray, contents):
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        yield content


DAMAGE = {
    "emptied": lambda contents: [b"" for _ in contents],
    "truncated": lambda contents: [content[:-1] for content in contents],
    "zeroed": lambda contents: [bytes(len(content)) for content in contents],
    "flipped": flipped,
    "swapped": lambda contents: contents[1:] + contents[:1],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_miss_and_heals(files, damage):
    damaged = DAMAGE[damage]([file.read_bytes() for file in files])
    for file, content in zip(files, damaged, strict=True):
        file.write_bytes(content)
    assert (compilations(), compilations()) == (3, 0)


def test_older_code_is_not_run_after_a_write_that_failed(files, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(compiler, "_SOURCES", "edited")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        on_a_full_disk = compilations()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (on_a_full_disk, compilations(), compilations()) == (3, 3, 0)
    assert sorted(file for file in tmp_path.rglob("*") if file.is_file()) == files


READ_ONLY = """
os.chmod(numba.config.CACHE_DIR, 0o755)
for folder in Path(numba.config.CACHE_DIR).iterdir():
    folder.chmod(0o555)
if os.getuid() == 0:  # permissions do not bind root
    os.setuid(65534)
print(compilations())
"""


def test_a_warm_cache_is_used_where_it_cannot_be_written():
    with TemporaryDirectory() as cache:  # pytest's own folders are closed to other users
        warm = "print(compilations())\nfrom pathlib import Path"
        assert output_of(warm + READ_ONLY, cache) == "3\n0\n"


def output_of(program, cache):
    program = f"from tests.core.test_cache import *\n{program}"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)


def test_processes_that_compile_at_once_keep_each_others_work(tmp_path):
    programs = ["kernel(halved)(3)", "kernel(halved)(0.5); kernel(doubled)(3)", "compilations()"]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(output_of, programs, [tmp_path] * 3))
    assert output_of("print(compilations())", tmp_path) == "0\n"


FORK = """
import gc, signal, threading
from numba.core.event import Listener, register

class Compiling(Listener):
    begun = threading.Event()
    def on_start(self, event): self.begun.set()
    def on_end(self, event): pass

register("numba:compile", Compiling())
threading.Thread(target=kernel(halved), args=[3]).start()
Compiling.begun.wait()
if not os.fork():
    signal.alarm(120)
    print(kernel(doubled)(3), gc.isenabled(), flush=True)
    os._exit(0)
os.wait()
"""


def test_a_child_forked_while_another_thread_compiles_can_compile(tmp_path):
    assert output_of(FORK, tmp_path) == "6 True\n"

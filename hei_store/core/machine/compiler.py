"""All that reaches into Numba's compiler: a sound cache, and less work on first use."""

import gc
import hashlib
import logging
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import llvmlite
import numba
from numba.core.caching import (
    CompileResultCacheImpl,
    FunctionCache,
    IndexDataCacheFile,
    InTreeCacheLocator,
    UserProvidedCacheLocator,
    UserWideCacheLocator,
)
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock

from hei_store.runtime import forks

# Taken on import: by the time of a compilation, an upgrade may have replaced the files.
_SOURCES = hashlib.sha256(
    b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
).hexdigest()


_others: list[Callable[[], bool]] = []  # for each process that compiles for us: does it still run?


@cache
def _announce_compiling() -> None:
    logging.getLogger("hei_store").warning("hei_store is compiling for this CPU, once.")


@contextmanager
def awaiting(is_running: Callable[[], bool]) -> Iterator[None]:
    """Another process is filling the cache. Wait for its kernels, rather than compile them too."""
    _announce_compiling()
    _others.append(is_running)
    try:
        yield
    finally:
        _others.remove(is_running)


class _ReadOnly(InTreeCacheLocator):  # type: ignore[misc]
    """The last resort, where Numba would do without a cache since it can write to no folder."""

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> Self:
        return cls(function, file)

    def get_source_stamp(self) -> Any:
        return super().get_source_stamp() if Path(self._py_file).exists() else None


class _Locating(CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (*CompileResultCacheImpl._locator_classes, _ReadOnly)


def _folders(function: Callable[..., Any], chosen: Any) -> list[str]:
    """The folder that Numba chose, then those that it passed over because they are read-only."""
    kinds = [UserProvidedCacheLocator] if numba.config.CACHE_DIR else []
    kinds += [InTreeCacheLocator, UserWideCacheLocator]
    folders = [kind(function, function.__code__.co_filename).get_cache_path() for kind in kinds]
    writable = None if isinstance(chosen, _ReadOnly) else chosen.get_cache_path()
    return [chosen.get_cache_path(), *takewhile(lambda folder: folder != writable, folders)]


class _Files(IndexDataCacheFile):  # type: ignore[misc]
    """One file for each compiled kernel, which proves what it holds. Any other is a miss.

    Numba's own files have no checksum, and its index can name one that holds other code.
    """

    def __init__(self, folders: list[str], kernel: str, stamp: Any) -> None:
        super().__init__(folders[0], kernel, stamp)
        self._folders, self._kernel = folders, kernel
        self._origin = kernel, stamp, _SOURCES, numba.__version__, llvmlite.__version__

    def _path(self, folder: str, key: Any) -> Path:
        """The same after an edit or an upgrade, so that new code takes the place of old."""
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return Path(folder, f"{self._kernel}.{name}.nbc")

    def _checksum(self, key: Any, content: bytes) -> bytes:
        return hashlib.sha256(repr((self._origin, key)).encode() + content).digest()

    def save(self, key: Any, compiled: Any) -> None:
        content = self._dump(compiled)
        with self._open_for_write(self._path(self._cache_path, key)) as file:  # renamed into place
            file.write(self._checksum(key, content) + content)

    def load(self, key: Any) -> Any:
        for folder in self._folders:
            with suppress(OSError):
                stored = self._path(folder, key).read_bytes()
                checksum, content = stored[:32], stored[32:]
                if checksum == self._checksum(key, content):
                    return pickle.loads(content)
        return None


class Cache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, which by itself misses damage, edits to callees and bounds checking."""

    _impl_class = _Locating

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        folders = _folders(function, self._impl.locator)
        self._cache_file = _Files(folders, self._impl.filename_base, stamp)

    @property
    def is_writable(self) -> bool:
        return not isinstance(self._impl.locator, _ReadOnly)

    def holds(self, signature: Any, context: Any) -> bool:
        return self._cache_file.load(self._index_key(signature, context.codegen())) is not None

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return super()._index_key(signature, codegen), numba.config.BOUNDSCHECK

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import its whole compiler, which costs 0.3 s and 45 MB, and which a
        # kernel that never allocates does not need in order to run.
        while any(is_running() for is_running in _others) and not self.holds(signature, context):
            time.sleep(0.05)
        if (compiled := self._load_overload(signature, context)) is None:
            _announce_compiling()
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk costs the cache, not the search
            super().save_overload(signature, compiled)


def uncollected(compile: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Compiling makes millions of objects, and would spend a tenth of its time collecting them."""

    def paused(signature: Any) -> Any:
        # A child forked meanwhile would find the compiler locked for good. And under the compiler's
        # lock, no thread mistakes another's pause for the user's.
        with forks.this_thread.lock, global_compiler_lock:
            collecting = gc.isenabled()
            try:
                gc.disable()
                return compile(signature)
            finally:
                if collecting:
                    gc.enable()

    return paused


class _Fragment(JITCodeLibrary):  # type: ignore[misc]
    """Code that each caller copies, optimises and turns into machine code. It needs none itself."""

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        _set_linkage(self._shared_module, "linkonce_odr")
        _set_linkage(self._final_module, "available_externally")


def _set_linkage(module: Any, linkage: str) -> None:
    for function in module.functions:
        if not function.is_declaration and function.linkage.name in ("external", "linkonce_odr"):
            function.linkage = linkage


class FragmentCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, typing: Any, target: Any, _: Any, *others: Any) -> None:
        super().__init__(typing, target, _Fragment(target.codegen(), "fragment"), *others)

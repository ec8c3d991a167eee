"""All that reaches into Numba's compiler: a sound cache, and less work on first use."""

import gc
import hashlib
import logging
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock

from hei_store.runtime import forks

# Taken on import: by the time of a compilation, an upgrade may have replaced the files.
_SOURCES = hashlib.sha256(
    b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
).hexdigest()


@cache
def _announce_compiling() -> None:
    logging.getLogger("hei_store").warning("hei_store is compiling for this CPU, once.")


class _Files(IndexDataCacheFile):  # type: ignore[misc]
    """One file for each compiled kernel, which proves what it holds. Any other is a miss.

    Numba's own files have no checksum, and its index can name one that holds other code.
    """

    def __init__(self, folder: str, kernel: str, stamp: Any) -> None:
        super().__init__(folder, kernel, stamp)
        self._kernel = kernel
        self._origin = kernel, stamp, _SOURCES, numba.__version__, llvmlite.__version__

    def _path(self, key: Any) -> Path:
        """The same after an edit or an upgrade, so that new code takes the place of old."""
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return Path(self._cache_path, f"{self._kernel}.{name}.nbc")

    def _checksum(self, key: Any, content: bytes) -> bytes:
        return hashlib.sha256(repr((self._origin, key)).encode() + content).digest()

    def save(self, key: Any, compiled: Any) -> None:
        content = self._dump(compiled)
        with self._open_for_write(self._path(key)) as file:  # renames it into place
            file.write(self._checksum(key, content) + content)

    def load(self, key: Any) -> Any:
        stored = self._path(key).read_bytes()
        checksum, content = stored[:32], stored[32:]
        return pickle.loads(content) if checksum == self._checksum(key, content) else None


class Cache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, which by itself misses damage, edits to callees and bounds checking."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _Files(self._cache_path, self._impl.filename_base, stamp)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return super()._index_key(signature, codegen), numba.config.BOUNDSCHECK

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import its whole compiler, which costs 0.3 s and 45 MB, and which a
        # kernel that never allocates does not need in order to run.
        with suppress(OSError):
            if (compiled := self._load_overload(signature, context)) is not None:
                return compiled
        _announce_compiling()
        return None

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

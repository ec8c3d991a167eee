"""All that reaches into Numba's compiler: a sound cache, and less work on first use."""

import gc
import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock


@cache
def _source_stamp() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@cache
def _announce_compiling() -> None:
    logging.getLogger("hei_store").warning("hei_store is compiling for this CPU, once.")


class Cache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, which by itself misses edits to callees and changes of bounds checking."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return super()._index_key(signature, codegen), _source_stamp(), numba.config.BOUNDSCHECK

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
        with global_compiler_lock:  # so that no thread mistakes another's pause for the user's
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

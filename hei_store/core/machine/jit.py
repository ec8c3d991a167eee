"""How kernels are compiled and cached.

Kernels are serial and release the GIL, because Numba's own `parallel=True` aborts the process
under concurrent calls or after a fork. They run without Numba's allocator, which spares them
reference counting: callers pass in every array, outputs included.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
import numpy as np

from hei_store.core.machine import compiler

# Casts for use in kernels. Numba widens arithmetic to 64 bits unless told otherwise, and adds a
# wraparound test to every signed index. It also compiles a step again for each literal argument.
boolean: Any = np.bool_
f32: Any = np.float32
f64: Any = np.float64
i32: Any = np.int32
i64: Any = np.int64
u32: Any = np.uint32
u64: Any = np.uint64

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_CALLEE = {**_OPTIONS, "no_cpython_wrapper": True, "pipeline_class": compiler.FragmentCompiler}


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile, on first use, a function that Python calls."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # raised when NUMBA_CACHE_LOCATOR_CLASSES allows no folder
        dispatcher._cache = compiler.Cache(function)
    dispatcher.compile = compiler.uncollected(dispatcher.compile)
    return cast(F, dispatcher)


def step[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only other kernels call."""
    return cast(F, numba.njit(**_CALLEE, forceinline=True)(function))


def routine[F: Callable[..., Any]](function: F) -> F:
    """A `step` that is too large to copy into each of its callers."""
    return cast(F, numba.njit(**_CALLEE)(function))


def passage[F: Callable[..., Any]](function: F) -> F:
    """A `step` with one caller and large callees, which would be optimised again for its sake."""
    return cast(F, numba.njit(**_OPTIONS, inline="always")(function))


def reduction[F: Callable[..., Any]](function: F) -> F:
    """A `step` that may sum in any order, and so vectorise. Sum in float64, so that CPUs agree."""
    return cast(F, numba.njit(**_CALLEE, fastmath={"reassoc"})(function))


@step
def has(bitmap: Any, slot: int) -> Any:
    """1 if the bitmap holds the slot, else 0."""
    return bitmap[u64(slot) >> u64(6)] >> (u64(slot) & u64(63)) & u64(1)

"""Spreading work over up to `NUMBA_NUM_THREADS` threads. No pool outlives a call, or a fork."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numba

_CORES = os.cpu_count() or 1
_BACKGROUND_PAGE, _REST = 1024, 0.004  # rows, and seconds; a waiting writer tries more often


class _Thread(threading.local):
    abandoned = threading.Event()  # never set, except for `helpers` and `in_background`
    is_background = False


_thread = _Thread()


def _allowed() -> int:
    """How many threads to use. Once the main thread has ended, Python's pools refuse work."""
    allowed: int = min(numba.config.NUMBA_NUM_THREADS, _CORES)
    return allowed if threading.main_thread().is_alive() and not _thread.is_background else 1


@contextmanager
def in_background(abandoned: threading.Event) -> Iterator[None]:
    """Work on this thread alone, in steps short enough not to hold up the program's own."""
    _thread.abandoned, _thread.is_background = abandoned, True
    try:
        yield
    finally:
        del _thread.abandoned, _thread.is_background


def is_background() -> bool:
    return _thread.is_background


def page_size(usual: int, scattered: bool = False) -> int:
    """How many rows to read in one transaction. Rows that lie apart take longer."""
    return _BACKGROUND_PAGE // (8 if scattered else 1) if _thread.is_background else usual


def pause() -> None:
    """Stop if the work is abandoned. In the background, give up the GIL and the write lock."""
    if _thread.abandoned.is_set():
        raise CancelledError
    if _thread.is_background:
        time.sleep(_REST)


def in_chunks[T](count: int, size: int, work: Callable[[slice], T]) -> list[T]:
    """Call `work` on slices of `count` items. Work that `helpers` abandoned stops between two."""
    chunks = [slice(start, min(start + size, count)) for start in range(0, count, size)]
    abandoned = _thread.abandoned

    def attempt(chunk: slice) -> T:
        if abandoned.is_set():
            raise CancelledError
        return work(chunk)

    if len(chunks) <= 1 or _allowed() == 1:
        return list(map(attempt, chunks))
    with ThreadPoolExecutor(_allowed()) as pool:
        return list(pool.map(attempt, chunks))


@contextmanager
def helpers() -> Iterator[Callable[[Callable[[], Any]], Callable[[], Any]]]:
    """Give a function that starts work on another thread, and returns what gets its result.

    If only one thread is allowed, the work is done when its result is asked for. Leaving the block
    abandons what is unfinished.
    """
    abandoned = threading.Event()
    with ThreadPoolExecutor(
        2, initializer=lambda: setattr(_thread, "abandoned", abandoned)
    ) as pool:
        try:
            yield lambda work: work if _allowed() == 1 else pool.submit(work).result
        finally:
            abandoned.set()

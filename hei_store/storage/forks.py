"""Keeping SQLite connections out of forked children.

A child inherits SQLite's record of which file locks its process holds, but not the locks, so even
its new connections would be unsafe. A fork therefore waits for running transactions to end, and
closes every idle connection. Both processes then reconnect as they need to.
"""

import os
import threading
from typing import Protocol
from weakref import WeakSet


class Pool(Protocol):
    def disconnect(self) -> None: ...


class Gate:
    """Held, and re-entrantly so, by each thread that is using a connection."""

    def __init__(self) -> None:
        self.pools: WeakSet[Pool] = WeakSet()
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._holders: dict[int, int] = {}
        self._forks = 0

    def add(self, pool: Pool) -> None:
        with self._lock:
            self.pools.add(pool)

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._lock:
            while self._forks and thread not in self._holders:
                self._changed.wait()
            self._holders[thread] = self._holders.get(thread, 0) + 1

    def __exit__(self, *_: object) -> None:
        thread = threading.get_ident()
        with self._lock:
            depth = self._holders.pop(thread, 1) - 1
            if depth:
                self._holders[thread] = depth
            elif self._forks:
                self._changed.notify_all()

    def _before_fork(self) -> None:
        thread = threading.get_ident()
        with self._lock:
            self._forks += 1
            self._changed.wait_for(lambda: self._holders.keys() <= {thread})
            for pool in self.pools:
                pool.disconnect()

    def _after_fork(self) -> None:
        with self._lock:
            self._forks -= 1
            self._changed.notify_all()


gate = Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=gate._before_fork, after_in_parent=gate._after_fork, after_in_child=gate._reset
    )

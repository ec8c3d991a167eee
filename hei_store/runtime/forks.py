"""Keeping SQLite connections, and locks held by other threads, out of forked children.

A child inherits SQLite's record of which file locks its process holds, but not the locks, so even
its new connections would be unsafe. A fork therefore waits for running transactions to end, and
closes every idle connection. Both processes then reconnect as they need to.
"""

# These two take locks before a fork, which a running transaction may need. Hooks run in reverse
# order of registration, so theirs must be registered before ours.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from contextlib import ExitStack
from typing import Protocol
from weakref import WeakSet


class Connected(Protocol):
    def disconnect(self) -> None: ...


_connected: WeakSet[Connected] = WeakSet()
_locks: WeakSet[threading.RLock] = WeakSet()
_registry = threading.RLock()  # guards `_locks`


class _Thread(threading.local):
    def __init__(self) -> None:
        self.lock = threading.RLock()  # hold this for work that a fork must not interrupt
        self.held_for_fork = ExitStack()
        with _registry:
            _locks.add(self.lock)


this_thread = _Thread()


def register(database: Connected) -> None:
    with this_thread.lock:
        _connected.add(database)


def _before_fork() -> None:
    held = this_thread.held_for_fork
    held.enter_context(_registry)
    for lock in list(_locks):
        held.enter_context(lock)
    for database in _connected:
        database.disconnect()


def _after_fork() -> None:
    this_thread.held_for_fork.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )

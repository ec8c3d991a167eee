"""The thread that takes upkeep off small writes. A store has one at most, across all processes."""

import atexit
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from pathlib import Path

from hei_store.runtime import threads

GRACE = 1.0  # seconds that closing gives a step to finish, and then again to stop
_POLL = 0.2  # seconds between tries for the claim
_holders: dict[tuple[int, Path], object] = {}  # by process, as a fork inherits no lock or thread


class _Claim:
    """The right to a store's upkeep. It only saves work: rival steps are safe without it.

    It is a lock on a file beside the store, which ends with its process. Windows has no such lock.
    """

    def __init__(self, store: Path) -> None:
        self._path, self._descriptor = Path(f"{store}-upkeep"), -1
        self._key = os.getpid(), store

    def take(self) -> bool:
        if _holders.setdefault(self._key, self) is not self:
            return False
        try:
            if os.name == "posix":
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
                os.lockf(self._descriptor, os.F_TLOCK, 0)
                if not os.fstat(self._descriptor).st_nlink:  # its holder has just removed it
                    raise BlockingIOError
        except OSError as error:
            if self._descriptor >= 0 and isinstance(error, BlockingIOError | PermissionError):
                self._forget()
                return False
        return True

    def close(self) -> None:
        if _holders.get(self._key) is self:
            with suppress(OSError):
                self._path.unlink()
            self._forget()

    def _forget(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        del _holders[self._key]


class Background:
    """One handle's thread. While another handle holds the claim, it waits for its turn."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()  # abandons the pass in progress
        self._ending = threading.Event()  # lets it finish, but starts no other
        self._again = False

    @property
    def _is_running(self) -> bool:
        """Never in a forked child, where Python marks the parent's other threads as ended."""
        return self._thread is not None and self._thread.is_alive()

    def start(self, work: Callable[[], None]) -> None:
        """Call `work` on a thread, or once more if that is running."""
        self._again = True
        if not self._is_running:
            self._stopping, self._ending = threading.Event(), threading.Event()
            arguments = work, self._stopping, self._ending
            thread = threading.Thread(None, self._run, "hei_store upkeep", arguments, daemon=True)
            with suppress(RuntimeError):  # Python is exiting; a later write will find the step due
                thread.start()
                self._thread = thread

    def _run(
        self, work: Callable[[], None], stopping: threading.Event, ending: threading.Event
    ) -> None:
        # Registered now, so that it runs before the hook that closes the connections.
        atexit.register(stop := lambda: self.stop())
        try:
            while not (claim := _Claim(self._store)).take():
                if ending.wait(_POLL):
                    return
            with closing(claim), suppress(CancelledError), threads.in_background(stopping):
                while self._again:
                    self._again = False
                    work()
                    if ending.is_set():
                        return
        finally:
            atexit.unregister(stop)

    def is_anyone_at_work(self) -> bool:
        if self._is_running:
            return True
        with closing(_Claim(self._store)) as claim:
            return not claim.take()

    def finish(self, seconds: float | None = None) -> None:
        """Wait for the pass in progress, and start no other."""
        if self._is_running and self._thread and self._thread is not threading.current_thread():
            self._ending.set()
            self._thread.join(seconds)

    def stop(self) -> None:
        """A step that is cut short loses only its own work."""
        self.finish(GRACE)
        if self._is_running:
            self._stopping.set()
            self.finish(GRACE)

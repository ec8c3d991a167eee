"""Progress bars for long steps."""

import os
import threading
import time
from typing import Any, Self

from tqdm import tqdm

DELAY = 1.0  # seconds


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no background thread in the user's process


def _renew_lock() -> None:
    """tqdm's own lock is shared with forked workers, so one that is killed could hang the rest."""
    _Bar.set_lock(threading.RLock())


_renew_lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class Progress:
    """A bar that shows only on a terminal, and is set up only once the step has taken a second."""

    def __init__(self, what: str, total: int, unit: str = "rows") -> None:
        self._labels: dict[str, Any] = {"desc": what, "total": total, "unit": f" {unit}"}
        self._done, self._shows_at = 0, time.monotonic() + DELAY
        self._bar: _Bar | None = None

    def update(self, more: int) -> None:
        self._done += more
        if self._bar is not None:
            self._bar.update(more)
        elif time.monotonic() >= self._shows_at:
            self._bar = _Bar(**self._labels, initial=self._done, disable=None, leave=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""Progress bars for long steps."""

import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")
DELAY = 1.0  # seconds
_FEW = 10_000  # items that pass too quickly to be worth setting up a bar


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no background thread in the user's process


def _renew_lock() -> None:
    """tqdm's own lock is shared with forked workers, so one that is killed could hang the rest."""
    _Bar.set_lock(threading.RLock())


_renew_lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def progress(what: str, total: int | None, unit: str = "rows") -> Any:
    """A bar that shows only on a terminal, and only once the step has taken a second."""
    return _Bar(desc=what, total=total, unit=f" {unit}", disable=None, delay=DELAY, leave=False)


def tracked(what: str, items: Sequence[T]) -> Iterator[T]:
    """The items, with a `progress` bar if there are many."""
    if len(items) < _FEW:
        yield from items
        return
    with progress(what, len(items)) as bar:
        for start in range(0, len(items), _FEW):
            yield from (part := items[start : start + _FEW])
            bar.update(len(part))

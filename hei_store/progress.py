"""Progress bars for long steps."""

from typing import Any

from tqdm import tqdm

DELAY = 1.0  # seconds


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no background thread in the user's process


def progress(what: str, total: int | None, unit: str = "rows") -> Any:
    """A bar that shows only on a terminal, and only once the step has taken a second."""
    return _Bar(desc=what, total=total, unit=f" {unit}", disable=None, delay=DELAY, leave=False)

"""Progress bars for long steps. They show only on a terminal, and leave nothing behind."""

import sys
import time
from collections.abc import Callable
from typing import Any, Self

type OnProgress = Callable[[int, int], object]  # given the steps done, and the steps in all
DELAY = 1.0  # seconds before a `Progress` shows
_REDRAW = 0.1  # and between its redraws


def rich_bar(**options: Any) -> Any:
    """Rich's `Progress`, in our layout. Rich is imported only now, since that is slow."""
    from rich import progress

    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    return progress.Progress(*columns, transient=True, redirect_stdout=False, **options)


class Progress:
    """The library's bar. It starts no thread and shares no lock, so it is safe across a fork."""

    def __init__(self, what: str, total: int) -> None:
        self._what, self._total, self._done = what, total, 0
        self._due = time.monotonic() + DELAY if total else float("inf")
        self._bar: Any = None

    def update(self, more: int) -> None:
        self._done += more
        if time.monotonic() < self._due or not (sys.stderr and sys.stderr.isatty()):
            return
        self._due = time.monotonic() + _REDRAW
        if (bar := self._bar) is None:
            from rich.console import Console

            console = Console(stderr=True)
            self._bar = bar = rich_bar(console=console, auto_refresh=False, redirect_stderr=False)
            self._task = bar.add_task(self._what, total=self._total, completed=self._done)
            bar.start()
            console.show_cursor()  # or a process that is killed would leave it hidden
        bar.update(self._task, completed=self._done, refresh=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.live.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

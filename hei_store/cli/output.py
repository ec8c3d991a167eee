"""What commands print. Names and passages come from users' files, so all is shown as plain text."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from hei_store.model.plain import jsonable
from hei_store.runtime.progress import OnProgress, rich_bar

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

# Terminal control codes, the marks that change a line's direction, and lone surrogates.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(value: object, style: str = "", *, lines: bool = False) -> Text:
    """A value with its control characters spelled out; line breaks too, unless it has `lines`."""
    text = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(value).replace("\r\n", "\n"))
    return Text(text if lines else text.replace("\n", "\\n"), style)


def say(message: object) -> None:
    out.print(plain(message, lines=True), soft_wrap=True)


def warn(label: str, message: object, style: str = "yellow") -> None:
    err.print(Text(f"{label}:", f"bold {style}"), plain(message), soft_wrap=True)


def show_json(result: object) -> None:
    print(json.dumps(jsonable(result), indent=2))


def conclude(as_json: bool, result: object, message: object) -> None:
    if as_json:
        show_json(result)
    else:
        say(message)


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(
            *(plain(f"{c:,}" if type(c) is int else "-" if c is None else c) for c in row)
        )
    out.print(table)


def show_passage(passage: str) -> None:
    """Indented, and wrapped only for a terminal, so that a pipe gets the lines as they are."""
    text = plain(passage, lines=True)
    for line in text.wrap(out, max(out.width - 3, 20)) if out.is_terminal else text.split():
        out.print(Text("   ") + line if line else line, soft_wrap=True)
    out.print()


def short(source: str) -> str:
    """A source as it is, or relative to the working folder if it is a path inside that."""
    path = Path(source)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else source


@contextmanager
def bar(what: str) -> Iterator[OnProgress]:
    """A progress bar, if there is a terminal, and the function that moves it."""
    with rich_bar(console=err, disable=not err.is_terminal) as progress:
        task = progress.add_task(what, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)

"""What every reader gives: a text, its structure, and what to say about it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hei_store.ingest.engine import UnreadableError

MAX_BYTES = 100_000_000  # of a file, and of its contents if it is packed
MAX_CHARACTERS = 20_000_000  # of a file's text
WORD = re.compile(r"[^\W_]")  # a text with no match says nothing


class Span(NamedTuple):
    """A section, a definition, a table or a block of code. Spans nest, and never cross."""

    start: int
    body: int  # where its heading, signature, header or fence ends
    stop: int
    lead: str  # that opening, as the span's later chunks repeat it
    title: str | None = None  # its name in a heading path; None for a span that is made of lines


class Heading(NamedTuple):
    start: int
    stop: int  # the same as `start` if the heading is not in the text
    level: int
    title: str


@dataclass
class Document:
    text: str
    spans: list[Span] = field(default_factory=list)
    cuts: Sequence[int] = ()  # where chunks begin, as they also do at each span with a title
    pages: Sequence[int] = ()  # where each page begins
    lines: Sequence[int] = ()  # for each line of the text, its number in the file
    metadata: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def sections_under(headings: Iterable[Heading], length: int) -> list[Span]:
    """A span from each heading to the next that is at least as high."""
    spans: list[Span] = []
    above: list[tuple[int, int]] = []  # the level and index of each span that is still open
    for start, stop, level, title in headings:
        while above and above[-1][0] >= level:
            _, index = above.pop()
            spans[index] = spans[index]._replace(stop=start)
        above.append((level, len(spans)))
        spans.append(Span(start, stop, length, f"{'#' * max(level, 1)} {title}", title))
    return spans


def line_starts(text: str) -> list[int]:
    """The offset of each line, and then the text's length."""
    return [0, *(match.end() for match in re.finditer("\n", text)), len(text)]


def own_lines(text: str) -> range:
    """`Document.lines` for a text whose lines are those of its file."""
    return range(1, text.count("\n") + 2)


def shifted(text: str, *, up: bool) -> str:
    """Raised or lowered text in a plain notation, without which ten cubed would read as 103."""
    inner = text.strip()
    if not WORD.search(inner) or (up and re.fullmatch(r"st|nd|rd|th|TM|\[.*\]", inner)):
        return text
    marked = f"^{inner}" if up and inner.isdigit() else f"{'^' if up else '_'}({inner})"
    return text.replace(inner, marked, 1)


def check_bytes(size: int, verb: str = "holds") -> None:
    _check(size, MAX_BYTES, f"It {verb} {size:,} bytes")


def check_characters(count: int) -> None:
    _check(count, MAX_CHARACTERS, f"Its text has at least {count:,} characters")


def _check(size: int, limit: int, fact: str) -> None:
    if size > limit:
        raise UnreadableError(f"{fact}; the limit is {limit:,}. Divide the file, or exclude it.")

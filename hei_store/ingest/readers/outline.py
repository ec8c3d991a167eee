"""The structure of Markdown, which is what most kinds of file are converted to."""

import re
from collections.abc import Iterator
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.token import Token

from hei_store.ingest.readers.document import (
    Document,
    Heading,
    Span,
    check_characters,
    line_starts,
    sections_under,
)
from hei_store.model.plain import mended

# The row under a table's header. The parser's own rule makes three objects for every cell.
_RULE = re.compile(r"(?=.*\|)[ >]*\|? *:?-+:? *(\| *:?-+:? *)*\|? *")
_BAR = re.compile(r"(?<!\\)\|")
_LETTER = re.compile(r"[^\W\d_]")
# What a converter adds that no reader sees: anchors, addresses and escapes. Code is left alone.
_MARKUP = re.compile(
    r"""(?P<code> (?<![\\`]) (?P<ticks>`+) .+? (?P=ticks) )
    | <a\ id="[^"]*"></a>
    | !?\[ (?P<label> (?: \\. | [^][\\] )* ) \] \( [^()\s]* (?: \( [^()\s]* \) [^()\s]* )* \)
    | (?<=.) \\ (?P<escaped> [][*_<>.&$~!()\\] ) | \\ (?P<first> [][<_$] )""",
    re.VERBOSE,
)


@cache
def _parser(*without: str) -> MarkdownIt:
    return MarkdownIt("commonmark").disable(["reference", *without])


def blocks(text: str, *, html: bool = False) -> Iterator[tuple[Token, int, int]]:
    """Each block, with its first line and the line after its last. A heading has its content."""
    check_characters(len(text))
    tokens = _parser("inline", *["html_block"] * (not html)).parse(text)
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            token.content = tokens[index + 1].content
        if token.map:
            yield token, token.map[0], token.map[1]


def outlined(text: str, title: object = None) -> Document:
    """Find the sections, tables and fences. `title` heads a text that has no top heading."""
    starts, lines = line_starts(text), text.split("\n")
    headings, spans = [], []
    for token, first, stop in blocks(text):
        start, end = starts[first], starts[stop]
        if token.type == "heading_open" and (name := _unmarked(token.content)):
            headings.append(Heading(start, end, int(token.tag[1]), name))
        elif token.type == "fence":
            spans.append(Span(start, starts[first + 1], end, token.markup + token.info.strip()))
        elif token.type == "paragraph_open" and (rule := rule_among(lines, first, stop)):
            body = rule + 1 + (rule + 2 < stop and _is_grouping(lines[rule - 1], lines[rule + 1]))
            lead = "\n".join(" ".join(line.split()) for line in lines[rule - 1 : body])
            spans.append(Span(starts[rule - 1], starts[body], end, lead))
    top = " ".join(mended(title).split()) if isinstance(title, str) else ""
    if top and all(head.level > 1 and head.title != top for head in headings):
        headings.insert(0, Heading(0, 0, 0, top))
    return Document(text, sections_under(headings, len(text)) + spans)


def converted(markdown: str, title: str | None = None) -> Document:
    """`outlined` for a converter's Markdown, after it is cleared of what no reader sees."""
    lines = markdown.split("\n")
    for token, first, stop in blocks(markdown):
        if token.type in ("paragraph_open", "heading_open"):
            lines[first:stop] = [_MARKUP.sub(_seen, line) for line in lines[first:stop]]
            if (rule := rule_among(lines, first, stop)) and lines[rule - 1].endswith("|"):
                table = _tidy_table([lines[rule - 1], *lines[rule + 1 : stop]])
                lines[rule - 1 : stop] = [table, *["\0"] * (stop - rule)]  # later lines stay put
    return outlined("\n".join(line for line in lines if line != "\0").strip("\n"), title)


def rule_among(lines: list[str], first: int, stop: int) -> int | None:
    """The line under a table's header, if this paragraph has one."""
    return next((at for at in range(first + 1, stop) if _RULE.fullmatch(lines[at])), None)


def short_rule(line: str) -> str:
    """A model may read each dash as a token. A lone one could start a list."""
    return re.sub("--+", "--", line)


def _seen(match: re.Match[str]) -> str:
    if match["label"]:
        return _MARKUP.sub(_seen, match["label"])
    return match["code"] or match["escaped"] or match["first"] or ""


def _unmarked(heading: str) -> str:
    (inline,) = _parser().parseInline(re.sub(r"\{ ?#[^{}]*\}$", "", heading))
    parts = (
        " " if "break" in part.type else part.content
        for part in inline.children or ()
        if part.type not in ("html_inline", "image")
    )
    return " ".join("".join(parts).split())


def _filled(row: str) -> list[str]:
    return [cell.strip() for cell in _BAR.split(row) if cell.strip()]


def _is_grouping(header: str, below: str) -> bool:
    """Whether a header only groups the columns, and leaves the row below to name them."""
    names = _filled(below)
    has_gap = re.search(r"[^|\s] *\| *\|", header)
    spans_both = re.match(r"\| *\|", below) and not re.match(r"\| *\|", header)
    is_finer = len(names) > len(_filled(header)) or (spans_both and len(names) > 1)
    return bool(has_gap and is_finer) and all(map(_LETTER.search, names))


def _tidy_table(rows: list[str]) -> str:
    """Drop a table's empty rows, and lift its titles out, so that its real header comes first."""
    if not (rows := [row for row in rows if row.strip("| ")]):
        return ""

    widths = [len(_filled(row)) for row in rows[:10]]
    # A row with an empty corner and one name is a header, and not a title.
    headers = (
        at
        for at, width in enumerate(widths)
        if width >= max(2, max(widths) / 2) or (max(widths) == 2 and re.match(r"\| +\|", rows[at]))
    )
    at = next(headers, 0)
    indent, *cells = _BAR.split(rows[at])
    titles = [" ".join(_filled(row)) + "\n" for row in rows[:at]]
    return "\n".join([*titles, rows[at], f"{indent}{'|-' * (len(cells) - 1)}|", *rows[at + 1 :]])

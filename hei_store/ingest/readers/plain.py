"""Plain text and reStructuredText, whose headings are underlined."""

import re

from hei_store.ingest.readers.decoding import decoded
from hei_store.ingest.readers.document import Document, Heading, own_lines, sections_under

_HEADING = re.compile(
    r"""(?: \A | (?<=\A\n) | (?<=\n\n) )
    (?: \.\.\ (?: _ | (?:currentmodule|highlight|index|rst-class):: ) [^\n]*\n+ ){0,4}  # not shown
    (?P<over> [-=~^*\#+"'`]{3,} \ *\n \ * )?
    (?P<title> (?=[^\n]*\w) \S [^\n]{0,200} ) \n
    (?P<under> (?P<mark> [-=~^*\#+"'`] ) (?P=mark){2,} ) \ *$""",
    re.VERBOSE | re.MULTILINE,
)


def read_text(data: bytes, legacy: str | None) -> Document:
    text = decoded(data, legacy)
    levels: dict[tuple[str, bool], int] = {}  # styles rank in the order of their first use
    headings = []
    for match in _HEADING.finditer(text):
        title = match["title"].strip()
        if len(match["under"]) >= len(title) // 2:
            level = levels.setdefault((match["mark"], bool(match["over"])), len(levels) + 1)
            headings.append(Heading(*match.span(), level, title))
    return Document(text, sections_under(headings, len(text)), lines=own_lines(text))

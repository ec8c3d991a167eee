"""Markdown files, without what a reader of the rendered page would not see."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any

import yaml
from markdown_it.common.html_blocks import block_names

from hei_store.ingest.readers.decoding import decoded
from hei_store.ingest.readers.document import Document
from hei_store.ingest.readers.html import html_document
from hei_store.ingest.readers.outline import blocks, outlined, rule_among, short_rule
from hei_store.model.errors import InputError
from hei_store.model.metadata import as_json

MAX_FRONT_MATTER = 10_000  # characters, since every chunk stores a copy
_FRONT_MATTER = re.compile(r"\s*(---|\+\+\+)[ \t]*\n((?:.*\n)*?)(?:\1|\.\.\.)[ \t]*(?:\n|\Z)")
# A block with any other tag is a component or a prompt's markup, which a converter would garble.
_TAGS = "|".join([*block_names, "a", "img", "picture", "script", "span", "style", "svg"])
_HTML = re.compile(rf"\s*<(!--|/?({_TAGS})\b)")
# Left open, these would hide all that follows. The text is then about the tag.
_UNCLOSED = re.compile(r"\s*<(script|style|title|iframe|frameset)\b(?!.*</\1|[^<>]*/>)", re.DOTALL)
_ROW = re.compile(r"\s*<(tr|td|th|tbody)\b")  # of a table that has blank lines in it
_UNSEEN = re.compile(
    r"""(?P<code> (?<!`) (?P<ticks>`+) [^\n]+? (?P=ticks) )
    | !?\[ (?P<alt> (?: [^][] | \[ [^][]* \] )*+ ) \] \( \s*<?data: (?: [^()] | \( [^()]* \) )*+ \)
    | !\[\] \( [^()]* \)
    | ^\[ [^][]* \]: \ *<?data: [^\n]*
    | ^\[ (?!\^) [^][\n]+ \]: \ + (?: https?:// | \.*/ | \# ) \S+ (?: \ "[^"\n]*" )? $
    | <a \s+ (?: name | id ) = [^<>\s]+ \s*></a>
    | ^\( [\w.:-]+ \)= $
    | ^\[ (?: // | comment ) \]: \ * (?: \# | <> ) \ [^\n]*
    | (?i: <img \s [^<>]* \bsrc=["']?data: [^<>]* > )
    | (?<=;base64,) [A-Za-z0-9+/=]{64,}
    | <span \s (?: [^<>]* \s )? (?: hidden | style=["'][^<>]*display:\ *none ) [^<>]*> [^<]* </span>
    | <!-- (?: (?!<!--) . )*? -->""",
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)


def read_markdown(data: bytes, legacy: str | None) -> Document:
    text, fields, warnings = decoded(data, legacy), {}, []
    if match := _FRONT_MATTER.match(text):
        try:
            if (found := _fields(match[1], match[2])) is not None:
                fields, text = found, "\n" * match[0].count("\n") + text[match.end() :]
        except (ValueError, InputError, yaml.YAMLError) as error:
            cause = " ".join(str(getattr(error, "problem", error)).split()).rstrip(".")
            warnings.append(f"Its front matter is indexed as text, not as metadata: {cause}.")
            above = "\n" * text.count("\n", 0, match.start(2))
            text = f"{above}{match[2]}\n{text[match.end() :]}"
    numbered = list(visible_lines(text))
    document = outlined("\n".join(line for _, line in numbered), fields.get("title"))
    document.lines = [number for number, _ in numbered]
    document.metadata, document.warnings = fields, warnings
    return document


def _fields(marker: str, source: str) -> dict[str, Any] | None:
    """The fields of front matter, or None if this is only text between two rules."""
    if len(source) > MAX_FRONT_MATTER:
        raise ValueError(f"it has more than {MAX_FRONT_MATTER:,} characters")
    if marker == "---" and any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(source)):
        raise ValueError("it uses a YAML alias")  # a few of which can stand for gigabytes
    if not source:  # which is how Jekyll is told to render a page that has no settings
        return {}
    fields = yaml.safe_load(source) if marker == "---" else tomllib.loads(source)
    if not isinstance(fields, dict):
        return None
    fields = {str(key): value for key, value in fields.items()}
    as_json(fields)
    return fields


def visible_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line and its number, with HTML converted, and comments and inline images left out."""
    lines, done = text.split("\n"), 0
    for token, first, stop in blocks(text, html=True):
        content = token.content
        if token.type == "html_block" and _HTML.match(content) and not _UNCLOSED.match(content):
            markup = "<table>" * bool(_ROW.match(content)) + content
            shown = html_document(markup, whole=False).text.split("\n")
        elif token.type in ("paragraph_open", "heading_open", "html_block"):
            if rule := rule_among(lines, first, stop):
                lines[rule] = short_rule(lines[rule])
            shown = _UNSEEN.sub(_seen, "\n".join(lines[first:stop])).split("\n")
        else:
            continue
        yield from enumerate(lines[done:first], done + 1)
        yield from ((min(number, stop), line) for number, line in enumerate(shown, first + 1))
        done = stop
    yield from enumerate(lines[done:], done + 1)


def _seen(match: re.Match[str]) -> str:
    return match["code"] or match["alt"] or ""

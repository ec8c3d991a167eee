"""Jupyter notebooks: each cell, and what it printed."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hei_store.ingest.engine import UnreadableError
from hei_store.ingest.readers.code import without_keys
from hei_store.ingest.readers.decoding import decoded
from hei_store.ingest.readers.document import Document
from hei_store.ingest.readers.html import html_document
from hei_store.ingest.readers.markdown import visible_lines
from hei_store.ingest.readers.outline import outlined
from hei_store.model.plain import mended

_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_OVERWRITTEN = re.compile(r"^.*\r(?!$)|\r", re.MULTILINE)  # the earlier states of a progress bar


def read_notebook(data: bytes, legacy: str | None) -> Document:
    try:
        book = json.loads(decoded(data, legacy))
        language = book.get("metadata", {}).get("language_info", {}).get("name", "")
        parts = [part for cell in book["cells"] for part in _parts(cell, language) if part.strip()]
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
        raise UnreadableError(f"It is not a notebook of format 4: {error!r}.") from error
    text, warnings = without_keys(mended("\n\n".join(parts)))
    document = outlined(text)
    document.warnings = warnings
    return document


def _parts(cell: dict[str, Any], language: str) -> Iterator[str]:
    if cell["cell_type"] == "markdown":
        yield _shown(cell["source"])
    else:
        yield _fenced(_joined(cell["source"]), language)
    for output in cell.get("outputs", ()):
        forms = output.get("data", {})
        markup = "".join(forms.get("text/html", ""))
        printed = "".join(output.get("text") or forms.get("text/plain", ""))
        if "text/markdown" in forms:
            yield _shown(forms["text/markdown"])
        elif "<table" in markup or (markup and printed.startswith("<IPython.")):
            yield html_document(markup, whole=False).text
        elif not any(form.startswith("image/") for form in forms):
            yield _fenced(_OVERWRITTEN.sub("", _COLOURS.sub("", printed)))


def _joined(lines: list[str]) -> str:
    return re.sub(r"\r\n?", "\n", "".join(lines))


def _shown(markdown: list[str]) -> str:
    return "\n".join(line for _, line in visible_lines(_joined(markdown)))


def _fenced(code: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.strip('\n')}\n{fence}" if code.strip() else ""

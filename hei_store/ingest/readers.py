"""A file's bytes as text, for each kind of file that can be indexed."""

import re
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import webencodings

from hei_store.ingest.engine import UnreadableError
from hei_store.model.errors import InputError, needs_extra
from hei_store.runtime import forks

# The Markdown converter would join the text of these tags to their neighbours', with no break.
_BLOCKS = [
    "address", "aside", "button", "center", "details", "footer", "form", "header", "legend", "main",
    "option", "summary", "title",
]  # fmt: skip
_PDFIUM = threading.Lock()  # it serves one thread at a time, even for different documents


class Extract(NamedTuple):
    """The text of a file, or of one page of it. No chunk spans two of these."""

    text: str
    markdown: bool = False
    page: int | None = None
    verbatim: bool = False  # whether its lines are those of the file


def _standard_name(label: str | None) -> str | None:
    encoding = webencodings.lookup(label or "")
    return None if encoding is None else str(encoding.name)


def check_encoding(name: str | None) -> None:
    if name is not None and _standard_name(name) is None:
        raise InputError(f"Unknown encoding {name!r}. Use a name like windows-1252 or shift_jis.")


def decoded(data: bytes, legacy: str | None = None) -> str:
    """Decode by the byte-order mark, or as UTF-8, or else as `legacy`. Nothing is guessed."""
    encodings = ["utf-8"] if legacy is None else ["utf-8", legacy]
    if _standard_name(legacy) == "iso-2022-jp":  # its bytes are all ASCII, so would pass for UTF-8
        encodings.reverse()
    for encoding in encodings:
        try:
            text, _ = webencodings.decode(data, encoding, errors="strict")
            break
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            fault = (
                f"Line {line} is not valid {webencodings.decode(data, encoding)[1].name.upper()}"
            )
    else:
        raise UnreadableError(
            f"{fault}. Save the file as UTF-8, or name its encoding, as in --encoding windows-1252."
        )
    if "\0" in text:
        raise UnreadableError(
            "It holds NUL bytes: it is binary, or UTF-16 with no byte-order mark. Save it as UTF-8."
        )
    return re.sub(r"\r\r\n|\r\n?", "\n", text)


def _read_text(data: bytes, legacy: str | None) -> list[Extract]:
    return [Extract(decoded(data, legacy), verbatim=True)]


def _read_markdown(data: bytes, legacy: str | None) -> list[Extract]:
    return [Extract(decoded(data, legacy), markdown=True, verbatim=True)]


def _read_html(data: bytes, legacy: str | None) -> list[Extract]:
    with needs_extra("index"):
        from bs4 import BeautifulSoup
        from bs4.dammit import EncodingDetector
        from markdownify import MarkdownConverter

    declared = _standard_name(EncodingDetector.find_declared_encoding(data, is_html=True))
    # A declaration that could be read as ASCII is not in UTF-16, whatever it says.
    if declared is not None and not declared.startswith("utf-"):
        legacy = declared
    page = BeautifulSoup(decoded(data, legacy), "lxml")
    for unseen in page(["script", "style", "template", "nav"]):
        unseen.extract()
    for block in page(_BLOCKS):
        block.name = "div"
    for raised in page("sup"):  # or ten cubed would read as 103
        raised.insert(0, "^")
    converter = MarkdownConverter(
        heading_style="atx", strip=["a", "img"], escape_asterisks=False, escape_underscores=False
    )
    text = re.sub(r"\n{3,}", "\n\n", converter.convert_soup(page))
    return [Extract(text.strip(), markdown=True)]


def _text_of(page: Any) -> str:
    """Read a page and close it, which the garbage collector would do without PDFium's lock."""
    with closing(page), closing(page.get_textpage()) as text:
        return str(text.get_text_bounded())


def _read_pdf(data: bytes, legacy: str | None) -> list[Extract]:
    with needs_extra("index"):
        from pypdfium2 import PdfDocument

    with forks.this_thread.lock, _PDFIUM, closing(PdfDocument(data)) as document:
        texts = [_text_of(page) for page in document]
    if not any(text.strip() for text in texts):
        raise UnreadableError("It holds no text. If it is a scan, run OCR on it first.")
    # PDFium marks with \x02 the place where a word was hyphenated at the end of a line.
    return [
        Extract(text.replace("\r\n", "\n").replace("\x02", ""), page=number)
        for number, text in enumerate(texts, 1)
    ]


# Each takes a file's bytes, and the encoding to use if they are not Unicode.
READERS: dict[str, Callable[[bytes, str | None], list[Extract]]] = {
    ".htm": _read_html,
    ".html": _read_html,
    ".markdown": _read_markdown,
    ".md": _read_markdown,
    ".mdx": _read_markdown,
    ".pdf": _read_pdf,
    ".rst": _read_text,
    ".text": _read_text,
    ".txt": _read_text,
    ".xhtml": _read_html,
}

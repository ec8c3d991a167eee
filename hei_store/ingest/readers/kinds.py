"""Which reader takes which file."""

from collections.abc import Callable
from functools import partial

from hei_store.ingest.engine import UnreadableError
from hei_store.ingest.readers.code import GRAMMARS, read_code
from hei_store.ingest.readers.document import WORD, Document, check_characters
from hei_store.ingest.readers.html import read_html
from hei_store.ingest.readers.markdown import read_markdown
from hei_store.ingest.readers.notebook import read_notebook
from hei_store.ingest.readers.office import read_csv, read_office
from hei_store.ingest.readers.plain import read_text
from hei_store.model.errors import MissingExtraError

# Each takes a file's bytes, and the encoding to use if they are not Unicode.
type Reader = Callable[[bytes, str | None], Document]


def _read_pdf(data: bytes, legacy: str | None) -> Document:
    from hei_store.ingest.readers.pdf import read_pdf

    return read_pdf(data, legacy)


_SUFFIXES: dict[Reader, str] = {
    read_text: ".rst .text .txt",
    read_markdown: ".markdown .md .mdx",
    read_html: ".htm .html .xhtml",
    _read_pdf: ".pdf",
    read_office: ".doc .docm .docx .epub .odp .ods .odt .ppt .pptx .rtf .xls .xlsb .xlsm .xlsx",
    read_csv: ".csv .tsv",
    read_notebook: ".ipynb",
}
READERS = {suffix: reader for reader, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
READERS |= {suffix: partial(read_code, grammar) for suffix, grammar in GRAMMARS.items()}


def read(suffix: str, data: bytes, legacy: str | None = None) -> Document:
    """A file's document, which is empty and has a warning if there is nothing to index."""
    try:
        document = READERS[suffix](data, legacy)
    except MissingExtraError, UnreadableError:
        raise
    except Exception as error:  # a parser can fail on a damaged file in any way at all
        raise UnreadableError(str(error) or type(error).__name__) from error
    check_characters(len(document.text))
    if WORD.search(document.text):
        return document
    if suffix in GRAMMARS:  # empty modules are common, and no mistake
        return Document("", warnings=document.warnings)
    advice = " If a script fills the page, save it from a browser." * (".htm" in suffix)
    return Document("", warnings=[*document.warnings, f"It gave no text.{advice}"])

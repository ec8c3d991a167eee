"""PDF files, through PDFium: each page's text and filled fields, under the bookmarks' headings."""

import ctypes
import re
import threading
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate, groupby
from typing import Any

from hei_store.ingest.engine import UnreadableError
from hei_store.ingest.readers.document import (
    WORD,
    Document,
    Heading,
    check_characters,
    sections_under,
)
from hei_store.model.errors import needs_extra
from hei_store.runtime import forks

with needs_extra("index"):
    from pypdfium2 import PdfDocument, raw

_PDFIUM = threading.Lock()  # it serves one thread at a time, even for different documents
_RUNNING_HEAD = 80  # characters
_STAMP = 40  # a page that one image fills is a scan, unless it has more characters than this


def read_pdf(data: bytes, legacy: str | None) -> Document:
    texts: list[str] = []
    unread, size = [], 0
    with forks.this_thread.lock, _PDFIUM, closing(PdfDocument(data)) as file:
        file.init_forms()
        for number, page in enumerate(file, 1):
            with closing(page):  # which the garbage collector would do without the lock
                texts.append(text := _text_of(page, file.formenv))
                if not WORD.search(text) or (len(text) < _STAMP and _is_picture(page)):
                    unread.append(number)
            check_characters(size := size + len(text))
        marks = [
            (dest.get_index(), mark.level + 1, " ".join(mark.get_title().split()))
            for mark in file.get_toc()
            if (dest := mark.get_dest())
        ]
    if not any(map(WORD.search, texts)):
        raise UnreadableError("It holds no text. If it is a scan, run OCR on it first.")
    text, pages = "".join(texts), [0, *accumulate(map(len, texts[:-1]))]
    spans = sections_under(_headings(marks, texts, pages), len(text))
    document = Document(text, spans, cuts=pages, pages=pages)
    if unread:
        which = f"Page{'s' * (len(unread) > 1)} {_ranges(unread)} of {len(texts)}"
        document.warnings.append(f"{which} gave no text. A scan needs OCR first.")
    return document


def _text_of(page: Any, form: Any) -> str:
    with closing(page.get_textpage()) as layer:
        text = "\n".join([layer.get_text_bounded(), *_entries(page, form)])
    # PDFium marks with \x02 the place where a word was hyphenated at the end of a line.
    return re.sub(r"\r\n?", "\n", text).replace("\x02", "").replace("\0", "").strip() + "\n\n"


def _is_picture(page: Any) -> bool:
    width, height = page.get_size()
    boxes = (image.get_bounds() for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    return any((x2 - x1) * (y2 - y1) > width * height / 2 for x1, y1, x2, y2 in boxes)


def _entries(page: Any, form: Any) -> Iterator[str]:
    """What was typed onto a page, into its fields or into boxes of text."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        note = raw.FPDFPage_GetAnnot(page, index)
        try:
            kind = raw.FPDFAnnot_GetSubtype(note)
            if raw.FPDFAnnot_GetFlags(note) & raw.FPDF_ANNOT_FLAG_HIDDEN:
                continue
            if kind == raw.FPDF_ANNOT_FREETEXT:
                yield _string(raw.FPDFAnnot_GetStringValue, note, b"Contents")
            elif kind == raw.FPDF_ANNOT_WIDGET and form and (value := _value(form, note)):
                label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, note)
                yield f"{label or _string(raw.FPDFAnnot_GetFormFieldName, form, note)}: {value}"
        finally:
            raw.FPDFPage_CloseAnnot(note)


def _value(form: Any, field: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, field)
    if kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        chosen = ", ".join(
            _string(raw.FPDFAnnot_GetOptionLabel, form, field, index)
            for index in range(raw.FPDFAnnot_GetOptionCount(form, field))
            if raw.FPDFAnnot_IsOptionSelected(form, field, index)
        )
        return chosen or _string(raw.FPDFAnnot_GetFormFieldValue, form, field)
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        shown = raw.FPDFAnnot_IsChecked(form, field)
    else:
        shown = not raw.FPDFAnnot_GetFormFieldFlags(form, field) & raw.FPDF_FORMFLAG_TEXT_PASSWORD
    return _string(raw.FPDFAnnot_GetFormFieldValue, form, field) if shown else ""


def _string(getter: Any, *arguments: object) -> str:
    """Call one of PDFium's getters twice: for the length, and then for the text."""
    size = getter(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    getter(*arguments, buffer, size)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0")


def _headings(
    marks: list[tuple[int | None, int, str]], texts: list[str], pages: list[int]
) -> list[Heading]:
    """Place each bookmark at the line that has its title, or else as early as it can be."""
    headings = []
    reached = [0] * len(texts)  # on each page, where the last heading ended
    for page, level, title in marks:
        if page is None or page >= len(texts) or not title:
            continue
        text, start, stop = texts[page], reached[page], reached[page]
        words = r"\s+".join(map(re.escape, title.split()))
        if found := re.compile(rf"(?im)^.{{0,16}}{words} *$").search(text, start):
            # A page's running head goes with its first heading, or it would be a chunk alone.
            at_top = not start and found.start() < _RUNNING_HEAD
            start, stop = 0 if at_top else found.start(), found.end() + 1
        reached[page] = stop
        headings.append(Heading(pages[page] + start, pages[page] + stop, level, title))
    return sorted(headings, key=lambda heading: heading.start)


def _ranges(numbers: list[int]) -> str:
    """Ascending numbers in short, as in 2-4, 9."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)

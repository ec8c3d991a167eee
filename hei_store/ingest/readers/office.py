"""Word, PowerPoint, Excel, OpenDocument, EPUB and CSV files, which anydoc converts."""

import io
import re
import zipfile
from html.entities import name2codepoint
from typing import Any, Literal

from hei_store.ingest.engine import UnreadableError
from hei_store.ingest.readers.decoding import decoded
from hei_store.ingest.readers.document import Document, check_bytes, shifted
from hei_store.ingest.readers.outline import converted
from hei_store.model.errors import needs_extra

# anydoc keeps hidden text, and puts raised text on the line. These find both in a package's parts.
_AFFECTED = re.compile(rb"w:vanish|w:vertAlign|baseline=\"-?[1-9]|<(su[pb]|nav)\b|\shidden=")
_PARTS = re.compile(r"(word|ppt/slides)/[^/]+\.xml|.*\.x?html?")
_NAMESPACES = {
    "w": "http://schemas.openxmlformats.org/wordprocessingml/2006/main",
    "a": "http://schemas.openxmlformats.org/drawingml/2006/main",
    "h": "http://www.w3.org/1999/xhtml",
}
_HIDDEN = """//w:r[w:rPr/w:vanish[not(@w:val='0' or @w:val='false')]]
    | //h:body//*[@hidden] | //h:nav"""
_RAISED = """//w:r[w:rPr/w:vertAlign/@w:val='superscript']/w:t
    | //a:r[a:rPr/@baseline > 0]/a:t | //h:sup"""
_LOWERED = """//w:r[w:rPr/w:vertAlign/@w:val='subscript']/w:t
    | //a:r[a:rPr/@baseline < 0]/a:t | //h:sub"""


def read_office(data: bytes, legacy: str | None) -> Document:
    return _convert(_repacked(data) if data.startswith(b"PK") else data)


def read_csv(data: bytes, legacy: str | None) -> Document:
    # Excel takes a first line like this as the name of the separator, and does not show it.
    text = re.sub(r'\A"?sep=."?\n', "", decoded(data, legacy))
    return _convert(text.encode(), "csv") if text.strip() else Document("")


def _convert(data: bytes, kind: Literal["csv"] | None = None) -> Document:
    with needs_extra("index"):
        import anydoc

    try:
        return converted(anydoc.to_markdown_bytes(data, kind))
    except anydoc.UnsupportedError as error:
        raise UnreadableError(
            "It is empty, or is not the kind of file that its name says. Open it and save it again."
        ) from error


def _repacked(data: bytes) -> bytes:
    """The package with its parts mended. No part is read past the size that it declares."""
    with zipfile.ZipFile(io.BytesIO(data)) as old:
        check_bytes(sum(part.file_size for part in old.infolist()), "unpacks to")
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
            for name in dict.fromkeys(old.namelist()):
                with old.open(name) as part:
                    content = part.read(old.getinfo(name).file_size)
                affected = _PARTS.fullmatch(name) and _AFFECTED.search(content)
                new.writestr(name, _mended(content) if affected else content)
    return buffer.getvalue()


def _mended(part: bytes) -> bytes:
    with needs_extra("index"):
        from lxml import etree  # type: ignore[import-untyped]

    # After one of HTML's entities that is not declared, the parser would drop every later one.
    part = re.sub(rb"&(\w+);", _numbered, part)
    root = etree.fromstring(part, etree.XMLParser(resolve_entities=False, recover=True))
    for node in root.xpath(_HIDDEN, namespaces=_NAMESPACES):
        node.clear(keep_tail=True)
    for path in _RAISED, _LOWERED:
        for nodes in _stretches(root.xpath(path, namespaces=_NAMESPACES)):
            text = "".join(piece for node in nodes for piece in node.itertext())
            for node in nodes:
                del node[:]
                node.text = ""
            nodes[0].text = shifted(text, up=path is _RAISED)
    return bytes(etree.tostring(root.getroottree(), encoding="utf-8"))


def _numbered(entity: re.Match[bytes]) -> bytes:
    number = name2codepoint.get(entity[1].decode())
    return b"&#%d;" % number if number else entity[0]


def _stretches(nodes: list[Any]) -> list[list[Any]]:
    """Group the texts of neighbouring runs, since an editor may divide one exponent among them."""
    groups: list[list[Any]] = []
    for node in nodes:
        is_run = node.tag.endswith("}t")
        if is_run and groups and groups[-1][-1].getparent() is node.getparent().getprevious():
            groups[-1].append(node)
        else:
            groups.append([node])
    return groups

"""Small files of each kind, as bytes."""

import io
import json
import zipfile


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def zipped(parts):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return file.getvalue()


def book(*chapters):
    """An EPUB. Its chapters' names sort the other way from their reading order."""
    names = [f"{9 - number}.xhtml" for number in range(len(chapters))]
    listed = (f'<item id="i{n}" href="{n}" media-type="application/xhtml+xml"/>' for n in names)
    order = (f'<itemref idref="i{name}"/>' for name in names)
    page = '<html xmlns="http://www.w3.org/1999/xhtml"><body>{}</body></html>'
    return zipped(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": "<container"
            ' xmlns="urn:oasis:names:tc:opendocument:xmlns:container"><rootfiles>'
            '<rootfile full-path="a.opf"/></rootfiles></container>',
            "a.opf": '<package xmlns="http://www.idpf.org/2007/opf">'
            f"<manifest>{''.join(listed)}</manifest><spine>{''.join(order)}</spine></package>",
        }
        | {name: page.format(body) for name, body in zip(names, chapters, strict=True)}
    )


def notebook(*cells):
    return json.dumps({"metadata": {"language_info": {"name": "python"}}, "cells": cells}).encode()


def pdf(*pages, notes=(), marks=()):
    """Each page is its lines. `notes` annotate the first; a mark is a title and a page's index.

    A page whose first line is SCAN is filled by an image. PDFium rebuilds the missing index.
    """
    kids = [f"{100 + 2 * number} 0 R" for number in range(len(pages))]
    listed = " ".join(f"{20 + number} 0 R" for number in range(len(notes)))
    font = "/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Courier >> >>"
    objects = {
        1: f"<< /Type /Catalog /Pages 2 0 R /AcroForm << /Fields [{listed}] >>"
        f" /Outlines << {'/First 50 0 R' * bool(marks)} >> >>",
        2: f"<< /Type /Pages /Count {len(pages)} /Kids [{' '.join(kids)}] >>",
    }
    for number, note in enumerate(notes):
        objects[20 + number] = f"<< /Type /Annot /Rect [10 10 90 30] {note} >>"
    for number, (title, page) in enumerate(marks):
        after = f"/Next {51 + number} 0 R" * (number + 1 < len(marks))
        objects[50 + number] = f"<< /Title ({title}) /Dest [{kids[page]} /Fit] {after} >>"
    for number, lines in enumerate(pages):
        shown = (f"({line}) Tj 0 -14 Td" for line in lines if line != "SCAN")
        image = "q 900 0 0 900 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q" * ("SCAN" in lines)
        content = f"{image} BT /F 10 Tf 20 850 Td {' '.join(shown)} ET"
        objects[100 + 2 * number] = (
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 900 900] /Resources << {font} >>"
            f" /Annots [{listed * (not number)}] /Contents {101 + 2 * number} 0 R >>"
        )
        objects[101 + 2 * number] = f"<< /Length {len(content)} >> stream\n{content}\nendstream"
    body = "".join(f"{number} 0 obj {value} endobj\n" for number, value in objects.items())
    return f"%PDF-1.5\n{body}trailer << /Root 1 0 R >>\n%%EOF".encode()

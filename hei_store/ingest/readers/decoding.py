"""Bytes as text."""

import re

import webencodings

from hei_store.ingest.engine import UnreadableError
from hei_store.model.errors import InputError


def standard_name(label: str | None) -> str | None:
    encoding = webencodings.lookup(label or "")
    return None if encoding is None else str(encoding.name)


def check_encoding(name: str | None) -> None:
    if name is not None and standard_name(name) is None:
        raise InputError(f"Unknown encoding {name!r}. Use a name like windows-1252 or shift_jis.")


def decoded(data: bytes, legacy: str | None = None) -> str:
    """Decode by the byte-order mark, or as UTF-8, or else as `legacy`. Nothing is guessed."""
    encodings = ["utf-8"] if legacy is None else ["utf-8", legacy]
    if standard_name(legacy) == "iso-2022-jp":  # its bytes are all ASCII, so would pass for UTF-8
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

"""JSON Lines: a header, then a record a line."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import webencodings

from hei_store.model.errors import InputError
from hei_store.transfer.rows import MARK

UNIT = "line"


def write(path: Path, header: dict[str, Any], rows: Iterable[dict[str, Any]]) -> None:
    lines = (
        row | {"metadata": json.loads(row["metadata"]), "vector": row["vector"].tolist()}
        for row in rows
    )
    with path.open("w", encoding="ascii", newline="\n") as file:
        for line in chain([{MARK: header}], lines):
            file.write(json.dumps(line, separators=(",", ":")) + "\n")


def read_header(path: Path) -> Any:
    first: Any = next((value for _, value in _values(path)), None)
    return first[MARK] if _is_header(first) else None


def read_rows(path: Path) -> Iterator[tuple[int, Any]]:
    for order, (number, row) in enumerate(_values(path)):
        if order == 0 and _is_header(row):
            continue
        if isinstance(row, dict) and isinstance(row.get("metadata"), dict):
            row["metadata"] = json.dumps(row["metadata"])  # so that its type tags are read
        yield number, row


def _is_header(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {MARK}


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as file:
        _, encoding = webencodings.decode(file.read(3), "utf-8")  # by the byte-order mark
    with path.open(encoding=encoding.codec_info.name, errors="surrogateescape") as lines:
        try:
            for number, line in enumerate(lines, 1):
                if line := line.strip(" \t\n\ufeff"):
                    yield number, _parsed(number, line)
        except UnicodeDecodeError as error:
            raise InputError(f"It is not valid {encoding.name}. Save it as UTF-8.") from error


def _parsed(number: int, line: str) -> Any:
    try:
        line.encode()  # fails on the marks that stand for undecodable bytes
        return json.loads(line)
    except UnicodeEncodeError:
        raise InputError(f"Line {number:,} is not valid UTF-8. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        fault = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"Line {number:,} is not one JSON object: {fault}.") from None

"""Statements that take a list of any length."""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

_CHUNK = 500  # well under the lowest limit on variables that SQLite has shipped with


def for_each_of(
    sql: Connection, statement: str, fixed: tuple[Any, ...], values: Sequence[Any]
) -> list[Any]:
    """Run `statement`, whose `{}` stands for `values` and follows the `fixed` parameters."""
    rows: list[Any] = []
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        rows += sql.execute(statement.format(",".join("?" * len(chunk))), (*fixed, *chunk))
    return rows

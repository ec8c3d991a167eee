"""Figures as text."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table that also lines up on a terminal. The first column names each row."""
    alignment = "left", *["right"] * (len(columns) - 1)
    return tabulate(rows, columns, "github", disable_numparse=True, colalign=alignment)

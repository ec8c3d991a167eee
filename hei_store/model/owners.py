"""The `owner` column. A document is the rows that have one source and one owner.

So two syncs may each have a faq.md. A row that is part of several owners' documents lists them
all, with the empty name for no owner, and its own window and group are the first one's.
"""

from collections.abc import Iterable

SEPARATOR = "\x1f"
EDITED = "edited"  # listed once a plain write has replaced a row, which its sync must then leave be
_MOST = 200  # names in a list, so that it fits the column


def split(owner: str | None) -> list[str]:
    return (owner or "").split(SEPARATOR)


def first(owner: str | None) -> str:
    return (owner or "").partition(SEPARATOR)[0]


def joined(names: Iterable[str]) -> str | None:
    return SEPARATOR.join(list(dict.fromkeys(names))[-_MOST:]) or None

"""Adding up the counts that segments and shards give for a key's values."""

from collections.abc import Hashable, Iterable
from typing import Any

from hei_store.model.errors import InputError
from hei_store.model.filters import canonical


def totals(key: str, counts: Iterable[tuple[Any, int]]) -> dict[Any, int]:
    """Most common first, and ties in the order of their text.

    Values that a filter holds equal, such as 1 and 1.0, are counted together.
    """
    shown: dict[Hashable, Any] = {}
    sums: dict[Hashable, int] = {}
    for value, count in counts:
        same = canonical(value)
        if isinstance(same, tuple | frozenset):
            raise InputError(
                f"Cannot count the values of {key!r}, as some are dicts or nested lists."
                " To reach into a dict, name a key inside it, as in 'author.name'."
            )
        if same is not None and same == same:
            shown.setdefault(same, value)
            sums[same] = sums.get(same, 0) + count
    ordered = sorted(sums, key=lambda same: (-sums[same], str(same)))
    return {shown[same]: sums[same] for same in ordered}

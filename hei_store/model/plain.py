"""What loaders and pandas produce, as the plain values that are stored and compared.

Other libraries' types are known by name, so that none of those libraries is imported.
"""

import json
import os
from collections.abc import Sequence, Set, ValuesView
from contextlib import suppress
from datetime import datetime, timedelta
from enum import Enum
from typing import Any
from uuid import UUID

import numpy as np

_MISSING = frozenset({"NAType", "NaTType"})
_MAY_BE_GAPS = _MISSING | {"float", "float32", "float64"}
_AS_TEXT = frozenset({"Period", "Interval", "AnyUrl", "Url"})  # pandas' and pydantic's
_BINARY = bytes, bytearray, memoryview


def plain(value: Any) -> Any:
    """The standard value that stands for this one, or else itself. Items stay as they are."""
    match value:
        case _ if type(value).__name__ in _MISSING:
            return None
        case Enum():
            return plain(value.value)
        case np.timedelta64():
            return value.astype("timedelta64[us]").item()
        case np.generic():
            return value
        case str():
            return str.__str__(value)
        case int() if not isinstance(value, bool):
            return int(value)
        case float():
            return float(value)
        case tuple():
            return tuple(value)
        case datetime():  # to the microsecond, and with its offset in place of a named zone
            with suppress(ValueError):  # pandas has years that Python has not
                return datetime.fromisoformat(value.isoformat()).replace(fold=value.fold)
            return value
        case timedelta():
            return timedelta(value.days, value.seconds, value.microseconds)
        case os.PathLike():
            return os.fsdecode(value)
        case np.ndarray():
            return _items(value)
        case Set():
            return _sorted(list(map(plain, value)))
        case Sequence() | ValuesView() if not isinstance(value, _BINARY):
            return list(value)
    if isinstance(value, UUID) or any(kind.__name__ in _AS_TEXT for kind in type(value).__mro__):
        return str(value)
    if hasattr(value, "tolist") and not isinstance(value, _BINARY):  # a column or a tensor
        return value.tolist()
    return value


def _items(array: np.ndarray) -> Any:
    if not array.ndim:
        return None if np.ma.is_masked(array) else plain(array[()])
    if array.dtype.kind in "mM":  # `tolist` would give nanoseconds as whole numbers
        array = array.astype(f"{array.dtype.kind}8[us]")
    elif array.dtype.kind == "f":  # so that float32 0.1 is the 0.1 that it prints as
        array = array if array.itemsize == 8 else array.astype(str).astype(float)
    return array.tolist()


def _sorted(items: list[Any]) -> list[Any]:
    """In an order that is the same in every process."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def jsonable(value: Any) -> Any:
    """In types that strict JSON has. Dates, decimals, NaN and the like become text."""
    match value:
        case None | bool() | str():
            return value
        case dict():
            return {key: jsonable(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(jsonable, value))
        case int():  # Python refuses to write a very long number in decimal
            return value if value.bit_length() < 2000 else hex(value)
        case float() | np.floating():
            return float(str(value)) if np.isfinite(value) else json.dumps(float(value))
        case np.generic() if value.dtype.kind in "biu":
            return value.item()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def without_gaps(items: list[Any]) -> list[Any]:
    """A column with None for each NaN, NA or NaT, which is how pandas marks an empty cell."""
    for kind in set(map(type, items)):
        if kind.__name__ in _MAY_BE_GAPS:
            return [None if _is_gap(item) else item for item in items]
    return items


def _is_gap(value: Any) -> bool:
    kind = type(value).__name__
    return kind in _MISSING or (kind in _MAY_BE_GAPS and value != value)


def mended(text: str) -> str:
    """Text that SQLite and any model can take, though a PDF extractor left surrogates in it.

    A pair of them becomes its character, and a lone one becomes U+FFFD.
    """
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text

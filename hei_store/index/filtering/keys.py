"""A filter column's keys. Each value has a kind, and a 64-bit key within that kind.

Numbers and instants have keys that sort as they do. Any other value's key is a hash, so that the
index keeps no text of a deleted record. The hash is salted, so that no one can craft a value that
passes for another. All of this is part of the file format.
"""

from collections.abc import Hashable, Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import IntEnum
from hashlib import blake2b
from math import inf
from typing import Any

import numpy as np

from hei_store.model.checks import Array

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_EXACT = Context(MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX)
_SIGN = np.int64(-(2**63))


class Kind(IntEnum):
    NULL = 0  # None and NaN
    NUMBER = 1  # those that a float holds exactly
    INSTANT = 2
    TEXT = 3
    LONG_NUMBER = 4
    DURATION = 5
    LIST = 6
    OTHER = 7  # times of day, and dicts
    # A list is also indexed under each of its items.
    ITEM = 8
    LIST_ITEM = 9  # an item that is itself a list


_KINDS = {str: Kind.TEXT, datetime: Kind.INSTANT, timedelta: Kind.DURATION, tuple: Kind.LIST}


def kind_of(value: Hashable) -> Kind:
    """The kind of a `canonical` value."""
    if value is None or value != value:
        return Kind.NULL
    if isinstance(value, int | float | Decimal):
        return Kind.NUMBER if nearest_float(value) == value else Kind.LONG_NUMBER
    return _KINDS.get(type(value), Kind.OTHER)


def item_kind_of(item: Hashable) -> Kind:
    return Kind.LIST_ITEM if type(item) is tuple else Kind.ITEM


def nearest_float(number: float | Decimal) -> float:
    try:
        return float(number)
    except OverflowError:
        return inf if number > 0 else -inf


def keys_of(kind: Kind, values: Sequence[Any] | Array, salt: bytes) -> Array:
    """The keys of `canonical` values of one kind."""
    if kind is Kind.NULL:
        return np.zeros(len(values), np.uint64)
    if kind is Kind.NUMBER:
        bits = (np.asarray(values, float) + 0.0).view(np.int64)  # adding turns -0.0 into 0.0
        keys: Array = bits ^ (bits >> 63 | _SIGN)
        return keys.view(np.uint64)
    if kind is Kind.INSTANT:
        return np.array([(value - _EPOCH) // _MICROSECOND + 2**63 for value in values], np.uint64)
    distinct = dict.fromkeys(values)
    keys = hashes_of(distinct if kind is Kind.TEXT else map(_spelling, distinct), salt)
    if len(distinct) == len(values):
        return keys
    places = dict(zip(distinct, range(len(distinct)), strict=True))
    return keys[np.fromiter(map(places.__getitem__, values), np.intp, len(values))]


def hashes_of(texts: Iterable[str], salt: bytes) -> Array:
    begin, digests = blake2b(digest_size=8, salt=salt).copy, bytearray()
    for text in texts:
        (state := begin()).update(text.encode(errors="surrogatepass"))
        digests += state.digest()
    return np.frombuffer(digests, "<u8")


def _spelling(value: Any) -> str:
    """Text that is the same for values that are equal, such as 1, 1.0 and True."""
    match value:
        case str():
            return f"{len(value)}:{value}"
        case int() | float() | Decimal():
            return f"<{Decimal(value or 0).normalize(_EXACT)}>"
        case tuple():
            return f"[{''.join(map(_spelling, value))}]"
        case frozenset():
            return f"{{{''.join(sorted(map(_spelling, value)))}}}"
        case datetime():
            return f"(at {value - _EPOCH})"
        case time() if value.utcoffset() is not None:
            return f"(daily {datetime.combine(date(1970, 1, 1), value) - _EPOCH})"
    return f"({type(value).__name__} {value})"

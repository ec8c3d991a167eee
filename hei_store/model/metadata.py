"""Metadata as JSON, with tags for the types that JSON lacks, so that values keep their types."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from hei_store.model.errors import InputError, StorageError
from hei_store.model.plain import plain

MAX_DEPTH = 32
EMPTY = "{}"
_TAG = "$hei"
_PLAIN = frozenset({str, float, bool, type(None)})
_STANDARD = _PLAIN | {int, dict, list, tuple, date, datetime}
_LARGEST_DECIMAL = 10**600  # Python can be set to refuse longer decimal numbers
_READERS: dict[str, Callable[..., Any]] = {
    "datetime": lambda text, fold=0: datetime.fromisoformat(text).replace(fold=fold),
    "date": date.fromisoformat,
    "time": lambda text, fold=0: time.fromisoformat(text).replace(fold=fold),
    "timedelta": timedelta,
    "decimal": Decimal,
    "tuple": tuple,
    "dict": dict,
    "int": lambda digits: int(digits, 16),
    "numpy": lambda dtype, value: np.array(value, dtype)[()],
}


def _to_json(value: Any, path: tuple[str, ...], depth: int) -> Any:
    if (kind := type(value)) not in _STANDARD:
        kind = type(value := plain(value))
    if kind in _PLAIN:
        return value
    if kind is int:
        return value if abs(value) < _LARGEST_DECIMAL else {_TAG: ["int", hex(value)]}
    if depth > MAX_DEPTH:
        raise InputError(f"Metadata key {path[0]!r} nests deeper than {MAX_DEPTH} levels.")
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                inside = f" in {'.'.join(path)!r}" if path else ""
                raise InputError(f"Metadata key {key!r}{inside} is not a string.")
        fields = {key: _to_json(item, (*path, key), depth + 1) for key, item in value.items()}
        return {_TAG: ["dict", list(fields.items())]} if _TAG in fields else fields
    if kind is list or kind is tuple:
        items = [_to_json(item, path, depth + 1) for item in value]
        return items if kind is list else {_TAG: ["tuple", items]}
    for moment in (datetime, date, time):
        if isinstance(value, moment) and _reads_back(moment, value.isoformat()):
            fold = [1] if getattr(value, "fold", 0) else []  # the repeated hour as clocks go back
            return {_TAG: [moment.__name__, value.isoformat(), *fold]}
    if kind is timedelta:
        return {_TAG: ["timedelta", value.days, value.seconds, value.microseconds]}
    if isinstance(value, Decimal):
        return {_TAG: ["decimal", str(value)]}
    if isinstance(value, np.generic) and value.dtype.kind in "biufUM":
        item = value.item()
        stored = item if isinstance(item, int | float) and value.dtype.kind != "M" else str(value)
        return {_TAG: ["numpy", value.dtype.str, stored]}
    raise InputError(
        f"Metadata key {'.'.join(path)!r} holds a value of type {kind.__name__}, which cannot be"
        " stored. Use text, numbers, booleans, None, dates, or lists and dicts of them."
    )


def _reads_back(moment: type[date | time], text: str) -> bool:
    """Not so for some subclasses' values, such as pandas' years after 9999."""
    try:
        return moment.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def _from_json(fields: dict[str, Any]) -> Any:
    if _TAG not in fields:
        return fields
    kind, *arguments = fields[_TAG]
    return _READERS[kind](*arguments)


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_NOTHING: dict[str, Any] = {}
_DIVIDER = {_TAG: 0}  # no value is stored as this, and inside a string its quotes would be escaped
_DIVIDER_TEXT = f",{_encode(_DIVIDER)},"
_decode_plain = json.JSONDecoder().raw_decode
_decode_tagged = json.JSONDecoder(object_hook=_from_json).raw_decode


def as_json(metadata: Mapping[str, Any] | None) -> Any:
    """In JSON's own types. An `InputError` names the key of any value that cannot be stored."""
    if metadata is None:
        return _NOTHING
    if type(metadata) is dict and _TAG not in metadata:  # most need no tags, so skip the copy
        for key, value in metadata.items():
            kind = type(value)
            if type(key) is not str or not (kind in _PLAIN or (kind is int and abs(value) < 2**63)):
                break
        else:
            return metadata
    if not isinstance(metadata, Mapping):
        raise InputError(f"Metadata must be a dict, not {type(metadata).__name__}.")
    return _to_json(metadata, (), 0)


def encode_all(values: list[Any]) -> list[str]:
    """The texts of many results of `as_json`, in one call of the encoder."""
    parted = [_DIVIDER] * (2 * len(values) - 1)
    parted[::2] = values
    return _encode(parted)[1:-1].split(_DIVIDER_TEXT) if values else []


def dumps(metadata: Mapping[str, Any] | None) -> str:
    return _encode(as_json(metadata))


def loads_all(texts: Sequence[str]) -> list[dict[str, Any]]:
    """`loads` for many records, in one call of the parser."""
    parsed: list[Any] = loads(f'{{"all":[{",".join(texts)}]}}')["all"]
    sound = len(parsed) == len(texts) and {dict}.issuperset(map(type, parsed))
    return parsed if sound else list(map(loads, texts))


def loads(text: str) -> dict[str, Any]:
    if text == EMPTY:
        return {}
    try:
        return {**(_decode_tagged if _TAG in text else _decode_plain)(text)[0]}
    except (ArithmeticError, ValueError, LookupError, TypeError) as error:
        raise StorageError("A record's metadata is damaged. Run check() to find it.") from error

"""One filter tree, and the dict syntax that builds it. Each framework translates into the tree.

Values compare as they do in Python, so `1` equals `True` and text never equals a number. A missing
key or a NaN counts as `None` for everything but "exists". Dates and datetimes compare as instants:
a date is its midnight, and a time without a zone is UTC.
"""

import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Literal

import numpy as np

from hei_store.model.errors import InputError
from hei_store.model.plain import plain
from hei_store.model.records import Record

MAX_DEPTH = 64


class Attribute(Enum):
    """A part of a record, other than its metadata, that a filter or a grouping can name."""

    ID = "$id"
    SOURCE = "$source"
    # These two are not in the dict syntax.
    TEXT = "$text"  # by which a sync finds stored passages
    OWNER = "$owner"  # the first that a row lists, by which two owners' documents are told apart


type Field = tuple[str, ...] | Attribute  # a path into the metadata, or an attribute
Test = Literal["in", "any", "gt", "gte", "lt", "lte", "range", "exists", "substring", "isubstring"]
MISSING = object()
COMPARISONS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


@dataclass(frozen=True)
class Condition:
    """One test of one field. Build it with `where`, which checks the operand."""

    field: Field
    test: Test
    operand: Any  # for "range", pairs of a comparison and its bound, all of one scale
    needs_lists: bool = False  # it seeks one list as a whole, so a field without any is an error


@dataclass(frozen=True)
class And:
    children: tuple[Filter, ...]


@dataclass(frozen=True)
class Or:
    children: tuple[Filter, ...]


@dataclass(frozen=True)
class Not:
    child: Filter


@dataclass(frozen=True, eq=False)
class Predicate:
    """Any Python test of a record. It is slow: a search reads every record that it must judge."""

    accepts: Callable[[Record], bool]


type Filter = Condition | And | Or | Not | Predicate
type FilterLike = Filter | Mapping[str, Any] | Callable[[Record], bool] | None


def canonical(value: Any, depth: int = 0) -> Hashable:
    """A hashable form of a value, equal for the values that filters hold equal."""
    if type(value) in (str, int, float, bool) or value is None or value is MISSING:
        return value  # type: ignore[no-any-return]
    if depth > MAX_DEPTH:
        raise InputError(f"A filter's value nests deeper than {MAX_DEPTH} levels.")
    if type(value) not in (list, dict, date):
        value = plain(value)
    if isinstance(value, list | tuple):
        return tuple(canonical(item, depth + 1) for item in value)
    if isinstance(value, Mapping):
        return frozenset((key, canonical(item, depth + 1)) for key, item in value.items())
    if isinstance(value, np.floating):
        return float(str(value))  # so that float32 0.1 is the 0.1 that it prints as
    if isinstance(value, np.generic):
        exact = value.astype("datetime64[us]") if isinstance(value, np.datetime64) else value
        if not isinstance(exact.item(), np.generic):
            return canonical(exact.item())
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    if isinstance(value, Decimal):
        return _number(value)
    if isinstance(value, str | int | float | time | timedelta | None):
        return value
    raise InputError(f"A filter cannot compare with a value of type {type(value).__name__}.")


def _number(value: Decimal) -> float | Decimal:
    """Decimal 19.99 equals the float that prints so, though Python holds them apart."""
    if value.is_nan():
        return float("nan")
    is_short = value != value.to_integral() and Decimal(repr(float(value))) == value
    return float(value) if is_short else value


def scale_of(value: Hashable) -> type | None:
    """Which ordering a canonical value belongs to, if any. A range matches only its own."""
    if isinstance(value, (int, float, Decimal)):
        return float if value == value else None
    return type(value) if isinstance(value, (str, datetime, timedelta)) else None


def value_at(metadata: Any, path: tuple[str, ...]) -> Any:
    """The value at `path`, or `MISSING`. A key with dots in it wins over nested keys."""
    if not isinstance(metadata, dict):
        return MISSING
    for cut in range(len(path), 0, -1):
        value = metadata.get(".".join(path[:cut]), MISSING)
        if cut < len(path):
            value = value_at(value, path[cut:])
        if value is not MISSING:
            return value
    return MISSING


def field_of(key: str | Field) -> Field:
    """The field that a key of the dict syntax names."""
    if isinstance(key, Attribute):
        return key
    if isinstance(key, tuple) and key and all(isinstance(part, str) for part in key):
        return tuple(map(str.__str__, key))  # a subclass would be spelled, and so hashed, otherwise
    if not isinstance(key, str):
        raise InputError(f"A metadata key must be a string, not {key!r}.")
    return Attribute(key) if key in ("$id", "$source") else tuple(key.split("."))


def named_field(purpose: str, key: str | Field) -> Field:
    """`field_of` for a key by itself, where a mistyped attribute must not pass for metadata."""
    if isinstance(field := field_of(key), tuple) and isinstance(key, str) and key.startswith("$"):
        raise InputError(f'Cannot {purpose} {key!r}. Use a metadata key, or "$source".')
    return field


def where(field: Field, name: str, operand: Any) -> Filter:
    """The filter for one operator of the dict syntax, such as `where(("year",), "$gte", 2020)`."""
    match name:
        case "$eq" | "$contains":
            wanted = _operands(name, [operand])
            is_list = any(item and isinstance(item, tuple) for item in wanted)
            if is_list and isinstance(field, Attribute):
                raise InputError(
                    f"{field.value} is never a list. To match any of several, use $in."
                )
            return Condition(field, "in" if name == "$eq" else "any", wanted, is_list)
        case "$ne" | "$neq":
            return Not(where(field, "$eq", operand))
        case "$nin":
            return Not(Condition(field, "in", _operands(name, operand)))
        case "$in" | "$any":
            return Condition(field, "in" if name == "$in" else "any", _operands(name, operand))
        case "$all":
            return And(tuple(where(field, "$contains", item) for item in _listed(name, operand)))
        case "$gt" | "$gte" | "$lt" | "$lte":
            if scale_of(canonical(operand)) is None:
                raise InputError(f"{name} needs a number, text or a date, not {operand!r}.")
            return Condition(field, name[1:], canonical(operand))  # type: ignore[arg-type]
        case "$exists":
            if not isinstance(operand, bool):
                raise InputError(f"$exists needs True or False, not {operand!r}.")
            exists = Condition(field, "exists", None)
            return exists if operand else Not(exists)
        case "$substring" | "$isubstring":
            if not isinstance(text := plain(operand), str):
                raise InputError(f"{name} needs text, not {operand!r}.")
            return Condition(field, name[1:], text)  # type: ignore[arg-type]
    raise InputError(
        f"Unknown filter operator {name!r}. Use $eq $ne $gt $gte $lt $lte $in $nin $exists"
        " $contains $any $all $substring $isubstring on a key, and $and $or $not around filters."
    )


def _listed(name: str, values: Any) -> list[Any]:
    is_table = hasattr(type(values), "columns")
    if isinstance(values, str | bytes | Mapping) or is_table or not np.iterable(values):
        raise InputError(f"{name} needs a list, not {values!r}.")
    return list(values)


def _operands(name: str, values: Any) -> frozenset[Hashable]:
    """NaN equals nothing, so it is left out."""
    return frozenset(item for item in map(canonical, _listed(name, values)) if item == item)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"The filter nests deeper than {MAX_DEPTH} levels.")


def _on_field(field: Field, spec: Any, depth: int) -> Filter:
    _check_depth(depth)
    if not (isinstance(spec, Mapping) and any(str(name).startswith("$") for name in spec)):
        value = spec if type(spec) in (str, int) else plain(spec)
        if isinstance(value, float | np.floating) and np.isnan(value):  # a gap, to pandas
            value = None
        items = value if isinstance(value, (list, tuple)) else ()
        return where(field, "$in", [value, *items])  # a list stands for each of its items too
    return And(
        tuple(
            Not(_on_field(field, operand, depth + 1))
            if name == "$not"
            else where(field, name, operand)
            for name, operand in spec.items()
        )
    )


def _entry(key: str | Field, spec: Any, depth: int) -> Filter:
    if key in ("$and", "$or"):
        if not isinstance(spec, list | tuple):
            raise InputError(f"{key} needs a list of filters, not {spec!r}.")
        children = tuple(_parse(child, depth + 1) for child in spec)
        return And(children) if key == "$and" else Or(children)
    if key == "$not":
        return Not(_parse(spec, depth + 1))
    field = field_of(key)
    if isinstance(field, tuple) and isinstance(key, str) and key.startswith("$"):
        raise InputError(f"Unknown filter operator {key!r}. Filters combine by $and, $or and $not.")
    return _on_field(field, spec, depth)


def _parse(spec: Any, depth: int) -> Filter:
    _check_depth(depth)
    if isinstance(spec, Mapping):
        return And(tuple(_entry(key, value, depth) for key, value in spec.items()))
    if isinstance(spec, And | Or):
        return type(spec)(tuple(_parse(child, depth + 1) for child in spec.children))
    if isinstance(spec, Not):
        return Not(_parse(spec.child, depth + 1))
    if isinstance(spec, Condition | Predicate):
        return spec
    if callable(spec):
        return Predicate(spec)
    raise InputError(f"A filter must be a dict or a function, not {spec!r}.")


def leaves_of(tree: Filter) -> list[Condition | Predicate]:
    if isinstance(tree, And | Or | Not):
        children = (tree.child,) if isinstance(tree, Not) else tree.children
        return [leaf for child in children for leaf in leaves_of(child)]
    return [tree]


def _is_empty(tree: Filter) -> bool:
    return isinstance(tree, And) and all(map(_is_empty, tree.children))


def parse(spec: FilterLike) -> Filter | None:
    """The tree for a dict, a function of a `Record`, or a tree. None if it has no condition."""
    if spec is None:
        return None
    tree = _parse(spec, 0)
    return None if _is_empty(tree) else tree

"""LangGraph's filters.

`Selection.accepts` decides, from an item's value. So that it is asked about few, each vector's
record has an `outline` of its item, by which the index rules out most of those that would fail.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from hei_store.adapters.langgraph.items import Namespace
from hei_store.model.errors import InputError
from hei_store.model.filters import (
    COMPARISONS,
    MAX_DEPTH,
    And,
    Filter,
    Or,
    canonical,
    scale_of,
    where,
)

type Path = tuple[str | int, ...]  # keys of dicts, and positions in lists
_OPERATORS = "$eq", "$ne", "$gt", "$gte", "$lt", "$lte"
_LONG_TEXT, _LONG_LIST, _MANY_FIELDS = 64, 16, 128  # at which an outline leaves things out
_LEFT_OUT = "?" * _LONG_TEXT
_WIDE = "wide"  # marks the outline of a value that has too many fields to list


def outline(namespace: Namespace, value: dict[str, Any]) -> dict[str, Any]:
    """Flat metadata that stays small however large the value is, as each vector has a copy."""
    fields = {_field(path): _brief(item) for path, item in _within((), value)}
    prefixes = dict(_prefix(namespace[: depth + 1]) for depth in range(len(namespace)))
    return prefixes | (fields if len(fields) < _MANY_FIELDS else {_WIDE: True})


def _prefix(namespace: Namespace) -> tuple[str, str]:
    return f"namespace {len(namespace)}", ".".join(namespace)


def _field(path: Path) -> str:
    """A name without dots, which the index would read as a path."""
    return json.dumps(path).replace(".", r"\u002e")


def _within(path: Path, values: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
    for key, value in values.items():
        yield (*path, key), value
        if isinstance(value, dict):
            yield from _within((*path, key), value)


def _brief(value: Any) -> Any:
    """What an outline holds for a value. It is equal for equal values."""
    if isinstance(value, str):
        return value[:_LONG_TEXT]
    return value if _is_whole(value) else _LEFT_OUT


def _is_whole(value: Any) -> bool:
    """Whether only the values that equal this one have its `_brief`."""
    if isinstance(value, list | tuple):
        return len(value) < _LONG_LIST and _is_flat(value) and all(map(_is_whole, value))
    if isinstance(value, str):
        return len(value) < _LONG_TEXT
    # To the index, NaN is None.
    return not isinstance(value, dict | frozenset) and (exact := canonical(value)) == exact


def _is_flat(items: list[Any] | tuple[Any, ...]) -> bool:
    return not any(isinstance(item, Mapping | frozenset | list | tuple) for item in items)


class _Clause(NamedTuple):
    path: Path
    test: str  # an operator, or "dict" or "length" for the shape that a nested filter asks for
    operand: Any = None  # in `canonical` form

    def holds_for(self, value: Any) -> bool:
        """The clauses on the path's own dicts and lists must have held."""
        for step in self.path:
            value = value.get(step) if isinstance(step, str) else value[step]
        match self.test:
            case "dict":
                return isinstance(value, dict)
            case "length":
                return isinstance(value, list | tuple) and len(value) == self.operand
            case "$eq" | "$ne":
                return bool(canonical(value) == self.operand) == (self.test == "$eq")
        pair: tuple[Any, Any] = canonical(value), self.operand
        if None not in (numbers := (_number(pair[0]), _number(pair[1]))):
            pair = numbers
        compare = COMPARISONS[self.test[1:]]
        return scale_of(pair[0]) == scale_of(pair[1]) and bool(compare(*pair))

    def narrowing(self) -> Filter | None:
        """A test of outlines that passes at least the items that this clause does."""
        path, test, operand = self
        if test not in _OPERATORS or not all(isinstance(step, str) for step in path):
            return None
        field, brief = (_field(path),), _brief(operand)
        if test == "$eq":
            return where(field, "$in", [brief])
        if test == "$ne":
            return where(field, "$nin", [brief]) if _is_whole(operand) else None
        inclusive = test.removesuffix("e") + "e"
        if (number := _number(operand)) is None:
            return where(field, inclusive, brief)
        return Or((where(field, test, number), where(field, "$gte", "")))  # text may be a number


def _number(value: Any) -> Any:
    """The number that a value is or, as LangGraph's own store has it, that it spells."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    return value if scale_of(value) is float else None


def _clauses(path: Path, wanted: Any) -> Iterator[_Clause]:
    if len(path) > MAX_DEPTH:
        raise InputError(f"The filter nests deeper than {MAX_DEPTH} levels.")
    if isinstance(wanted, Mapping) and path and any(str(key).startswith("$") for key in wanted):
        for test, operand in wanted.items():
            if test not in _OPERATORS:
                raise InputError(f"Unknown filter operator {test!r}. Use {' '.join(_OPERATORS)}.")
            where(("checked",), test, operand)
            yield _Clause(path, test, canonical(operand))
    elif isinstance(wanted, Mapping):
        if path:
            yield _Clause(path, "dict")
        for key, item in wanted.items():
            if not isinstance(key, str):
                raise InputError(f"A filter's key must be a string, not {key!r}.")
            yield from _clauses((*path, key), item)
    elif isinstance(wanted, list | tuple) and not _is_flat(wanted):
        yield _Clause(path, "length", len(wanted))
        for position, item in enumerate(wanted):
            yield from _clauses((*path, position), item)
    else:
        yield _Clause(path, "$eq", canonical(wanted))


class Selection:
    """The items under a namespace that pass a filter. A malformed one is an `InputError`."""

    def __init__(self, namespace: Namespace, filter: Mapping[str, Any] | None) -> None:
        if not isinstance(filter, Mapping | None):
            raise InputError(f"A filter must be a dict, not {filter!r}.")
        self.namespace, self._clauses = namespace, list(_clauses((), filter or {}))

    def accepts(self, value: dict[str, Any]) -> bool:
        return all(clause.holds_for(value) for clause in self._clauses)

    def tree(self) -> Filter:
        """For the records. It is exact about the namespace."""
        parts = []
        if self.namespace:
            name, prefix = _prefix(self.namespace)
            parts.append(where((name,), "$eq", prefix))
        if tests := tuple(test for clause in self._clauses if (test := clause.narrowing())):
            parts.append(Or((And(tests), where((_WIDE,), "$exists", True))))
        return And(tuple(parts))

    def needle(self) -> str:
        """Text that is in the JSON of every value that passes."""
        equal = (c.operand for c in self._clauses if c.test == "$eq" and isinstance(c.operand, str))
        return max(map(json.dumps, equal), key=len, default="")

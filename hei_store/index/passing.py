"""The slots of a version that pass a whole filter."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from inspect import iscoroutine
from typing import Any

import numpy as np

from hei_store.core.bitmaps import pack, unpack
from hei_store.index.version import PAGE, Version
from hei_store.model.checks import Array
from hei_store.model.errors import InputError
from hei_store.model.filters import (
    COMPARISONS,
    And,
    Attribute,
    Condition,
    Field,
    Filter,
    Not,
    Or,
    Predicate,
    scale_of,
)
from hei_store.model.records import Record
from hei_store.model.rows import records_of


def passing(version: Version, tree: Filter, among: Array) -> Array:
    """The slots of a bitmap that pass. A function sees only those that its siblings leave."""
    match tree:
        case And(children):
            for child in sorted(
                _with_ranges(children), key=lambda child: isinstance(child, Predicate)
            ):
                among = passing(version, child, among)
            return among
        case Or(children):
            failing = among
            for child in children:
                failing = failing ^ passing(version, child, failing)
            return among ^ failing
        case Not(child):
            return among ^ passing(version, child, among)
        case Predicate(accepts):
            return _accepted(version, accepts, among)
        case Condition(Attribute.ID, "in", wanted):
            ids = [key for key in wanted if isinstance(key, str) and _is_unicode(key)]
            return among & version.with_ids(ids)
    return among & version.passing(tree)


def _with_ranges(children: Sequence[Filter]) -> Sequence[Filter]:
    """Join the comparisons of one field, so that only the slots between the bounds are read."""
    if len(children) < 2:
        return children
    bounds, others = defaultdict[tuple[Field, type | None], list[tuple[str, Any]]](list), []
    for child in children:
        if isinstance(child, Condition) and child.test in COMPARISONS:
            bounds[child.field, scale_of(child.operand)].append((child.test, child.operand))
        else:
            others.append(child)
    return [*(Condition(field, "range", tuple(of)) for (field, _), of in bounds.items()), *others]


def _accepted(version: Version, accepts: Callable[[Record], bool], among: Array) -> Array:
    mask = unpack(among, version.size)
    asked = np.flatnonzero(mask)
    for start in range(0, len(asked), PAGE):
        slots = asked[start : start + PAGE]
        records = records_of(version.fetch(slots), version.header.vector_type)
        mask[slots] = [_verdict(accepts(record)) for record in records]
    return pack(mask)


def _verdict(answer: object) -> bool:
    if iscoroutine(answer):  # which is true, and so would let every record through
        answer.close()
        raise InputError("A filter function cannot be async. Give one that returns True or False.")
    return bool(answer)


def _is_unicode(text: str) -> bool:
    return text.encode(errors="ignore").decode() == text

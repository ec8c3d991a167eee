"""`MetadataFilters` as a filter tree, with the meaning of `build_metadata_filter_fn`.

Where that function raises on a row, as when it compares text with a number, the row fails the test.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from llama_index.core.vector_stores import (
    FilterCondition,
    FilterOperator,
    MetadataFilter,
    MetadataFilters,
)

from hei_store.adapters.common import key_or_source
from hei_store.collection import Collection
from hei_store.model import filters
from hei_store.model.checks import names
from hei_store.model.errors import InputError
from hei_store.model.filters import And, Attribute, Field, Filter, FilterLike, Not, Or, where
from hei_store.model.records import Record

type NodeFilter = MetadataFilters | MetadataFilter | FilterLike
SOURCE_KEY = "ref_doc_id"
_NOTHING = Or(())


def tree_of(*specs: NodeFilter) -> Filter | None:
    """The tree for all of these filters, LlamaIndex's or `Collection`'s. None if it is empty."""
    return _all_of(_translate(spec, 0) for spec in specs if spec is not None)


def _all_of(trees: Iterable[Filter | None]) -> Filter | None:
    given = tuple(filter(None, trees))
    return And(given) if len(given) > 1 else next(iter(given), None)


def with_ids(node_ids: Iterable[str]) -> Filter:
    return where(Attribute.ID, "$in", names("node_ids", node_ids))


def in_documents(collection: Collection, doc_ids: Iterable[str]) -> Filter:
    """The chunks of these documents, or the documents themselves if they were stored unsplit."""
    keys = names("doc_ids", doc_ids)
    whole = with_ids(record.id for record in unsplit(collection, keys))
    return Or((where(Attribute.SOURCE, "$in", keys), whole))


def unsplit(collection: Collection, doc_ids: Iterable[str]) -> list[Record]:
    """The records with these ids that have no source, and so are documents in themselves."""
    return [record for record in collection.get(doc_ids) if record.source is None]


def _translate(spec: NodeFilter, depth: int) -> Filter | None:
    if isinstance(spec, MetadataFilter):
        on_key = _test((spec.key,), spec.operator, spec.value)
        if spec.key != SOURCE_KEY:
            return on_key
        return key_or_source(spec.key, on_key, _test(Attribute.SOURCE, spec.operator, spec.value))
    if not isinstance(spec, MetadataFilters):
        return filters.parse(spec)
    if depth > filters.MAX_DEPTH:
        raise InputError(f"The filter nests deeper than {filters.MAX_DEPTH} levels.")
    parts = [_translate(part, depth + 1) for part in spec.filters]
    if spec.condition not in (FilterCondition.OR, FilterCondition.NOT) or not parts:
        return _all_of(parts)
    # A group without conditions matches everything, and so does an OR that holds one.
    either = None if None in parts else Or(tuple(filter(None, parts)))
    if spec.condition == FilterCondition.OR:
        return either
    return _NOTHING if either is None else Not(either)


def _test(field: Field, operator: FilterOperator, value: Any) -> Filter:
    match operator:
        case FilterOperator.EQ:
            return _NOTHING if value is None else where(field, "$eq", value)
        case FilterOperator.NE:
            return Not(_test(field, FilterOperator.EQ, value))
        case FilterOperator.IN | FilterOperator.NIN:
            return where(field, f"${operator.name.lower()}", _list(operator, value))
        case FilterOperator.GT | FilterOperator.GTE | FilterOperator.LT | FilterOperator.LTE:
            name = f"${operator.name.lower()}"
            return Or(tuple(where(field, name, bound) for bound in _bounds(value)))
        case FilterOperator.CONTAINS if isinstance(value, list):
            return where(field, "$contains", value)
        case FilterOperator.CONTAINS:
            return _holds_any(field, [value])
        case FilterOperator.ANY:
            return _holds_any(field, _list(operator, value))
        case FilterOperator.ALL:
            each = (_holds_any(field, [item]) for item in _list(operator, value))
            return And((where(field, "$ne", None), *each))
        case FilterOperator.TEXT_MATCH:
            return where(field, "$substring", value)
        case FilterOperator.TEXT_MATCH_INSENSITIVE:
            return where(field, "$isubstring", value)
        case FilterOperator.IS_EMPTY:
            return where(field, "$in", [None, "", []])
    raise InputError(f"The filter operator {operator!r} is not supported.")


def _list(operator: FilterOperator, value: Any) -> list[Any]:
    """Given text, LlamaIndex would look inside it: `IN "tenant12"` would match "tenant1"."""
    if not isinstance(value, list):
        raise InputError(f"The operator {operator.name} needs a list, not {value!r}.")
    return value


def _holds_any(field: Field, items: list[Any]) -> Filter:
    """Python's `in`: an element of a list, or a part of a text."""
    parts = (where(field, "$substring", item) for item in items if isinstance(item, str))
    return Or((where(field, "$any", items), *parts))


def _bounds(value: Any) -> list[Any]:
    """A `MetadataFilter` cannot hold a date, so ISO text also bounds the dates in metadata."""
    try:
        return [value, datetime.fromisoformat(value)]
    except TypeError, ValueError:
        return [value]

"""`MetadataFilters` as a filter tree, with the meaning of `build_metadata_filter_fn`.

Where that function raises on a row, as when it compares text with a number, the row fails the test.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from llama_index.core.vector_stores.types import (
    FilterCondition,
    FilterOperator,
    MetadataFilter,
    MetadataFilters,
)

from hei_store.collection import Collection
from hei_store.model import filters
from hei_store.model.checks import names
from hei_store.model.errors import InputError
from hei_store.model.filters import And, Attribute, Field, Filter, FilterLike, Not, Or, where
from hei_store.model.records import Record

type NodeFilter = MetadataFilters | MetadataFilter | FilterLike
SOURCE_KEY = "ref_doc_id"
_NOTHING = Or(())


def tree_of(spec: NodeFilter) -> Filter | None:
    """The tree for LlamaIndex's filters or `Collection`'s. None if there is no condition in it."""
    if not isinstance(spec, MetadataFilters | MetadataFilter):
        return filters.parse(spec)
    return _translate(spec, 0)


def all_of(*trees: Filter | None) -> Filter | None:
    given = tuple(tree for tree in trees if tree is not None)
    return And(given) if given else None


def with_ids(node_ids: Iterable[str]) -> Filter:
    return where(Attribute.ID, "$in", names("node_ids", node_ids))


def in_documents(collection: Collection, doc_ids: Iterable[str]) -> Filter:
    """The chunks of these documents, or the documents themselves if they were stored unsplit."""
    keys = names("doc_ids", doc_ids)
    whole = with_ids(record.id for record in unsplit(collection, keys))
    return Or((where(Attribute.SOURCE, "$in", keys), whole))


def records_in(collection: Collection, doc_ids: list[str], page_size: int) -> Iterator[Record]:
    """The records that `in_documents` matches, read by id and source with no need of the index."""
    yield from unsplit(collection, doc_ids)
    yield from collection.records(where(Attribute.SOURCE, "$in", doc_ids), page_size=page_size)


def unsplit(collection: Collection, doc_ids: Iterable[str]) -> list[Record]:
    """The records with these ids that have no source, and so are documents in themselves."""
    return [record for record in collection.get(doc_ids) if record.source is None]


def _translate(spec: MetadataFilters | MetadataFilter, depth: int) -> Filter | None:
    if isinstance(spec, MetadataFilter):
        return _on_key(spec)
    if depth > filters.MAX_DEPTH:
        raise InputError(f"The filter nests deeper than {filters.MAX_DEPTH} levels.")
    parts = [_translate(part, depth + 1) for part in spec.filters]
    if spec.condition not in (FilterCondition.OR, FilterCondition.NOT) or not parts:
        return all_of(*parts)
    # A group without conditions matches everything, and so does an OR that holds one.
    either = None if None in parts else Or(tuple(filter(None, parts)))
    if spec.condition == FilterCondition.OR:
        return either
    return _NOTHING if either is None else Not(either)


def _on_key(spec: MetadataFilter) -> Filter:
    """The key "ref_doc_id" means a record's source, unless its metadata has that key."""
    field = (spec.key,)
    test = _test(field, spec.operator, spec.value)
    if spec.key != SOURCE_KEY:
        return test
    shadowed = where(field, "$exists", True)
    on_source = _test(Attribute.SOURCE, spec.operator, spec.value)
    return Or((And((shadowed, test)), And((Not(shadowed), on_source))))


def _test(field: Field, operator: FilterOperator, value: Any) -> Filter:
    match operator:
        case FilterOperator.EQ:
            return _NOTHING if value is None else where(field, "$eq", value)
        case FilterOperator.NE:
            return Not(_test(field, FilterOperator.EQ, value))
        case FilterOperator.IN:
            return where(field, "$in", _list(operator, value))
        case FilterOperator.NIN:
            return where(field, "$nin", _list(operator, value))
        case FilterOperator.GT | FilterOperator.GTE | FilterOperator.LT | FilterOperator.LTE:
            name = f"${operator.name.lower()}"
            return Or(tuple(where(field, name, bound) for bound in _bounds(value)))
        case FilterOperator.CONTAINS:
            if isinstance(value, list):
                return where(field, "$contains", value)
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

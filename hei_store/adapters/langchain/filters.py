"""LangChain's filters as the collection's filter tree."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from langchain_core.documents import Document

from hei_store.adapters.langchain.documents import SOURCE_KEY, document_of
from hei_store.model import filters
from hei_store.model.filters import And, Attribute, Condition, Filter, Not, Or, Predicate

type DocumentFilter = Filter | Mapping[str, Any] | Callable[[Document], bool] | None
_HAS_SOURCE_KEY = filters.where((SOURCE_KEY,), "$exists", True)


def tree_of(spec: DocumentFilter) -> Filter | None:
    """The tree for a dict, or for a function of a `Document`."""
    tree = filters.parse(spec)  # type: ignore[arg-type]  # `_translated` adapts the functions
    return None if tree is None else _translated(tree)


def both(first: DocumentFilter, second: DocumentFilter) -> DocumentFilter:
    if first is None or second is None:
        return second if first is None else first
    return {"$and": [first, second]}


def _translated(tree: Filter) -> Filter:
    match tree:
        case And(children) | Or(children):
            return type(tree)(tuple(map(_translated, children)))
        case Not(child):
            return Not(_translated(child))
        case Predicate(accepts):
            return Predicate(lambda record: accepts(document_of(record)))  # type: ignore[arg-type]
        case Condition(field, test) if field == (SOURCE_KEY,) and test != "exists":
            # A row from LlamaIndex or the command line may have a source but not the key.
            stand_in = replace(tree, field=Attribute.SOURCE)
            return Or((And((_HAS_SOURCE_KEY, tree)), And((Not(_HAS_SOURCE_KEY), stand_in))))
    return tree

"""LangChain's filters, and a self-query's conditions, as the collection's filter tree."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from langchain_core.documents import Document
from langchain_core.structured_query import Comparator, Comparison, Operation, Operator, Visitor

from hei_store.adapters.common import key_or_source
from hei_store.adapters.langchain.documents import SOURCE_KEY, document_of
from hei_store.model import filters
from hei_store.model.filters import And, Attribute, Condition, Filter, Not, Or, Predicate

type DocumentFilter = Filter | Mapping[str, Any] | Callable[[Document], bool] | None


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
            return key_or_source(SOURCE_KEY, tree, replace(tree, field=Attribute.SOURCE))
    return tree


class HEITranslator(Visitor):
    """Turns the structured query of a `SelfQueryRetriever` into search options.

    The language model's filter narrows the search. It never replaces `base_filter`, nor a filter in
    the retriever's `search_kwargs`.
    """

    allowed_comparators = tuple(Comparator)
    allowed_operators = tuple(Operator)

    def __init__(self, base_filter: DocumentFilter = None) -> None:
        tree_of(base_filter)
        self.base_filter = base_filter

    def visit_structured_query(self, structured_query: Any) -> tuple[str, Any]:
        asked = structured_query.filter.accept(self) if structured_query.filter else None
        combined = both(self.base_filter, asked)
        return structured_query.query, {} if combined is None else {"query_filter": combined}

    def visit_operation(self, operation: Operation) -> dict[str, Any]:
        children = [argument.accept(self) for argument in operation.arguments]
        if operation.operator == Operator.NOT:
            return {"$not": {"$or": children}}
        return {f"${operation.operator.value}": children}

    def visit_comparison(self, comparison: Comparison) -> dict[str, Any]:
        key, comparator, value = comparison.attribute, comparison.comparator, comparison.value
        is_list, forms = isinstance(value, list | tuple), _forms(value)
        items = [form for item in value for form in _forms(item)] if is_list else forms
        match comparator:
            case Comparator.EQ | Comparator.NE if is_list:
                return {key: items} if comparator == Comparator.EQ else {"$not": {key: items}}
            case Comparator.CONTAIN if is_list:
                each = (comparison.model_copy(update={"value": item}) for item in value)
                return {"$and": [self.visit_comparison(part) for part in each]}
            case Comparator.IN:
                return {key: {"$in": items}}
            case Comparator.NE | Comparator.NIN:
                return {key: {"$nin": items}}
            case Comparator.LIKE:  # every part between the wildcards, in any case
                return {"$and": [{key: {"$isubstring": part}} for part in str(forms[0]).split("%")]}
            case Comparator.CONTAIN:  # an item of a list, or a part of a text
                return {"$or": [{key: {"$any": forms}}, {key: {"$substring": str(forms[0])}}]}
        return {"$or": [{key: {f"${comparator.value}": form}} for form in forms]}


def _forms(value: Any) -> list[Any]:
    """The ways that metadata may hold a value. A date arrives as a dict and may be text."""
    match value:
        case {"type": "date", "date": str(text)} | {"type": "datetime", "datetime": str(text)}:
            with suppress(ValueError):  # the parser lets through such dates as 2021-13-45
                return [text, datetime.fromisoformat(text)]
            return [text]
    return [value]

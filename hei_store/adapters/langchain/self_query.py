"""The translator that `SelfQueryRetriever` needs."""

from datetime import datetime
from typing import Any

from langchain_core.structured_query import (
    Comparator,
    Comparison,
    Operation,
    Operator,
    StructuredQuery,
    Visitor,
)

from hei_store.adapters.langchain.filters import DocumentFilter, both, tree_of


class HEITranslator(Visitor):
    """Turns a language model's structured query into search options.

    The model's filter narrows the search. It never replaces `base_filter`, nor a filter in the
    retriever's `search_kwargs`.
    """

    allowed_comparators = tuple(Comparator)
    allowed_operators = tuple(Operator)

    def __init__(self, base_filter: DocumentFilter = None) -> None:
        tree_of(base_filter)
        self.base_filter = base_filter

    def visit_structured_query(self, structured_query: StructuredQuery) -> tuple[str, Any]:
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
        if isinstance(value, list | tuple) and comparator in (Comparator.EQ, Comparator.NE):
            either = {key: [form for item in value for form in _forms(item)]}
            return either if comparator == Comparator.EQ else {"$not": either}
        if isinstance(value, list | tuple) and comparator == Comparator.CONTAIN:
            each = (comparison.model_copy(update={"value": item}) for item in value)
            return {"$and": [self.visit_comparison(part) for part in each]}
        if comparator in (Comparator.IN, Comparator.NIN):
            values = value if isinstance(value, list | tuple) else [value]
            forms = [form for item in values for form in _forms(item)]
            return {key: {f"${comparator.value}": forms}}
        forms = _forms(value)
        match comparator:
            case Comparator.NE:
                return {key: {"$nin": forms}}
            case Comparator.LIKE:  # every part between the wildcards, in any case
                return {"$and": [{key: {"$isubstring": part}} for part in str(forms[0]).split("%")]}
            case Comparator.CONTAIN:  # an item of a list, or a part of a text
                return {"$or": [{key: {"$any": forms}}, {key: {"$substring": str(forms[0])}}]}
        return {"$or": [{key: {f"${comparator.value}": form}} for form in forms]}


def _forms(value: Any) -> list[Any]:
    """The ways that metadata may hold a value. A date arrives as a dict and may be text."""
    match value:
        case {"type": "date", "date": str(text)} | {"type": "datetime", "datetime": str(text)}:
            try:
                return [text, datetime.fromisoformat(text)]
            except ValueError:  # the parser lets through such as 2021-13-45
                return [text]
    return [value]

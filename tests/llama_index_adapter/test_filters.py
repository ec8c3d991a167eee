from datetime import date, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_index.core.vector_stores import (
    FilterCondition,
    FilterOperator,
    MetadataFilter,
    MetadataFilters,
)
from llama_index.core.vector_stores.utils import build_metadata_filter_fn

from hei_store import InputError
from hei_store.adapters.llama_index import HEIVectorStore
from tests.llama_index_adapter.parts import ids_of, near, node, only

WORDS, NUMBERS = ["", "a", "ab", "Ab", "b", "1", "it's"], [0, 1, 2, 1.0, 1.5, -3, 2**70]
VALUES = [*WORDS, *NUMBERS, None, True, False, [], ["a"], ["a", "b"], ["ab"], [1, 2], [1.5, "a"]]
KEYS = ["k", "a.b", "$id"]
ROWS = {"none": {}, "nested": {"a": {"b": "a"}}} | {
    str(row): {key: VALUES[(row + 7 * at) % len(VALUES)] for at, key in enumerate(KEYS)}
    for row in range(len(VALUES))
}
words, numbers = st.sampled_from(WORDS), st.sampled_from(NUMBERS)
lists = st.lists(words, max_size=3) | st.lists(st.integers(0, 2), max_size=3) | st.just([1.5])
OPERANDS = {
    **dict.fromkeys(["==", "!=", "is_empty"], words | numbers | lists | st.none()),
    **dict.fromkeys([">", ">=", "<", "<=", "contains"], words | numbers),
    **dict.fromkeys(["in", "nin", "any", "all"], lists),
    **dict.fromkeys(["text_match", "text_match_insensitive"], words),
}


def conditions(operator):
    keys = st.sampled_from(KEYS)
    return st.builds(MetadataFilter, key=keys, value=OPERANDS[operator], operator=st.just(operator))


def groups(parts):
    joins = st.sampled_from([*FilterCondition, None])
    return st.builds(MetadataFilters, filters=st.lists(parts, max_size=3), condition=joins)


def verdict(spec, key):
    """What LlamaIndex says of a row, or None if it raises. It cannot nest, so that is done here."""
    if isinstance(spec, MetadataFilter):
        spec = MetadataFilters(filters=[spec])
    if any(isinstance(part, MetadataFilters) for part in spec.filters):
        said = [verdict(part, key) for part in spec.filters]
        joined = {"or": any(said), "not": not any(said)}.get(spec.condition, all(said))
        return None if None in said else joined
    try:
        return build_metadata_filter_fn(ROWS.get, spec)(key)
    except TypeError:
        return None


@pytest.fixture(scope="module")
def rows():
    with HEIVectorStore() as store:
        store.add([node(key, **metadata) for key, metadata in ROWS.items()])
        yield store


def check(store, spec):
    found = set(store.query(near(k=100, filters=spec)).ids)
    assert found == set(ids_of(store.get_nodes(filters=spec)))
    for key in ROWS:
        assert verdict(spec, key) in (None, key in found), ROWS[key]


def test_every_operator_is_tested():
    assert set(OPERANDS) == {operator.value for operator in FilterOperator}


@pytest.mark.parametrize("operator", OPERANDS)
@settings(max_examples=40)
@given(data=st.data())
def test_each_operator_agrees_with_llama_index(rows, operator, data):
    check(rows, MetadataFilters(filters=[data.draw(conditions(operator))]))


@settings(max_examples=200)
@given(spec=groups(st.recursive(st.one_of(*map(conditions, OPERANDS)), groups, max_leaves=4)))
def test_nested_groups_agree_with_llama_index(rows, spec):
    check(rows, spec)


def test_a_row_that_llama_index_cannot_compare_fails_the_test(store):
    store.add([node("text", n="9"), node("number", n=9), node("list", n=[9])])
    assert ids_of(store.get_nodes(filters=only("n", 5, ">"))) == ["number"]
    assert ids_of(store.get_nodes(filters=only("n", "9", "text_match"))) == ["text"]


def test_ref_doc_id_is_the_source_unless_the_metadata_has_that_key(store):
    store.add([node("a", source="x"), node("b", source="y"), node("c", source="x", ref_doc_id="y")])
    assert ids_of(store.get_nodes(filters=only("ref_doc_id", "x"))) == ["a"]
    assert ids_of(store.get_nodes(filters=only("ref_doc_id", ["x"], "nin"))) == ["b", "c"]


def test_iso_text_bounds_dates(store):
    moments = {"old": date(2019, 5, 1), "new": datetime(2021, 1, 1, 9), "text": "2022-01-01"}
    store.add([node(key, on=moment) for key, moment in moments.items()])
    assert ids_of(store.get_nodes(filters=only("on", "2020-01-01", ">="))) == ["new", "text"]


def test_the_collections_own_syntax_works_and_joins_with_and(store):
    store.add([node("a", n=1, ok=True), node("b", n=2, ok=True), node("c", n=2, ok=False)])
    assert ids_of(store.get_nodes(filters={"ok": True})) == ["a", "b"]
    assert store.query(near(filters=only("n", 2)), filter={"ok": True}).ids == ["b"]


@pytest.mark.parametrize(
    ("value", "operator"), [("tenant12", "in"), ("a", "all"), (None, ">"), (1, "text_match")]
)
def test_an_operand_of_the_wrong_kind_is_refused(store, value, operator):
    with pytest.raises(InputError, match="needs"):
        store.query(near(filters=only("k", value, operator)))

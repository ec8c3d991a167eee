import operator
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hei_store import Collection, InputError
from hei_store.storage import rows
from tests.retrieval.small import holding, rows_of


def matching(values, condition):
    """The positions of the `values` that meet a condition."""
    with holding(metadatas=[{"key": value} for value in values]) as docs:
        return rows_of(docs.records({"key": condition}))


def test_two_keys_mean_and_and_two_bounds_make_a_range():
    docs = holding(metadatas=[{"a": n % 2, "b": n} for n in range(8)])
    assert rows_of(docs.search([1, 0], filter={"a": 1, "b": {"$gt": 1, "$lte": 5}})) == [3, 5]


def test_an_empty_dict_is_no_filter_and_an_empty_in_matches_nothing():
    docs = holding(metadatas=[{"a": 1}, {}])
    assert rows_of(docs.search([1, 0], filter={})) == [0, 1]
    assert docs.search([1, 0], filter={"a": {"$in": []}}) == []
    assert docs.count({"a": {"$nin": []}}) == 2


def test_a_range_matches_only_values_of_its_own_kind():
    values = [4, 4.5, 5, "5", "apple", None, [9], date(2020, 1, 1), 10**30, float("nan")]
    assert matching(values, {"$gte": 4.5}) == [1, 2, 8]
    assert matching(values, {"$lt": "b"}) == [3, 4]
    assert matching(values, {"$gt": date(2000, 1, 1)}) == [7]
    assert matching(values, "5") == [3]


def test_large_integers_are_not_rounded():
    assert matching([2**63, 2**63 + 1], {"$gt": 2**63}) == [1]


def test_dates_and_datetimes_compare_as_instants():
    east = timezone(timedelta(hours=9))
    values = [date(2024, 3, 1), datetime(2024, 3, 1, 12), datetime(2024, 3, 1, 8, tzinfo=east)]
    assert matching(values, {"$lt": date(2024, 3, 1)}) == [2]
    assert matching(values, datetime(2024, 3, 1, tzinfo=UTC)) == [0]
    assert matching(values, {"$gt": np.datetime64("2024-03-01T06")}) == [1]


def test_numpy_scalars_match_the_numbers_that_they_print_as():
    assert matching([np.float32(0.1), 0.1, np.int64(3)], 0.1) == [0, 1]
    assert matching([3, np.int16(3), 4], {"$in": np.array([3])}) == [0, 1]


def test_substrings_are_plain_text_with_or_without_case():
    values = ["Große 100%", "grosse_1", "GROSSE", 100]
    assert matching(values, {"$isubstring": "GROSSE"}) == [0, 1, 2]
    assert matching(values, {"$substring": "rosse"}) == [1]
    assert matching(values, {"$substring": "%"}) == [0]


def test_keys_may_be_nested_or_hold_any_character():
    odd = "a\"]' -- $[0]"
    docs = holding(metadatas=[{"a": {"b": 1}}, {"a.b": 1}, {"a": 1}, {odd: 1}, {"$price": 1}])
    assert rows_of(docs.records({"a.b": 1})) == [0, 1]
    assert rows_of(docs.records({"a": {"b": 1}})) == [0]
    assert rows_of(docs.records({odd: 1})) == [3]
    assert rows_of(docs.records({("$price",): 1})) == [4]


def test_ids_and_sources_can_be_filtered():
    docs = holding(sources=["a/x", "a/y", "b/x", None])
    assert rows_of(docs.records({"$source": "a/y"})) == [1]
    assert rows_of(docs.records({"$source": {"$substring": "/x"}})) == [0, 2]
    assert rows_of(docs.records({"$source": {"$exists": False}})) == [3]
    assert rows_of(docs.records({"$id": {"$nin": ["0", "9", 1, "\ud800"]}})) == [1, 2, 3]


def test_a_function_sees_only_the_records_that_other_conditions_leave():
    docs = holding(metadatas=[{"n": 1}, {}, {"n": 2}])
    guarded = {"$and": [lambda record: record.metadata["n"] > 1, {"n": {"$exists": True}}]}
    assert rows_of(docs.search([1, 0], filter=guarded)) == [2]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"a": {"$like": "x"}}, r"Unknown filter operator '\$like'"),
        ({"a": {"$gt": 1, "lt": 2}}, "Unknown filter operator 'lt'"),
        ({"$nor": []}, r"Unknown filter operator '\$nor'"),
        ({"$or": {"a": 1}}, "needs a list of filters"),
        ({"a": {"$in": "abc"}}, "needs a list"),
        ({"a": {"$in": np.array(1)}}, "needs a list"),
        ({"a": {"$gt": None}}, "needs a number, text or a date"),
        ({"a": {"$gt": float("nan")}}, "needs a number, text or a date"),
        ({"a": {"$exists": "yes"}}, "needs True or False"),
        ({"a": {"$substring": 1}}, "needs text"),
        ({"a": object()}, "cannot compare"),
        ({1: 1}, "must be a string"),
        ({("a", 1): 1}, "must be a string"),
        ("a = 1", "must be a dict"),
    ],
)
def test_a_malformed_filter_is_refused_even_by_an_empty_store(spec, message):
    with pytest.raises(InputError, match=message):
        Collection().search([1, 0], filter=spec)


def test_a_filter_that_contains_itself_is_refused():
    spec = {}
    spec["$not"] = spec
    with pytest.raises(InputError, match="nests deeper"):
        Collection().count(spec)


def test_ranges_stay_right_as_distinct_values_arrive():
    rng, docs, stamps = np.random.default_rng(0), Collection(), {}
    for size in (600, 3, 200, 100, 1):
        batch = {str(key): rng.random() for key in rng.integers(900, size=size)}
        docs.upsert(
            list(batch), np.ones((len(batch), 2)), metadatas=[{"t": t} for t in batch.values()]
        )
        stamps |= batch
        for bound in (0.5, *list(batch.values())[:3]):
            for name, holds in RANGES.items():
                expected = sum(holds(stamp, bound) for stamp in stamps.values())
                assert docs.count({"t": {name: bound}}) == expected


@pytest.mark.parametrize("own_write", [True, False])
def test_a_search_after_a_write_reads_only_the_new_rows(path, monkeypatch, own_write):
    docs = holding(texts=["a word"] * 3000, metadatas=[{"n": n} for n in range(3000)], path=path)
    writer = docs if own_write else Collection(path)
    options = {"text": "word", "filter": {"n": {"$lt": 2}}, "group_by": "$source"}
    docs.search([1, 0], **options)
    read, page = set(), rows.page

    def counting(*arguments):
        found = page(*arguments)
        read.update(found.numbers.tolist())
        return found

    monkeypatch.setattr(rows, "page", counting)
    writer.upsert(["3000", "0"], [[1, 0]] * 2, ["word"] * 2, [{"n": 1}, {"n": 7}])
    assert sorted(rows_of(docs.search([1, 0], **options))) == [1, 3000]
    assert len(read) == 2
    writer.close()
    docs.close()


# A second statement of the rules, which shares no code with the first.

ABSENT = object()
RANGES = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def meets(value, name, operand):
    if name == "$exists":
        return (value is not ABSENT) == operand
    value = None if value is ABSENT else value
    items = value if isinstance(value, list) else [] if value is None else [value]
    if name in RANGES:
        kinds = (int, float) if isinstance(operand, int | float) else type(operand)
        return isinstance(value, kinds) and RANGES[name](value, operand)
    return {
        "$eq": lambda: value == operand,
        "$ne": lambda: value != operand,
        "$in": lambda: value in operand,
        "$nin": lambda: value not in operand,
        "$contains": lambda: operand in items,
        "$any": lambda: any(item in items for item in operand),
        "$all": lambda: all(item in items for item in operand),
        "$substring": lambda: isinstance(value, str) and operand in value,
        "$isubstring": lambda: isinstance(value, str) and operand.lower() in value.lower(),
    }[name]()


def passes(metadata, spec):
    def entry(key, wanted):
        if key == "$not":
            return not passes(metadata, wanted)
        if key in ("$and", "$or"):
            return (all if key == "$and" else any)(passes(metadata, child) for child in wanted)
        value = metadata
        for part in key.split("."):
            value = value.get(part, ABSENT) if isinstance(value, dict) else ABSENT
        tests = wanted if isinstance(wanted, dict) else {"$eq": wanted}
        if isinstance(wanted, list):
            tests = {"$in": [wanted, *wanted]}
        return all(meets(value, name, operand) for name, operand in tests.items())

    return all(entry(key, wanted) for key, wanted in spec.items())


ORDERED = [-1, 0, 1, 2, 2.0, 2.5, True, "", "2", "ab", "Abc", date(2020, 1, 1), date(2021, 6, 1)]
SCALARS = [*ORDERED, None]
scalars = st.sampled_from(SCALARS)
values = scalars | st.lists(scalars, max_size=2)
tests = st.one_of(
    st.tuples(st.sampled_from(["$eq", "$ne", "$contains"]), values),
    st.tuples(st.sampled_from(["$in", "$nin", "$any", "$all"]), st.lists(values, max_size=3)),
    st.tuples(st.sampled_from([*RANGES]), st.sampled_from(ORDERED)),
    st.tuples(st.sampled_from(["$substring", "$isubstring"]), st.sampled_from(["", "ab", "B"])),
    st.tuples(st.just("$exists"), st.booleans()),
)
conditions = values | st.lists(tests, min_size=1, max_size=2).map(dict)
specs = st.recursive(
    st.dictionaries(st.sampled_from(["a", "b", "c.d", "c", "e"]), conditions, max_size=2),
    lambda inner: (
        st.dictionaries(st.sampled_from(["$and", "$or"]), st.lists(inner, max_size=3), min_size=1)
        | st.fixed_dictionaries({"$not": inner})
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def mixed():
    """Records with missing keys and list values, of which some were deleted or replaced."""
    rng = np.random.default_rng(0)

    def value():
        drawn = [SCALARS[i] for i in rng.integers(len(SCALARS), size=3)]
        if rng.random() < 0.05:
            return [drawn[:1], drawn[1]]
        return drawn[: rng.integers(4)] if rng.random() < 0.3 else drawn[0]

    def metadata():
        full = {"a": value(), "b": value(), "c": {"d": value()} if rng.random() < 0.7 else value()}
        return {key: item for key, item in full.items() if rng.random() < 0.8}

    live = {n: metadata() for n in range(300)}
    with holding(metadatas=list(live.values())) as docs:
        docs.count({"a": 1, "c.d": {"$gt": 1}})  # two keys catch up; the others load afresh
        changed = {n: metadata() for n in range(250, 330)}
        docs.upsert(map(str, changed), np.ones((80, 2)), metadatas=changed.values())
        docs.delete(map(str, range(0, 330, 9)))
        yield docs, {n: fields for n, fields in (live | changed).items() if n % 9}


@settings(max_examples=400)
@given(specs)
def test_random_filter_trees_agree_with_plain_python(mixed, spec):
    docs, live = mixed
    expected = [n for n, metadata in live.items() if passes(metadata, spec)]
    assert sorted(rows_of(docs.search([1, 0], k=400, filter=spec))) == sorted(expected)


def test_a_plain_nan_matches_the_gaps():
    assert matching([1, None, float("nan")], float("nan")) == matching(
        [1, None, float("nan")], None
    )
    assert len(matching([1, None, float("nan")], float("nan"))) == 2


def test_all_of_a_list_with_nan_matches_nothing():
    assert matching([[1], [2], None], {"$all": [1, float("nan")]}) == []
    assert matching([[1], [2], None], {"$all": [float("nan")]}) == []


def test_an_async_filter_is_refused_and_lets_nothing_through():
    async def nobody(record):
        return False

    with pytest.raises(InputError, match="cannot be async"):
        holding(metadatas=[{}]).search([1, 0], filter=nobody)


@pytest.mark.parametrize("spec", [{"$and": []}, {"$and": [{}]}, {"tags": {"$all": []}}])
def test_a_filter_with_no_condition_in_it_deletes_nothing(spec):
    docs = holding(metadatas=[{"tags": ["a"]}, {}])
    with pytest.raises(InputError, match="use clear"):
        docs.delete(filter=spec)
    assert docs.count(spec) == 2

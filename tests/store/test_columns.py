"""Filter columns are stored with the segments, and stay right through every kind of change."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import StrEnum
from unittest.mock import patch

import numpy as np
import pytest

from hei_store import Collection, Record
from hei_store.index import upkeep
from hei_store.index.filtering import columns
from hei_store.model.filters import COMPARISONS, MISSING, canonical, scale_of, value_at
from hei_store.storage import blobs, rows
from tests.store.stress import SMALL, fill, ids_of, vectors_for

EAST = timezone(timedelta(hours=9))
ORDERED = [
    *(0, -0.0, 1, True, Decimal(1), 2.5, -7, 1e300, float("-inf"), np.float32(0.1), 0.1),
    *(2**53, 2**53 + 1, -(2**63), 10**400, Decimal("0.1"), Decimal("1.00000000000000000001")),
    *("", "1", "a", "ab", "B", "é", "\ud800", timedelta(1), timedelta(hours=-1)),
    *(date(1, 1, 1), date(2024, 3, 1), datetime(2024, 3, 1, 9, tzinfo=EAST), datetime.max),
]
SCALARS = [*ORDERED, None, time(3), time(3, tzinfo=UTC), time(12, tzinfo=EAST)]
KEYS = "plain", "mixed", "tags", "outer.inner", "nested", "absent"


def random_metadata(rng):
    metadata = {
        "plain": rng.choice("xyz"),
        "mixed": rng.choice([*SCALARS, float("nan")]),
        "tags": rng.sample(SCALARS, rng.randrange(3)),
        rng.choice(["outer.inner", "other"]): rng.choice(SCALARS),
        "outer": {"inner": rng.choice(SCALARS)},
        "nested": rng.choice([[["a"], 1], {"a": 1.0}, 1]),
    }
    return {key: value for key, value in metadata.items() if rng.random() < 0.8}


def random_test(rng):
    """An operator, its operand, and the same test of a canonical value in plain Python."""
    some = rng.sample([*SCALARS, "x", [], ["a"], {"a": True}, [Decimal(1)]], rng.choice([1, 9]))
    wanted, bound = list(map(canonical, some)), rng.choice(ORDERED)
    name = rng.choice([*COMPARISONS])

    def items(value):
        return value if isinstance(value, tuple) else () if value is None else (value,)

    def in_range(value):
        limit = canonical(bound)
        return scale_of(value) is scale_of(limit) and COMPARISONS[name](value, limit)

    return rng.choice(
        [
            ("$in", some, lambda v: (None if v is MISSING or v != v else v) in wanted),
            ("$any", some, lambda v: any(item in wanted for item in items(v))),
            (f"${name}", bound, in_range),
            ("$isubstring", "b", lambda v: isinstance(v, str) and "b" in v.lower()),
            ("$exists", True, lambda v: v is not MISSING),
        ]
    )


@pytest.mark.parametrize("most_fields", [3, 64])
@pytest.mark.parametrize("seed", range(3))
def test_filters_agree_with_python_through_every_change(
    path, lowered, monkeypatch, seed, most_fields
):
    monkeypatch.setattr(columns, "MOST_FIELDS", most_fields)
    monkeypatch.setattr(blobs, "_SMALL_PIECE", 64)
    rng, model = random.Random(seed), {}
    with Collection(path, config=SMALL) as docs, Collection(path) as follower:
        for step in range(40):
            ids = [str(n) for n in rng.sample(range(600), rng.choice([1, 9, 30]) if step else 300)]
            action = (
                rng.choice(["write", "write", "update", "update", "delete"]) if step else "write"
            )
            if action == "update":
                ids = rng.sample(sorted(model), len(ids))
            changed = {key: random_metadata(rng) for key in ids}
            if action == "write":
                docs.upsert(ids, vectors_for(len(ids), step), metadatas=changed.values())
            elif action == "update":
                docs.update_metadata(ids, changed.values(), merge=False)
            else:
                docs.delete(ids)
            model = {
                k: v for k, v in (model | changed).items() if action != "delete" or k not in ids
            }
            with Collection(path) as fresh:
                for key in KEYS:
                    name, operand, holds = random_test(rng)
                    values = (canonical(value_at(m, tuple(key.split(".")))) for m in model.values())
                    expected = {k for k, value in zip(model, values, strict=True) if holds(value)}
                    for handle in (fresh, follower):
                        assert set(ids_of(handle.records({key: {name: operand}}))) == expected
        assert docs.check().problems == ()


@contextmanager
def rows_read():
    """The numbers of the rows that are read a page at a time."""
    read, as_page = [], rows._as_page

    def noting(headings, found):
        read.extend(row[0] for row in found)
        return as_page(headings, found)

    with patch.object(rows, "_as_page", noting):
        yield read


def test_a_keys_first_use_reads_no_sealed_record_and_no_vector(path, lowered):
    with Collection(path, config=SMALL) as docs:
        for start, count in ((0, 400), (400, 30)):
            docs.put(
                Record(str(n), vector, None, {"n": n, "in": {"tags": [n % 3]}}, f"s{n // 10}")
                for n, vector in enumerate(vectors_for(count), start)
            )
    with Collection(path) as docs, rows_read() as read, patch.object(blobs, "load", None):
        assert docs.count({"n": {"$gte": 395}}) == 35
        assert docs.count({"in.tags": {"$contains": 1}}) == 143
        assert docs.count({"$source": ["s0", "s41"]}) == 20
        assert docs.count({"misspelt": {"$exists": True}}) == 0
    assert read == []


def test_one_value_among_many_reads_little_of_its_column(path):
    with Collection(path) as docs:
        docs.upsert(
            map(str, range(60_000)), np.ones((60_000, 1)), None, [{"n": n} for n in range(60_000)]
        )
    with (
        Collection(path) as docs,
        patch.object(blobs, "_checksum", wraps=blobs._checksum) as pieces,
    ):
        assert ids_of(docs.records({"n": 777})) == ["777"]
    assert sum(len(call.args[-1]) for call in pieces.call_args_list) < 16 * 60_000 / 3


def test_updating_metadata_leaves_vectors_postings_and_order_alone(indexed, path):
    with Collection(path) as docs:
        before, snapshot, order = docs.info(), docs.snapshot(), ids_of(docs.records())
        with patch.object(blobs, "pieces", wraps=blobs.pieces) as written:
            for turn in range(1, 9):
                docs.update_metadata(order[::9], [{"turn": turn}] * len(order[::9]))
                assert ids_of(docs.records({"turn": turn})) == order[::9]
        assert {call.args[0].table for call in written.call_args_list} == {"columns"}
        after = docs.info()
        assert (after.unsealed, after.deleted) == (before.unsealed, 0)
        assert after.version > before.version
        assert docs.snapshot().segments[0] is snapshot.segments[0]
        assert ids_of(docs.records()) == order
    with Collection(path) as docs, rows_read() as read:
        assert docs.count({"turn": 8}) == len(order[::9])
    assert len(read) < upkeep.TAIL


def test_a_key_of_its_own_for_every_record_makes_no_more_columns(docs, lowered):
    for start in range(0, 300, 30):
        numbers = range(start, start + 30)
        docs.upsert(
            map(str, numbers), vectors_for(30), None, [{"n": n, f"k{n}": 1} for n in numbers]
        )
    assert [ids_of(docs.records({f"k{n}": 1})) for n in (0, 299, 300)] == [["0"], ["299"], []]
    for segment in docs._backend._searchers.latest.version.segments:
        assert len(docs.at_one_commit(segment.whole_columns).by_name) <= columns.MOST_FIELDS + 3


def test_an_older_transaction_still_finds_text_that_a_newer_one_saw_deleted(path, lowered):
    with Collection(path) as docs, ThreadPoolExecutor(1) as other:
        docs.upsert(map(str, range(20)), vectors_for(20), None, [{"t": f"v{n}"} for n in range(20)])
        wanted = {"t": {"$substring": "v7"}}

        def overtake(record):
            other.submit(lambda: (docs.delete(["7"]), docs.count(wanted))).result()
            return False

        docs.count({"t": "v1"})
        assert docs.count({"$or": [overtake, wanted]}) == 1
        assert docs.count(wanted) == 0


def test_an_owners_sources_are_counted_through_replacing_and_deleting(docs):
    rng = random.Random(0)
    for step in range(60):
        batch = [
            Record(
                str(n), [1.0], source=rng.choice(["a", "b", None]), owner=rng.choice(["x", None])
            )
            for n in rng.sample(range(12), 3)
        ]
        docs.put(batch, replacing=["a"] * (step % 5 == 0), owner=rng.choice(["x", None]))
        docs.delete([str(rng.randrange(12))])
        owned = [record.source for record in docs.records() if record.owner == "x"]
        assert docs.sources("x") == {name: owned.count(name) for name in owned if name}
    docs.clear()
    assert docs.sources("x") == {}


@pytest.mark.parametrize("key", [np.str_("n"), StrEnum("Key", ["n"]).n])
def test_a_key_of_a_subclass_of_str_finds_the_stored_column(docs, key):
    fill(docs, 300)
    assert docs.count({(key,): 5}) == docs.count({"n": 5}) == 1
    assert docs.delete(filter={(key,): {"$ne": 5}}) == 299


def test_a_range_that_most_rows_pass_is_right_whether_or_not_all_have_the_key():
    docs = Collection()
    values = [{"all": n, "most": n or "none", "list": [1, 2] * (n % 2)} for n in range(300)]
    docs.upsert(map(str, range(300)), np.ones((300, 2)), metadatas=values)
    docs.delete(["7"])
    for key, least in ("all", 0), ("most", 1):
        found = docs.records({key: {"$gte": 0, "$lt": 290}})
        assert ids_of(found) == [str(n) for n in range(least, 290) if n != 7]
        assert docs.count({key: {"$gt": 19}}) == 280
    assert docs.count({"list": {"$contains": 1}}) == 149

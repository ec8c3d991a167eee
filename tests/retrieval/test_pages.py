import json
from collections import Counter
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pytest

from hei_store import Collection, InputError
from tests.retrieval.small import holding, rows_of
from tests.retrieval.test_options import by_length, each_mode, every_combination


def pages(search, k, count):
    return [hit for start in range(0, k * count, k) for hit in search(k=k, offset=start)]


@each_mode
def test_pages_give_every_hit_once_whatever_the_options(mode):
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{w}" for w in rng.integers(6, size=n % 9 + 1)) for n in range(130)]
    shelves = [{"shelf": n % 70} for n in range(130)]
    docs = holding(texts=texts, metadatas=shelves, vectors=rng.standard_normal((130, 8)))
    asked = {"vector": rng.standard_normal(8), "text": "w1 w2"} | mode
    for options in every_combination(mmr=0.5, group_by="shelf", rerank=by_length, fetch_k=9):
        hits = pages(lambda **page: docs.search(**asked, **options, **page), 7, 20)  # noqa: B023
        whole = docs.search(k=1000, **asked, **options)
        name = (lambda hit: hit.metadata["shelf"]) if "group_by" in options else lambda hit: hit.id
        assert sorted(map(name, hits)) == sorted(map(name, whole))
        assert hits[:7] == docs.search(k=7, **asked, **options)
        if not options.keys() & {"mmr", "rerank"}:
            assert all(a.score >= b.score - 1e-12 for a, b in pairwise(hits))
            assert mode["mode"] == "hybrid" or hits == whole


def test_a_row_that_an_approximate_first_page_missed_comes_on_a_later_one(library):
    docs, late = library.docs, 0
    for query in library.queries[:60]:
        hits = pages(lambda **page: docs.search(query, recall=0.5, **page), 5, 8)  # noqa: B023
        assert len({hit.id for hit in hits}) == 40
        assert {hit.id for hit in docs.search(query, 40, recall=0.5)[:5]} <= {h.id for h in hits}
        late += max(hit.score for hit in hits[5:]) > hits[4].score
    assert late


def test_hybrid_pages_may_differ_in_size(library):
    def search(**page):
        return library.docs.search(library.queries[0], text="w5 w40", **page)

    assert pages(search, 10, 12) == pages(search, 40, 3)


@each_mode
def test_a_page_past_the_end_is_empty(mode):
    docs = holding(texts=["word"] * 3)
    assert rows_of(docs.search([1, 0], 2, text="word", offset=2, **mode)) == [2]
    assert docs.search([1, 0], 2, text="word", offset=10**30, **mode) == []


def test_a_later_page_has_its_windows_and_its_threshold():
    docs = holding(texts=list("abcdef"), sources=["s"] * 6)
    for extra in {}, {"rerank": lambda _, passages: [-ord(p) for p in passages]}:
        hits = docs.search([1, 0], 2, text="", mode="dense", offset=2, window=1, **extra)
        assert [hit.passage for hit in hits] == ["b\nc\nd", "c\nd\ne"]
    assert rows_of(docs.search([1, 0], 2, offset=2, min_score=0.7)) == [2]


def test_a_rerankers_threshold_ends_the_hits_and_leaves_no_gap():
    docs = holding(texts=["yes" if n < 22 or n in (30, 50) else "no" for n in range(60)])
    options = {"rerank": lambda _, passages: [p == "yes" for p in passages], "min_score": 0.5}
    each = [
        docs.search([1, 0], 5, text="", mode="dense", offset=5 * n, **options) for n in range(12)
    ]
    assert list(map(len, each)) == [5, 5, 5, 5, 3, *[0] * 7]


def test_records_come_in_pages():
    docs = holding(metadatas=[{"odd": n % 2} for n in range(9)])
    docs.delete(["1"])
    assert rows_of(docs.records(offset=2, limit=3)) == [3, 4, 5]
    assert rows_of(docs.records(offset=6)) == [7, 8]
    assert rows_of(docs.records({"odd": 1}, offset=1, limit=10**30)) == [5, 7]
    assert rows_of(docs.records(limit=0)) == rows_of(docs.records(offset=10**30, limit=1)) == []
    with pytest.raises(InputError, match="offset must"):
        docs.records(offset=-1)


@pytest.mark.parametrize("kind", [tuple, list])
@pytest.mark.parametrize("mode", ["dense", "keyword", "hybrid", "maxsim"])
def test_a_group_can_be_several_keys(mode, kind):
    pairs = [("a", "x")] * 40 + [("b", "x"), ("a", "y"), ("b", "x"), (None, "x"), (None, "x")]
    docs = holding(
        texts=["word"] * 45,
        metadatas=[{"tenant": tenant, "file": file} for tenant, file in pairs],
        sources=[file for _, file in pairs],
    )
    for keys in ("tenant", "file"), ("$source", "tenant"):
        hits = docs.search([1, 0], text="word", mode=mode, group_by=kind(keys))
        assert rows_of(hits) == [0, 40, 41, 43, 44]


def test_facets_agree_with_counting_through_writes_and_reopening(path):
    rng, docs, stored = np.random.default_rng(0), Collection(path), {}
    choices = ["red", "blue", "7", 7, 2.5, 2**70, date(2024, 5, 1), None, float("nan")]

    def made():
        items = [choices[i] for i in rng.integers(len(choices), size=rng.integers(4))]
        tag = {"tag": items if len(items) != 1 else items[0]} if rng.random() < 0.9 else {}
        return tag | {"odd": int(rng.integers(2))}

    def check():
        for spec in None, {"odd": 1}:
            tags = [m.get("tag") for m in stored.values() if not spec or m["odd"]]
            each = ({*tag} if isinstance(tag, list) else {tag} for tag in tags)
            counts = Counter(t for own in each for t in own if t is not None and t == t)
            found = docs.facets("tag", spec)
            assert found == counts
            assert list(found.values()) == sorted(found.values(), reverse=True)

    for size in 20, 700, 3, 40:
        batch = {str(key): made() for key in rng.integers(900, size=size)}
        docs.upsert(list(batch), rng.random((len(batch), 2)), metadatas=batch.values())
        stored |= batch
        check()
        changed = {key: made() for key in list(stored)[::7]}
        docs.update_metadata(list(changed), changed.values(), merge=False)
        docs.delete(gone := list(stored)[::11])
        stored = {key: values for key, values in (stored | changed).items() if key not in gone}
        check()
    docs.close()
    with Collection(path) as docs:
        check()


def test_facets_of_sources_nested_keys_and_nothing():
    authors = [{"by": {"name": name}, "ok": name == "b"} for name in "bab"]
    docs = holding(metadatas=authors, sources=["z", "y", None])
    assert list(docs.facets("by.name").items()) == [("b", 2), ("a", 1)]
    assert list(docs.facets("$source").items()) == [("y", 1), ("z", 1)]
    assert json.dumps(docs.facets("ok")) == '{"true": 2, "false": 1}'
    assert docs.facets("unknown") == docs.facets("ok", {"ok": 3}) == Collection().facets("a") == {}
    with pytest.raises(InputError, match="'by', as some are dicts"):
        docs.facets("by")
    with pytest.raises(InputError, match=r"Cannot count the values of '\$sauce'"):
        docs.facets("$sauce")


def test_a_hit_becomes_strict_json():
    values = {
        "when": [date(2024, 5, 1), datetime(2024, 5, 1, 9), np.datetime64("2024-05-01")],
        "numbers": (np.float32(0.1), np.int64(3), np.True_, Decimal("19.99"), float("nan")),
        "long": [timedelta(hours=1), 16**5000],
    }
    docs = holding(texts=["a", "b"], metadatas=[values, None], sources=["s", "s"])
    first = {"id": "0", "text": "a", "source": "s", "position": 0}
    first["metadata"] = {
        "when": ["2024-05-01", "2024-05-01T09:00:00", "2024-05-01"],
        "numbers": [0.1, 3, True, "19.99", "NaN"],
        "long": ["1:00:00", "0x1" + "0" * 5000],
    }
    assert docs.search([1, 0], 1)[0].to_dict() == first | {"score": 1.0}
    windowed = docs.search([1, 0], 1, window=1)[0].to_dict()
    assert json.loads(json.dumps(windowed, allow_nan=False)) == windowed
    assert [record["text"] for record in windowed["window"]] == ["a", "b"]

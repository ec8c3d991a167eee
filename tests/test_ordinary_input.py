"""What loaders, pandas and PDF extractors produce is stored, and found again."""

from collections import OrderedDict, deque, namedtuple
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from pathlib import Path, PurePosixPath
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.structured_query import Comparison
from llama_index.core import MockEmbedding
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores import MetadataFilter
from pydantic import HttpUrl

from hei_store import Collection, HEIVectorStore, InputError, Record
from hei_store.adapters.langchain import HEITranslator
from hei_store.adapters.llama_index import HEIVectorStoreIndex
from hei_store.adapters.llama_index.filters import tree_of
from hei_store.transfer import export_file, import_file

NOON = datetime(2024, 5, 1, 12)
STORED_AS = [
    (Path("a/b.pdf"), str(Path("a/b.pdf"))),
    (PurePosixPath("c"), "c"),
    (UUID(int=10), "00000000-0000-0000-0000-00000000000a"),
    (HttpUrl("https://example.com/a"), "https://example.com/a"),
    (Decimal("0.10"), Decimal("0.10")),
    (Enum("Size", {"SMALL": (1, 2)}).SMALL, (1, 2)),
    (Enum("Colour", {"RED": "r"}, type=str).RED, "r"),
    (StrEnum("Step", ["DONE"]).DONE, "done"),
    (IntEnum("Level", ["LOW"]).LOW, 1),
    (type("Title", (str,), {})("On pumps"), "On pumps"),
    (type("Width", (float,), {})(2.5), 2.5),
    (namedtuple("Point", "x y")(3, 4), (3, 4)),
    (OrderedDict(a={Path("x")}), {"a": ["x"]}),
    ({"b", "c", "a"}, ["a", "b", "c"]),
    (frozenset({1, "z"}), ["z", 1]),
    (deque([5]), [5]),
    (range(2), [0, 1]),
    (np.array(["p", "q"], object), ["p", "q"]),
    (np.array([[0.1, 7]], np.float32), [[0.1, 7.0]]),
    (np.array([NOON, None], "datetime64[ns]"), [NOON, None]),
    (pd.Series([8, None], [5, 3], "Int64"), [8, None]),
    (pd.Timestamp(NOON), NOON),
    (pd.Timestamp("2024-05-01 12:00:00.000001999Z"), NOON.replace(microsecond=1, tzinfo=UTC)),
    (timedelta(-1, 5), timedelta(-1, 5)),
    (pd.Timedelta("-90min"), timedelta(minutes=-90)),
    (np.timedelta64(3000, "ns"), timedelta(microseconds=3)),
    (pd.Period("2024Q2"), "2024Q2"),
    (pd.Interval(0, 5), "(0, 5]"),
    (pd.NA, None),
    (pd.NaT, None),
    ("half \ud835", "half \ud835"),
]
GIVEN = {f"k{n}": given for n, (given, _) in enumerate(STORED_AS)}
EXPECTED = {f"k{n}": expected for n, (_, expected) in enumerate(STORED_AS)}
OTHER = dict.fromkeys(GIVEN, "other")


def holding(*values):
    docs = Collection()
    ids = map(str, range(len(values)))
    docs.upsert(ids, np.ones((len(values), 1)), metadatas=[{"key": value} for value in values])
    return docs


def matching(docs, filter):
    return [int(record.id) for record in docs.records(filter)]


def check_stored(docs):
    assert repr(docs.get(["0"])[0].metadata) == repr(EXPECTED)
    for key in GIVEN:
        assert matching(docs, {key: GIVEN[key]}) == matching(docs, {key: EXPECTED[key]}) == [0]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_metadata_is_stored_filtered_exported_and_imported(path, suffix):
    with Collection() as docs:
        docs.upsert(["0", "1"], np.eye(2), metadatas=[GIVEN, OTHER])
        check_stored(docs)
        export_file(docs, path.with_suffix(suffix))
    import_file(path.with_suffix(suffix), path)
    with Collection(path) as docs:
        check_stored(docs)


def test_langchain_takes_the_same_metadata():
    store = HEIVectorStore(DeterministicFakeEmbedding(size=4))
    store.add_documents(
        [Document("a", id="0", metadata=GIVEN), Document("b", id="1", metadata=OTHER)]
    )
    check_stored(store.collection)


def test_llama_index_takes_the_same_metadata():
    nodes = [
        TextNode(id_="0", text="a", metadata=GIVEN),
        TextNode(id_="1", text="b", metadata=OTHER),
    ]
    index = HEIVectorStoreIndex(nodes, embed_model=MockEmbedding(embed_dim=4))
    check_stored(index.vector_store.client)


def test_decimals_and_durations_are_ordered():
    long = Decimal("19.990000000000000000001")
    docs = holding(Decimal("19.99"), long, 20, Decimal(10**23), Decimal("NaN"), timedelta(hours=1))
    assert matching(docs, {"key": 19.99}) == [0]
    assert matching(docs, {"key": 10**23}) == [3]
    assert matching(docs, {"key": {"$gt": Decimal("19.99"), "$lte": Decimal(20)}}) == [1, 2]
    assert matching(docs, {"key": {"$lt": pd.Timedelta("2h")}}) == [5]


def test_every_kind_of_empty_cell_counts_as_none():
    columns = {"text": ["a", None], "number": [1.5, None], "day": pd.to_datetime([NOON, None])}
    for frame in (pd.DataFrame(columns), pd.DataFrame(columns).convert_dtypes()):
        with Collection() as docs:
            docs.upsert(["0", "1"], np.eye(2), metadatas=frame.to_dict("records"))
            for key in columns:
                assert matching(docs, {key: None}) == [1]
                assert matching(docs, {key: {"$ne": None}}) == [0]
                assert matching(docs, {key: {"$in": frame[key].dropna()}}) == [0]


@pytest.mark.parametrize("convert", [pd.DataFrame.copy, pd.DataFrame.convert_dtypes])
def test_columns_pair_up_by_position_and_may_have_gaps(convert):
    rows = [("a", [1, 0], "text", {"n": 1}, None), ("b", np.array([0, 1.0]), None, np.nan, "s")]
    frame = convert(pd.DataFrame(rows, [1, 0], ["id", "vector", "text", "metadata", "source"]))
    expected = [Record("a", None, "text", {"n": 1}), Record("b", None, None, {}, "s", 0)]
    with Collection() as docs, Collection() as twin:
        docs.upsert(*(frame[name] for name in frame))
        twin.put(Record(*row) for row in frame.itertuples(index=False))
        assert docs.get(frame["id"]) == twin.get(frame["id"]) == expected
        assert [hits[0].id for hits in docs.search_many(frame["vector"], 1)] == ["a", "b"]
        with pytest.raises(InputError, match="not a whole table"):
            docs.delete(frame[["id"]])
        with pytest.raises(InputError, match="Row 1 has 0 dimensions"):
            docs.upsert(frame["id"], pd.Series([[1, 0], None], [1, 0]))


def test_surrogates_in_a_text_are_mended():
    with Collection() as docs:
        docs.upsert(["a"], [[1]], ["Let \ud835\udc65 be \ud835 small"])
        (hit,) = docs.search(text="\udc65 small")
    assert hit.text == "Let \U0001d465 be \ufffd small"


def test_a_list_in_a_filter_matches_itself_or_any_of_its_items():
    docs = holding("red", "blue", "green", ["red", "blue"])
    for colours in (["red", "blue"], ("red", "blue"), np.array(["red", "blue"])):
        assert matching(docs, {"key": colours}) == [0, 1, 3]
        assert matching(docs, {"key": {"$eq": colours}}) == [3]
    assert matching(docs, {"key": {"green"}}) == [2]
    assert matching(docs, {"$id": ["0", "2"]}) == [0, 2]


@pytest.mark.parametrize(
    "filter",
    [
        *({"key": {name: ["red", "blue"]}} for name in ("$eq", "$ne", "$contains")),
        {"$id": {"$eq": ["0"]}},
        *(
            tree_of(MetadataFilter(key="key", value=["red", "blue"], operator=operator))
            for operator in ("==", "!=", "contains")
        ),
    ],
)
def test_a_list_that_no_record_could_equal_points_to_in(filter):
    with pytest.raises(InputError, match=r"use \$in"):
        holding("red", "blue").count(filter)


@pytest.mark.parametrize(("comparator", "rows"), [("eq", [0]), ("ne", [1, 2]), ("contain", [2])])
def test_a_language_model_s_list_is_understood(comparator, rows):
    asked = Comparison(comparator=comparator, attribute="key", value=["red", "blue"])
    docs = holding("red", "green", ["blue", "green", "red"])
    assert matching(docs, asked.accept(HEITranslator())) == rows

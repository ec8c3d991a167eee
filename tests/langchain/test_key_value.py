from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import numpy as np
import pytest
from langchain_classic.embeddings import CacheBackedEmbeddings
from langchain_classic.retrievers import MultiVectorRetriever, ParentDocumentRetriever
from langchain_core.documents import Document
from langchain_tests.integration_tests import BaseStoreAsyncTests, BaseStoreSyncTests
from langchain_text_splitters import CharacterTextSplitter

from hei_store import HEIVectorStore, InputError, NotFoundError, StorageError, list_collections
from hei_store.adapters.langchain import HEIByteStore, HEIDocStore, embedder_of
from hei_store.cli.opening import existing
from hei_store.cli.upkeep import backup
from hei_store.transfer import export_file, import_file, reembed
from tests.langchain.models import Model
from tests.langchain.parts import CLONES

VALUES = {
    HEIByteStore: (b"", bytes(range(256)), "é".encode()),
    HEIDocStore: (
        Document(""),
        Document("a\n\0é\n", id="\n"),
        Document("c", metadata={"id": "\n"}),
    ),
}


class Stores:
    @pytest.fixture(params=VALUES)
    def kv_store(self, request, path):
        with request.param(path) as store:
            yield store

    @pytest.fixture
    def three_values(self, kv_store):
        return VALUES[type(kv_store)]


class TestSync(Stores, BaseStoreSyncTests):
    """LangChain's own suite."""


class TestAsync(Stores, BaseStoreAsyncTests):
    """LangChain's own suite."""


def test_metadata_comes_back_as_it_does_from_the_vector_store(store, path):
    deep = {}
    for _ in range(32):
        deep = {"in": deep}
    metadata = deep | {
        "times": [datetime(2024, 1, 2, tzinfo=UTC), date(2024, 1, 2), timedelta(1)],
        "numbers": (10**700, Decimal("1.10"), np.float32(0.1), float("inf"), True, None),
        "converted": [path, uuid4(), {2, 1}, np.arange(2)],
        "$hei": "a\ud800",
    }
    document = Document("a\ud800", id="own", metadata=metadata)
    with HEIDocStore() as documents:
        documents.mset([("key", document)])
        (ours,), (theirs,) = (
            documents.mget(["key"]),
            store.get_by_ids(store.add_documents([document])),
        )
    assert ours == theirs
    assert repr(ours.metadata["numbers"]) == repr(metadata["numbers"])


async def test_keys_and_namespaces_are_only_data(path):
    keys = [
        "",
        "%",
        "_",
        "a",
        "a\0b",
        "a%",
        "a\U0010ffffz",
        "b",
        *(f"n{n:04}" for n in range(2100)),
    ]
    with HEIByteStore(path, "t") as store, HEIByteStore(path, "t/") as other:
        store.mset([(key, b"") for key in reversed(keys)])
        other.mset([(7, b"seven")])
        for prefix in (None, "%", "a", "a\0", "n", "z"):
            expected = [key for key in keys if key.startswith(prefix or "")]
            assert list(store.yield_keys(prefix=prefix)) == expected
            assert [key async for key in store.ayield_keys(prefix=prefix)] == expected
        with HEIDocStore(path, "t") as documents:
            assert documents.mget(["a"]) == [None]
        store.clear()
        assert (list(store.yield_keys()), other.mget(["7", 7])) == ([], [b"seven"] * 2)


@pytest.mark.parametrize(
    ("kind", "pair", "message"),
    [
        (HEIByteStore, ("b", "text"), "Key 'b': The value must be bytes, not str"),
        (HEIByteStore, (None, b""), "key must be a string"),
        (HEIByteStore, "ab", "takes pairs"),
        (HEIDocStore, ("b", b""), "must be a Document"),
        (HEIDocStore, ("b", Document("", metadata={"pet": object()})), "Key 'b': .* 'pet'"),
    ],
)
def test_a_bad_pair_is_named_and_nothing_is_written(kind, pair, message):
    with kind() as store:
        with pytest.raises(InputError, match=message):
            store.mset([("a", VALUES[kind][0]), pair])
        assert store.mget(["a"]) == [None]


def test_retrievers_and_cached_embeddings_share_the_vectors_file(path, model):
    parent = Document("Bees make honey. Wasps do not", id="bees", metadata={"on": date(2024, 1, 2)})
    with HEIByteStore(path) as cache, HEIDocStore(path) as parents:
        cached = CacheBackedEmbeddings.from_bytes_store(model, cache, key_encoder="sha256")
        with HEIVectorStore(cached, path) as store:
            splitter = CharacterTextSplitter(". ", chunk_size=16, chunk_overlap=0)
            retriever = ParentDocumentRetriever(
                vectorstore=store, docstore=parents, child_splitter=splitter
            )
            retriever.add_documents([parent], ids=["p"])
            store.clear()
            model.batches.clear()
            retriever.add_documents([parent], ids=["p"], add_to_docstore=False)
            assert model.batches == []
    assert [file.name for file in path.parent.iterdir()] == [path.name]
    with HEIVectorStore(model, path) as store, HEIDocStore(path, read_only=True) as parents:
        assert MultiVectorRetriever(vectorstore=store, docstore=parents).invoke("Wasps") == [parent]


@pytest.mark.parametrize("name", ["default", "docs"])
def test_the_files_vector_store_is_undisturbed(path, model, tmp_path, name):
    with HEIByteStore(path) as values:
        values.mset([("a", b"1")])
        backup(tmp_path / "early.hei", path)
        with pytest.raises(NotFoundError):
            HEIVectorStore(model, path, name, create=False)
        HEIVectorStore.from_texts(["t"], model, path=path, collection=name, metric="dot").close()
        reembed(path, embedder_of(Model(size=4)), name)
        assert [info.name for info in list_collections(path)] == [name]
        with existing(path, None) as chosen:
            assert chosen.count() == 1
            chosen.backup(tmp_path / "late.hei")
            chosen.drop()
        assert values.mget(["a"]) == [b"1"]
    for copied in ("early.hei", "late.hei"):
        with HEIByteStore(tmp_path / copied, create=False) as values:
            assert values.mget(["a"]) == [b"1"]


def test_values_in_an_open_collection_are_exported_and_cleared_with_it(store, path, tmp_path):
    with HEIByteStore(store.collection) as values:
        values.mset([("a", bytes(range(256)))])
    export_file(store.collection, tmp_path / "all.jsonl")
    store.clear()
    assert values.mget(["a"]) == [None]
    import_file(tmp_path / "all.jsonl", path)
    with HEIVectorStore(path=path) as moved:
        assert HEIByteStore(moved.collection).mget(["a"]) == [bytes(range(256))]


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_is_another_handle(path, kind, clone):
    with kind(path, "mine") as store:
        with clone(store) as twin:
            twin.mset([("a", value := VALUES[kind][1])])
        assert store.mget(["a"]) == [value]
        with pytest.raises(StorageError, match="closed"):
            twin.mget(["a"])


def test_reading_a_file_that_has_no_such_store_says_so(path):
    HEIVectorStore(path=path).close()
    with pytest.raises(NotFoundError, match="has no docstore or byte store yet"):
        HEIDocStore(path, read_only=True)

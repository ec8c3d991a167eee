import subprocess
import sys

import pytest
from langchain_core.documents import Document

from hei_store import (
    Collection,
    HEIVectorStore,
    InputError,
    MismatchError,
    NotFoundError,
    StorageError,
)
from hei_store.adapters.langchain import LocalEmbeddings
from tests.langchain.models import Model, texts_of


def test_stores_without_a_path_share_nothing_and_leave_no_files(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        HEIVectorStore.from_texts(["one"], model) as first,
        HEIVectorStore.from_texts(["two"], model) as second,
    ):
        assert texts_of(first.similarity_search("any")) == ["one"]
        assert texts_of(second.similarity_search("any")) == ["two"]
        assert not list(tmp_path.iterdir())


def test_a_second_from_documents_keeps_the_first(model, path):
    HEIVectorStore.from_documents([Document("one")], model, path=path).close()
    with HEIVectorStore.from_documents([Document("two")], model, path=path) as store:
        assert sorted(texts_of(store.similarity_search("any"))) == ["one", "two"]


def test_collections_in_one_file_are_apart(model, path):
    HEIVectorStore.from_texts(["one"], model, path=path, collection="first").close()
    with HEIVectorStore.from_texts(["two"], Model(size=3), path=path, collection="other") as store:
        assert texts_of(store.similarity_search("any")) == ["two"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("persist_directory", "path"),
        ("collection_name", "collection"),
        ("embedding_function", "embedding"),
    ],
)
def test_another_stores_argument_is_refused_with_our_name_for_it(model, theirs, ours):
    with pytest.raises(InputError, match=f"Use {ours}="):
        HEIVectorStore(**{theirs: "x"})
    with pytest.raises(InputError, match=f"Use {ours}="):
        HEIVectorStore.from_documents([Document("one")], model, **{theirs: "x"})
    assert not model.batches


def test_a_path_in_place_of_the_model_is_refused():
    with pytest.raises(InputError, match="path="):
        HEIVectorStore("docs.hei")


def test_another_model_of_the_same_dimension_is_refused_naming_both(path):
    HEIVectorStore.from_texts(["one"], Model(model_name="first"), path=path).close()
    with pytest.raises(MismatchError, match=r"first.*second"):
        HEIVectorStore(Model(model_name="second"), path).similarity_search("one")
    assert HEIVectorStore(Model(model_name="second"), path, check_model=False).search("one", "mmr")


def test_a_store_opened_while_empty_refuses_a_model_that_another_recorded(path):
    with HEIVectorStore(Model(model_name="second"), path) as late:
        HEIVectorStore.from_texts(["one"], Model(model_name="first"), path=path).close()
        with pytest.raises(MismatchError):
            late.add_texts(["two"])
        with pytest.raises(MismatchError):
            late.similarity_search("one")


def test_the_same_model_through_another_wrapper_opens(minilm, on_torch, path):
    class Wrapper(Model):
        def embed_query(self, text):
            return on_torch.transformer.encode(text).tolist()

    texts = ["Cats purr.", "Shares fell."]
    HEIVectorStore.from_texts(texts, LocalEmbeddings(minilm), path=path).close()
    with HEIVectorStore(Wrapper(), path) as store:
        assert texts_of(store.similarity_search("the stock market", k=1)) == ["Shares fell."]


def test_reopening_with_another_metric_is_refused(model, path):
    HEIVectorStore.from_texts(["one"], model, path=path, metric="dot").close()
    with pytest.raises(MismatchError, match="dot"):
        HEIVectorStore(model, path, metric="cosine")


@pytest.mark.parametrize("reading", [{"read_only": True}, {"create": False}])
def test_a_mistyped_path_or_collection_creates_nothing(model, path, reading):
    with pytest.raises(NotFoundError):
        HEIVectorStore(model, path, **reading)
    assert not list(path.parent.iterdir())
    HEIVectorStore(model, path, "docs").close()
    with pytest.raises(NotFoundError, match="'docs'"):
        HEIVectorStore(model, path, "dosc", **reading)


def test_a_failed_from_texts_leaves_no_handle_open(path):
    with pytest.raises(InputError, match="NaN"):
        HEIVectorStore.from_texts(["bad"], Model({"bad": [float("nan")] * 8}), path=path)
    assert list(path.parent.iterdir()) == [path]


class Forwarding:
    """Not a `Collection`, but with its public interface."""

    def __init__(self, collection):
        self._collection = collection

    def __getattr__(self, name):
        assert not name.startswith("_")
        return getattr(self._collection, name)


def test_an_open_collection_stands_in_for_a_path(model, path):
    with Collection(path) as collection:
        shared = Forwarding(collection)
        with HEIVectorStore.from_texts(["one", "two"], model, path=shared) as store:
            assert texts_of(store.as_retriever(k=1).invoke("two")) == ["two"]
        assert collection.count() == 2  # still open
        with pytest.raises(MismatchError, match=r"hashing.*other"):
            HEIVectorStore(Model(model_name="other"), shared)
        with pytest.raises(InputError, match="already open"):
            HEIVectorStore(model, shared, read_only=True)
        store.add_texts(["three"])  # the refused model left no mark


def test_a_store_without_a_model_searches_by_vector_and_keyword():
    with HEIVectorStore.from_embeddings([("east", [1, 0]), ("north", [0, 1])]) as store:
        assert texts_of(store.similarity_search_by_vector([0.1, 1], k=1)) == ["north"]
        assert texts_of(store.search("east", "keyword")) == ["east"]
        with pytest.raises(InputError, match="embedding="):
            store.similarity_search("east")


def test_a_second_process_compiles_nothing(path):
    program = f"""
from langchain_core.embeddings import DeterministicFakeEmbedding
from numba.core.event import install_recorder
from hei_store import HEIVectorStore
with install_recorder("numba:compile") as compiled:
    model = DeterministicFakeEmbedding(size=8)
    with HEIVectorStore.from_texts(["one", "two"], model, path={str(path)!r}) as store:
        for search_type in ("similarity", "mmr", "hybrid"):
            assert store.as_retriever(search_type=search_type).invoke("one")
print(len(compiled.buffer))
"""
    subprocess.check_output([sys.executable, "-c", program])
    assert int(subprocess.check_output([sys.executable, "-c", program])) == 0


def test_imports_load_only_what_is_used():
    program = """
import sys
import hei_store
heavy = {"llama_index", "torch", "pandas", "sentence_transformers"}
assert not (loaded := sys.modules.keys() & {"langchain_core", *heavy}), loaded
from hei_store import HEIVectorStore
from hei_store.adapters.langchain import LocalEmbeddings
HEIVectorStore(LocalEmbeddings()).as_retriever()
assert not (loaded := sys.modules.keys() & heavy), loaded
"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_a_read_only_store_refuses_an_add_before_embedding_it(model, path):
    HEIVectorStore.from_texts(["one"], model, path=path).close()
    with HEIVectorStore(model, path, read_only=True) as store:
        model.batches.clear()
        with pytest.raises(StorageError, match="read-only"):
            store.add_texts(["two"])
        with pytest.raises(StorageError, match="read-only"):
            await store.aadd_texts(["two"])
    assert model.batches == []

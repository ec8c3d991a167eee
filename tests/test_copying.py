"""A pickle or a copy of whatever stands for a store is another handle on the same records."""

import copy
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from llama_index.core import Document
from llama_index.core.ingestion import IngestionCache, IngestionPipeline
from pydantic import PrivateAttr

from hei_store import Collection, Embedder, InputError, MismatchError, NotFoundError, StorageError
from hei_store.adapters.llama_index import (
    HEIKVStore,
    HEIVectorStore,
    HEIVectorStoreIndex,
    embedder_of,
)
from hei_store.model.entries import Entry
from tests.llama_index_adapter.parts import Lines, Words, library, node, texts_of


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


def unpicklable(name):
    embed = Words(model_name=name).get_query_embedding
    return Embedder(name, lambda texts: [*map(embed, texts)], lambda text: embed(text))


@pytest.fixture(params=[pickled, copy.deepcopy])
def clone(request):
    return request.param


def test_a_copy_shares_the_records_keeps_the_settings_and_closes_alone(path, clone):
    with Collection(path, "notes", recall=0.9, metric="dot") as docs:
        with clone(docs) as twin:
            twin.upsert(["a"], [[1, 0]])
            assert (twin.name, twin.recall, twin.config.metric) == ("notes", 0.9, "dot")
        clone(docs.entries("colours")).put([Entry("sea", "teal")])
        assert (docs.count(), docs.entries("colours").find()) == (1, [Entry("sea", "teal")])
    with Collection(path, "notes", read_only=True) as docs, clone(docs) as twin:
        assert twin.count() == 1
        with pytest.raises(StorageError, match="read-only"):
            twin.clear()


@pytest.mark.parametrize("model", [unpicklable, lambda name: embedder_of(Words(model_name=name))])
def test_a_copy_is_held_to_the_model_of_its_original(path, clone, model):
    with Collection(path, embedder=model("a")) as ours, Collection(path, embedder=model("b")) as b:
        with clone(ours) as twin:
            twin.upsert(["a"], np.ones((1, 256)))
        assert ours.info().model == "a"
        with pytest.raises(MismatchError, match="this model, b,"), clone(b) as twin:
            twin.search(np.ones(256))


def test_a_pickle_finds_its_file_from_another_process_and_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "import pickle, sys; pickle.load(sys.stdin.buffer).upsert(['a'], [[1, 0]])"
    with Collection("docs.hei") as docs:
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        subprocess.run([sys.executable, "-c", program], input=pickle.dumps(docs), check=True)
        assert docs.count() == 1


def test_a_pickle_creates_nothing_if_its_file_is_gone(path):
    with HEIVectorStore(path) as store:
        saved = pickle.dumps(store)
    path.unlink()
    with pytest.raises(NotFoundError):
        pickle.loads(saved)
    assert not list(path.parent.iterdir())


def test_an_in_memory_store_is_shared_by_its_copies_and_cannot_be_pickled():
    with HEIVectorStore() as store:
        with copy.deepcopy(store) as twin:
            twin.add([node("a")])
        assert store.client.count() == 1
        for thing in store, store.client, store.docstore, store.client.entries("colours"):
            with pytest.raises(InputError, match="Give it a path"):
                pickle.dumps(thing)


def test_every_part_of_a_llama_index_is_copied(path, clone):
    options = {"path": path, "embed_model": Words(), "transformations": [Lines()]}
    with HEIVectorStoreIndex.from_documents(library(), **options) as index:
        with clone(index) as twin:
            twin.insert(Document(id_="bees", text="bees gather pollen"))
        retriever = clone(index.as_retriever(similarity_top_k=1))
        assert texts_of(retriever.retrieve("bees")) == ["bees gather pollen"]
        context = clone(index.storage_context)
        assert len(context.docstore.docs) == len(context.vector_store.get_nodes()) == 7
        assert context.index_store.index_structs() == [index.index_struct]


def test_pickling_a_store_leaves_its_model_whole(path):
    class Locked(Words):
        _lock = PrivateAttr(default_factory=threading.Lock)

    model = Locked()
    with HEIVectorStore(path, embed_model=model) as store:
        pickled(store).close()
    assert not model._lock.locked()


def test_the_workers_of_a_pipeline_fill_the_cache_in_the_file(path):
    with HEIVectorStore(path) as store:
        values = HEIKVStore(store.client)
        cache = IngestionCache(cache=values, collection="cache")
        pipeline = IngestionPipeline(transformations=[Words()], vector_store=store, cache=cache)
        pipeline.run(documents=library(), num_workers=2)
        assert (store.client.count(), len(values.get_all("cache"))) == (3, 3)

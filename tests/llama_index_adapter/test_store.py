import asyncio
import copy
import pickle
import subprocess
import sys
import threading

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from llama_index.core import StorageContext, VectorStoreIndex, load_index_from_storage
from llama_index.core.embeddings import MockEmbedding, MockMultiModalEmbedding
from llama_index.core.indices import MultiModalVectorStoreIndex
from llama_index.core.schema import ImageNode, TextNode
from llama_index.core.vector_stores import MetadataFilters

from hei_store import Collection, InputError, NotFoundError, StorageError
from hei_store.adapters.llama_index import HEIVectorStore
from tests.llama_index_adapter.parts import Lines, ids_of, library, near, node, only, texts_of


@pytest.fixture
def filled(store):
    store.add([node("a", source="x", n=1), node("b", source="x", n=2), node("c", source="y", n=2)])
    store.add([node("whole", n=3)])
    return store


def test_an_empty_store_is_not_replaced_by_a_simple_one(store):
    assert StorageContext.from_defaults(vector_store=store).vector_store is store


def test_adding_replaces_by_id_and_leaves_the_input_alone(store):
    nodes = [node("a", acl="x"), node("b"), node("a", [0, 1], "newer")]
    before = copy.deepcopy(nodes)
    assert store.add(nodes) == ["a", "b", "a"]
    assert nodes == before
    assert store.get_nodes(["a"], embeddings=True) == [nodes[2]]
    assert store.add([]) == []


def test_get_nodes_keeps_the_order_asked_for(filled):
    assert ids_of(filled.get_nodes()) == ["a", "b", "c", "whole"]
    assert ids_of(filled.get_nodes(["c", "unknown", "a"])) == ["c", "a"]
    assert ids_of(filled.get_nodes(["c", "a", "b"], only("n", 2))) == ["c", "b"]


def test_no_node_ids_is_everything_to_a_query_and_nothing_elsewhere(filled):
    assert filled.query(near(node_ids=["c"])).ids == ["c"]
    assert filled.get_nodes([]) == []
    filled.delete_nodes([])
    assert len(filled.query(near(node_ids=[])).ids) == 4


def test_doc_ids_restrict_by_source_document(filled):
    assert filled.query(near(doc_ids=["x", "whole", "c"])).ids == ["a", "b", "whole"]
    assert filled.query(near(doc_ids=["x"], node_ids=["b", "c"])).ids == ["b"]
    assert filled.query(near(doc_ids=[])).ids == []


def test_delete_takes_a_documents_chunks_or_an_unsplit_node(filled):
    for harmless in ("None", "a", "unknown"):
        filled.delete(harmless)
    filled.delete("y")
    filled.delete("whole")
    assert ids_of(filled.get_nodes()) == ["a", "b"]


def test_delete_nodes_needs_both_conditions_met(filled):
    filled.delete_nodes(["a", "b"], only("n", 2))
    filled.delete_nodes(filters=only("n", 3))
    assert ids_of(filled.get_nodes()) == ["a", "c"]


def test_a_delete_without_a_usable_condition_raises(filled):
    empty = MetadataFilters(filters=[])
    for filters in (None, empty, MetadataFilters(filters=[empty], condition="or")):
        with pytest.raises(InputError, match="clear"):
            filled.delete_nodes(filters=filters)
    with pytest.raises(InputError, match="'filter'"):
        filled.delete_nodes(["a"], filter=only("n", 2))
    with pytest.raises(InputError, match="ref_doc_id"):
        filled.delete(None)
    assert len(filled.get_nodes()) == 4


async def test_all_six_async_methods_work_off_the_event_loop(store, monkeypatch):
    threads, client = [], HEIVectorStore.client

    def watched(self):
        threads.append(threading.current_thread())
        return client.fget(self)

    monkeypatch.setattr(HEIVectorStore, "client", property(watched))
    await asyncio.gather(*(store.async_add([node(key, source=key.upper())]) for key in "abcd"))
    await store.adelete("A")
    await store.adelete_nodes(["b"])
    assert (await store.aquery(near(), filter={"$id": "c"})).ids == ["c"]
    assert sorted(ids_of(await store.aget_nodes())) == ["c", "d"]
    await store.aclear()
    assert await store.aget_nodes() == []
    assert threads and threading.current_thread() not in threads
    monkeypatch.undo()


def test_a_copy_reopens_the_same_collection_and_the_original_still_works(path):
    with HEIVectorStore(path, "notes", recall=0.9) as store:
        store.add([node("a")])
        for other in pickle.loads(pickle.dumps(store)), HEIVectorStore.from_json(store.to_json()):
            with other:
                assert (other.client.name, other.client.recall) == ("notes", 0.9)
                assert ids_of(other.get_nodes()) == ["a"]
        with copy.deepcopy(store) as view:
            view.add([node("b")])
        assert ids_of(store.get_nodes()) == ["a", "b"]


def test_an_in_memory_store_refuses_to_be_pickled_as_an_empty_one(filled):
    with pytest.raises(InputError, match="path"):
        pickle.dumps(filled)


def test_persist_saves_an_in_memory_store_and_writes_no_stub(store, model, tmp_path):
    context = StorageContext.from_defaults(vector_store=store)
    index = VectorStoreIndex([], storage_context=context, embed_model=model)
    for document in library():
        index.insert_nodes(Lines()([document]))
        context.persist(tmp_path)
    assert not (tmp_path / "default__vector_store.json").exists()
    with HEIVectorStore.from_persist_dir(tmp_path) as saved:
        context = StorageContext.from_defaults(vector_store=saved, persist_dir=tmp_path)
        retriever = load_index_from_storage(context, embed_model=model).as_retriever()
        assert texts_of(retriever.retrieve("bolt"))[0] == "order bolt XK42 today"
        context.persist(tmp_path)
        with pytest.raises(InputError, match="in use"):
            index.storage_context.persist(tmp_path)


def test_persist_refuses_a_disk_that_sqlite_cannot_reach(store):
    with pytest.raises(InputError, match="local disk"):
        store.persist("folder/store.json", MemoryFileSystem())


def test_a_mistyped_folder_is_an_error_and_creates_nothing(tmp_path):
    with pytest.raises(NotFoundError):
        HEIVectorStore.from_persist_dir(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("theirs", "ours"), [("persist_dir", "path="), ("collection_name", "collection=")]
)
def test_another_stores_argument_is_refused_by_our_name_for_it(theirs, ours):
    with pytest.raises(InputError, match=ours):
        HEIVectorStore(**{theirs: "x"})


def test_an_open_collection_stands_for_a_path_and_stays_open(path):
    with Collection(path, "notes") as collection:
        with HEIVectorStore(collection) as store:
            store.add([node("a")])
            assert (store.path, store.collection) == (str(path), "notes")
        assert collection.count() == 1
    with pytest.raises(StorageError, match="closed"):
        store.get_nodes()


def test_a_multi_modal_index_keeps_images_in_a_collection_of_their_own_dimension(path):
    nodes = [TextNode(text="words"), ImageNode(text="a kite", image="aGVsbG8=")]
    with HEIVectorStore(path) as texts, HEIVectorStore(path, "images") as images:
        index = MultiModalVectorStoreIndex(
            nodes,
            storage_context=texts.storage_context(image_store=images),
            embed_model=MockEmbedding(4),
            image_embed_model=MockMultiModalEmbedding(6),
        )
        assert [store.client.info().dimension for store in (texts, images)] == [4, 6]
        assert set(ids_of(index.as_retriever().retrieve("kite"))) == set(ids_of(nodes))


def test_a_missing_extra_names_the_install_command():
    program = "import sys; sys.modules['llama_index'] = None; import hei_store.adapters.llama_index"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "MissingExtraError" in run.stderr
    assert 'pip install "hei-store[llama-index]"' in run.stderr


def test_a_setting_that_cannot_be_honoured_is_refused():
    with pytest.raises(InputError, match="stores_text is always True"):
        HEIVectorStore(stores_text=False)

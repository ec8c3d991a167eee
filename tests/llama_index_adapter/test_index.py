from datetime import date

import numpy as np
import pytest
from llama_index.core import Document, SummaryIndex, VectorStoreIndex, load_index_from_storage
from llama_index.core.callbacks import CallbackManager, TokenCountingHandler
from llama_index.core.schema import ImageNode, IndexNode, TextNode

from hei_store import Collection, InputError, MismatchError, StorageError
from hei_store.adapters.llama_index import HEIVectorStore, HEIVectorStoreIndex
from tests.ingest.parts import count_reads
from tests.llama_index_adapter.parts import Lines, Words, library, node, texts_of


def stored(index, document):
    return texts_of(index.vector_store.get_nodes(filters={"$source": document}))


def edited(text="rye needs a sour starter"):
    documents = library()
    documents[1].set_content(text)
    return documents


def test_a_reopened_index_answers_and_embeds_no_passage(index, model):
    (best,) = index.as_retriever(similarity_top_k=1).retrieve("when do owls hunt")
    assert (best.text, best.metadata) == ("owls hunt at night", {"year": 2020})
    assert model.seen == []


def test_refreshing_after_a_restart_embeds_only_what_changed(index, reopen, model):
    assert index.refresh_ref_docs(library()) == [False] * 3
    changed = [*edited(), Document(id_="new", text="tides turn")]
    assert index.refresh_ref_docs(changed) == [False, True, False, True]
    assert model.seen == ["rye needs a sour starter", "tides turn"]
    index = reopen()
    assert index.refresh_ref_docs(changed) == [False] * 4
    assert stored(index, "bread") == ["rye needs a sour starter"]


def test_refreshing_one_document_reads_only_its_own_chunks(index, monkeypatch):
    own = set(index.ref_doc_info["bread"].node_ids)
    read = count_reads(index.vector_store.client, monkeypatch)
    assert index.refresh_ref_docs(edited()[1:2]) == [True]
    assert set(read) == own


async def test_an_async_method_calls_an_override():
    class Empty(HEIVectorStore):
        def get_nodes(self, node_ids=None, **options):
            return node_ids

    assert await Empty().aget_nodes(node_ids=["a"]) == ["a"]


async def test_the_async_forms_do_the_same(index, reopen):
    assert await index.arefresh_ref_docs(edited()) == [False, True, False]
    await index.ainsert(Document(id_="new", text="tides turn"))
    await index.aupdate_ref_doc(Document(id_="new", text="tides fall"))
    await index.ainsert_nodes([TextNode(id_="loose", text="a note"), TextNode(id_="x", text="x")])
    await index.adelete_ref_doc("birds")
    await index.adelete_nodes(["x"])
    index = reopen()
    assert set(index.ref_doc_info) == {"bread", "parts", "new", "loose"}
    assert texts_of(await index.as_retriever(similarity_top_k=1).aretrieve("tides")) == [
        "tides fall"
    ]


def test_ref_doc_info_lists_each_documents_chunks_in_order(index):
    info = index.ref_doc_info
    assert list(info) == ["birds", "bread", "parts"]
    assert info["bread"].metadata == {"year": 2021}
    assert texts_of(index.docstore.get_nodes(info["birds"].node_ids)) == stored(index, "birds")


@pytest.mark.parametrize(
    "delete",
    [
        lambda index: index.delete_ref_doc("bread"),
        lambda index: index.delete_ref_doc("bread", delete_from_docstore=True),
        lambda index: index.delete_nodes(index.ref_doc_info["bread"].node_ids),
        lambda index: index.vector_store.client.delete(filter={"year": 2021}),
    ],
)
def test_however_a_document_was_deleted_a_refresh_brings_it_back(index, reopen, delete):
    delete(index)
    index = reopen()
    assert list(index.ref_doc_info) == ["birds", "parts"]
    assert index.refresh_ref_docs(library()) == [False, True, False]


def test_a_second_from_documents_neither_wipes_nor_doubles(index, path, model):
    options = {"path": path, "embed_model": model, "transformations": [Lines()]}
    HEIVectorStoreIndex.from_documents(edited()[1:], **options).close()
    assert [len(info.node_ids) for info in index.ref_doc_info.values()] == [3, 1, 1]


def test_chunks_that_came_without_a_hash_are_replaced_not_doubled(reopen):
    index = reopen()
    index.insert_nodes([*Lines()(library()[:2]), library()[2]])
    assert index.refresh_ref_docs(library()) == [True] * 3
    assert index.vector_store.client.count() == 6


def test_a_failed_update_keeps_the_old_document(index):
    with pytest.raises(ConnectionError):
        index.update_ref_doc(edited("fine\nunembeddable")[1])
    assert len(stored(index, "bread")) == 2
    assert index.refresh_ref_docs(library()) == [False] * 3


def test_bad_metadata_is_refused_before_the_model_is_paid(index, model):
    documents = [Document(text="fine"), Document(text="bad", metadata={"tags": object()})]
    with pytest.raises(InputError, match="'tags'"):
        index.refresh_ref_docs(documents)
    assert model.seen == [] and len(index.ref_doc_info) == 3


def test_an_emptied_document_loses_its_chunks_and_is_then_up_to_date(index):
    assert index.refresh_ref_docs(edited("")) == [False, True, False]
    assert stored(index, "bread") == []
    assert index.refresh_ref_docs(edited("")) == [False] * 3
    assert index.refresh_ref_docs(library()) == [False, True, False]


def test_pages_that_share_an_id_are_one_document(reopen):
    index, pages = reopen(), [Document(id_="book", text=text) for text in ("one", "two")]
    assert index.refresh_ref_docs(pages) == [True, True]
    assert index.refresh_ref_docs(pages) == [False, False]
    pages[0].set_content("first")
    assert index.refresh_ref_docs(pages) == [True, True]
    assert stored(index, "book") == ["first", "two"]


def test_index_nodes_and_images_do_not_hide_the_text(index, reopen):
    inner = SummaryIndex([TextNode(text="the inner answer")]).as_retriever()
    index.insert_nodes(
        [IndexNode(text="glaciers", index_id="ice", obj=inner), ImageNode(text="a red kite")]
    )
    retriever = index.as_retriever(similarity_top_k=1)
    assert texts_of(retriever.retrieve("glaciers")) == ["the inner answer"]
    assert texts_of(retriever.retrieve("owls")) == ["owls hunt at night"]
    assert type(reopen().as_retriever().retrieve("red kite")[0].node) is ImageNode


def test_objects_given_to_the_constructor_are_retrieved(model):
    inner = SummaryIndex([TextNode(text="the inner answer")]).as_retriever()
    objects = [IndexNode(text="glaciers", index_id="ice", obj=inner)]
    with HEIVectorStoreIndex(objects=objects, embed_model=model) as index:
        assert texts_of(index.as_retriever().retrieve("glaciers")) == ["the inner answer"]


@pytest.mark.parametrize("use_async", [False, True])
def test_nodes_are_embedded_in_batches_unless_they_have_vectors(model, use_async):
    nodes = [TextNode(id_=word, text=word) for word in ("one", "two", "three")]
    nodes += [node("given", model.get_query_embedding("other")), TextNode(id_="blank")]
    options = {"embed_model": model, "insert_batch_size": 2, "use_async": use_async}
    with HEIVectorStoreIndex(nodes, check_model=False, **options) as index:
        assert sorted(model.seen) == ["one", "three", "two"] and nodes[0].embedding is None
        for word, key in {"three": "three", "two": "two", "other": "given"}.items():
            assert index.as_retriever().retrieve(word)[0].node_id == key
        assert "blank" not in index.ref_doc_info


def test_callbacks_see_the_passages_but_not_the_model_check(path, model):
    counter = TokenCountingHandler(str.split)
    options = {"callback_manager": CallbackManager([counter]), "transformations": [Lines()]}
    HEIVectorStoreIndex.from_documents(library(), path=path, embed_model=model, **options).close()
    assert counter.total_embedding_token_count == sum(len(d.text.split()) for d in library())


def test_the_bookkeeping_does_not_grow_with_the_documents(index):
    index.refresh_ref_docs([Document(text=f"note {n}") for n in range(20)])
    entries = index.vector_store.client.entries
    for namespace in "index_store/data", "docstore/data", "docstore/metadata":
        assert entries(f"llama_index/{namespace}").find() == []


def test_a_read_only_index_searches_and_refuses_writes(index, reopen, model):
    index = reopen(read_only=True)
    assert index.as_retriever().retrieve("owls")
    assert index.refresh_ref_docs(library()) == [False] * 3
    with pytest.raises(StorageError, match="read-only"):
        index.refresh_ref_docs(edited())
    with pytest.raises(StorageError, match="read-only"):
        index.insert_nodes([TextNode(text="new")])
    assert model.seen == []


def test_the_id_and_summary_survive_a_restart(index, reopen, model):
    index.set_index_id("library")
    index.summary = "birds and bread"
    index = reopen()
    assert (index.index_id, index.summary) == ("library", "birds and bread")
    loaded = load_index_from_storage(index.storage_context, "library", embed_model=model)
    assert texts_of(loaded.as_retriever().retrieve("owls"))[0] == "owls hunt at night"


def test_a_plain_index_refreshes_across_restarts_on_our_storage_context(path, model):
    options = {"embed_model": model, "transformations": [Lines()]}
    with HEIVectorStore(path) as store:
        VectorStoreIndex.from_documents(library(), store.storage_context(), **options)
    with HEIVectorStore(path) as store:
        index = load_index_from_storage(store.storage_context(), **options)
        assert index.refresh_ref_docs(edited()) == [False, True, False]
        assert store.client.sources() == {"birds": 3, "bread": 1, "parts": 1}


def test_another_kind_of_index_can_share_the_file(index, reopen):
    notes = [TextNode(text="a note", metadata={"on": date(2024, 1, 1)})]
    SummaryIndex(notes, storage_context=index.storage_context).set_index_id("notes")
    loaded = load_index_from_storage(reopen().storage_context, "notes")
    assert [found.node for found in loaded.as_retriever().retrieve("")] == notes


def test_another_model_is_refused_by_every_way_in(index, path):
    other = Words(model_name="other")
    with HEIVectorStore(path) as store, Collection(path) as collection:
        for attempt in (
            lambda: HEIVectorStoreIndex(path=path, embed_model=other).as_retriever(),
            lambda: HEIVectorStoreIndex(path=collection, embed_model=other).insert(library()[0]),
            lambda: HEIVectorStoreIndex.from_documents(library(), path=path, embed_model=other),
            lambda: HEIVectorStoreIndex.from_vector_store(store, other).as_retriever(),
            lambda: HEIVectorStore(path, embed_model=other).add([node("a", [1.0] * 256)]),
            lambda: index.as_retriever(embed_model=other),
        ):
            with pytest.raises(MismatchError, match=r"words.*other"):
                attempt()
    assert HEIVectorStoreIndex(path=path, embed_model=other, check_model=False).as_retriever()


def test_each_index_on_one_store_is_held_to_its_own_model(index, path, model):
    with HEIVectorStore(path) as store:
        wrong = HEIVectorStoreIndex.from_vector_store(store, Words(model_name="other"))
        right = HEIVectorStoreIndex.from_vector_store(store, model)
        for attempt in wrong.as_retriever, lambda: wrong.insert_nodes([TextNode(text="new")]):
            with pytest.raises(MismatchError):
                attempt()
            assert texts_of(right.as_retriever().retrieve("owls"))[0] == "owls hunt at night"


def test_an_index_saved_from_memory_keeps_its_hashes_and_its_model(model, tmp_path):
    with HEIVectorStoreIndex.from_documents(library(), embed_model=model) as index:
        index.storage_context.persist(tmp_path)
    with HEIVectorStore.from_persist_dir(tmp_path) as store:
        with pytest.raises(MismatchError):
            HEIVectorStoreIndex.from_vector_store(store, Words(model_name="other")).as_retriever()
        index = HEIVectorStoreIndex.from_vector_store(store, model)
        assert index.refresh_ref_docs(library()) == [False] * 3


def test_a_misplaced_argument_is_refused(store, model, path):
    with pytest.raises(InputError, match="path="):
        HEIVectorStoreIndex(str(path), embed_model=model)
    with pytest.raises(InputError, match="path="):
        HEIVectorStoreIndex.from_documents(library(), embed_model=model, persist_dir="x")
    with pytest.raises(InputError, match="Give path"):
        HEIVectorStoreIndex(path=path, storage_context=store.storage_context(), embed_model=model)


def test_a_chunk_and_its_link_may_each_have_an_array_in_their_metadata(index):
    (chunk,) = Lines()([Document(text="tides", metadata={"box": np.arange(3)})])
    chunk.metadata = {"box": np.arange(3)}
    index.insert_nodes([chunk])
    assert list(index.docstore.get_node(chunk.id_).source_node.metadata["box"]) == [0, 1, 2]

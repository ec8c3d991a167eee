"""Other indexes on the file's storage context, compared with LlamaIndex's own stores."""

import copy
import pickle

import pytest
from llama_index.core import (
    Document,
    DocumentSummaryIndex,
    KeywordTableIndex,
    KnowledgeGraphIndex,
    MockEmbedding,
    PropertyGraphIndex,
    Settings,
    StorageContext,
    SummaryIndex,
    TreeIndex,
    VectorStoreIndex,
    load_index_from_storage,
)
from llama_index.core.embeddings import MockMultiModalEmbedding
from llama_index.core.graph_stores.types import EntityNode, Relation
from llama_index.core.indices import MultiModalVectorStoreIndex
from llama_index.core.indices.property_graph import SimpleLLMPathExtractor
from llama_index.core.ingestion import IngestionPipeline
from llama_index.core.node_parser import HierarchicalNodeParser, get_leaf_nodes
from llama_index.core.schema import ImageNode, IndexNode, TextNode, TransformComponent
from llama_index.core.storage.docstore import SimpleDocumentStore

from hei_store import InputError
from hei_store.adapters.llama_index import HEIVectorStore, HEIVectorStoreIndex
from tests.llama_index_adapter.parts import Lines, Scripted, library, texts_of


class Unsplit(TransformComponent):
    def __call__(self, nodes, **_):
        return nodes


class Copying(SimpleDocumentStore):
    """LlamaIndex's own hands out the very list that it deletes from, and so skips nodes."""

    def get_ref_doc_info(self, ref_doc_id):
        return copy.deepcopy(super().get_ref_doc_info(ref_doc_id))


class Paragraphs(Lines):
    def split_text(self, text):
        return [text]


@pytest.fixture(autouse=True)
def defaults(monkeypatch, model):
    llm = Scripted(reply="KEYWORDS: anything\n(owls, hunt, mice)")
    for name, value in {"llm": llm, "embed_model": model, "transformations": [Lines()]}.items():
        monkeypatch.setattr(Settings, f"_{name}", value)


def edited():
    documents = library()
    documents[1].set_content("rye needs a starter")
    return documents


def held(index):
    """The texts in the docstore, which for these indexes are what they answer from."""
    return sorted(texts_of(index.docstore.docs.values()))


def summarised(index):
    return sorted(texts_of(index.as_retriever().retrieve("")))


LINES = sorted(line for document in library() for line in document.text.splitlines())
EDITED = sorted(line for document in edited() for line in document.text.splitlines())


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SummaryIndex, {}),
        (KeywordTableIndex, {"llm": Scripted(reply="KEYWORDS: anything")}),
        (DocumentSummaryIndex, {}),
        (DocumentSummaryIndex, {"embed_summaries": False}),
    ],
)
async def test_an_index_refreshes_across_restarts_as_on_the_default_stores(
    path, kind, options, awaited
):
    oracle = kind.from_documents(
        library(), StorageContext.from_defaults(docstore=Copying()), **options
    )
    with HEIVectorStore(path) as store:
        kind.from_documents(library(), store.storage_context(), **options)
    for documents in library(), edited(), edited(), [Document(id_="new", text="tides")], library():
        with HEIVectorStore(path) as store:
            index = load_index_from_storage(store.storage_context(), **options)
            for each in oracle, index:
                refreshed = each.arefresh_ref_docs if awaited else each.refresh_ref_docs
                each.flags = await refreshed(documents) if awaited else refreshed(documents)
            assert (index.flags, held(index)) == (oracle.flags, held(oracle))
            assert index.ref_doc_info.keys() == oracle.ref_doc_info.keys()


@pytest.mark.parametrize(("kind", "split"), [(TreeIndex, Lines()), (SummaryIndex, Unsplit())])
def test_unchanged_documents_are_not_added_again(store, kind, split):
    index = kind.from_documents(library()[:2], store.storage_context(), transformations=[split])
    assert index.refresh_ref_docs(library()) == [False, False, True]
    before = held(index)
    assert index.refresh_ref_docs(library()) == [False] * 3 and held(index) == before


@pytest.mark.parametrize("order", [1, -1])
def test_indexes_that_share_a_context_each_follow_an_edit(index, order):
    summary = SummaryIndex.from_documents(library(), index.storage_context)
    for each in [index, summary][::order]:
        assert summarised(summary) in (LINES, EDITED)
        assert each.refresh_ref_docs(edited()) == [False, True, False]
        assert each.refresh_ref_docs(edited()) == [False] * 3
    assert summarised(summary) == sorted(texts_of(index.vector_store.get_nodes())) == EDITED
    assert set(held(index)) == set(EDITED)


def test_a_document_deleted_from_one_index_stays_in_the_other_and_comes_back(index):
    summary = SummaryIndex.from_documents(library(), index.storage_context)
    index.delete_ref_doc("bread")
    summary.delete_ref_doc("parts", delete_from_docstore=True)
    assert len(summarised(summary)) == 5 and list(index.ref_doc_info) == ["birds", "parts"]
    assert index.refresh_ref_docs(library()) == [False, True, False]
    assert summary.refresh_ref_docs(library()) == [False, False, True]
    assert summarised(summary) == LINES


def hierarchy(documents):
    parser = HierarchicalNodeParser.from_defaults(
        node_parser_ids=["large", "small"],
        node_parser_map={"large": Paragraphs(), "small": Lines()},
    )
    return parser.get_nodes_from_documents(documents)


@pytest.mark.parametrize("kind", [HEIVectorStoreIndex, VectorStoreIndex])
@pytest.mark.parametrize("awaited", [False, True])
async def test_an_edit_removes_the_parents_of_the_old_chunks(store, kind, awaited):
    nodes = hierarchy(library())
    store.docstore.add_documents(nodes)
    store.docstore.set_document_hashes({each.id_: each.hash for each in library()})
    index = kind(get_leaf_nodes(nodes), storage_context=store.storage_context())
    if awaited:
        await index.arefresh_ref_docs(edited())
    else:
        index.refresh_ref_docs(edited())
    assert not [text for text in held(index) if "yeast" in text]
    assert library()[0].text in held(index) and "rye needs a starter" in held(index)


def test_nodes_of_the_current_version_stay_in_the_docstore(index):
    index.docstore.add_documents(hierarchy(edited()[:1]))
    index.insert(library()[0])
    assert library()[0].text in held(index)


def test_a_pipelines_copy_of_a_document_goes_with_its_chunks(index, model):
    options = {"vector_store": index.vector_store, "docstore": index.docstore}
    index.vector_store.clear()
    pipeline = IngestionPipeline(transformations=[Lines(), model], **options)
    pipeline.run(documents=library())
    index.refresh_ref_docs(edited())
    assert not pipeline.run(documents=edited())
    index.delete_ref_doc("birds")
    assert not [text for text in held(index) if "yeast" in text or "owls" in text]


def test_a_pipeline_without_a_vector_store_skips_what_it_has_seen(store):
    options = {"docstore": store.docstore, "docstore_strategy": "duplicates_only"}
    pipeline = IngestionPipeline(transformations=[Lines()], **options)
    assert len(pipeline.run(documents=library())) == 6
    assert texts_of(pipeline.run(documents=edited())) == ["rye needs a starter"]


async def test_the_docstore_follows_nodes_that_are_replaced_and_deleted(index):
    index.vector_store.clear()
    nodes = [TextNode(id_=key, text=key) for key in "abc"]
    index.docstore.add_documents(nodes)
    index.insert_nodes([*nodes[1:], TextNode(id_="a", text="new")])
    await index.adelete_nodes(["b"], delete_from_docstore=True)
    index.delete_nodes(["c"])
    assert held(index) == ["c", "new"]


def test_an_index_node_does_not_hide_the_text_of_a_plain_index(store):
    index = VectorStoreIndex.from_documents(library(), store.storage_context())
    index.insert_nodes([IndexNode(text="glaciers", index_id="ice"), ImageNode(text="a kite")])
    for word, text in {"owls": "owls hunt at night", "kite": "a kite"}.items():
        assert texts_of(index.as_retriever(similarity_top_k=1).retrieve(word)) == [text]


def test_a_property_graph_reopens_as_it_was_left(path):
    options = {"kg_extractors": [SimpleLLMPathExtractor(Settings.llm)], "use_async": False}
    with HEIVectorStore(path) as store:
        index = PropertyGraphIndex.from_documents(library(), store.storage_context(), **options)
        graphs = index.property_graph_store
        graphs.upsert_nodes([EntityNode(name="cats", properties={"legs": 4})])
        for a, b in ("cats", "dogs"), ("dogs", "vans"), ("cats", "birds"):
            graphs.upsert_relations([Relation(label="chase", source_id=a, target_id=b)])
        graphs.delete(ids=["vans"])
        answer = texts_of(index.as_retriever().retrieve("owls"))
    with HEIVectorStore(path, read_only=True) as store:
        index = load_index_from_storage(store.storage_context(), **options)
        assert texts_of(index.as_retriever().retrieve("owls")) == answer != []
        copied = pickle.loads(pickle.dumps(index.property_graph_store))
        assert index.property_graph_store.graph == copied.graph == graphs.graph
        assert copied.get_triplets(["cats"])[0][0].properties == {"legs": 4}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_knowledge_graph_reopens_as_it_was_left(path):
    oracle = KnowledgeGraphIndex.from_documents(library())
    oracle.upsert_triplet(("Mice", "Eat", "Grain"))
    expected = oracle.graph_store.get_rel_map(["Owls"])
    with HEIVectorStore(path) as store:
        index = KnowledgeGraphIndex.from_documents(library(), store.storage_context())
        index.upsert_triplet(("Mice", "Eat", "Grain"))
        index.upsert_triplet(("Mice", "Fear", "Cats"))
        index.graph_store.delete("Mice", "Fear", "Cats")
    with HEIVectorStore(path) as store:
        graphs = load_index_from_storage(store.storage_context()).graph_store
        assert graphs.get_rel_map(["Owls"]) == expected and len(expected["Owls"]) == 2


def test_images_are_refused_without_a_store_of_their_own(store):
    models = {"embed_model": MockEmbedding(4), "image_embed_model": MockMultiModalEmbedding(6)}
    with pytest.raises(InputError, match="image_store="):
        MultiModalVectorStoreIndex(
            [ImageNode(text="a kite", image="aGVsbG8=")],
            storage_context=store.storage_context(),
            **models,
        )

from datetime import date

import pytest
from llama_index.core.ingestion import IngestionCache, IngestionPipeline

from hei_store.adapters.llama_index import HEIKVStore, HEIVectorStore
from tests.llama_index_adapter.parts import Lines, library, texts_of


@pytest.fixture(params=["run", "arun"])
def ingest(request, path, model):
    """Runs a pipeline as a new process would. Gives the texts it embedded, and chunks by source."""

    async def run(strategy="upserts", **inputs):
        with HEIVectorStore(path) as store:
            pipeline = IngestionPipeline(
                transformations=[Lines(), model],
                vector_store=store,
                docstore=store.docstore,
                docstore_strategy=strategy,
            )
            nodes = (
                await pipeline.arun(**inputs) if request.param == "arun" else pipeline.run(**inputs)
            )
            return texts_of(nodes), store.client.sources()

    return run


@pytest.mark.parametrize("store_doc_text", [True, False])
async def test_upserts_replace_and_delete_across_restarts(ingest, store_doc_text):
    documents, options = library(), {"store_doc_text": store_doc_text}
    assert len((await ingest(documents=documents, **options))[0]) == 6
    assert await ingest(documents=documents, **options) == (
        [],
        {"birds": 3, "bread": 2, "parts": 1},
    )
    documents[0].set_content("kites soar")
    assert await ingest(documents=documents[:1], **options) == (
        ["kites soar"],
        {"birds": 1, "bread": 2, "parts": 1},
    )
    assert await ingest("upserts_and_delete", documents=documents[2:]) == ([], {"parts": 1})
    assert (await ingest(documents=documents[:1]))[0] == ["kites soar"]


async def test_duplicates_are_skipped_unless_their_run_failed(ingest):
    broken = library()
    broken[2].set_content("unembeddable")
    with pytest.raises(ConnectionError):
        await ingest("duplicates_only", documents=broken)
    assert len((await ingest("duplicates_only", documents=library()))[0]) == 6
    assert (await ingest("duplicates_only", documents=library()))[0] == []


async def test_a_pipeline_and_the_index_agree_on_what_is_up_to_date(index, ingest):
    documents = library()
    documents[0].set_content("kites soar")
    assert await ingest("upserts_and_delete", documents=documents[:2]) == (
        ["kites soar"],
        {"birds": 1, "bread": 2},
    )
    assert index.refresh_ref_docs(documents) == [False, False, True]


async def test_chunks_of_one_document_can_arrive_in_separate_runs(ingest):
    for chunk in Lines()(library()[:1]):
        _, sources = await ingest(nodes=[chunk])
    assert sources == {"birds": 3}


def test_an_ingestion_cache_can_live_in_the_file(path, model):
    for _ in range(2):
        with HEIVectorStore(path) as store:
            cache = IngestionCache(cache=HEIKVStore(store.client))
            IngestionPipeline(transformations=[model], cache=cache).run(documents=library())
    assert len(model.seen) == 3


async def test_the_key_value_store_keeps_namespaces_apart_and_is_cleared(store):
    values, value = HEIKVStore(store.client), {"on": date(2024, 1, 1)}
    await values.aput("a'", value)
    await values.aput_all([("a'", {}), ("b", {"n": 2})], "other", batch_size=50)
    assert (await values.aget("a'"), await values.aget("b")) == (value, None)
    assert [await values.adelete("b", "other") for _ in range(2)] == [True, False]
    assert await values.aget_all("other") == {"a'": {}}
    store.clear()
    assert values.get_all() == {}


async def test_the_docstore_reads_the_collections_nodes(index):
    docstore, key = index.docstore, index.ref_doc_info["parts"].node_ids[0]
    assert (await docstore.aget_node(key)).text == "order bolt XK42 today"
    assert await docstore.adocument_exists(key) and len(docstore.docs) == 6
    for attempt in docstore.get_node, docstore.delete_document, docstore.delete_ref_doc:
        with pytest.raises(ValueError, match="'unknown'"):
            attempt("unknown")

"""A store tells its model from any other, and calls it only where a vector is involved."""

from contextlib import suppress

import pytest
from langchain_core.documents import Document as Chunk
from llama_index.core import Document, VectorStoreIndex, load_index_from_storage

from hei_store import Collection, HEIVectorStore, InputError, MismatchError
from hei_store.adapters import llama_index
from hei_store.adapters.llama_index import HEIVectorStoreIndex
from hei_store.cli.choosing import ModelChoice
from hei_store.cli.opening import model_for
from hei_store.ingest import sync_documents
from tests.embedding.service import ForLlamaIndex, Service
from tests.llama_index_adapter.parts import Lines, library


def assert_only_admits(path, service):
    with HEIVectorStore(Service(seed=1), path) as wrong:
        for attempt in wrong.similarity_search, lambda text: wrong.add_texts([text]):
            with pytest.raises(MismatchError):
                attempt("bees")
    with HEIVectorStore(service, path) as right:
        right.add_texts(["bees"])
        assert right.similarity_search("bees", k=1)[0].page_content == "bees"


@pytest.mark.parametrize("longest", [10, 100, 2000])
def test_a_model_with_an_input_limit_is_recognised(path, longest):
    HEIVectorStore.from_texts(["owls"], Service(longest=longest), path=path).close()
    assert_only_admits(path, Service(longest=longest))
    assert_only_admits(path, Service())


def test_a_wrapper_with_a_limit_opens_a_store_made_without_one(path):
    HEIVectorStore.from_texts(["owls"], Service(), path=path).close()
    assert_only_admits(path, Service(longest=100))


@pytest.mark.parametrize("outages", [{2}, {2, 3}, {2, 4}, {3}, {4}, {4, 5}, range(2, 99)])
def test_an_outage_during_the_probes_loses_no_write_and_admits_no_other_model(path, outages):
    HEIVectorStore.from_texts(["owls"], Service(outages=outages), path=path).close()
    assert_only_admits(path, Service())
    with Collection(path) as docs:
        assert (docs.count(), docs.info().model) == (2, "Service")


@pytest.mark.parametrize("outages", [{1}, {1, 2}, {2}, {3}])
def test_an_outage_during_the_check_settles_nothing(path, outages):
    HEIVectorStore.from_texts(["owls"], Service(), path=path).close()
    with HEIVectorStore(Service(seed=1, outages=outages), path) as wrong:
        with suppress(ConnectionError, MismatchError):
            wrong.collection.check_model()
        with pytest.raises(MismatchError):
            wrong.add_texts(["bees"])


def test_rows_without_a_fingerprint_tell_which_model_made_them(path):
    options = {"embed_model": ForLlamaIndex(service=Service()), "transformations": [Lines()]}
    documents = [Document(text="owls", metadata={"kind": "bird"})]
    HEIVectorStoreIndex.from_documents(documents, path=path, check_model=False, **options).close()
    assert_only_admits(path, Service())


def test_each_store_on_one_collection_is_held_to_its_own_model(path):
    HEIVectorStore.from_texts(["owls"], Service(), path=path).close()
    with Collection(path) as shared:
        wrong = HEIVectorStore(Service(seed=1), shared)
        with HEIVectorStore(Service(), shared) as right:
            assert right.similarity_search("owls")
            with pytest.raises(MismatchError):
                wrong.similarity_search("owls")


def test_reads_and_deletes_that_need_no_vector_do_not_call_the_model(path):
    options = {"path": path, "embed_model": ForLlamaIndex(service=Service())}
    HEIVectorStoreIndex.from_documents(library(), transformations=[Lines()], **options).close()
    down = Service(quota=0)
    with Collection(path) as shared:
        for place in path, shared:
            with HEIVectorStore(down, place) as store:
                (found,) = store.search("owls", "keyword")
                assert store.get_by_ids([found.id]) and store.count() == 6
                assert store.add_texts([]) == [] and store.delete(["absent"])
    with HEIVectorStoreIndex(path=path, embed_model=ForLlamaIndex(service=down)) as index:
        assert index.as_retriever(vector_store_query_mode="text_search").retrieve("owls")
        assert index.as_retriever(mode="keyword").retrieve("owls")
        assert index.refresh_ref_docs(library()) == [False] * 3
        index.delete_ref_doc("birds")
        assert list(index.ref_doc_info) == ["bread", "parts"]
    assert down.calls == 0


def test_a_plain_index_with_the_wrong_model_deletes_nothing_in_a_refresh(path):
    right, wrong = (ForLlamaIndex(service=Service(seed=seed)) for seed in (0, 1))
    with llama_index.HEIVectorStore(path, embed_model=right) as store:
        options = {"embed_model": right, "transformations": [Lines()]}
        VectorStoreIndex.from_documents(library(), store.storage_context(), **options)
    with llama_index.HEIVectorStore(path, embed_model=wrong) as store:
        index = load_index_from_storage(store.storage_context(), embed_model=wrong)
        with pytest.raises(MismatchError):
            index.refresh_ref_docs([Document(id_="birds", text="Changed.")])
        assert store.client.count() == 6


def test_the_command_line_does_not_take_a_class_for_a_model_on_the_hub(path):
    with HEIVectorStore.from_texts(["owls"], Service(), path=path) as store:
        with pytest.raises(InputError, match=r"class Service.*--model"):
            model_for(store.collection, ModelChoice())
        assert model_for(store.collection, ModelChoice("some/model")).name == "some/model"


def test_an_unchecked_store_syncs_beside_vectors_that_stand_for_other_texts(path):
    service, documents = Service(), [Chunk("bees", metadata={"source": "a"})]
    with HEIVectorStore(service, path, check_model=False) as store:
        store.add_embeddings([("owls", service.embed_query("a summary"))])
        with HEIVectorStore(service, path) as checked, pytest.raises(MismatchError):
            sync_documents(checked, documents, name="s")
        assert sync_documents(store, documents, name="s").added == ["a"]


def test_a_sync_never_takes_another_model_than_the_recorded_one(path):
    HEIVectorStore.from_texts(["owls"], Service(), path=path).close()
    store = HEIVectorStore(Service(seed=1), path, check_model=False)
    with store, pytest.raises(MismatchError):
        sync_documents(store, [Chunk("bees", metadata={"source": "a"})], name="s")

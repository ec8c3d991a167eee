"""Pickled and copied stores, retrievers and record managers."""

import copy
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
from langchain_core.indexing import index

from hei_store import Collection, HEIVectorStore, InputError
from hei_store.adapters.langchain import HEIRecordManager
from tests.langchain.models import texts_of
from tests.langchain.parts import CLONES, chunks, contents, unpickled


@pytest.mark.parametrize("borrowed", [False, True])
@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_shares_the_records_and_closes_alone(model, path, clone, borrowed):
    with Collection(path) as opened:
        store = HEIVectorStore(model, opened if borrowed else path, source_key=("t", "source"))
        store.add_documents(chunks("a", t=1))
        with clone(store) as twin:
            twin.add_documents(chunks("b", t=2), replace_sources=True)
        assert contents(store) == ["a", "b"]
        store.close()
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_a_store_in_memory_is_copied_with_its_model_but_not_pickled(store, model, clone):
    with pytest.raises(InputError, match="Give it a path"):
        unpickled(store)
    model.client = threading.Lock()  # as a service's client has
    with clone(store) as twin:
        twin.add_texts(["a"])
    assert contents(store) == ["a"]


def index_and_search(store, manager, retriever):
    with store:
        index(chunks("new", tenant="n"), manager, store, cleanup="full", key_encoder="sha256")
        return texts_of(retriever.invoke("any"))


def in_a_new_process(*things):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(index_and_search, *things).result()


def in_deep_copies(*things):
    return index_and_search(*copy.deepcopy(things))


@pytest.mark.parametrize("run", [in_a_new_process, in_deep_copies])
def test_a_managers_namespace_and_a_retrievers_filter_travel(model, path, run):
    with HEIVectorStore.from_documents(chunks("theirs", tenant="s"), model, path=path) as store:
        manager = HEIRecordManager(store, "n")
        index(chunks("old", tenant="n"), manager, store, key_encoder="sha256")
        assert run(store, manager, store.as_retriever(filter={"tenant": "n"})) == ["new"]
        assert contents(store) == ["new", "theirs"]

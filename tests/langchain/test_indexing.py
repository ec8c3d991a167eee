"""LangChain's `index()`, with its records in the store's own file."""

import time

import pytest
from langchain_core.documents import Document
from langchain_core.indexing import aindex, index

from hei_store import HEIVectorStore, InputError
from hei_store.adapters.langchain import HEIRecordManager
from tests.langchain.models import texts_of

OPTIONS = {"source_id_key": "source", "key_encoder": "sha256"}
LEFT_BY = {  # once a2 has become a3, and source b has gone
    None: ["a1", "a2", "a3", "b1"],
    "incremental": ["a1", "a3", "b1"],
    "scoped_full": ["a1", "a3", "b1"],
    "full": ["a1", "a3"],
}


def chunks(*texts):
    return [Document(text, metadata={"source": text[0]}) for text in texts]


def sync(store, *texts, cleanup="full", namespace="default", **options):
    manager = HEIRecordManager(store, namespace)
    return index(chunks(*texts), manager, store, cleanup=cleanup, **OPTIONS, **options)


def contents(store):
    return sorted(texts_of(store.similarity_search("any", k=100)))


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("cleanup", LEFT_BY)
async def test_each_cleanup_mode_works_across_a_reopen(model, path, cleanup, awaited):
    async def run(*texts):
        with HEIVectorStore(model, path) as store:
            store.collection.check_model()
            model.batches.clear()  # of the model check's test texts
            if awaited:
                manager = HEIRecordManager(store)
                await aindex(chunks(*texts), manager, store, cleanup=cleanup, **OPTIONS)
            else:
                sync(store, *texts, cleanup=cleanup)
            return contents(store)

    assert await run("a1", "a2", "b1") == ["a1", "a2", "b1"]
    assert await run("a1", "a2", "b1") == ["a1", "a2", "b1"]
    assert model.batches == []
    assert await run("a1", "a3") == LEFT_BY[cleanup]
    assert model.batches == [["a3"]]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("cleanup", "embedded"), [("scoped_full", 0), ("incremental", 1)])
def test_only_incremental_cleanup_embeds_again_a_source_that_spans_batches(
    store, cleanup, embedded
):
    for _ in range(2):
        result = sync(store, "a1", "a2", "a3", cleanup=cleanup, batch_size=2)
    assert result["num_added"] == embedded
    assert contents(store) == ["a1", "a2", "a3"]


def test_cleanup_goes_on_past_one_page(store):
    sync(store, *(f"a{n}" for n in range(7)), batch_size=3)
    assert sync(store, "a0", cleanup_batch_size=2)["num_deleted"] == 6


def test_clearing_the_store_clears_its_records(store):
    sync(store, "a1")
    store.clear()
    assert HEIRecordManager(store).list_keys() == []
    assert sync(store, "a1")["num_added"] == 1


def test_a_document_deleted_directly_is_put_back(store):
    sync(store, "a1", "b1")
    store.delete(sources=["a"])
    assert sync(store, "a1", "b1")["num_added"] == 1
    assert contents(store) == ["a1", "b1"]


def test_a_namespace_cleans_up_only_its_own(store):
    store.add_texts(["by hand"])
    sync(store, "a1", namespace="wiki")
    sync(store, "c1", namespace="mail")
    sync(store, namespace="wiki")
    assert contents(store) == ["by hand", "c1"]


def test_a_failed_run_leaves_nothing_that_the_next_cannot_clean_up(store, model):
    sync(store, "a1", cleanup="incremental")
    model.table["a2"] = [float("nan")] * 8
    with pytest.raises(InputError):
        sync(store, "a1", "a2", cleanup="incremental")
    sync(store, "a3", cleanup="incremental")
    assert contents(store) == ["a3"]


@pytest.mark.parametrize("batch_size", [2, 100])
def test_windows_read_in_order_after_an_edit(store, batch_size):
    sync(store, "a1", "a2", "a3", "a4")
    edited = ["a0", "a1", "a2 edited", "a4", "a3"]
    sync(store, *edited, batch_size=batch_size)
    assert texts_of(store.similarity_search("a1", k=1, window=9)) == ["\n".join(edited)]


def test_keys_are_listed_by_time_and_group(store):
    manager = HEIRecordManager(store)
    manager.update(["a", "b"], group_ids=["x", None])
    between = manager.get_time()
    manager.update(["c"], group_ids=["x"])
    assert manager.exists(["c", "d"]) == [True, False]
    assert sorted(manager.list_keys(before=between)) == ["a", "b"]
    assert manager.list_keys(after=between) == ["c"]
    assert sorted(manager.list_keys(group_ids=["x"])) == ["a", "c"]
    assert len(manager.list_keys(limit=2)) == 2
    with pytest.raises(InputError, match="future"):
        manager.update(["d"], time_at_least=time.time() + 60)
    with pytest.raises(InputError, match="1 keys but 2"):
        manager.update(["d"], group_ids=["x", "y"])

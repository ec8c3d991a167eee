"""When a store calls its model, and what is held meanwhile."""

import sqlite3
from contextlib import closing

import pytest

from hei_store import HEIVectorStore
from hei_store.adapters.langchain import HEIRecordManager
from tests.langchain.models import Model
from tests.langchain.parts import chunks, index_texts


class Limited(Model):
    """Fails on a batch that has the text "late"."""

    def embed_documents(self, texts):
        if "late" in texts:
            raise ConnectionError
        return super().embed_documents(texts)


def test_what_needs_no_vector_calls_no_model(model, path):
    with HEIVectorStore(model, path) as store:
        index_texts(store, "n", "owls", "bees")
    model.embed_query = model.embed_documents = None
    with HEIVectorStore(model, path) as store:
        (found,) = store.as_retriever(search_type="keyword", window=1).invoke("owls")
        assert found.page_content == "owls\nbees"
        assert store.get_by_ids([found.id]) and len(HEIRecordManager(store, "n").list_keys()) == 2
        assert index_texts(store, "n", "owls")["num_deleted"] == 1
        store.delete(sources=["faq.md"])
        assert store.count() == 0


@pytest.mark.parametrize("call", ["search", "write"])
def test_the_model_is_checked_outside_any_transaction(model, path, call):
    blocked = []

    class Watching(Model):
        def embed_documents(self, texts):
            with closing(sqlite3.connect(path, timeout=0)) as sql:
                blocked.append(sql.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])
            return super().embed_documents(texts)

    with (
        HEIVectorStore.from_texts(["a"], model, path=path),
        HEIVectorStore(Watching(), path) as store,
    ):
        if call == "search":
            store.similarity_search("a")
        else:
            store.collection.upsert(["b"], [model.embed_query("b")])
    assert blocked == [0]


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("in_memory", [False, True])
async def test_a_failed_from_documents_keeps_what_was_paid_for(model, path, in_memory, awaited):
    path = None if in_memory else path
    documents = chunks(*map(str, range(20)), "late")

    async def build(model):
        if awaited:
            return await HEIVectorStore.afrom_documents(documents, model, path=path, batch_size=5)
        return HEIVectorStore.from_documents(documents, model, path=path, batch_size=5)

    with pytest.raises(ConnectionError):
        await build(Limited())
    with await build(model) as store:
        assert store.count() == 21
    assert sum(text.isdigit() for batch in model.batches for text in batch) == 2

import pytest

from hei_store import HEIVectorStore
from hei_store.ingest import sync
from hei_store.model.entries import KEPT
from tests.embedding.service import Service
from tests.ingest.parts import Counting, chunks, texts_by_source


def test_a_retry_on_shards_uses_the_vectors_that_were_paid_for(sharded):
    texts = [f"text {n}" for n in range(100)]
    store = HEIVectorStore(service := Service(quota=80), sharded, check_model=False)
    with pytest.raises(ConnectionError):
        store.add_texts(texts, batch_size=20)
    assert sharded.count() == 0
    service.quota = None
    store.add_texts(texts, batch_size=20)
    assert (sharded.count(), len(service.bill), sharded.entries(KEPT).find()) == (100, 102, [])


def test_a_sync_finds_stored_text_on_any_shard(sharded):
    old, embedder = {name: [f"{name} text"] for name in "abcd"}, Counting().embedder
    sync(sharded, chunks(**old), embedder, name="s", check_model=False)
    new = {"a": ["new"], "e": [f"{name} text" for name in "abcd"]}
    assert sync(sharded, chunks(**new), embedder, name="s", check_model=False).embedded == 1
    assert texts_by_source(sharded) == new

"""Windows after edits, when the store is handed only the chunks that changed."""

import random

import pytest
from langchain_core.documents import Document
from langchain_core.indexing import InMemoryRecordManager, index

from hei_store import HEIVectorStore
from tests.embedding.service import Service
from tests.langchain.parts import chunks, window

LAYOUTS = {  # the metadata of the chunk at each of 24 places
    "offsets": lambda at: {"start_index": 10 * at},
    "pages": lambda at: {"page": at // 4, "label": f"p{at // 4}", "start_index": at % 4},
    "sections": lambda at: {"heading": f"h{at // 4}", "start_index": at % 4},
    "rows": lambda at: {"row": at},
    "a key for each chunk": lambda at: {"start_index": at, "length": 100 + at},
}


@pytest.mark.parametrize("batch_size", [5, 100])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_edited_inserted_and_removed_chunks_keep_the_order(store, layout, batch_size):
    rng, managers = random.Random(0), {name: InMemoryRecordManager(name) for name in "ns"}
    for _ in range(5):
        for tenant, manager in managers.items():
            places = [at for at in range(24) if at % 4 == 0 or rng.random() < 0.8]
            texts = [f"{tenant}{at}v{rng.choice('0001')}" for at in places]
            documents = [
                Document(text, metadata={"source": "a", "tenant": tenant} | LAYOUTS[layout](at))
                for text, at in zip(texts, places, strict=True)
            ]
            options = {"cleanup": "full", "key_encoder": "sha256", "batch_size": batch_size}
            index(documents, manager, store, **options)
            assert window(store, texts[0], filter={"tenant": tenant}).split() == texts


def at_offsets(*pairs):
    return [chunks(text, start_index=offset)[0] for text, offset in pairs]


def test_shuffled_chunks_are_put_in_order_of_their_offsets(store):
    store.add_documents(at_offsets(("c", 20), ("a", 0), ("b", 10)))
    assert window(store, "a") == "a b c"


def test_offsets_that_start_again_leave_the_order_as_given(store):
    store.add_documents(at_offsets(("a", 0), ("b", 10), ("c", 0), ("d", 9)))
    store.add_documents(at_offsets(("e", 0), ("f", -1)))
    assert window(store, "a") == "a b c d e f"


def test_a_new_chunk_goes_between_the_stored_ones_that_it_is_listed_with(store):
    for ids in "bdf", "abcdefg":
        store.add_documents(chunks(*ids), ids=list(ids))
    assert window(store, "a") == "a b c d e f g"
    store.add_documents(chunks(*"hfb"), ids=list("hfb"))
    assert window(store, "a") == "a b c d e f g h"


@pytest.mark.parametrize("counter", ["start_index", "chunk_index"])
@pytest.mark.parametrize("at_once", [1, 3])
def test_sections_added_in_turn_are_not_interleaved(counter, at_once):
    documents = [
        Document(f"{section}{n}", metadata={"source": "book", counter: n})
        for section in "abc"
        for n in range(3)
    ]
    with HEIVectorStore(Service()) as store:
        for first in range(0, len(documents), at_once):
            store.add_documents(documents[first : first + at_once])
        records = sorted(store.collection.records(), key=lambda record: record.position)
    assert [record.text for record in records] == [d.page_content for d in documents]

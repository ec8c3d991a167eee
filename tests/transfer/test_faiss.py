from types import SimpleNamespace

import faiss
import numpy as np
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding

from hei_store import InputError
from hei_store.transfer import from_faiss

MODEL = DeterministicFakeEmbedding(size=8)
TEXTS = [f"text {n}" for n in range(200)]
VECTORS = np.array(MODEL.embed_documents(TEXTS), np.float32)


def store_on(kind, metric=faiss.METRIC_L2, normalize=False):
    """A real index, in the attributes of the retired langchain-community's `FAISS`."""
    index, vectors = faiss.index_factory(8, kind, metric), VECTORS.copy()
    if normalize:
        faiss.normalize_L2(vectors)
    index.train(vectors)
    index.add(vectors)
    documents = {f"id{n}": Document(text, metadata={"n": n}) for n, text in enumerate(TEXTS)}
    return SimpleNamespace(
        index=index,
        docstore=SimpleNamespace(search=lambda key: documents.get(key, f"ID {key} not found.")),
        index_to_docstore_id=dict(enumerate(documents)),
        embedding_function=MODEL,
        distance_strategy="COSINE",  # which LangChain lets disagree with the index
        _normalize_L2=normalize,
    )


@pytest.mark.parametrize(
    ("metric", "normalize", "ours"),
    [
        (faiss.METRIC_L2, False, "euclidean"),
        (faiss.METRIC_INNER_PRODUCT, False, "dot"),
        (faiss.METRIC_L2, True, "cosine"),
    ],
)
def test_the_new_store_ranks_as_the_index_did(path, metric, normalize, ours):
    old = store_on("Flat", metric, normalize)
    new = from_faiss(old, path)
    _, (rows,) = old.index.search(np.array([MODEL.embed_query("question")], np.float32), 10)
    assert new.collection.config.metric == ours
    assert new.similarity_search("question", k=10) == [
        Document(TEXTS[n], id=f"id{n}", metadata={"n": n}) for n in rows
    ]


@pytest.mark.parametrize("kind", ["Flat", "HNSW8", "IVF4,Flat"])
def test_vectors_arrive_exactly(kind):
    records = from_faiss(store_on(kind)).collection.records()
    assert np.array_equal([record.vector for record in records], VECTORS)


def test_what_cannot_be_copied_faithfully_is_refused(path):
    torn = store_on("Flat")
    torn.index_to_docstore_id[5] = "missing"
    for old, message in [
        (store_on("SQ8"), "original vectors"),
        (store_on("Flat", faiss.METRIC_L1), "metrics"),
        (torn, "no document 'missing'"),
        ("faiss_index", "not str"),
    ]:
        with pytest.raises(InputError, match=message):
            from_faiss(old, path)
    assert not path.exists()

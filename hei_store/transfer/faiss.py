"""Taking over a LangChain FAISS store that is already in memory."""

from typing import TYPE_CHECKING, Any

from hei_store.model.config import Metric
from hei_store.model.errors import InputError
from hei_store.transfer.loading import PathLike

if TYPE_CHECKING:
    from hei_store.adapters.langchain import HEIVectorStore

_METRICS: dict[int, Metric] = {0: "dot", 1: "euclidean"}  # METRIC_INNER_PRODUCT and METRIC_L2
_LOSSLESS = {"IndexFlat", "IndexHNSWFlat", "IndexIVFFlat", "IndexNSGFlat"}


def from_faiss(
    store: Any, path: PathLike | None = None, collection: str = "default"
) -> HEIVectorStore:
    """A store with the ids, documents, vectors and embedding model of a LangChain `FAISS` one.

    Nothing is embedded again, and all rows are written or none. The metric comes from the index,
    since `distance_strategy` is often set to one that the index does not use; a store that
    normalises its vectors is cosine. An index of compressed vectors is an `InputError`.
    """
    from langchain_core.documents import Document

    from hei_store.adapters.langchain import HEIVectorStore

    if not all(hasattr(store, name) for name in ("index", "docstore", "index_to_docstore_id")):
        raise InputError(f"from_faiss takes LangChain's FAISS store, not {type(store).__name__}.")
    index, numbered = store.index, store.index_to_docstore_id
    if not _LOSSLESS & {kind.__name__ for kind in type(index).__mro__}:
        raise InputError(
            f"An {type(index).__name__} does not give back its original vectors. Embed the"
            " documents again with HEIVectorStore.from_documents."
        )
    if index.metric_type not in _METRICS:
        raise InputError("Only FAISS's inner product and L2 metrics can be taken over.")
    if numbered.keys() != set(range(index.ntotal)):
        raise InputError(f"The index has {index.ntotal:,} vectors, for {len(numbered):,} ids.")
    ids = [numbered[row] for row in range(index.ntotal)]
    documents = [store.docstore.search(key) for key in ids]
    for key, document in zip(ids, documents, strict=True):
        if not isinstance(document, Document):
            raise InputError(f"The docstore has no document {key!r}.")
    vectors = index.reconstruct_n(0, index.ntotal) if ids else []
    embedding = getattr(store, "embedding_function", None)
    return HEIVectorStore.from_embeddings(
        zip((document.page_content for document in documents), vectors, strict=True),
        embedding if hasattr(embedding, "embed_query") else None,
        [document.metadata for document in documents],
        ids,
        path=path,
        collection=collection,
        metric="cosine" if getattr(store, "_normalize_L2", False) else _METRICS[index.metric_type],
    )

"""`HEIVectorStore`: a collection behind LlamaIndex's vector store interface."""

import os
from collections.abc import Iterable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, Self, Unpack, cast

from fsspec import AbstractFileSystem  # type: ignore[import-untyped]
from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]
from llama_index.core import StorageContext
from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.schema import BaseNode
from llama_index.core.vector_stores import VectorStoreQuery, VectorStoreQueryResult
from llama_index.core.vector_stores.simple import SimpleVectorStore
from llama_index.core.vector_stores.types import DEFAULT_PERSIST_DIR, BasePydanticVectorStore
from pydantic import Field, PrivateAttr

from hei_store.adapters.common import Closing, Location, Settings, facets, open_collection, threaded
from hei_store.adapters.llama_index.docstore import HEIDocumentStore
from hei_store.adapters.llama_index.embeddings import embedder_of
from hei_store.adapters.llama_index.filters import (
    SOURCE_KEY,
    NodeFilter,
    tree_of,
    unsplit,
    with_ids,
)
from hei_store.adapters.llama_index.graphs import HEIGraphStore, HEIPropertyGraphStore
from hei_store.adapters.llama_index.index_store import HEIIndexStore
from hei_store.adapters.llama_index.nodes import node_of, records_of
from hei_store.adapters.llama_index.search import search
from hei_store.collection import Collection
from hei_store.model.checks import checked_text, names
from hei_store.model.config import DEFAULT_RECALL
from hei_store.model.errors import InputError
from hei_store.model.records import Record
from hei_store.runtime.staging import staged


class HEIVectorStore(BasePydanticVectorStore, Closing):
    """A LlamaIndex vector store in one file, or in memory if there is no `path`.

    Given the `embed_model`, the store records which model made its vectors, and another is a
    `MismatchError`. The `settings` are `Collection`'s, and `store.client` is that collection.
    `path` may also be a collection that is already open, which then stays its owner's to close.
    """

    stores_text: bool = True
    path: str | None = Field(default=None, frozen=True)
    collection: str = Field(default="default", frozen=True)
    recall: float = Field(default=DEFAULT_RECALL, frozen=True)
    read_only: bool = Field(default=False, frozen=True)
    _client: Collection = PrivateAttr()
    _owns_client: bool = PrivateAttr()

    def __init__(
        self,
        path: Location = None,
        collection: str = "default",
        *,
        embed_model: BaseEmbedding | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        for name in "stores_text", "is_embedding_query":  # fields that `from_dict` passes
            if cast(dict[str, object], settings).pop(name, True) is not True:
                raise InputError(f"{name} is always True for a HEIVectorStore. Leave it out.")
        embedder = None if embed_model is None else embedder_of(embed_model)
        client, owned = open_collection(path, collection, embedder, settings, "embed_model")
        fields: dict[str, Any] = {
            "path": client.path and str(client.path),
            "collection": client.name,
            "recall": client.recall,
            "read_only": client.read_only,
        }
        super().__init__(**fields)
        self._client, self._owns_client = client, owned

    @classmethod
    def class_name(cls) -> str:
        return "HEIVectorStore"

    @property
    def client(self) -> Collection:
        # `self._client` is slow: pydantic raises and catches an error to find a private attribute.
        client: Collection = self.__pydantic_private__["_client"]  # type: ignore[index]
        return client

    @property
    def docstore(self) -> HEIDocumentStore:
        """The docstore in the same file, for an `IngestionPipeline`."""
        return HEIDocumentStore(self.client)

    def storage_context(self, **others: Any) -> StorageContext:
        """This store with the file's docstore, index store and graph stores, and any `others`."""
        ours: dict[str, Any] = {
            "docstore": self.docstore,
            "index_store": HEIIndexStore(self.client),
            "graph_store": HEIGraphStore(self.client),
            "property_graph_store": HEIPropertyGraphStore(self.client),
            "image_store": _NoImageStore(),
        }
        return StorageContext.from_defaults(vector_store=self, **ours | others)

    def add(self, nodes: Sequence[BaseNode], **kwargs: Any) -> list[str]:
        """Add all of the nodes or none, replacing any with the same ids. Return the ids.

        `kwargs` are ignored: an index passes on whatever it was given for its transformations.
        """
        records = records_of(nodes)
        for row, record in enumerate(records):
            if not record.vector.size:
                raise InputError(f"Row {row} has no embedding. Insert it through an index.")
        self.client.put(records)
        return [record.id for record in records]

    def query(self, query: VectorStoreQuery, **kwargs: Any) -> VectorStoreQueryResult:
        """Search in the default, mmr, hybrid, text_search or sparse mode. Higher is better.

        `kwargs` are the options of `Collection.search`, `mmr_threshold` and `mmr_prefetch_k`.
        """
        return search(self.client, query, kwargs)

    def get_nodes(
        self,
        node_ids: list[str] | None = None,
        filters: NodeFilter = None,
        *,
        embeddings: bool = False,
    ) -> list[BaseNode]:
        """The nodes that meet both conditions, in the order of `node_ids` or else oldest first."""
        tree, keys = tree_of(filters), None if node_ids is None else names("node_ids", node_ids)
        if keys is not None and tree is not None:
            passing = {r.id: r for r in self.client.records(tree_of(tree, with_ids(keys)))}
            records: Iterable[Record] = [passing[key] for key in keys if key in passing]
        else:
            records = self.client.records(tree) if keys is None else self.client.get(keys)
        return [node_of(record, embeddings) for record in records]

    def facets(self, key: str, filters: NodeFilter = None) -> dict[Any, int]:
        """How many matching nodes have each value of a metadata key, most common first."""
        return facets(self.client, key, tree_of(filters), SOURCE_KEY)

    def delete(self, ref_doc_id: str, **delete_kwargs: Any) -> None:
        """Delete a document's chunks, or the node with this id if it was stored unsplit.

        LlamaIndex refreshes a document by deleting it first, so the wrong model is refused here.
        """
        self.client.check_model()
        self.delete_unchecked(ref_doc_id, **delete_kwargs)

    def delete_unchecked(self, ref_doc_id: str, **delete_kwargs: Any) -> None:
        """`delete`, without calling the model."""
        _refuse(delete_kwargs)
        keys = [checked_text("ref_doc_id", ref_doc_id)]
        self.client.delete(sources=keys)
        if unsplit(self.client, keys):
            self.client.delete(keys)

    def delete_nodes(
        self, node_ids: list[str] | None = None, filters: NodeFilter = None, **delete_kwargs: Any
    ) -> None:
        """Delete the nodes that meet both conditions. With neither, raise an `InputError`."""
        _refuse(delete_kwargs)
        self.client.delete(node_ids, filter=tree_of(filters))

    def clear(self) -> None:
        """Delete every node, and empty the docstore and the index store."""
        self.client.clear()

    async_add = threaded(add)
    aquery = threaded(query)
    aget_nodes = threaded(get_nodes)
    adelete = threaded(delete)
    adelete_nodes = threaded(delete_nodes)
    aclear = threaded(clear)

    def persist(self, persist_path: str, fs: AbstractFileSystem | None = None) -> None:
        """Save an in-memory store as `persist_path` with the suffix .hei. A file is always saved.

        Nothing goes under the JSON name, which LlamaIndex would load as an empty store.
        """
        if self.path is not None:
            return
        if fs is not None and not isinstance(fs, LocalFileSystem):
            raise InputError("A store can be saved only on a local disk. Save it, then copy it.")
        target = Path(persist_path).with_suffix(".hei")
        if Path(f"{target}-wal").exists():
            raise InputError(f"{target} is in use. Close it before saving over it.")
        with staged(target) as partial:
            self.client.backup(partial)

    @classmethod
    def from_persist_path(cls, persist_path: str | os.PathLike[str], **options: Any) -> Self:
        """Open the file that `persist` saved, or raise a `NotFoundError`. Writes go to the file."""
        return cls(Path(persist_path).with_suffix(".hei"), create=False, **options)

    @classmethod
    def from_persist_dir(
        cls,
        persist_dir: str | os.PathLike[str] = DEFAULT_PERSIST_DIR,
        namespace: str = "default",
        **options: Any,
    ) -> Self:
        """`from_persist_path` for a store that `StorageContext.persist` saved."""
        return cls.from_persist_path(Path(persist_dir, f"{namespace}__vector_store.hei"), **options)

    def close(self) -> None:
        if self._owns_client:
            self.client.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has a handle of its own on the same collection."""
        return {"client": self.client}

    def __setstate__(self, state: dict[str, Any]) -> None:
        HEIVectorStore.__init__(self, state["client"])
        self._owns_client = True

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        twin = self.__copy__()
        twin._client, twin._owns_client = deepcopy(self.client, memo), True
        return twin


class _NoImageStore(SimpleVectorStore):
    """LlamaIndex's default would hold images in memory, where no retriever finds them."""

    def add(self, nodes: Sequence[BaseNode], **add_kwargs: Any) -> list[str]:
        raise InputError(
            "Images need a collection of their own. Use"
            ' store.storage_context(image_store=HEIVectorStore(path, "images")).'
        )


def _refuse(unknown: dict[str, Any]) -> None:
    """Raise for any of these arguments, since ignoring a condition would delete too much."""
    for name in unknown:
        raise InputError(f"Unknown argument {name!r}. Use delete_nodes(node_ids, filters).")

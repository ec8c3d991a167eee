"""The index store, in the collection's file."""

from llama_index.core.data_structs.data_structs import IndexDict, IndexLPG, IndexStruct
from llama_index.core.data_structs.document_summary import IndexDocumentSummary
from llama_index.core.graph_stores.types import VECTOR_SOURCE_KEY
from llama_index.core.schema import ImageNode, IndexNode
from llama_index.core.storage.index_store.keyval_index_store import KVIndexStore

from hei_store.adapters.common import threaded
from hei_store.adapters.llama_index.kvstore import HEIKVStore
from hei_store.adapters.llama_index.nodes import node_of
from hei_store.collection import Collection

DEFAULT_INDEX_ID = "default"


class HEIIndexStore(KVIndexStore):
    """The index store for a collection.

    LlamaIndex opens an index from its saved *struct*. A collection needs none to be searched, so a
    blank one stands in, and opening an index writes nothing.
    """

    def __init__(self, collection: Collection) -> None:
        self._records = collection
        super().__init__(HEIKVStore(collection))

    def index_structs(self) -> list[IndexStruct]:
        stored = super().index_structs()
        if any(isinstance(struct, IndexDict) for struct in stored):
            return stored
        return stored if stored and self._all_belong_to(stored) else [*stored, blank()]

    def summary_ids(self) -> list[str]:
        """The nodes that a `DocumentSummaryIndex` has written."""
        structs = [s for s in super().index_structs() if isinstance(s, IndexDocumentSummary)]
        return [key for struct in structs for key in struct.summary_ids]

    def _all_belong_to(self, structs: list[IndexStruct]) -> bool:
        """Whether every record is a summary or an entity of one of these indexes."""
        theirs = len(self._records.get(self.summary_ids()))
        if any(isinstance(struct, IndexLPG) for struct in structs):
            theirs += self._records.count({VECTOR_SOURCE_KEY: {"$exists": True}})
        return self._records.count() <= theirs

    def get_index_struct(self, struct_id: str | None = None) -> IndexStruct | None:
        stored = super().get_index_struct(struct_id)
        return blank() if stored is None and struct_id == DEFAULT_INDEX_ID else stored

    def add_index_struct(self, index_struct: IndexStruct) -> None:
        if type(index_struct) is IndexDict and self._hides_text(index_struct):
            index_struct.nodes_dict.clear()
        if index_struct != self.get_index_struct(index_struct.index_id):
            super().add_index_struct(index_struct)

    def _hides_text(self, struct: IndexDict) -> bool:
        """Whether a struct lists only images and index nodes, as a plain `VectorStoreIndex` does.

        That index would then search only the listed nodes, and miss all of the text.
        """
        ids = list(struct.nodes_dict)
        return 0 < len(ids) < self._records.count() and all(
            isinstance(node_of(record), ImageNode | IndexNode)
            for key in ids
            for record in self._records.get([key])
        )

    async_index_structs = threaded(index_structs)
    aget_index_struct = threaded(get_index_struct)
    async_add_index_struct = threaded(add_index_struct)


def blank() -> IndexDict:
    return IndexDict(index_id=DEFAULT_INDEX_ID)

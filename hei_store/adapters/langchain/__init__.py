"""hei_store for LangChain."""

from hei_store.adapters.langchain.documents import records_of
from hei_store.adapters.langchain.embeddings import LocalEmbeddings, embedder_of
from hei_store.adapters.langchain.filters import HEITranslator
from hei_store.adapters.langchain.key_value import HEIByteStore, HEIDocStore
from hei_store.adapters.langchain.record_manager import HEIRecordManager
from hei_store.adapters.langchain.search import HEIRetriever
from hei_store.adapters.langchain.store import HEIVectorStore

__all__ = [
    "HEIByteStore",
    "HEIDocStore",
    "HEIRecordManager",
    "HEIRetriever",
    "HEITranslator",
    "HEIVectorStore",
    "LocalEmbeddings",
    "embedder_of",
    "records_of",
]

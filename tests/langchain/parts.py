"""Chunks of one file, and ways to index, read and copy them."""

import copy
import pickle

from langchain_core.documents import Document
from langchain_core.indexing import index

from hei_store.adapters.langchain import HEIRecordManager


def unpickled(thing):
    return pickle.loads(pickle.dumps(thing))


CLONES = [copy.copy, copy.deepcopy, unpickled]


def chunks(*texts, **metadata):
    return [Document(text, metadata={"source": "faq.md"} | metadata) for text in texts]


def index_texts(store, namespace, *texts, **options):
    manager = HEIRecordManager(store, namespace)
    return index(chunks(*texts), manager, store, cleanup="full", key_encoder="sha256", **options)


def window(store, text, **options):
    """All of the document around the chunk with this text."""
    (found,) = store.similarity_search(text, k=1, window=999, **options)
    return found.page_content.replace("\n", " ")


def contents(store):
    return sorted(record.text for record in store.collection.records())

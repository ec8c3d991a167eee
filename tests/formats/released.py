"""The contents of `format-1-frameworks.hei` and `format-1-sharded/`, and how they were made.

The first release (commit 9e032ca) wrote them, and they never change. To make such files, put that
release's `hei_store`, its dependencies and then this repository on PYTHONPATH. In an empty folder:

    python -m tests.formats.released
"""

import hashlib
import os
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
from langchain_core import documents, embeddings, indexing
from llama_index.core import Document, MockEmbedding
from llama_index.core.ingestion import IngestionCache, IngestionPipeline
from llama_index.core.node_parser import TokenTextSplitter
from tokenizers import Tokenizer, models, pre_tokenizers

from hei_store import Collection, Embedder, HEIVectorStore, Record
from hei_store.adapters.langchain import HEIRecordManager
from hei_store.adapters.llama_index import HEIKVStore, HEIVectorStoreIndex
from hei_store.ingest import sync_documents, sync_folder
from hei_store.local_model import LocalModel

TOPICS = {
    "birds": ["Swallows winter in Africa.", "Swallows fly north in April."],
    "bread": ["Yeast makes dough rise.", "Bake the loaf until brown."],
    "pumps": ["Pump XK-42 needs a seal.", "Valve V-7 leaks at night."],
}
SHARDED_ROWS = 700
embedded = []  # every passage that a model below has been given


def vector_of(text):
    return np.frombuffer(hashlib.shake_128(text.encode()).digest(8), np.int8).tolist()


def vectors_of(texts):
    embedded.extend(texts)
    return [*map(vector_of, texts)]


class LangChainModel(embeddings.Embeddings):
    embed_documents = staticmethod(vectors_of)
    embed_query = staticmethod(vector_of)


class LlamaModel(MockEmbedding):
    def _get_text_embedding(self, text):
        return vectors_of([text])[0]

    def _get_query_embedding(self, query):
        return vector_of(query)


def folder_model():
    """It counts a token for each word and each full stop."""
    model, tokenizer = LocalModel("hashes"), Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    model._transformer = SimpleNamespace(max_seq_length=9, tokenizer=tokenizer, prompts={})
    model.embedder = Embedder("hashes", vectors_of, vector_of)
    return model


def chunks_of(topics):
    return [
        documents.Document(text, metadata={"source": name})
        for name, texts in topics.items()
        for text in texts
    ]


def index_with_langchain(collection, topics):
    store = HEIVectorStore(LangChainModel(), collection)
    manager = HEIRecordManager(store, namespace="wiki")
    return indexing.index(chunks_of(topics), manager, store, cleanup="full", key_encoder="sha256")


def sync_with_langchain(collection, topics):
    store = HEIVectorStore(LangChainModel(), collection)
    return sync_documents(store, chunks_of(topics), name="wiki")


def llama_documents(topics):
    return [Document(id_=name, text="\n".join(texts)) for name, texts in topics.items()]


def llama_splitter():
    return TokenTextSplitter(
        chunk_size=8, chunk_overlap=0, separator="\n", tokenizer=str.split, backup_separators=[]
    )


def llama_index_of(collection):
    model = LlamaModel(8)
    return HEIVectorStoreIndex(
        path=collection, embed_model=model, transformations=[llama_splitter()]
    )


def ingest_with_llama_index(collection, topics):
    index = llama_index_of(collection)
    pipeline = IngestionPipeline(
        transformations=[llama_splitter(), LlamaModel(8)],
        vector_store=index.vector_store,
        docstore=index.docstore,
        docstore_strategy="upserts_and_delete",
        cache=IngestionCache(cache=HEIKVStore(collection)),
    )
    return pipeline.run(documents=llama_documents(topics))


def sync_files(collection, folder, topics, **options):
    for file in folder.iterdir():
        file.unlink()
    for name, texts in (topics | {"draft": ["Not for the index."]}).items():
        (folder / f"{name}.txt").write_bytes("\n\n".join(texts).encode())
    return sync_folder(collection, folder, folder_model(), **options)


def make_frameworks(path):
    """A collection for each way of keeping documents up to date."""
    with Collection(path, "record-manager") as docs:
        index_with_langchain(docs, TOPICS)
    with Collection(path, "sync") as docs:
        sync_with_langchain(docs, TOPICS)
    with Collection(path, "llama-index") as docs:
        index = llama_index_of(docs)
        index.set_index_id("notes")
        index.refresh_ref_docs(llama_documents(TOPICS))
    with Collection(path, "pipeline") as docs:
        ingest_with_llama_index(docs, TOPICS)
    with Collection(path, "folder") as docs, TemporaryDirectory() as folder:
        sync_files(docs, Path(folder), TOPICS, exclude=["draft.txt"])


def sharded_record(n):
    metadata = {"n": n, "day": date.fromordinal(737_000 + n)}
    source = None if n % 7 == 0 else f"{n // 10}.txt"
    position = None if source is None else n % 10
    return Record(str(n), vector_of(str(n)), f"Row part{n}", metadata, source, position)


def make_sharded(folder):
    """Two shards, each with a learned index and a tail, and a record manager's entries."""
    from hei_store import ShardedCollection
    from tests.sharding import cluster

    cluster.SETTINGS["PYTHONPATH"] = os.environ["PYTHONPATH"]
    with cluster.two_nodes():
        docs = ShardedCollection(folder, "docs", shards=2)
        index_with_langchain(docs, TOPICS)
        docs.put(map(sharded_record, range(SHARDED_ROWS + 1)))
        docs.delete([str(SHARDED_ROWS)])
        docs.put(map(sharded_record, range(20)))
        docs.stop()


if __name__ == "__main__":
    make_frameworks("format-1-frameworks.hei")
    make_sharded("format-1-sharded")

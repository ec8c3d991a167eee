import numpy as np
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from llama_index.core import Document as LlamaDocument
from llama_index.core.embeddings import MockEmbedding
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.schema import MetadataMode, TextNode

from hei_store import HEIVectorStore
from hei_store.adapters import llama_index
from hei_store.embedding.embedder import BATCH
from hei_store.ingest import sync_documents, sync_nodes
from tests.ingest.parts import count_reads, prose, vector_of


class Hashed(MockEmbedding):
    def _get_text_embedding(self, text):
        return vector_of(text).tolist()


def test_langchain_documents_follow_edits_renames_and_deletions(path):
    def documents(**texts):
        return [Document(text, metadata={"source": name}) for name, text in texts.items()]

    store = HEIVectorStore(DeterministicFakeEmbedding(size=8), path)
    sync_documents(store, documents(a="same", b="old", c="renamed", d="gone"), name="wiki")
    report = sync_documents(store, documents(a="same", b="new", e="renamed"), name="wiki")
    assert (report.unchanged, report.updated, report.added) == (["a"], ["b"], ["e"])
    assert (report.removed, report.embedded, report.reused) == (["c", "d"], 1, 1)
    assert store.similarity_search("renamed", k=1)[0].metadata == {"source": "e"}
    assert store.collection.count() == 3


def test_nodes_are_embedded_as_llama_index_would_and_only_when_that_text_changes(path):
    def nodes(author):
        document = LlamaDocument(text=prose(30), id_="guide", metadata={"author": author})
        split = SentenceSplitter(chunk_size=128, chunk_overlap=0, tokenizer=str.split)
        return [*split([document]), TextNode(text="unsplit", id_="note", metadata={"n": 1})]

    store, model = llama_index.HEIVectorStore(path=path), Hashed(embed_dim=8)
    first = sync_nodes(store, nodes("A"), model, name="wiki")
    assert first.embedded == store.client.count() > 2
    assert sync_nodes(store, nodes("A"), model, name="wiki").embedded == 0
    latest = nodes("B")
    assert sync_nodes(store, latest, model, name="wiki").embedded == first.embedded - 1
    assert store.client.count() == len(latest)
    for node, record in zip(latest, store.client.get([n.id_ for n in latest]), strict=True):
        assert np.array_equal(record.vector, vector_of(node.get_content(MetadataMode.EMBED)))


def test_nodes_that_share_a_text_are_told_apart_without_rereading_them_all(monkeypatch):
    def footers(prefix, numbers):
        return [TextNode(id_=f"{prefix}{n}", text="footer", metadata={"n": n}) for n in numbers]

    store, model, count = llama_index.HEIVectorStore(), Hashed(embed_dim=8), 12 * BATCH
    read = count_reads(store.client, monkeypatch)
    assert sync_nodes(store, footers("a", range(count)), model, name="a").embedded == count
    assert not read
    copies = footers("b", range(count + 1))
    assert sync_nodes(store, copies, model, name="b").embedded == 1
    assert len(read) < 3 * store.client.count() + count  # the lookups, then the vectors
    for node, record in zip(copies, store.client.get([n.id_ for n in copies]), strict=True):
        assert np.array_equal(record.vector, vector_of(node.get_content(MetadataMode.EMBED)))


def test_a_node_reuses_the_vector_of_a_plain_record_with_its_whole_passage():
    store, model = llama_index.HEIVectorStore(), Hashed(embed_dim=8)
    store.client.upsert(["plain"], [vector_of("n: 1\n\nbody")], ["n: 1\n\nbody"])
    node = TextNode(text="body", metadata={"n": 1})
    assert sync_nodes(store, [node], model, name="s").embedded == 0

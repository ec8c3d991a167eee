"""No model is given the surrogates that PDF extractors leave, as tokenizers refuse them."""

from langchain_core.embeddings import DeterministicFakeEmbedding
from llama_index.core import Document, MockEmbedding, QueryBundle
from llama_index.core.schema import TextNode

from hei_store import HEIVectorStore
from hei_store.adapters.llama_index import HEIVectorStoreIndex

BROKEN, MENDED = "Let \ud835 be small.", "Let \ufffd be small."


class Strict(MockEmbedding):
    def _get_text_embedding(self, text):
        return [1.0, len(text.encode())]

    async def _aget_text_embedding(self, text):
        return self._get_text_embedding(text)

    _get_query_embedding, _aget_query_embedding = _get_text_embedding, _aget_text_embedding


async def test_langchain():
    def rerank(question, passages):
        return [len(question.encode())] * len(passages)

    store = HEIVectorStore(DeterministicFakeEmbedding(size=4))  # it encodes each text
    store.add_texts([BROKEN])
    await store.aadd_texts([BROKEN])
    found = store.similarity_search(BROKEN, rerank=rerank) + await store.asimilarity_search(BROKEN)
    assert [document.page_content for document in found] == [MENDED] * 4


async def test_llama_index():
    document = Document(text=BROKEN)
    index = HEIVectorStoreIndex.from_documents([document], embed_model=Strict(2))
    await index.ainsert(Document(text=BROKEN))
    index.insert_nodes([TextNode(text=BROKEN, metadata={"title": BROKEN})])
    assert (index.refresh_ref_docs([document]), document.text) == ([False], BROKEN)
    retriever = index.as_retriever(similarity_top_k=3)
    for found in (retriever.retrieve(BROKEN), await retriever.aretrieve(QueryBundle(BROKEN))):
        assert [hit.text for hit in found] == [MENDED] * 3

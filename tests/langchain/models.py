"""Embedding models whose vectors a test chooses, and which show what they were asked."""

from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings


class Model(Embeddings):
    """Looks a text up in `table`, or else hashes it. `batches` holds each list of passages."""

    def __init__(self, table=(), size=8, model_name="hashing"):
        self.table, self.model_name, self.batches = dict(table), model_name, []
        self._hashing = DeterministicFakeEmbedding(size=size)

    def embed_documents(self, texts):
        self.batches.append(texts)
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        if text in self.table:
            return self.table[text]
        return self._hashing.embed_query(f"{self.model_name} {text}")


class AsyncOnly(Embeddings):
    """Fails unless it is awaited."""

    def __init__(self, model):
        self.model = model

    def embed_documents(self, texts):
        raise AssertionError("the blocking method was called")

    embed_query = embed_documents

    async def aembed_documents(self, texts):
        return self.model.embed_documents(texts)

    async def aembed_query(self, text):
        return self.model.embed_query(text)


def ids_of(documents):
    return [document.id for document in documents]


def texts_of(documents):
    return [document.page_content for document in documents]

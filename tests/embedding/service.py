"""An embedding service with limits and a bill, behind both frameworks' interfaces."""

import os
import signal
from typing import Any

from langchain_core.embeddings import Embeddings
from llama_index.core.embeddings import BaseEmbedding

from tests.ingest.parts import vector_of


class Service(Embeddings):
    """`bill` has each text that it has embedded. The calls numbered in `outages` fail."""

    def __init__(self, seed=0, longest=None, quota=None, outages=(), fatal=False):
        self.seed, self.longest, self.quota = seed, longest, quota
        self.outages, self.fatal, self.calls, self.bill = outages, fatal, 0, []

    def embed_documents(self, texts):
        self.calls += 1
        if self.longest is not None and max(map(len, texts)) > self.longest:
            raise ValueError("too long")
        over = self.quota is not None and len(self.bill) + len(texts) > self.quota
        if over and self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        if over or self.calls in self.outages:
            raise ConnectionError("try later")
        self.bill += texts
        return [vector_of(text, self.seed).tolist() for text in texts]

    def embed_query(self, text):
        return self.embed_documents([text])[0]


class ForLlamaIndex(BaseEmbedding):
    service: Any

    def _get_text_embeddings(self, texts):
        return self.service.embed_documents(texts)

    async def _aget_text_embeddings(self, texts):
        return self.service.embed_documents(texts)

    def _get_query_embedding(self, query):
        return self.service.embed_query(query)

    async def _aget_query_embedding(self, query):
        return self.service.embed_query(query)

    _get_text_embedding = _get_query_embedding

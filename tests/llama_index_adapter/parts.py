"""Small real parts: a model that counts words, a language model with a script, and nodes."""

import re
from zlib import crc32

import numpy as np
from llama_index.core import Document
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.llms import CompletionResponse, CustomLLM, LLMMetadata
from llama_index.core.node_parser.interface import TextSplitter
from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters, VectorStoreQuery
from pydantic import Field


class Words(BaseEmbedding):
    """A hashed bag of words. `seen` holds every passage that it was asked to embed."""

    model_name: str = "words"
    seen: list[str] = Field(default_factory=list, exclude=True)

    def _get_query_embedding(self, query):
        vector = np.zeros(256)
        for word in re.findall(r"\w+", query.lower()):
            vector[crc32(f"{self.model_name} {word}".encode()) % 256] += 1
        return vector.tolist()

    async def _aget_query_embedding(self, query):
        return self._get_query_embedding(query)

    def _get_text_embedding(self, text):
        if "unembeddable" in text:
            raise ConnectionError("the model is down")
        self.seen.append(text)
        return self._get_query_embedding(text)


class Lines(TextSplitter):
    """One chunk for each line."""

    def split_text(self, text):
        return text.splitlines()


class Scripted(CustomLLM):
    """Gives `reply`, or else the prompt itself."""

    reply: str | None = None

    @property
    def metadata(self):
        return LLMMetadata()

    def complete(self, prompt, formatted=False, **kwargs):
        return CompletionResponse(text=self.reply or prompt)

    def stream_complete(self, prompt, formatted=False, **kwargs):
        yield self.complete(prompt)


def library():
    texts = {
        "birds": "swallows fly south\nowls hunt at night\nherons wade in rivers",
        "bread": "yeast makes dough rise\novens bake loaves",
        "parts": "order bolt XK42 today",
    }
    return [
        Document(id_=key, text=text, metadata={"year": year}, excluded_embed_metadata_keys=["year"])
        for year, (key, text) in enumerate(texts.items(), 2020)
    ]


def node(key, vector=(1.0, 0.0), text=None, source=None, **metadata):
    links = {} if source is None else {NodeRelationship.SOURCE: RelatedNodeInfo(node_id=source)}
    return TextNode(
        id_=key, text=text or key, embedding=list(vector), metadata=metadata, relationships=links
    )


def only(key, value, operator="=="):
    return MetadataFilters(filters=[MetadataFilter(key=key, value=value, operator=operator)])


def near(vector=(1.0, 0.0), k=10, **fields):
    return VectorStoreQuery(list(vector), k, **fields)


def ids_of(nodes):
    return [each.node_id for each in nodes]


def texts_of(nodes):
    return [each.get_content() for each in nodes]

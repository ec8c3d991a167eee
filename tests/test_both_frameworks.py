"""One file, used through LangChain and LlamaIndex."""

import numpy as np
import pytest
from langchain_core.documents import Document as Passage
from langchain_core.embeddings import Embeddings
from llama_index.core import Document

from hei_store import Collection, InputError, MismatchError, NotFoundError
from hei_store.adapters import langchain, llama_index
from hei_store.local_model import LocalModel
from hei_store.model.request import Options
from tests.llama_index_adapter.parts import Lines, Words, library, near, node, only, texts_of


class AsLangChain(Embeddings):
    """The same model in the other framework's wrapper."""

    def __init__(self, model):
        self.model, self.model_name = model, model.model_name

    def embed_documents(self, texts):
        return self.model.get_text_embedding_batch(texts)

    def embed_query(self, text):
        return self.model.get_query_embedding(text)


@pytest.fixture
def both(path):
    """The library, written through LlamaIndex, and two passages on tides, through LangChain."""
    model = Words()
    tides = [
        Passage(text, metadata={"source": "tides", "year": 2023})
        for text in ("tides rise at night", "the moon pulls rivers")
    ]
    options = {"path": path, "embed_model": model, "transformations": [Lines()]}
    with (
        llama_index.HEIVectorStoreIndex.from_documents(library(), **options) as index,
        langchain.HEIVectorStore.from_documents(tides, AsLangChain(model), path=path) as store,
    ):
        yield store, index


@pytest.mark.parametrize(
    ("metric", "scores"),
    [("cosine", [1, 0, -1]), ("dot", [12, 0, -1.5]), ("euclidean", [-1, -5, -3.5])],
)
async def test_identical_orthogonal_and_opposite_vectors_score_alike(path, metric, scores):
    vectors, query = {"same": [4, 0], "across": [0, 4], "opposite": [-0.5, 0]}, [3.0, 0.0]
    expected = sorted(zip(vectors, scores, strict=True), key=lambda pair: -pair[1])
    with (
        llama_index.HEIVectorStore(path, metric=metric) as nodes,
        langchain.HEIVectorStore(path=path) as documents,
    ):
        nodes.add([node(key, vector) for key, vector in vectors.items()])
        for result in nodes.query(near(query)), await nodes.aquery(near(query)):
            assert list(zip(result.ids, result.similarities, strict=True)) == expected
        picks = nodes.query(near(query, mode="mmr"))
        assert dict(zip(picks.ids, picks.similarities, strict=True)) == dict(expected)
        scored = documents.similarity_search_with_score_by_vector(query)
        assert [(document.id, score) for document, score in scored] == expected
        assert [d.id for d in documents.max_marginal_relevance_search_by_vector(query)] == picks.ids


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"mode": "keyword"}, {"vector_store_query_mode": "text_search"}),
        ({"mode": "hybrid", "alpha": 0.3}, {"vector_store_query_mode": "hybrid", "alpha": 0.3}),
        ({"lambda_mult": 0.5}, {"vector_store_query_mode": "mmr"}),
        ({"filter": {"year": {"$gte": 2021}}}, {"filters": only("year", 2021, ">=")}),
        ({"filter": {"$source": "birds"}}, {"doc_ids": ["birds"]}),
        ({"mode": "hybrid", "fusion": "rrf"}, None),
        ({"mode": "maxsim"}, None),
        ({"group_by": "$source"}, None),
        ({"window": 1}, None),
        ({"min_score": 0.3, "recall": 1.0}, None),
        ({"rerank": lambda _, passages: [len(p) for p in passages], "fetch_k": 5}, None),
    ],
)
def test_each_option_gives_the_same_hits_and_scores(both, theirs, ours):
    store, index, question = *both, "what can rise at night in rivers"
    documents = store.similarity_search_with_score(question, 4, **theirs)
    nodes = index.as_retriever(similarity_top_k=4, **ours or theirs).retrieve(question)
    assert len(nodes) > 1
    assert [(n.node_id, n.text, n.metadata, n.score) for n in nodes] == [
        (d.id, d.page_content, d.metadata, score) for d, score in documents
    ]


@pytest.mark.parametrize("name", Options.__annotations__)
def test_every_option_that_the_collection_declares_reaches_it(both, name, monkeypatch):
    store, index, value, asked = *both, object(), []

    def search(_, *arguments, **options):
        asked.append(options[name])
        return []

    monkeypatch.setattr(Collection, "search", search)
    store.as_retriever(**{name: value}).invoke("owls")
    store.as_retriever(search_kwargs={name: value}).invoke("owls")
    index.as_retriever(**{name: value}).retrieve("owls")
    index.as_retriever(vector_store_kwargs={name: value}).retrieve("owls")
    assert asked == [value] * 4


def test_each_deletes_the_others_rows_by_source(both):
    store, index = both
    assert len(index.ref_doc_info["tides"].node_ids) == 2
    index.delete_ref_doc("tides")
    store.delete(sources=["birds"])
    assert list(index.ref_doc_info) == ["bread", "parts"] and store.count() == 3
    assert index.refresh_ref_docs(library()) == [True, False, False]


def test_each_replaces_the_others_rows_by_source(both):
    store, index = both
    assert index.refresh_ref_docs([Document(id_="tides", text="neap tides")]) == [True]
    found = store.similarity_search("tides", filter={"$source": "tides"})
    assert [document.page_content for document in found] == ["neap tides"]
    store.add_texts(["kites soar"], [{"source": "birds"}], replace_sources=True)
    assert texts_of(index.as_retriever(doc_ids=["birds"]).retrieve("owls")) == ["kites soar"]
    assert index.refresh_ref_docs(library()) == [True, False, False]


def test_another_model_of_the_same_dimension_is_refused_by_both(both, path):
    other = Words(model_name="other")
    with pytest.raises(MismatchError, match=r"words.*other"):
        langchain.HEIVectorStore(AsLangChain(other), path).similarity_search("owls")
    with pytest.raises(MismatchError, match=r"words.*other"):
        llama_index.HEIVectorStoreIndex(path=path, embed_model=other).as_retriever()


def test_the_real_model_is_known_in_either_wrapper_but_not_with_another_prompt(path, minilm):
    texts = ["Swallows winter in Africa.", "Yeast makes dough rise."]
    prompted = LocalModel(query_prompt="Represent this question for searching: ")
    prompted._transformer = minilm.transformer
    with (
        langchain.HEIVectorStore.from_texts(
            texts, langchain.LocalEmbeddings(minilm), path=path
        ) as store,
        llama_index.HEIVectorStoreIndex(
            path=path, embed_model=llama_index.LocalEmbedding(minilm)
        ) as index,
    ):
        nodes = index.as_retriever().retrieve("bird migration")
        scores = [score for _, score in store.similarity_search_with_score("bird migration")]
    assert texts_of(nodes) == texts
    np.testing.assert_allclose([found.score for found in nodes], scores, atol=1e-6)
    with pytest.raises(MismatchError, match="query"):
        llama_index.HEIVectorStoreIndex(
            path=path, embed_model=llama_index.LocalEmbedding(prompted)
        ).as_retriever()


@pytest.mark.parametrize("kind", [langchain.HEIVectorStore, llama_index.HEIVectorStore])
def test_a_wrong_metric_path_or_collection_is_refused_and_creates_nothing(kind, path):
    Collection(path).close()
    with pytest.raises(MismatchError, match="cosine"):
        kind(path=path, metric="dot")
    with pytest.raises(NotFoundError):
        kind(path=path, collection="typo", read_only=True)
    with pytest.raises(NotFoundError):
        kind(path=path.with_name("typo.hei"), read_only=True)
    with Collection(path) as opened, pytest.raises(InputError, match="already open"):
        kind(path=opened, metric="dot")
    assert list(path.parent.iterdir()) == [path]

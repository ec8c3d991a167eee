"""An assistant for two tenants, with everything that it knows in one file.

    pip install "hei-store[langgraph,onnx]" langchain-classic
    python examples/assistant.py

Each tenant has a collection of sentences, the whole articles that they came from, and its users'
memories. The store is assistant.hei in the working directory. A real assistant would give a
language model what this one prints.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypedDict

from langchain_classic.retrievers import ParentDocumentRetriever
from langchain_core.documents import Document
from langchain_text_splitters import CharacterTextSplitter
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime

from hei_store import HEIVectorStore
from hei_store.adapters.langchain import HEIDocStore, LocalEmbeddings
from hei_store.adapters.langgraph import HEIStore

PATH, PAGE = "assistant.hei", 2
ARTICLES = {
    "bakery": {
        "hours.md": "The bakery opens at six.\nIt is closed on Mondays.",
        "allergens.md": "Loaf RY-7 is made of rye and walnuts.\nThe baguette has no nuts.",
    },
    "garage": {
        "hours.md": "The garage opens at nine.\nIt is closed at weekends.",
        "tyres.md": "Tyre WT-16 is for snow and ice.\nFitting takes an hour.",
    },
}


@dataclass
class Caller:
    tenant: str
    user: str


class Turn(TypedDict, total=False):
    said: str
    memories: list[str]
    article: str


def library_of(tenant: str, stack: ExitStack) -> ParentDocumentRetriever:
    """Searches a tenant's sentences, and returns their articles."""
    sentences = stack.enter_context(HEIVectorStore(embeddings, PATH, tenant))
    library = ParentDocumentRetriever(
        vectorstore=sentences,
        docstore=HEIDocStore(sentences.collection),  # so dropping a tenant drops its articles too
        child_splitter=CharacterTextSplitter("\n", chunk_size=40, chunk_overlap=0),
        search_kwargs={"mode": "hybrid", "k": 1},
    )
    names = list(ARTICLES[tenant])
    articles = [Document(ARTICLES[tenant][name], metadata={"source": name}) for name in names]
    library.add_documents(articles, ids=names, replace_sources=True)
    return library


def look_up(turn: Turn, runtime: Runtime[Caller]) -> Turn:
    (article,) = libraries[runtime.context.tenant].invoke(turn["said"])
    return {"article": " ".join(article.page_content.splitlines())}


def remember(turn: Turn, runtime: Runtime[Caller]) -> Turn:
    """Recall what this user said before on the subject, and keep what they say now."""
    namespace, said = (runtime.context.tenant, runtime.context.user), turn["said"]
    earlier = runtime.store.search(namespace, query=said, filter={"text": {"$ne": said}}, limit=1)
    runtime.store.put(namespace, said[:1000], {"text": said})
    return {"memories": [item.value["text"] for item in earlier]}


embeddings = LocalEmbeddings()
with ExitStack() as stack:
    libraries = {tenant: library_of(tenant, stack) for tenant in ARTICLES}
    index = {"embed": embeddings, "dims": 384, "fields": ["text"]}
    memory = stack.enter_context(HEIStore(PATH, index=index, ttl={"default_ttl": 30 * 24 * 60}))
    graph = StateGraph(Turn, Caller).add_sequence([look_up, remember]).add_edge(START, "look_up")
    assistant = graph.compile(store=memory)

    assistant.invoke({"said": "I am allergic to nuts."}, context=Caller("bakery", "1"))
    for tenant, said in ("bakery", "Can I eat RY-7?"), ("garage", "When do you open?"):
        turn = assistant.invoke({"said": said}, context=Caller(tenant, "1"))
        print(f"{tenant}: {said}\n  Article: {turn['article']}\n  Memories: {turn['memories']}")

    for page in range(2):
        found = libraries["garage"].vectorstore.search(
            "WT-16 for winter", "hybrid", k=PAGE, offset=page * PAGE
        )
        print(f"Page {page + 1}:", " | ".join(sentence.page_content for sentence in found))

"""Answer a question from a folder of Markdown and text files, with small local models.

    pip install "hei-store[onnx]" langchain-text-splitters
    python examples/langchain_rag.py FOLDER "A question?"

The store is rag.hei in the working directory. A later run embeds only what has changed.
"""

import argparse
from pathlib import Path

from langchain_core.documents import Document
from langchain_core.indexing import index
from langchain_core.prompt_values import PromptValue
from langchain_core.prompts import PromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_text_splitters import RecursiveCharacterTextSplitter
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from hei_store import HEIVectorStore
from hei_store.adapters.langchain import HEIRecordManager, LocalEmbeddings

parser = argparse.ArgumentParser(description="Answer a question from a folder of documents.")
parser.add_argument("folder", type=Path)
parser.add_argument("question")
arguments = parser.parse_args()

documents = [
    Document(file.read_text(encoding="utf-8"), metadata={"source": str(file)})
    for file in sorted(arguments.folder.rglob("*"))
    if file.suffix in (".md", ".txt")
]
if not documents:
    parser.error(f"there are no .md or .txt files in {arguments.folder}")
chunks = RecursiveCharacterTextSplitter(chunk_size=500, chunk_overlap=0).split_documents(documents)

tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
language_model = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")


def generate(prompt: PromptValue) -> str:
    tokens = tokenizer(prompt.to_string(), return_tensors="pt")
    (answer,) = language_model.generate(**tokens, max_new_tokens=60)
    return tokenizer.decode(answer, skip_special_tokens=True)


def context(state: dict) -> str:
    return "\n\n".join(passage.page_content for passage in state["passages"])


with HEIVectorStore(LocalEmbeddings(), path="rag.hei") as store:
    index(chunks, HEIRecordManager(store), store, cleanup="full", key_encoder="sha256")

    retriever = store.as_retriever(search_type="hybrid", k=3)
    prompt = PromptTemplate.from_template("{context}\n\nAnswer from the text above: {question}")
    chain = {"passages": retriever, "question": RunnablePassthrough()} | RunnablePassthrough.assign(
        answer=RunnablePassthrough.assign(context=context) | prompt | generate
    )
    result = chain.invoke(arguments.question)

print("Answer:", result["answer"])
print("Sources:", ", ".join(dict.fromkeys(p.metadata["source"] for p in result["passages"])))

"""Answer a question from a folder of Markdown and text files, with small local models.

    pip install "hei-store[llama-index,onnx]"
    python examples/llama_index_rag.py FOLDER "A question?"

The store is llama_rag.hei in the working directory. A later run embeds only the files that changed.
"""

import argparse
from pathlib import Path

from llama_index.core import Document, PromptTemplate
from llama_index.core.llms import CompletionResponse, CustomLLM, LLMMetadata
from llama_index.core.node_parser import SentenceSplitter
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from hei_store.adapters.llama_index import HEIVectorStoreIndex, LocalEmbedding

parser = argparse.ArgumentParser(description="Answer a question from a folder of documents.")
parser.add_argument("folder", type=Path)
parser.add_argument("question")
arguments = parser.parse_args()

documents = {
    str(file): Document(id_=str(file), text=file.read_text(encoding="utf-8"))
    for file in sorted(arguments.folder.rglob("*"))
    if file.suffix in (".md", ".txt")
}
if not documents:
    parser.error(f"there are no .md or .txt files in {arguments.folder}")

tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
language_model = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")


class FlanT5(CustomLLM):
    @property
    def metadata(self) -> LLMMetadata:
        return LLMMetadata(context_window=512, num_output=60)

    def complete(self, prompt: str, formatted: bool = False, **kwargs) -> CompletionResponse:
        tokens = tokenizer(prompt, return_tensors="pt")
        (answer,) = language_model.generate(**tokens, max_new_tokens=self.metadata.num_output)
        return CompletionResponse(text=tokenizer.decode(answer, skip_special_tokens=True))

    def stream_complete(self, prompt: str, formatted: bool = False, **kwargs):
        yield self.complete(prompt)


with HEIVectorStoreIndex(
    path="llama_rag.hei",
    embed_model=LocalEmbedding(),
    transformations=[SentenceSplitter(chunk_size=128, chunk_overlap=0)],
) as index:
    index.refresh_ref_docs(list(documents.values()))
    for removed in index.ref_doc_info.keys() - documents.keys():
        index.delete_ref_doc(removed)

    prompt = PromptTemplate("{context_str}\n\nAnswer from the text above: {query_str}")
    engine = index.as_query_engine(
        FlanT5(),
        vector_store_query_mode="hybrid",
        similarity_top_k=3,
        text_qa_template=prompt,
        response_mode="simple_summarize",
    )
    response = engine.query(arguments.question)

print("Answer:", response)
print("Sources:", ", ".join(dict.fromkeys(p.node.ref_doc_id for p in response.source_nodes)))

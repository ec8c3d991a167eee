import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from hei_store import InputError, MissingExtraError, NotFoundError
from hei_store.adapters.langchain import LocalEmbeddings
from hei_store.embedding.local import DEFAULT_RERANKER, LocalModel, LocalReranker
from hei_store.embedding.on_torch import is_downloaded

TEXT = "Swallows winter in Africa."


@pytest.fixture(scope="module")
def saved(on_torch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "minilm"
    on_torch.transformer.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture(scope="module")
def reranker():
    reranker = LocalReranker()
    reranker("why?", [TEXT])
    return reranker


def declaring(folder, prompts):
    file = folder / "config_sentence_transformers.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"prompts": prompts}))
    return folder


def assert_prompts(model, minilm, query, passage):
    expected = minilm.embed_passages([query + TEXT, passage + TEXT])
    found = [model.embed_query(TEXT), *model.embed_passages([TEXT])]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_default_model_loads_by_its_hub_name_and_finds_meaning(minilm):
    assert minilm.name == "sentence-transformers/all-MiniLM-L6-v2"
    passages = minilm.embed_passages(["Interest rates rose.", TEXT, ""])
    assert (passages.shape, passages.dtype) == ((3, 384), np.float32)
    assert (passages @ minilm.embed_query("Where do birds migrate?")).argmax() == 1


def test_downloaded_models_load_without_asking_the_hub(minilm, reranker):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def parse_request(self):
            asked.append(self.raw_requestline)
            return False

    program = f"""
from hei_store.local_model import LocalModel, LocalReranker
for name in {minilm.name!r}, "all-MiniLM-L6-v2":
    print(LocalModel(name).embed_query({TEXT!r})[0])
print(*LocalReranker()("why?", [{TEXT!r}]))
"""
    expected = [*[minilm.embed_query(TEXT)[0]] * 2, *reranker("why?", [TEXT])]
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
        hub.shutdown()
    assert asked == []
    np.testing.assert_allclose(list(map(float, printed.split())), expected, atol=1e-5)


def test_a_download_that_stopped_before_the_vocabulary_is_not_trusted(
    reranker, tmp_path, monkeypatch
):
    folder = f"models--{DEFAULT_RERANKER.replace('/', '--')}"
    shutil.copytree(f"{HF_HUB_CACHE}/{folder}", tmp_path / folder)
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(tmp_path))
    assert is_downloaded(DEFAULT_RERANKER, reranker=True)
    for name in "vocab.txt", "tokenizer.json", "special_tokens_map.json":
        for file in tmp_path.rglob(name):
            file.unlink()
    assert not is_downloaded(DEFAULT_RERANKER, reranker=True)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_works_alike_whether_or_not_the_model_had_loaded(minilm, reranker, clone):
    model = LocalModel(query_prompt="ask: ", passage_prompt="tell: ")
    assert_prompts(clone(model), minilm, "ask: ", "tell: ")
    assert_prompts(model, minilm, "ask: ", "tell: ")
    np.testing.assert_allclose(clone(model.embedder).embed_query(TEXT), model.embed_query(TEXT))
    for one in reranker, LocalReranker():
        assert clone(one)("why?", [TEXT]) == pytest.approx(reranker("why?", [TEXT]))
    assert len(pickle.dumps([model, reranker])) < 10_000


def test_a_lone_surrogate_is_read_as_the_replacement_character(minilm, reranker):
    broken, mended = "a\ud83d owl \udc00 \ud83e\udd89", "a\ufffd owl \ufffd \U0001f989"
    np.testing.assert_array_equal(minilm.embed_query(broken), minilm.embed_query(mended))
    np.testing.assert_array_equal(minilm.embed_passages([broken]), minilm.embed_passages([mended]))
    assert reranker(broken, [broken]) == reranker(mended, [mended])


def test_a_relative_folder_still_loads_after_a_change_of_directory(minilm, saved, monkeypatch):
    monkeypatch.chdir(declaring(saved, {}).parent)
    model = LocalModel(saved.name)
    monkeypatch.chdir(saved)
    assert_prompts(model, minilm, "", "")


@pytest.mark.parametrize("key", ["document", "passage"])
def test_a_models_declared_prompts_are_applied(minilm, saved, key):
    model = LocalModel(declaring(saved, {"query": "ask: ", key: "tell: "}))
    assert_prompts(model, minilm, "ask: ", "tell: ")


@pytest.mark.parametrize(("query", "passage"), [("query: ", "passage: "), ("", "")])
def test_given_prompts_replace_the_declared_ones(minilm, saved, query, passage):
    folder = declaring(saved, {"query": "ask: ", "document": "tell: "})
    embeddings = LocalEmbeddings(folder, query_prompt=query, passage_prompt=passage)
    assert_prompts(embeddings.model, minilm, query, passage)


def test_langchain_gets_the_same_vectors_as_lists(minilm):
    embeddings = LocalEmbeddings(minilm)
    assert embeddings.embed_query(TEXT) == minilm.embed_query(TEXT).tolist()
    assert embeddings.embed_documents([TEXT]) == minilm.embed_passages([TEXT]).tolist()
    assert embeddings.embed_documents([]) == []
    with pytest.raises(InputError, match="query_prompt"):
        LocalEmbeddings(minilm, query_prompt="query: ")


def test_threads_may_share_a_model(minilm):
    texts = [TEXT * n for n in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(minilm.embed_query, texts))
    np.testing.assert_allclose(found, minilm.embed_queries(texts), atol=1e-5)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(NotFoundError, match=tmp_path.name):
        LocalModel(tmp_path).embed_query(TEXT)
    with pytest.raises(NotFoundError, match="no such folder"):
        LocalModel(tmp_path / "gone").embed_query(TEXT)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(
        MissingExtraError, match=r'pip install "hei-store\[sentence-transformers\]"'
    ):
        LocalModel(runtime="torch").embed_query(TEXT)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "hei_store.embedding.on_onnx", raising=False)
    with pytest.raises(MissingExtraError, match=r'pip install "hei-store\[onnx\]"'):
        LocalModel().embed_query(TEXT)

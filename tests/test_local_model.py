import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hei_store import InputError, MissingExtraError, NotFoundError
from hei_store.adapters.langchain import LocalEmbeddings
from hei_store.local_model import LocalModel

TEXT = "Swallows winter in Africa."


@pytest.fixture(scope="module")
def saved(minilm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "minilm"
    minilm.transformer.save(str(folder), create_model_card=False)
    return folder


def declaring(folder, prompts):
    file = folder / "config_sentence_transformers.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"prompts": prompts}))
    return folder


def assert_prompts(model, minilm, query, passage):
    expected = minilm.transformer.encode([query + TEXT, passage + TEXT])
    found = [model.embed_query(TEXT), *model.embed_passages([TEXT])]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_default_model_loads_by_its_hub_name_and_finds_meaning(minilm):
    assert minilm.name == "sentence-transformers/all-MiniLM-L6-v2"
    passages = minilm.embed_passages(["Interest rates rose.", TEXT, ""])
    assert (passages.shape, passages.dtype) == ((3, 384), np.float32)
    assert (passages @ minilm.embed_query("Where do birds migrate?")).argmax() == 1


def test_a_downloaded_model_loads_without_asking_the_hub(minilm, caplog):
    expected = minilm.embed_query(TEXT)
    caplog.clear()
    with caplog.at_level("INFO"):
        np.testing.assert_allclose(LocalModel().embed_query(TEXT), expected, atol=1e-6)
    assert "HTTP Request" not in caplog.text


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


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(
        MissingExtraError, match=r'pip install "hei-store\[sentence-transformers\]"'
    ):
        LocalModel().embed_query(TEXT)

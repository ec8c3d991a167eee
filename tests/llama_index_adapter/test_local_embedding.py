import pickle

import numpy as np
import pytest
from llama_index.core.storage.kvstore import SimpleKVStore

from hei_store import InputError, MismatchError
from hei_store.adapters.llama_index import HEIVectorStoreIndex, LocalEmbedding
from tests.llama_index_adapter.parts import Lines, Words, library


async def test_the_real_model_finds_a_passage_by_meaning(minilm, path):
    options = {"path": path, "embed_model": LocalEmbedding(minilm), "transformations": [Lines()]}
    HEIVectorStoreIndex.from_documents(library(), use_async=True, **options).close()
    with HEIVectorStoreIndex(**options) as index:
        (best, _) = await index.as_retriever().aretrieve("Which bird migrates?")
    assert best.text == "swallows fly south"
    query, passage = minilm.embed_query("Which bird migrates?"), minilm.embed_query(best.text)
    assert best.score == pytest.approx(np.dot(query, passage), abs=1e-5)


def test_settings_reach_a_worker_process_and_the_original_keeps_its_model():
    model = LocalEmbedding("some/model", query_prompt="query: ", embed_batch_size=7)
    for each in pickle.loads(pickle.dumps(model)), LocalEmbedding.from_dict(model.to_dict()), model:
        assert (each._model.name, each._model.query_prompt) == ("some/model", "query: ")
        assert each.embed_batch_size == 7


def test_the_choice_of_weights_survives_and_unused_options_leave_cache_keys_alone():
    model = LocalEmbedding("a/b", revision="v2", int8=True, runtime="onnx", trust_remote_code=True)
    for each in pickle.loads(pickle.dumps(model)), LocalEmbedding.from_dict(model.to_dict()):
        own = each._model
        assert (own.name, own.runtime, own.trust_remote_code) == ("a/b@v2:int8", "onnx", True)
    assert not {"runtime", "trust_remote_code"} & LocalEmbedding().to_dict().keys()


def test_an_option_that_would_be_ignored_is_refused(minilm):
    with pytest.raises(InputError, match="query_promt"):
        LocalEmbedding(query_promt="query: ")
    with pytest.raises(InputError, match="LocalModel itself"):
        LocalEmbedding(minilm, device="cpu")


def test_a_shared_embeddings_cache_does_not_hide_a_change_of_model(path):
    cache = SimpleKVStore()
    first, second = (Words(model_name=name, embeddings_cache=cache) for name in "ab")
    HEIVectorStoreIndex.from_documents(library(), path=path, embed_model=first).close()
    with pytest.raises(MismatchError):
        HEIVectorStoreIndex(path=path, embed_model=second).as_retriever()

"""ONNX Runtime gives what sentence-transformers would, or leaves the model to it."""

import json
import os
import shutil
import sys
import warnings

import numpy as np
import pytest

from hei_store import Collection, InputError, MismatchError, MissingExtraError, NotFoundError
from hei_store.embedding import local
from hei_store.embedding.local import DEFAULT_MODEL, LocalModel, LocalReranker
from hei_store.embedding.repository import Repository
from tests.store.stress import in_children

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 15), reason="ONNX Runtime has no build")

TEXTS = [
    "",
    "Swallows winter in Africa.",
    "  Héllo\tWORLD \n 北京 [SEP] \U0001f989 ",
    "Rates rose again last year.",  # as many tokens as the second, so that they share a run
    "The tide came in. " * 80,
    "tide",
    "ship",
]
POOLING, NETWORK = "1_Pooling/config.json", "sentence_bert_config.json"
GENERAL, WORDS = "config_sentence_transformers.json", "tokenizer_config.json"


def is_onnx(model):
    return type(model.transformer).__name__ == "OnnxModel"


def edit(folder, changes):
    for name, change in changes.items():
        saved = json.loads((folder / name).read_bytes())
        changed = change(saved) if callable(change) else saved | change
        (folder / name).write_text(json.dumps(changed))
    return folder


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder for each kind of model: random weights, MiniLM's settings, and a real export."""
    import torch
    from transformers import BertConfig, BertForSequenceClassification, BertModel

    class ByName(torch.nn.Sequential):
        def forward(self, *given):
            return self[0](**dict(zip(inputs, given, strict=True)))[0]

    original = Repository.on_hub(DEFAULT_MODEL, None)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(**shape, intermediate_size=16, num_labels=1, initializer_range=0.5)
    inputs, folders = ["input_ids", "attention_mask", "token_type_ids"], {}
    for kind, network, output, settings in (
        (LocalModel, BertModel, "last_hidden_state", ["modules.json", POOLING, NETWORK, GENERAL]),
        (LocalReranker, BertForSequenceClassification, "logits", []),
    ):
        folder = folders[kind] = tmp_path_factory.mktemp("tiny")
        for name in "tokenizer.json", WORDS, *settings:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(original.path(name), folder / name)
        torch.manual_seed(0)
        (model := network(config).eval()).save_pretrained(folder)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                ByName(model).eval(),
                (torch.ones(2, 5, dtype=torch.long),) * 3,
                folder / "model.onnx",
                input_names=inputs,
                output_names=[output],
                dynamic_axes={name: {0: "batch", 1: "tokens"} for name in inputs},
                dynamo=False,
            )
    return folders


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny[LocalModel], tmp_path / "model")


def assert_as_on_torch(folder, onnx):
    ours, theirs = LocalModel(folder), LocalModel(folder, runtime="torch")
    assert is_onnx(ours) == onnx and not is_onnx(theirs)
    assert ours.transformer.max_seq_length == theirs.transformer.max_seq_length
    for embed in LocalModel.embed_passages, LocalModel.embed_queries:
        np.testing.assert_allclose(embed(ours, TEXTS), embed(theirs, TEXTS), atol=1e-4)


def test_the_default_model_runs_on_onnx_and_opens_a_store_made_on_torch(minilm, on_torch, path):
    assert is_onnx(minilm) and minilm.name == on_torch.name
    vectors = on_torch.embed_passages(TEXTS)
    np.testing.assert_allclose(minilm.embed_passages(TEXTS), vectors, atol=1e-5)
    with Collection(path, embedder=on_torch.embedder) as docs:
        docs.upsert(["a"], vectors[:1])
    with Collection(path, embedder=minilm.embedder) as docs:
        docs.check_model()


HANDLED = {
    "cls": {POOLING: {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}},
    "max": {POOLING: {"pooling_mode": "max"}},
    "not normalised": {"modules.json": lambda modules: modules[:2]},
    "short": {NETWORK: {"max_seq_length": 6}, WORDS: {"truncation_side": "left"}},
    "no stated limit": {NETWORK: lambda _: {}},
    "cased": {WORDS: {"do_lower_case": False}},
    "lowered first": {WORDS: {"do_lower_case": False}, NETWORK: {"do_lower_case": True}},
    "accents": {WORDS: {"strip_accents": False, "tokenize_chinese_chars": False}},
    "plain specials": {WORDS: {"split_special_tokens": True}},
    "prompts": {GENERAL: {"prompts": {"query": "ask: ", "passage": "tell: "}}},
    "default prompt": {GENERAL: {"prompts": {"sort": "sort: "}, "default_prompt_name": "sort"}},
}
LEFT = {
    "pooling_mode_weightedmean_tokens": {POOLING: {"pooling_mode_weightedmean_tokens": True}},
    "cls and mean": {POOLING: {"pooling_mode_cls_token": True}},
    "include_prompt": {POOLING: {"include_prompt": False}},
    "truncate_dim": {GENERAL: {"truncate_dim": 4}},
    "query_length": {NETWORK: {"query_length": 4}},
}


@pytest.mark.parametrize("case", HANDLED)
def test_a_models_settings_are_followed(folder, case):
    assert_as_on_torch(edit(folder, HANDLED[case]), onnx=True)


@pytest.mark.parametrize("cause", LEFT)
def test_any_other_setting_is_left_to_sentence_transformers(folder, cause):
    assert_as_on_torch(edit(folder, LEFT[cause]), onnx=False)
    with pytest.raises(InputError, match=cause):
        LocalModel(folder, runtime="onnx").embed_query("tide")


def test_a_model_saved_today_is_understood_unless_it_has_a_dense_module(folder):
    from sentence_transformers.base.modules import Dense

    model = LocalModel(folder, runtime="torch").transformer
    model.save(str(saved := folder / "saved"), create_model_card=False)
    shutil.copy(folder / "model.onnx", saved)
    assert_as_on_torch(saved, onnx=True)
    model.append(Dense(16, 4)).save(str(saved), create_model_card=False)
    assert LocalModel(saved).embed_query("tide").shape == (4,)


@pytest.mark.parametrize("activation", [None, "torch.nn.modules.linear.Identity"])
def test_a_reranker_gives_the_same_scores(tiny, tmp_path, activation):
    folder = shutil.copytree(tiny[LocalReranker], tmp_path / "model")
    edit(folder, {"config.json": {"sbert_ce_default_activation_function": activation}})
    theirs = LocalReranker(folder, runtime="torch")
    theirs.transformer.save(str(saved := tmp_path / "saved"), create_model_card=False)
    shutil.copy(folder / "model.onnx", saved)
    for ours in LocalReranker(folder), LocalReranker(saved):
        assert is_onnx(ours)
        for question in "why?", "Why is it so? " * 120:
            assert ours(question, TEXTS) == pytest.approx(theirs(question, TEXTS), abs=1e-4)


def test_a_device_other_than_the_cpu_means_sentence_transformers(folder):
    assert is_onnx(LocalModel(folder, device="cpu"))
    assert not is_onnx(LocalModel(folder, device="meta"))


def test_either_extra_works_alone(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        assert not is_onnx(LocalModel(folder))
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert is_onnx(LocalModel(folder))
    (folder / "model.onnx").write_text("damaged")
    with pytest.raises(NotFoundError, match=r"model\.onnx"):
        LocalModel(folder).embed_query("tide")
    (folder / "model.onnx").unlink()
    with pytest.raises(MissingExtraError, match=r"no ONNX export.*\[sentence-transformers\]"):
        LocalModel(folder).embed_query("tide")


def test_a_models_own_code_runs_only_if_it_is_trusted(folder):
    (folder / "own.py").write_text(
        "from sentence_transformers.base.modules import Normalize\nclass Own(Normalize): pass"
    )
    edit(folder, {"modules.json": lambda modules: [*modules[:2], modules[2] | {"type": "own.Own"}]})
    with pytest.raises(NotFoundError, match="trust_remote_code"):
        LocalModel(folder).embed_query("tide")
    assert type(LocalModel(folder, trust_remote_code=True).transformer[2]).__name__ == "Own"


def test_a_revision_is_part_of_the_name_and_is_what_loads(on_torch):
    commit = Repository.on_hub(DEFAULT_MODEL, None).folder.name
    pinned = LocalModel(LocalModel(revision=commit).name)
    assert pinned.name == f"{DEFAULT_MODEL}@{commit}"
    np.testing.assert_allclose(pinned.embed_query("tide"), on_torch.embed_query("tide"), atol=1e-5)
    with pytest.raises(NotFoundError):
        LocalModel(revision="0" * 40).embed_query("tide")


def test_int8_is_close_and_repeatable_but_is_another_model(minilm, path):
    model = LocalModel(int8=True)
    vectors = model.embed_passages(TEXTS)
    assert (vectors * minilm.embed_passages(TEXTS)).sum(axis=1).min() > 0.97
    again = LocalModel(model.name)
    np.testing.assert_array_equal(vectors, list(map(again.embed_query, TEXTS)))
    with Collection(path, embedder=model.embedder) as docs:
        docs.upsert(["a"], vectors[:1])
        docs.use_model(again.embedder)
        with pytest.raises(MismatchError, match=f"from {DEFAULT_MODEL}:int8; this model"):
            docs.use_model(minilm.embedder)


def test_options_that_cannot_be_met_are_refused(folder):
    for cause, options in {
        "no int8 ONNX export": {"int8": True},
        "runtime='torch'": {"int8": True, "runtime": "torch"},
        "not on cuda": {"int8": True, "device": "cuda"},
        "not 'tensorflow'": {"runtime": "tensorflow"},
        "is a folder": {"revision": "v2"},
    }.items():
        with pytest.raises(InputError, match=cause):
            LocalModel(folder, **options).embed_query("tide")


def test_a_download_that_stopped_is_completed(minilm, tmp_path, monkeypatch):
    model = Repository.on_hub(DEFAULT_MODEL, None)
    for home in (
        one.folder.parents[1] for one in (model, Repository.on_hub(*local._DEFAULT_EXPORT))
    ):
        shutil.copytree(home, tmp_path / home.name, symlinks=True, copy_function=os.symlink)
    (lost,) = tmp_path.rglob(NETWORK)
    lost.unlink()
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(tmp_path))
    assert LocalModel(runtime="onnx").transformer.max_seq_length == 256 and lost.exists()


def test_a_forked_child_uses_its_parents_model(minilm):
    expected = minilm.embed_passages(TEXTS)
    in_children(lambda: np.testing.assert_array_equal(minilm.embed_passages(TEXTS), expected))

"""What sentence-transformers would do with a model's files, for running it without that library.

A setting that is not known here makes the model `Unsupported`, since to ignore one would silently
give other vectors.
"""

from collections.abc import Callable, Container
from fnmatch import filter as matching
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from hei_store.embedding.repository import Repository, Unsupported
from hei_store.model.checks import Array

type Step = Callable[[Array], Array]

# The kinds of network, and the tokenizer class that `transformers` gives each.
_TOKENIZERS = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "electra": "BertTokenizer",
    "modernbert": "TokenizersBackend",
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
_PAIRING = "BertTokenizer", "ElectraTokenizer"  # those that mark the second text of a pair
_SENTENCE = "sentence_embedding"
_POOLING: dict[str, Step] = {  # from a batch of token vectors with no padding
    "cls": lambda tokens: tokens[:, 0],
    "max": lambda tokens: tokens.max(axis=1),
    "mean": lambda tokens: tokens.mean(axis=1),
}
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
}
_ACTIVATIONS: dict[str, Step] = {
    "torch.nn.modules.linear.Identity": lambda logits: logits,
    "torch.nn.modules.activation.Sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
}


class Recipe(NamedTuple):
    tokenizer: Tokenizer  # truncates to `limit`, and never pads
    limit: int
    marks_second_text: bool  # whether the network is told which text of a pair each token is from
    prompts: dict[str, str]
    outputs: tuple[str, ...]  # the names that exporters give to the output that `finish` takes
    finish: Step


def for_embedding(model: Repository) -> Recipe:
    modules = _modules(model)
    if modules not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise Unsupported(f"its modules are {', '.join(modules) or 'not listed'}")
    pooling, *normalising = (
        model.read(f"{module['path']}/config.json") for module in model.read("modules.json")[1:]
    )
    pool = _pooling(pooling)
    for settings in normalising:
        _check(settings, (), module_input_name=_SENTENCE, module_output_name=_SENTENCE)

    def finish(tokens: Array) -> Array:
        vectors = pool(tokens)
        if not normalising:
            return vectors
        lengths: Array = np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return vectors / lengths

    # A default prompt gives way to those for queries and documents, even if they are empty.
    general = _general(model, "SentenceTransformer", "default_prompt_name", "similarity_fn_name")
    declared = {"query": "", "document": ""} | general.get("prompts", {})
    reading = _reading(model, "feature-extraction", "last_hidden_state", "token_embeddings")
    prompts = {name: prompt or "" for name, prompt in declared.items()}
    return Recipe(*reading, prompts, ("last_hidden_state", "token_embeddings"), finish)


def for_reranking(model: Repository) -> Recipe:
    config, modules = model.read("config.json"), _modules(model)
    if modules not in ([], ["Transformer"]):
        raise Unsupported(f"its modules are {', '.join(modules)}")
    classifies = matching(config.get("architectures") or [], "*ForSequenceClassification")
    if not classifies or len(config.get("id2label", ())) != 1:
        raise Unsupported("it is not a classifier with one score")
    general = _general(model, "CrossEncoder", "activation_fn") if modules else {}
    activation = (
        general.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.modules.activation.Sigmoid"
    )
    if activation not in _ACTIVATIONS:
        raise Unsupported(f"its activation is {activation}")
    reading = _reading(model, "sequence-classification", "logits", "scores")
    return Recipe(*reading, {}, ("logits",), lambda logits: _ACTIVATIONS[activation](logits[:, 0]))


def _check(settings: dict[str, Any], known: Container[str], **usual: object) -> None:
    """Each setting must be one that is `known`, or be off, or have its `usual` value."""
    for name, value in settings.items():
        if name not in known and (value != usual[name] if name in usual else value):
            raise Unsupported(f"it sets {name} to {value!r}")


def _modules(model: Repository) -> list[str]:
    """The library's own modules by class name, which has outlasted several moves."""
    modules = model.read("modules.json")
    if modules and modules[0]["path"]:
        raise Unsupported("its network is in a subfolder")
    return [
        kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        for kind in (module["type"] for module in modules)
    ]


def _general(model: Repository, kind: str, *known: str) -> dict[str, Any]:
    settings: dict[str, Any] = model.read("config_sentence_transformers.json")
    settings.setdefault("model_type", "SentenceTransformer")
    _check(settings, ("__version__", "prompts", *known), model_type=kind)
    return settings


def _pooling(settings: dict[str, Any]) -> Step:
    known = "word_embedding_dimension", "embedding_dimension", "pooling_mode", *_POOLING_FLAGS
    _check(settings, known, include_prompt=True)
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
    modes = settings.get("pooling_mode") or flagged or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLING or not settings:
        raise Unsupported(f"it pools by {mode}" if settings else "its pooling is not described")
    return _POOLING[mode]


def _reading(model: Repository, task: str, given: str, named: str) -> tuple[Tokenizer, int, bool]:
    """The first three fields of a recipe. The network's output `given` is passed on as `named`."""
    config, words = model.read("config.json"), model.read("tokenizer_config.json")
    if config.get("model_type") not in _TOKENIZERS:
        raise Unsupported(f"it is a {config.get('model_type')} network")
    if "auto_map" in config | words:
        raise Unsupported("it comes with its own code")
    files = matching(model.files, "sentence_*_config.json") if _modules(model) else []
    settings = model.read(min(files, key=lambda file: "_bert_" not in file)) if files else {}
    _check(
        settings,
        ("max_seq_length", "do_lower_case", "unpad_inputs"),
        transformer_task=task,
        modality_config={"text": {"method": "forward", "method_output_name": given}},
        module_output_name=named,
    )
    kind = words.get("tokenizer_class") or config.get("tokenizer_class")
    kind = (kind or _TOKENIZERS[config["model_type"]]).removesuffix("Fast")
    tokenizer = _tokenizer(model, kind, words)
    if settings.get("do_lower_case"):
        rest = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
    positions = config["max_position_embeddings"]
    limit = settings.get("max_seq_length") or min(
        words.get("model_max_length") or words.get("max_len") or positions, positions
    )
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit, direction=words.get("truncation_side", "right"))
    inputs = words.get("model_input_names", ["token_type_ids"] if kind in _PAIRING else [])
    return tokenizer, limit, "token_type_ids" in inputs


def _tokenizer(model: Repository, kind: str, words: dict[str, Any]) -> Tokenizer:
    """The saved tokenizer, with the parts that `transformers` builds anew from its settings."""
    if "tokenizer.json" not in model.files:
        raise Unsupported("it has no tokenizer.json")
    tokenizer = Tokenizer.from_file(str(model.path("tokenizer.json")))
    tokenizer.encode_special_tokens = words.get("split_special_tokens", False)
    match kind:
        case "BertTokenizer" | "DistilBertTokenizer" | "ElectraTokenizer" | "MPNetTokenizer":
            tokenizer.normalizer = normalizers.BertNormalizer(
                handle_chinese_chars=words.get("tokenize_chinese_chars", True),
                strip_accents=words.get("strip_accents"),
                lowercase=words.get("do_lower_case", True),
            )
        case "RobertaTokenizer":
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(words.get("add_prefix_space", False))
        case "XLMRobertaTokenizer":
            scheme = "always" if words.get("add_prefix_space", True) else "never"
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
            )
            if isinstance(saved := tokenizer.normalizer, normalizers.Sequence):
                parts = (saved[at] for at in range(len(saved)))
                table = (part for part in parts if isinstance(part, normalizers.Precompiled))
                tokenizer.normalizer = next(table, None)
        case "PreTrainedTokenizer" | "TokenizersBackend":
            pass
        case _:
            raise Unsupported(f"its tokenizer is a {kind}")
    return tokenizer

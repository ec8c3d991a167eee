"""Sentence-transformers models on this machine, for both frameworks and the command line."""

import logging
import os
import threading
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hei_store.embedding import on_torch
from hei_store.embedding.embedder import Embedder
from hei_store.embedding.repository import Repository, Unsupported, full_name
from hei_store.model.checks import Array
from hei_store.model.errors import InputError, MissingExtraError, NotFoundError, needs_extra
from hei_store.model.plain import mended

type Runtime = Literal["onnx", "torch"]

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# The export of the default model that the tests and the figures are for. Some mirrors of the hub
# have no other. It is named by commit, so that its int8 vectors never change.
_DEFAULT_EXPORT = "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"
_INT8 = ":int8"


def _parts(name: str) -> tuple[str, str | None, bool]:
    """The source, the revision and whether it is int8, from SOURCE[@REVISION][:int8]."""
    int8 = name.endswith(_INT8) and not Path(name).is_dir()
    name = name.removesuffix(_INT8) if int8 else name
    if Path(name).is_dir():  # its absolute path survives a change of directory
        return str(Path(name).resolve()), None, int8
    source, _, revision = (name, "", "") if Path(name).is_absolute() else name.partition("@")
    return source, revision or None, int8


class _Local:
    """A model that loads on first use. A copy or a pickle has no weights, and loads its own."""

    _reranks: bool
    runtime: Runtime | None = None
    trust_remote_code = False

    def __init__(
        self,
        name: str | os.PathLike[str],
        device: str | None,
        revision: str | None,
        int8: bool,
        runtime: Runtime | None,
        trust_remote_code: bool,
    ) -> None:
        source, named_revision, named_int8 = _parts(os.fspath(name))
        revision, int8 = revision or named_revision, int8 or named_int8
        if revision and (Path(source).is_absolute() or Path(source).is_dir()):
            raise InputError(f"{source} is a folder, and only a model on the hub has revisions.")
        if runtime not in (None, "onnx", "torch"):
            raise InputError(f"runtime must be 'onnx' or 'torch', not {runtime!r}.")
        if int8 and runtime == "torch":
            raise InputError("int8 runs on ONNX Runtime, so it cannot have runtime='torch'.")
        if (int8 or runtime == "onnx") and device not in (None, "cpu"):
            raise InputError(f"{'int8' if int8 else 'ONNX'} runs on the CPU, not on {device}.")
        # A store records the name, so it says all that is needed to load the same weights again.
        self.name = source + (f"@{revision}" if revision else "") + (_INT8 if int8 else "")
        self.device, self.runtime, self.trust_remote_code = device, runtime, trust_remote_code
        self._transformer: Any = None
        self._lock = threading.RLock()

    @property
    def transformer(self) -> Any:
        """The loaded model: an `OnnxModel`, or else the `SentenceTransformer` or `CrossEncoder`."""
        with self._lock:
            if self._transformer is None:
                self._transformer = self._load()
            return self._transformer

    def _load(self) -> Any:
        source, revision, int8 = _parts(self.name)
        if (Path(source).is_absolute() or source.startswith(".")) and not Path(source).is_dir():
            raise NotFoundError(f"Cannot load the model {source}: there is no such folder.")
        only_onnx = int8 or self.runtime == "onnx"
        has_torch = find_spec("sentence_transformers") is not None
        may_use_onnx = self.runtime is None and self.device in (None, "cpu")
        if only_onnx or (may_use_onnx and (find_spec("onnxruntime") or not has_torch)):
            try:
                return self._load_onnx(source, revision, int8)
            except Unsupported as reason:
                why = f"ONNX Runtime cannot run {source}, as {reason}."
                if only_onnx:
                    raise InputError(why) from None
                if not has_torch:
                    raise MissingExtraError(
                        f'{why} Run: pip install "hei-store[sentence-transformers]"'
                        ' (in a checkout: pip install ".[sentence-transformers]")'
                    ) from None
                logging.getLogger("hei_store").info("%s Using PyTorch.", why)
            except NotFoundError as error:  # PyTorch's weights may be here, with no network
                if only_onnx or not has_torch:
                    raise
                logging.getLogger("hei_store").info("%s Using PyTorch.", error)
        options = {"device": self.device, "trust_remote_code": self.trust_remote_code}
        return on_torch.load(source, self._reranks, revision, **options)

    def _load_onnx(self, source: str, revision: str | None, int8: bool) -> Any:
        with needs_extra("onnx"):
            from hei_store.embedding.on_onnx import OnnxModel

            if Path(source).is_dir():
                model = export = Repository.in_folder(Path(source))
            else:
                owner = "cross-encoder" if self._reranks else "sentence-transformers"
                model = export = Repository.on_hub(full_name(source, owner), revision)
        if (model.hub_name, revision) == (DEFAULT_MODEL, None):
            export = Repository.on_hub(*_DEFAULT_EXPORT)
        return OnnxModel(model, export, self._reranks, int8)

    def _turn(self) -> AbstractContextManager[object]:
        """The tokenizer of a sentence-transformers model serves one thread at a time."""
        return nullcontext() if hasattr(self.transformer, "is_thread_safe") else self._lock

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_transformer": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())


class LocalModel(_Local):
    """A model by hub name or folder, loaded on first use.

    It runs on ONNX Runtime if the model has an export and `device` names no GPU, and otherwise on
    sentence-transformers. The vectors are the same, and `runtime` insists on one of the two.

    `int8` is faster, but its vectors differ enough for a store to take it for another model. It and
    `revision` become part of `name`, as in "owner/model@revision:int8", and can be given that way.

    It applies the query and passage prompts that the model declares. Give them here for a model
    that needs prompts but declares none, such as "query: " and "passage: " for e5.
    """

    _reranks = False

    def __init__(
        self,
        name: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        query_prompt: str | None = None,
        passage_prompt: str | None = None,
        device: str | None = None,
        revision: str | None = None,
        int8: bool = False,
        runtime: Runtime | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__(name, device, revision, int8, runtime, trust_remote_code)
        self.query_prompt, self.passage_prompt = query_prompt, passage_prompt
        self.embedder = Embedder(self.name, self.embed_passages, self.embed_query)

    def embed_passages(self, texts: list[str]) -> Array:
        # Left to itself the library takes an empty "document" prompt over a real "passage" one.
        prompt = self._prompt(self.passage_prompt, "document", "passage", "corpus")
        return self._encode(self.transformer.encode_document, texts, prompt)

    def embed_queries(self, texts: list[str]) -> Array:
        prompt = self._prompt(self.query_prompt, "query")
        return self._encode(self.transformer.encode_query, texts, prompt)

    def _prompt(self, given: str | None, *names: str) -> str:
        declared = filter(None, map(self.transformer.prompts.get, names))
        return next(declared, "") if given is None else given

    def _encode(self, encode: Any, texts: list[str], prompt: str) -> Array:
        with self._turn():
            vectors = encode(list(map(mended, texts)), prompt=prompt, show_progress_bar=False)
        return np.asarray(vectors, np.float32)

    def embed_query(self, text: str) -> Array:
        return self.embed_queries([text]).reshape(-1)


class LocalReranker(_Local):
    """A cross-encoder by hub name or folder, loaded on first use. Pass it as `rerank=`.

    It reads the question and each passage together, which ranks better than comparing vectors but
    costs a run of the model for each passage. Scores are on the model's own scale. The options are
    as for `LocalModel`.
    """

    _reranks = True

    def __init__(
        self,
        name: str | os.PathLike[str] = DEFAULT_RERANKER,
        *,
        device: str | None = None,
        revision: str | None = None,
        int8: bool = False,
        runtime: Runtime | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__(name, device, revision, int8, runtime, trust_remote_code)

    def __call__(self, question: str, passages: list[str]) -> list[float]:
        if not passages:
            return []
        pairs = [(mended(question), mended(passage)) for passage in passages]
        with self._turn():
            return list(map(float, self.transformer.predict(pairs, show_progress_bar=False)))

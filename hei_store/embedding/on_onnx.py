"""Running a model's ONNX export on the CPU, which needs no PyTorch."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from hei_store.embedding.recipe import Recipe, for_embedding, for_reranking
from hei_store.embedding.repository import Repository, Unsupported
from hei_store.model.checks import Array
from hei_store.model.errors import NotFoundError

# ONNX Runtime reports its use to Microsoft, unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

_FLOAT = "onnx/model.onnx", "model.onnx"
# Each quantised file gives its own vectors, so the choice must not depend on this machine's CPU.
_INT8 = "onnx/model_quantized.onnx", "onnx/model_quint8_avx2.onnx", "model_quantized.onnx"
_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_BATCH_TOKENS = 256  # short texts share a run, up to this many tokens in all

type _Rows = tuple[tuple[int, ...], ...]  # for each text, its tokens and then their type ids


class OnnxModel:
    """Has those members of a `SentenceTransformer` or a `CrossEncoder` that this package uses.

    Texts are never padded. Each run takes one thread, and several go at once: that is faster than
    sharing a run between cores, and leaves no pool of threads for a fork to lose.
    """

    is_thread_safe = True

    def __init__(self, model: Repository, export: Repository, reranks: bool, int8: bool) -> None:
        file = next((file for file in (_INT8 if int8 else _FLOAT) if file in export.files), None)
        if file is None:
            raise Unsupported(f"it has no {'int8 ' * int8}ONNX export")
        try:
            recipe = for_reranking(model) if reranks else for_embedding(model)
            for weights in export.files & {f"{file}_data", f"{file}.data"}:  # of a large network
                export.path(weights)
            session = _open(export.path(file))
        except Unsupported, NotFoundError:
            raise
        except Exception as error:  # neither library's errors have a narrower base
            raise NotFoundError(f"Cannot load the model in {model.folder}: {error!r}") from error
        inputs = {one.name for one in session.get_inputs()}
        outputs = {one.name for one in session.get_outputs()}
        output = [name for name in recipe.outputs if name in outputs][:1]
        if not output or not inputs <= _INPUTS:
            raise Unsupported(f"its export maps {sorted(inputs)} to {sorted(outputs)}")
        # An int8 network scales a whole batch at once, so a text's vector would depend on the rest.
        self._batch_tokens = 0 if int8 else _BATCH_TOKENS
        self.tokenizer, self.max_seq_length = recipe.tokenizer, recipe.limit
        self.prompts = recipe.prompts
        # A store's check of the model gives it each test text twice, as a passage and as a query.
        self._recent = lru_cache(2)(partial(_infer, session, output, recipe))

    def encode_query(self, texts: list[str], prompt: str, **_: object) -> Array:
        return self._run([self.tokenizer.encode(prompt + text) for text in texts])

    encode_document = encode_query

    def predict(self, pairs: list[tuple[str, str]], **_: object) -> Array:
        return self._run([self.tokenizer.encode(*pair) for pair in pairs])

    def _run(self, encodings: list[Any]) -> Array:
        if len(encodings) == 1:
            return self._run_batch(encodings)
        from hei_store.runtime.threads import in_chunks  # loads Numba, which one text can spare

        alike = defaultdict[int, list[int]](list)
        for row, encoding in enumerate(encodings):
            alike[len(encoding)].append(row)
        batches = [
            rows
            for length in sorted(alike, reverse=True)  # so that the threads end together
            for rows in batched(alike[length], self._batch_tokens // length or 1, strict=False)
        ]

        def work(at: slice) -> Array:
            return self._run_batch([encodings[row] for row in batches[at.start]])

        if not batches:
            return np.empty(0, np.float32)
        results: Array = np.concatenate(in_chunks(len(batches), 1, work))
        return results[np.argsort(np.concatenate(batches))]

    def _run_batch(self, encodings: Sequence[Any]) -> Array:
        rows = tuple((*encoding.ids, *encoding.type_ids) for encoding in encodings)
        return self._recent(rows).copy()


def _infer(session: Any, output: list[str], recipe: Recipe, rows: _Rows) -> Array:
    ids, kinds = np.hsplit(np.array(rows, np.int64), 2)
    given = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": kinds * recipe.marks_second_text,
    }
    (result,) = session.run(output, {one.name: given[one.name] for one in session.get_inputs()})
    return recipe.finish(result)


def _open(file: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

"""Running a model's ONNX export on the CPU, which needs no PyTorch."""

import os
from collections import defaultdict
from collections.abc import Sequence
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
            self._recipe: Recipe = for_reranking(model) if reranks else for_embedding(model)
            for weights in export.files & {f"{file}_data", f"{file}.data"}:  # of a large network
                export.path(weights)
            self._session = _session(export.path(file))
        except Unsupported, NotFoundError:
            raise
        except Exception as error:  # neither library's errors have a narrower base
            raise NotFoundError(f"Cannot load the model in {model.folder}: {error!r}") from error
        self._inputs = {given.name for given in self._session.get_inputs()}
        outputs = {output.name for output in self._session.get_outputs()}
        self._output = [name for name in self._recipe.outputs if name in outputs][:1]
        if not self._output or not self._inputs <= _INPUTS:
            raise Unsupported(f"its export maps {sorted(self._inputs)} to {sorted(outputs)}")
        # An int8 network scales a whole batch at once, so a text's vector would depend on the rest.
        self._batch_tokens = 0 if int8 else _BATCH_TOKENS
        self.tokenizer, self.max_seq_length = self._recipe.tokenizer, self._recipe.limit
        self.prompts = self._recipe.prompts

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
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        kinds = np.array([encoding.type_ids for encoding in encodings], np.int64)
        given = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": kinds * self._recipe.marks_second_text,
        }
        (output,) = self._session.run(self._output, {name: given[name] for name in self._inputs})
        return self._recipe.finish(output)


def _session(file: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

"""Embeddings kept in a folder, so that a study pays for each text once."""

import json
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from hei_store.embedding.local import LocalModel
from hei_store.model.checks import Array
from hei_store.model.errors import StorageError
from hei_store.runtime.progress import Progress
from hei_store.runtime.staging import staged

_BATCH, _SAVE_EVERY = 512, 32  # texts in a batch, and batches between saves


def embed_cached(model: LocalModel, texts: Sequence[str], folder: Path | None, name: str) -> Array:
    """The passage vectors of `texts`, embedding only those that `folder` lacks.

    `folder/MODEL/NAME.json` lists texts, and `NAME.npy` has their vectors in the same order. MODEL
    is the model's name, then any prompt after a space, percent-encoded. An interrupted run resumes.
    """
    owner = model.name if model.passage_prompt is None else f"{model.name} {model.passage_prompt}"
    stem = folder and folder / quote(owner, safe="") / name
    known, parts = _load(stem) if stem and stem.with_suffix(".json").exists() else ([], [])
    missing = sorted(set(texts).difference(known), key=lambda text: (len(text), text))
    with Progress(f"Embedding {name}", len(missing)) as bar:
        for batch, at in enumerate(range(0, len(missing), _BATCH), 1):
            parts.append(model.embed_passages(missing[at : at + _BATCH]))
            known += missing[at : at + _BATCH]
            bar.update(len(parts[-1]))
            if stem and (batch % _SAVE_EVERY == 0 or at + _BATCH >= len(missing)):
                _save(stem, known, np.vstack(parts))
    rows = {text: row for row, text in enumerate(known)}
    vectors: Array = np.vstack(parts)[[rows[text] for text in texts]]
    return vectors


def _load(stem: Path) -> tuple[list[str], list[Array]]:
    try:
        texts = json.loads(stem.with_suffix(".json").read_bytes())
        vectors = np.load(stem.with_suffix(".npy"), allow_pickle=False)
        if len(vectors) < len(texts):
            raise ValueError(f"it has {len(texts):,} texts but {len(vectors):,} vectors")
    except (OSError, ValueError, EOFError) as error:
        raise StorageError(
            f"Cannot use the cache {stem}: {error}. Delete its two files."
        ) from error
    return texts, [vectors[: len(texts)]]


def _save(stem: Path, texts: list[str], vectors: Array) -> None:
    """Vectors go first and only grow, so the pair is usable wherever this stops."""
    try:
        with staged(stem.with_suffix(".npy")) as draft, draft.open("wb") as file:
            np.save(file, vectors)
        with staged(stem.with_suffix(".json")) as draft:
            draft.write_text(json.dumps(texts))
    except OSError as error:
        raise StorageError(f"Cannot write the cache {stem}: {error}") from error

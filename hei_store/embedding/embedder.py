"""Recognising an embedding model by what it does, however it is wrapped or named."""

import base64
import json
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from hei_store.model.checks import Array, as_floats
from hei_store.model.errors import InputError

BATCH = 256  # texts for each call of a model, and about the most work that an interruption loses
# A fingerprint is the vectors of these two test texts, so they are part of the file format.
# The long one keeps changing subject, so truncating it at another length gives another vector.
_SHORT = "Where do swallows spend the winter?"
_LONG = " ".join(
    " ".join([sentence] * 8)
    for sentence in (
        "The harbour master logged every ship that came in on the evening tide.",
        "Yeast turns the sugar in the dough into gas, and so the loaf rises.",
        "A compiler checks the types of a program before it emits machine code.",
        "The central bank raised interest rates to slow the rise in prices.",
        "Glaciers carved these valleys during the last of the great ice ages.",
    )
)
_TESTS = "a short passage", "a long passage", "a short query", "a long query"
_LEAST_COSINE, _NORM_TOLERANCE = 0.995, 0.02  # wide enough for half precision and API jitter


def difference(ours: Array, theirs: Array, norms_matter: bool) -> str | None:
    """How two vectors of one text differ, if by more than noise. {} stands for the text."""
    if ours.shape != theirs.shape:
        return f"gives {len(theirs)} dimensions"
    ours, theirs = ours.astype(float), theirs.astype(float)
    norms = np.linalg.norm(ours), np.linalg.norm(theirs)
    if not ours @ theirs >= _LEAST_COSINE * norms[0] * norms[1]:
        return "embeds {} differently"
    if abs(norms[0] - norms[1]) > _NORM_TOLERANCE * max(norms) and (norms_matter or not min(norms)):
        return "gives vectors of another length"
    return None


class Fingerprint(NamedTuple):
    name: str
    vectors: Array  # float32, one row for each of `_TESTS`; zeros for a long one that was refused

    def dumps(self) -> str:
        packed = base64.b64encode(self.vectors.astype("<f4").tobytes()).decode()
        return json.dumps({"name": self.name, "vectors": packed})

    @classmethod
    def loads(cls, text: str) -> Self:
        fields = json.loads(text)
        vectors = np.frombuffer(base64.b64decode(fields["vectors"]), "<f4")
        return cls(fields["name"], vectors.reshape(len(_TESTS), -1))

    def difference(self, other: Fingerprint, norms_matter: bool) -> str | None:
        """How the other model differs from this one, in words; None if it is the same."""
        for test, ours, theirs in zip(_TESTS, self.vectors, other.vectors, strict=True):
            refused = "long" in test and not (ours.any() and theirs.any())
            if not refused and (found := difference(ours, theirs, norms_matter)):
                return found.format(test)
        return None


@dataclass(frozen=True)
class Embedder:
    """A model's name and its two functions, by which a collection refuses any other model."""

    name: str
    embed_passages: Callable[[list[str]], ArrayLike]
    embed_query: Callable[[str], ArrayLike]
    batch_size: int = BATCH  # the most texts that a sync or `reembed` gives it in one call

    def passages(self, texts: list[str]) -> Array:
        """`embed_passages`, as a matrix."""
        matrix = as_floats(self.embed_passages(texts), "The model's vectors")
        if matrix.ndim != 2 or len(matrix) != len(texts):
            raise InputError(f"{self.name} did not give one vector for each text.")
        return matrix

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Embed the test texts. The long one is left out if it fails twice; other errors raise."""
        long: ArrayLike | None
        try:
            short, long = self.passages([_SHORT, _LONG])
        except Exception:  # a limit on a text or on a call, or a passing fault
            (short,) = self.passages([_SHORT])
            long = _unless_refused(lambda: self.passages([_LONG])[0], tries=1)
        query = self.embed_query(_SHORT)
        long_query = _unless_refused(lambda: self.embed_query(_LONG), tries=2 * (long is not None))
        rows = [0 * short if row is None else row for row in (short, long, query, long_query)]
        vectors = as_floats(rows, "The model's vectors")  # type: ignore[arg-type]
        if vectors.ndim != 2 or not np.isfinite(vectors).all():
            raise InputError(f"{self.name} did not give one finite vector for each text.")
        return Fingerprint(self.name, vectors)

    @property
    def is_absent(self) -> bool:
        return self.embed_query is _absent

    @classmethod
    def known_by(cls, fingerprint: Fingerprint) -> Self:
        """A stand-in for an absent model. It passes the same checks, but embeds nothing."""
        embedder = cls(fingerprint.name, _absent, _absent)
        vars(embedder)["fingerprint"] = fingerprint
        return embedder

    def portable(self) -> Embedder:
        """A form for another process: the fingerprint, or the model if that saves calling it."""
        if "fingerprint" not in vars(self):
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                pickle.dumps(self)
                return self
        return self.known_by(self.fingerprint)


def _unless_refused(embed: Callable[[], ArrayLike], tries: int) -> ArrayLike | None:
    for _ in range(tries):
        with suppress(Exception):
            return embed()
    return None


def _absent(_: object) -> NoReturn:
    raise InputError("Only the model's fingerprint is here. Open the collection with the model.")

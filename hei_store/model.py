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

from hei_store.core.arrays import Array
from hei_store.errors import InputError

# The probes are part of the file format. The long one changes subject as it goes, so that a model
# which truncates it at another length gives another vector.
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
_PROBES = "a short passage", "a long passage", "a short query", "a long query"
_LEAST_COSINE, _NORM_TOLERANCE = 0.995, 0.02  # wide enough for half precision and API jitter


class Fingerprint(NamedTuple):
    name: str
    vectors: Array  # float32, one row for each of `_PROBES`

    def dumps(self) -> str:
        packed = base64.b64encode(self.vectors.astype("<f4").tobytes()).decode()
        return json.dumps({"name": self.name, "vectors": packed})

    @classmethod
    def loads(cls, text: str) -> Self:
        fields = json.loads(text)
        vectors = np.frombuffer(base64.b64decode(fields["vectors"]), "<f4")
        return cls(fields["name"], vectors.reshape(len(_PROBES), -1))

    def difference(self, other: Fingerprint, norms_matter: bool) -> str | None:
        """How the other model differs from this one, in words; None if it is the same."""
        if other.vectors.shape != self.vectors.shape:
            return f"gives {other.vectors.shape[1]} dimensions"
        pairs = zip(self.vectors.astype(float), other.vectors.astype(float), strict=True)
        for probe, (ours, theirs) in zip(_PROBES, pairs, strict=True):
            norms = np.linalg.norm(ours), np.linalg.norm(theirs)
            if not ours @ theirs >= _LEAST_COSINE * norms[0] * norms[1]:
                return f"embeds {probe} differently"
            if abs(norms[0] - norms[1]) > _NORM_TOLERANCE * max(norms) and (
                norms_matter or not min(norms)
            ):
                return "gives vectors of another length"
        return None


@dataclass(frozen=True)
class Embedder:
    """A model's name and its two functions, by which a collection refuses any other model."""

    name: str
    embed_passages: Callable[[list[str]], ArrayLike]
    embed_query: Callable[[str], ArrayLike]

    @cached_property
    def fingerprint(self) -> Fingerprint:
        probes = [_SHORT, _LONG]
        embedded = [*np.asarray(self.embed_passages(probes)), *map(self.embed_query, probes)]
        vectors = np.asarray(embedded, np.float32)
        if vectors.ndim != 2 or len(vectors) != len(_PROBES) or not np.isfinite(vectors).all():
            raise InputError(f"{self.name} did not give one finite vector for each text.")
        return Fingerprint(self.name, vectors)

    @classmethod
    def known_by(cls, fingerprint: Fingerprint) -> Self:
        """A stand-in for an absent model. It passes the same checks, but embeds nothing."""
        embedder = cls(fingerprint.name, _absent, _absent)
        vars(embedder)["fingerprint"] = fingerprint
        return embedder

    def portable(self) -> Embedder:
        """What another process needs to recognise this model, even if the model cannot go there."""
        if "fingerprint" not in vars(self):
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                pickle.dumps(self)
                return self
        return self.known_by(self.fingerprint)


def _absent(_: object) -> NoReturn:
    raise InputError("Only the model's fingerprint is here. Open the collection with the model.")

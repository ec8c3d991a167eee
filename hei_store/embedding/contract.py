"""What a collection promises of its vectors: one dimension, one configuration, one model."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from hei_store.embedding.embedder import Embedder, Fingerprint
from hei_store.embedding.passages import check_made_by
from hei_store.model.config import HEIConfig
from hei_store.model.errors import InputError, MismatchError
from hei_store.model.info import Terms
from hei_store.model.records import Record

_FIXED = {
    "metric": "uses the {} metric",
    "precision": "stores {} vectors",
    "language": "has {} as its language",
}


def asked_for(config: HEIConfig | None, otherwise: HEIConfig, **fields: Any) -> HEIConfig:
    """The configuration that an opening call amounts to. Fields that are None were not given."""
    if config is not None and not isinstance(config, HEIConfig):
        raise InputError(f"config must be a HEIConfig, not {config!r}.")
    given = {name: value for name, value in fields.items() if value is not None}
    return replace(config or otherwise, **given) if given else config or otherwise


class Contract:
    """Holds one handle's embedder and vectors to what the file records.

    `oldest` gives the first few records, by which a model is judged if none is recorded.
    """

    def __init__(
        self,
        label: str,
        config: HEIConfig,
        embedder: Embedder | None,
        oldest: Callable[[], Iterable[Record]],
    ) -> None:
        self._label, self._config, self.embedder, self._oldest = label, config, embedder, oldest
        self._accepted: str | None = None  # the stored fingerprint that the embedder has matched
        self.made_rows = False  # whether it is known to have made rows that have no fingerprint
        self.is_settled = embedder is None  # whether there is nothing left to check

    def for_model(self, embedder: Embedder) -> Contract:
        if embedder == self.embedder:
            return self
        return Contract(self._label, self._config, embedder, self._oldest)

    def check_config(self, wanted: HEIConfig) -> None:
        for field, verb in _FIXED.items():
            ours, asked = getattr(self._config, field), getattr(wanted, field)
            if asked != ours:
                raise MismatchError(
                    f"{self._label} {verb.format(ours)}, not {asked}."
                    f" Leave the {field} out, or use another collection."
                )
        if wanted != self._config:
            raise MismatchError(
                f"{self._label} was created with {self._config}, not {wanted}."
                " Leave the configuration out, or use another collection."
            )

    def check_model(self, terms: Terms) -> None:
        if self.embedder is None or self._accepted:
            return
        if terms.model is None:
            if terms.has_rows and not self.made_rows and not self.embedder.is_absent:
                check_made_by(self.embedder, self._oldest())
            self.made_rows |= terms.has_rows
            return
        stored, ours = Fingerprint.loads(terms.model), self.embedder.fingerprint
        difference = stored.difference(ours, norms_matter=self._config.metric != "cosine")
        if difference:
            raise MismatchError(
                f"{self._label} holds {terms.dimension}-dimensional vectors from {stored.name};"
                f" this model, {ours.name}, {difference}. Use the original model with its"
                " original settings, or run hei reembed."
            )
        self._accepted, self.is_settled = terms.model, True  # a recorded model never changes

    def model_to_record(self, dimension: int, texts: Iterable[str | None]) -> str | None:
        """The fingerprint to store with vectors of this dimension, if there is one to be had.

        If the model fails, vectors that have been paid for are still written, provided that they
        have `texts` to judge later models by.
        """
        if self.embedder is None or self._accepted:
            return self._accepted
        try:
            fingerprint = self.embedder.fingerprint
            if fingerprint.vectors.shape[1] == dimension:
                return fingerprint.dumps()
        except Exception as error:
            if not any(texts):
                raise
            logging.getLogger("hei_store").info(
                "%s has not recorded its model, which failed on a test text: %r", self._label, error
            )
        return None

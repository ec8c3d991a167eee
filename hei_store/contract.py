"""What a collection promises of its vectors: one dimension, one configuration, one model."""

import logging
from dataclasses import replace

from hei_store.core.config import HEIConfig, Metric
from hei_store.errors import InputError, MismatchError
from hei_store.model import Embedder, Fingerprint
from hei_store.storage.catalog import Header


def asked_for(config: HEIConfig | None, metric: Metric | None, otherwise: HEIConfig) -> HEIConfig:
    """The configuration that the two arguments of an opening call amount to."""
    if config is not None and not isinstance(config, HEIConfig):
        raise InputError(f"config must be a HEIConfig, not {config!r}.")
    config = config or otherwise
    return config if metric is None else replace(config, metric=metric)


class Contract:
    """Holds one handle's embedder and vectors to what the file records."""

    def __init__(self, label: str, config: HEIConfig, embedder: Embedder | None) -> None:
        self._label, self._config, self.embedder = label, config, embedder
        self._accepted: str | None = None  # the stored fingerprint that the embedder has matched

    def for_model(self, embedder: Embedder) -> Contract:
        return Contract(self._label, self._config, embedder)

    def check_config(self, wanted: HEIConfig) -> None:
        if wanted.metric != self._config.metric:
            raise MismatchError(
                f"{self._label} uses the {self._config.metric} metric, not {wanted.metric}."
                " Leave the metric out, or use another collection."
            )
        if wanted != self._config:
            raise MismatchError(
                f"{self._label} was created with {self._config}, not {wanted}."
                " Leave the configuration out, or use another collection."
            )

    def check_model(self, header: Header) -> None:
        if self.embedder is None or header.model in (None, self._accepted):
            return
        stored, ours = Fingerprint.loads(str(header.model)), self.embedder.fingerprint
        difference = stored.difference(ours, norms_matter=self._config.metric != "cosine")
        if difference:
            raise MismatchError(
                f"{self._label} holds {header.dimension}-dimensional vectors from {stored.name};"
                f" this model, {ours.name}, {difference}. Use the original model with its"
                " original settings, or run hei reembed."
            )
        self._accepted = header.model

    def check_dimension(self, header: Header, dimension: int, what: str) -> None:
        if header.dimension not in (None, dimension):
            origin = f" from {Fingerprint.loads(header.model).name}" if header.model else ""
            raise MismatchError(
                f"{self._label} holds {header.dimension}-dimensional vectors{origin};"
                f" {what} has {dimension} dimensions."
            )

    def model_to_record(self, dimension: int) -> str | None:
        """The fingerprint to store with vectors of this dimension, if there is one to be had."""
        if self.embedder is None:
            return None
        if self._accepted:
            return self._accepted
        try:
            fingerprint = self.embedder.fingerprint
        except Exception as error:  # an embedder that knows only its own texts can still be used
            logging.getLogger("hei_store").warning(
                "%s cannot record its model, which failed on a test text: %r", self._label, error
            )
            return None
        return fingerprint.dumps() if fingerprint.vectors.shape[1] == dimension else None

"""What a collection says about itself."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from hei_store.model.config import HEIConfig
from hei_store.model.errors import MismatchError

STAGING = " (re-embedding)"  # ends the name of the new collection until it is complete


@dataclass(frozen=True)
class CollectionInfo:
    name: str
    count: int
    dimension: int | None  # None until the first write
    model: str | None  # None unless a writer was given its embedder
    config: HEIConfig
    version: int  # rises with every row written, updated or deleted
    unsealed: int  # recent slots that searches scan until they are indexed
    deleted: int  # slots of deleted rows that the index still holds


@dataclass(frozen=True)
class Report:
    """What `check` found. `problems` are those that remain."""

    problems: tuple[str, ...] = ()
    repaired: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems


class Terms(NamedTuple):
    """What new vectors must agree with. A dimension and a model never change once recorded."""

    dimension: int | None
    model: str | None  # a `Fingerprint`, as JSON
    has_rows: bool  # if so and there is no model, an embedder is judged by those rows

    @property
    def model_name(self) -> str | None:
        return json.loads(self.model)["name"] if self.model else None

    def check_dimension(self, label: str, dimension: int, what: str) -> None:
        if self.dimension not in (None, dimension):
            origin = f" from {self.model_name}" if self.model else ""
            raise MismatchError(
                f"{label} holds {self.dimension}-dimensional vectors{origin};"
                f" {what} has {dimension} dimensions."
            )

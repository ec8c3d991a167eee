"""What a store file holds, read without loading any index."""

import json
import os
from dataclasses import dataclass

from hei_store.model.config import HEIConfig
from hei_store.storage import catalog
from hei_store.storage.catalog import Header
from hei_store.storage.database import Database


@dataclass(frozen=True)
class CollectionInfo:
    name: str
    count: int
    dimension: int | None  # None until the first write
    model: str | None  # None unless a writer was given its embedder
    config: HEIConfig
    version: int  # rises with every row written or deleted
    unsealed: int  # recent slots that searches scan until they are indexed
    deleted: int  # slots of deleted rows that the index still holds

    @classmethod
    def of(cls, header: Header) -> CollectionInfo:
        return cls(
            header.name,
            header.live,
            header.dimension,
            json.loads(header.model)["name"] if header.model else None,
            header.parsed_config(),
            header.changes,
            header.slots - header.sealed,
            header.slots - header.live,
        )


def list_collections(path: str | os.PathLike[str]) -> list[CollectionInfo]:
    """The collections in a store, by name. A missing file is a `NotFoundError`."""
    database = Database(path, read_only=True)
    try:
        return [CollectionInfo.of(header) for header in database.read(catalog.headers)]
    finally:
        database.close()

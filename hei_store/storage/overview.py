"""What a store file holds, read without loading any index."""

import os

from hei_store.model.info import CollectionInfo
from hei_store.storage import catalog
from hei_store.storage.database import Database


def list_collections(path: str | os.PathLike[str]) -> list[CollectionInfo]:
    """The collections in a store, by name. A missing file is a `NotFoundError`."""
    database = Database(path, read_only=True)
    try:
        return [header.info() for header in database.read(catalog.headers)]
    finally:
        database.close()

"""What a store file holds, read without loading any index."""

import os

from hei_store.model.entries import STORES
from hei_store.model.info import CollectionInfo
from hei_store.storage import catalog
from hei_store.storage.database import Database


def list_collections(path: str | os.PathLike[str], *, hidden: bool = False) -> list[CollectionInfo]:
    """The collections in a store, by name. A missing file is a `NotFoundError`.

    The one that only holds the file's byte stores and docstores is listed if `hidden` is true.
    """
    database = Database(path, read_only=True)
    try:
        headers = database.read(catalog.headers)
        return [header.info() for header in headers if hidden or header.name != STORES]
    finally:
        database.close()

"""What a store file holds, read without loading any index."""

import os
from contextlib import closing

from hei_store.model.entries import STORES, Entry, Wanted
from hei_store.model.info import CollectionInfo
from hei_store.storage import catalog, entries
from hei_store.storage.database import Database


def list_collections(path: str | os.PathLike[str], *, hidden: bool = False) -> list[CollectionInfo]:
    """The collections in a store, by name. A missing file is a `NotFoundError`.

    The one that only holds the file's byte stores and docstores is listed if `hidden` is true.
    """
    with closing(Database(path, read_only=True)) as database:
        headers = database.read(catalog.headers)
        return [header.info() for header in headers if hidden or header.name != STORES]


def read_entries(
    path: str | os.PathLike[str], name: str, namespace: str
) -> tuple[CollectionInfo, list[Entry]] | None:
    """A collection's description and one namespace of its entries, or None if it does not exist."""
    with closing(Database(path, read_only=True)) as database:
        if (header := database.read(catalog.named, name)) is None:
            return None
        return header.info(), database.read(entries.find, header.id, namespace, Wanted())

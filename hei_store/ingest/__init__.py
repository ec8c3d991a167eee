"""Keeping a collection in step with a folder, or with the documents of either framework."""

from hei_store.ingest.documents import sync, sync_documents, sync_nodes
from hei_store.ingest.engine import SyncReport
from hei_store.ingest.folder import forget_folder, sync_folder, synced_folders

__all__ = [
    "SyncReport",
    "forget_folder",
    "sync",
    "sync_documents",
    "sync_folder",
    "sync_nodes",
    "synced_folders",
]

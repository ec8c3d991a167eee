"""Removing from a docstore what is left of a document's earlier version."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from llama_index.core.data_structs.data_structs import IndexDict
from llama_index.core.schema import BaseNode
from llama_index.core.storage.docstore.types import BaseDocumentStore
from llama_index.core.storage.index_store.types import BaseIndexStore


class Leftovers:
    """Finds nodes that no index lists, such as the parents of a hierarchy's chunks.

    A node that a summary, keyword, tree or other index does list is for that index to replace.
    """

    def __init__(self, docstore: BaseDocumentStore, index_store: BaseIndexStore) -> None:
        self._docstore, self._index_store = docstore, index_store

    @cached_property
    def listed(self) -> set[str]:
        """Every string in the other indexes' structs, and so the id of each node they list."""
        structs = [s for s in self._index_store.index_structs() if type(s) is not IndexDict]
        return {text for struct in structs for text in _strings(json.loads(struct.to_json()))}

    def remove(self, doc_id: str, is_outdated: Callable[[str | None], bool]) -> None:
        """Delete a document's unlisted nodes, if the hash that they were made from is outdated."""
        info = self._docstore.get_ref_doc_info(doc_id)
        for node in self._nodes([*(info.node_ids if info else ()), doc_id]):
            source = node.source_node
            made_from = node.hash if source is None else source.hash
            if is_outdated(made_from) and node.node_id not in self.listed:
                self._docstore.delete_document(node.node_id, raise_error=False)

    def _nodes(self, ids: Iterable[str]) -> list[BaseNode]:
        return list(filter(None, (self._docstore.get_document(key, False) for key in ids)))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)

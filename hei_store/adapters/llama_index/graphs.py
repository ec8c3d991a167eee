"""LlamaIndex's two simple graph stores, with each change written to the collection's file.

Like the originals they answer from memory. A graph is read when it is first used.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from fsspec import AbstractFileSystem, filesystem  # type: ignore[import-untyped]
from llama_index.core.graph_stores import SimpleGraphStore, SimplePropertyGraphStore
from llama_index.core.graph_stores.simple import SimpleGraphStoreData
from llama_index.core.graph_stores.types import (
    ChunkNode,
    EntityNode,
    LabelledNode,
    LabelledPropertyGraph,
    Relation,
)

from hei_store.adapters.llama_index.kvstore import HEIKVStore
from hei_store.collection import Collection
from hei_store.model.errors import InputError

_TRIPLETS, _PROPERTY_GRAPH = "graph/triplets", "graph/properties"
_KINDS: dict[str, type[EntityNode | ChunkNode | Relation]] = {
    kind.__name__: kind for kind in (EntityNode, ChunkNode, Relation)
}


class _InFile:
    def __init__(self, collection: Collection) -> None:
        self._values, self._fs = HEIKVStore(collection), filesystem("file")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy reads the graph from the file for itself."""
        return type(self), (self._values.client,)


class HEIGraphStore(_InFile, SimpleGraphStore):
    """The triplets of a `KnowledgeGraphIndex`."""

    @cached_property
    def _data(self) -> SimpleGraphStoreData:  # type: ignore[override]
        stored = self._values.get_all(_TRIPLETS)
        return SimpleGraphStoreData({key: value["edges"] for key, value in stored.items()})

    def upsert_triplet(self, subj: str, rel: str, obj: str) -> None:
        if [rel, obj] not in (edges := self._edges(subj)):
            self._set(subj, [*edges, [rel, obj]])

    def delete(self, subj: str, rel: str, obj: str) -> None:
        self._set(subj, [edge for edge in self._edges(subj) if edge != [rel, obj]])

    def _edges(self, subj: str) -> list[list[str]]:
        """Read from the file, not from memory, as another handle may have added some."""
        return list((self._values.get(subj, _TRIPLETS) or {}).get("edges", ()))

    def _set(self, subj: str, edges: list[list[str]]) -> None:
        if edges:
            self._values.put(subj, {"edges": edges}, _TRIPLETS)
            self._data.graph_dict[subj] = edges
        else:
            self._values.delete(subj, _TRIPLETS)
            self._data.graph_dict.pop(subj, None)


class HEIPropertyGraphStore(_InFile, SimplePropertyGraphStore):
    """The nodes and relations of a `PropertyGraphIndex`."""

    @cached_property
    def graph(self) -> LabelledPropertyGraph:  # type: ignore[override]
        graph = LabelledPropertyGraph()
        for stored in self._values.get_all(_PROPERTY_GRAPH).values():
            part = _KINDS[stored["kind"]].model_validate(stored["fields"])
            if isinstance(part, Relation):
                graph.relations[graph._get_relation_key(part)] = part
                graph.triplets.add((part.source_id, part.id, part.target_id))
            else:
                graph.add_node(part)
        return graph

    def upsert_nodes(self, nodes: Sequence[LabelledNode]) -> None:
        with self._changing():
            super().upsert_nodes(nodes)
            self._save(nodes)

    def upsert_relations(self, relations: list[Relation]) -> None:
        with self._changing() as graph:
            ends = {key for each in relations for key in (each.source_id, each.target_id)}
            implied = [key for key in ends if key not in graph.nodes]
            super().upsert_relations(relations)
            held = [graph.relations[graph._get_relation_key(each)] for each in relations]
            self._save([*(graph.nodes[key] for key in implied), *held])

    def delete(self, *conditions: Any, **named: Any) -> None:
        with self._changing() as graph:
            before = _keys_of(graph)
            super().delete(*conditions, **named)
            # That removed nodes but not their other edges, on which every query would fail.
            for subj, rel, obj in list(graph.triplets):
                if subj not in graph.nodes or obj not in graph.nodes:
                    graph.triplets.remove((subj, rel, obj))
                    graph.relations.pop(graph._get_relation_key(None, subj, obj, rel), None)
            self._values.delete_all(list(before - _keys_of(graph)), _PROPERTY_GRAPH)

    def persist(self, persist_path: str, fs: AbstractFileSystem | None = None) -> None:
        if self.graph.nodes:
            super().persist(persist_path, fs)

    @contextmanager
    def _changing(self) -> Iterator[LabelledPropertyGraph]:
        """After a change that did not reach the file, the graph is read from it again."""
        try:
            yield self.graph
        except BaseException:
            vars(self).pop("graph", None)
            raise

    def _save(self, parts: Iterable[LabelledNode | Relation]) -> None:
        pairs = [(_key_of(p), {"kind": _kind_of(p), "fields": p.model_dump()}) for p in parts]
        self._values.put_all(pairs, _PROPERTY_GRAPH)


def _keys_of(graph: LabelledPropertyGraph) -> set[str]:
    return {*map(_key_of, graph.nodes.values()), *map(_key_of, graph.relations.values())}


def _key_of(part: LabelledNode | Relation) -> str:
    ends = (part.source_id, part.target_id) if isinstance(part, Relation) else ()
    return json.dumps([part.id, *ends])


def _kind_of(part: LabelledNode | Relation) -> str:
    for name, kind in _KINDS.items():
        if isinstance(part, kind):
            return name
    raise InputError(f"A {type(part).__name__} is neither an EntityNode nor a ChunkNode.")

"""Finding items: by key, by namespace and by meaning. An item that has expired is never found."""

import heapq
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

from langgraph.store.base import ListNamespacesOp, MatchCondition, SearchItem

from hei_store.adapters.langgraph import items
from hei_store.adapters.langgraph.filters import Selection
from hei_store.adapters.langgraph.items import AFTER, EMBEDDED, PLAIN, Namespace, Stored
from hei_store.collection import Collection
from hei_store.model.entries import Entry, Scan

type Found = tuple[Entry, SearchItem]
_TRIES = 3  # at a search whose hits other writers keep changing


class Reader:
    """One read, as of one time."""

    def __init__(self, collection: Collection) -> None:
        self._collection, self._entries = collection, collection.entries(items.TABLE)
        self.now = time.time()
        self.expired = 0  # how many expired items a search by meaning had to pass over

    def get(self, key: str) -> Entry | None:
        entry = self._entries.get([key]).get(key)
        return entry if entry and entry.stamp > self.now else None

    def search(self, selection: Selection, vector: Any, offset: int, limit: int) -> list[Found]:
        """With a vector, the best items come first, and then those that have no vectors."""
        if vector is None:
            return self._listed(selection, (EMBEDDED, PLAIN), offset, limit)
        ranked = self._ranked(selection, vector, offset + limit)
        page = ranked[offset:]
        rest = max(0, offset - len(ranked)), limit - len(page)
        return page + self._listed(selection, (PLAIN,), *rest)

    def _listed(
        self, selection: Selection, kinds: tuple[str, ...], offset: int, limit: int
    ) -> list[Found]:
        if not limit:
            return []
        scan = Scan("label", items.place_of(selection.namespace), containing=selection.needle())
        entries = self._scan(scan, kinds, offset + limit)
        found = ((entry, items.item_of(SearchItem, entry)) for entry in entries)
        passing = (pair for pair in found if selection.accepts(pair[1].value))
        return list(islice(passing, offset, offset + limit))

    def _scan(self, scan: Scan, kinds: tuple[str, ...], first: int) -> Iterator[Entry]:
        """The live entries of these kinds, for a scan of their labels without the kind."""
        scans = (
            scan._replace(prefix=kind + scan.prefix, past=scan.past and kind + scan.past)
            for kind in kinds
        )
        runs = (self._entries.scan(each, after=self.now, first=first) for each in scans)
        return heapq.merge(*runs, key=lambda entry: (entry.label or "")[1:])

    def _ranked(self, selection: Selection, vector: Any, count: int) -> list[Found]:
        """The best `count` items, each by its best vector.

        The index may offer items that then fail the filter or have expired. It is asked for more
        until enough are left.
        """
        tree, depth, tries = selection.tree(), count, _TRIES
        while True:
            hits = self._collection.search(vector, depth, tree, group_by="$source")
            stored = self._entries.get([hit.source or "" for hit in hits])
            found, self.expired, has_changed = list[Found](), 0, False
            for hit in hits:
                entry = stored.get(hit.source or "")
                version = entry and items.version_of(Stored.of(entry).text)
                has_changed |= version != hit.metadata.get("version")
                if entry and entry.stamp <= self.now:
                    self.expired += 1
                elif entry:
                    item = items.item_of(SearchItem, entry, score=hit.score)
                    if selection.accepts(item.value):
                        found.append((entry, item))
            if has_changed and (tries := tries - 1) > 0:
                continue
            if len(found) >= count or len(hits) < depth:
                return found[:count]
            depth *= 4

    def namespaces(self, op: ListNamespacesOp) -> list[Namespace]:
        matching = self._namespaces(tuple(op.match_conditions or ()), op.max_depth)
        return list(islice(matching, op.offset, op.offset + op.limit))

    def _namespaces(
        self, conditions: tuple[MatchCondition, ...], depth: int | None
    ) -> Iterator[Namespace]:
        """In order. One item is read of each namespace, and the scan then skips the rest."""
        fixed = max((_fixed_start(c) for c in conditions), key=len, default=())
        scan = Scan("label", items.place_of(fixed), values=False)
        while entry := next(self._scan(scan, (EMBEDDED, PLAIN), 1), None):
            namespace, _ = items.address_of(entry.key)
            done = items.own_place_of(namespace)
            if all(_matches(condition, namespace) for condition in conditions):
                yield namespace[:depth]
                if depth is not None and len(namespace) >= depth:
                    done = items.place_of(namespace[:depth])
            scan = scan._replace(past=done + AFTER)


def _fixed_start(condition: MatchCondition) -> Namespace:
    """The labels that every match begins with."""
    path = (*condition.path, "*") if condition.match_type == "prefix" else ("*",)
    return path[: path.index("*")]


def _matches(condition: MatchCondition, namespace: Namespace) -> bool:
    path = condition.path
    if (spare := len(namespace) - len(path)) < 0:
        return False
    part = namespace[spare:] if condition.match_type == "suffix" else namespace[: len(path)]
    return all(wanted in ("*", label) for wanted, label in zip(path, part, strict=True))

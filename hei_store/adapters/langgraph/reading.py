"""Finding items: by key, by namespace and by meaning. An item that has expired is never found."""

import heapq
import time
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

from langgraph.store.base import ListNamespacesOp, MatchCondition, SearchItem

from hei_store.adapters.langgraph import items
from hei_store.adapters.langgraph.filters import Selection
from hei_store.adapters.langgraph.items import AFTER, EMBEDDED, PLAIN, Namespace, Stored
from hei_store.collection import Collection
from hei_store.model.entries import Entry, Scan
from hei_store.model.records import Hit

type Found = tuple[Entry, SearchItem]
_TRIES = 3  # at a search whose hits other writers keep changing


def live_entry(collection: Collection, key: str, now: float) -> Entry | None:
    entry = collection.entries(items.TABLE).one(key)
    return entry if entry and entry.stamp > now else None


class Reader:
    """One read, as of one time."""

    def __init__(self, collection: Collection) -> None:
        self._collection, self._entries = collection, collection.entries(items.TABLE)
        self.now = time.time()
        self.expired = 0  # how many expired items a search by meaning had to pass over

    def search(self, selection: Selection, vector: Any, offset: int, limit: int) -> list[Found]:
        """With a vector, the best items come first, and then those that have no vectors."""
        if vector is None:
            return self._listed(selection, (EMBEDDED, PLAIN), offset, limit)
        ranked = self._ranked(selection, vector, offset + limit, limit)
        page = ranked[offset:]
        rest = max(0, offset - len(ranked)), limit - len(page)
        return page + self._listed(selection, (PLAIN,), *rest)

    def _listed(
        self, selection: Selection, kinds: tuple[str, ...], offset: int, limit: int
    ) -> list[Found]:
        if not limit:
            return []
        place, needle = items.place_of(selection.namespace), selection.needle()
        scans = (Scan("label", kind + place, containing=needle) for kind in kinds)
        runs = (self._entries.scan(scan, after=self.now, first=offset + limit) for scan in scans)
        entries = heapq.merge(*runs, key=lambda entry: (entry.label or "")[1:])
        found = ((entry, items.item_of(SearchItem, entry)) for entry in entries)
        passing = (pair for pair in found if selection.accepts(pair[1].value))
        return list(islice(passing, offset, offset + limit))

    def _ranked(self, selection: Selection, vector: Any, count: int, depth: int) -> list[Found]:
        """The best `count` items, each by its best vector.

        The index may offer items that then fail the filter or have expired, so each round asks it
        for twice the `depth`. A round only appends, so pages of one size never repeat an item.
        """
        tree, seen, found, tries = selection.tree(), set[str](), list[Found](), _TRIES
        while True:
            hits = self._collection.search(vector, depth, tree, group_by="$source")
            new = {hit.source: hit for hit in hits if hit.source and hit.source not in seen}
            stored = self._entries.get(list(new))
            is_current = all(_was_made_from(stored.get(key), hit) for key, hit in new.items())
            if not is_current and (tries := tries - 1) > 0:
                continue
            seen.update(new)
            for entry in filter(None, map(stored.get, new)):
                if entry.stamp <= self.now:
                    self.expired += 1
                    continue
                item = items.item_of(SearchItem, entry, score=new[entry.key].score)
                if selection.accepts(item.value):
                    found.append((entry, item))
            if len(found) >= count or len(hits) < depth:
                return found[:count]
            depth *= 2

    def namespaces(self, op: ListNamespacesOp) -> list[Namespace]:
        runs = (self._namespaces(kind, op) for kind in (EMBEDDED, PLAIN))
        distinct = (namespace for namespace, _ in groupby(heapq.merge(*runs)))
        return list(islice(distinct, op.offset, op.offset + op.limit))

    def _namespaces(self, kind: str, op: ListNamespacesOp) -> Iterator[Namespace]:
        """In order. One item is read of each namespace, and the scan then skips the rest."""
        conditions, depth = op.match_conditions or (), op.max_depth
        fixed = max(map(_fixed_start, conditions), key=len, default=())
        scan = Scan("label", kind + items.place_of(fixed), values=False)
        while entry := next(self._entries.scan(scan, after=self.now, first=1), None):
            namespace, _ = items.address_of(entry.key)
            done = items.own_place_of(namespace)
            if all(_matches(condition, namespace) for condition in conditions):
                yield namespace[:depth]
                if depth is not None and len(namespace) >= depth:
                    done = items.place_of(namespace[:depth])
            scan = scan._replace(past=kind + done + AFTER)


def _was_made_from(entry: Entry | None, hit: Hit) -> bool:
    """If not, a writer came between the search and the reading of its items."""
    if entry is None:
        return False
    return bool(hit.metadata.get("version") == items.version_of(Stored.of(entry).text))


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

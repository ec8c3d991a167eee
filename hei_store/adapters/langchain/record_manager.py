"""The bookkeeping of LangChain's `index()`, in the same file as the documents.

`index()` calls the manager and the store in turn, and passes only ids between them. `claimed` and
`Listed` are how the store still learns which namespace an add or a delete is for.
"""

import time
from asyncio import to_thread
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from hashlib import blake2b
from math import inf
from typing import TYPE_CHECKING

from langchain_core.indexing import RecordManager

from hei_store.adapters.common import threaded
from hei_store.adapters.langchain.documents import names_of
from hei_store.adapters.langchain.sources import scope_of
from hei_store.collection import Collection
from hei_store.model import owners
from hei_store.model.batches import Batch
from hei_store.model.checks import checked_text
from hei_store.model.entries import Entries, Entry
from hei_store.model.errors import InputError
from hei_store.model.records import Record

if TYPE_CHECKING:
    from hei_store.adapters.langchain.store import HEIVectorStore

_PREFIX, _DEFAULT = "langchain/", "default"  # of the namespaces of entries
_STORED = "stored"  # the value of a key whose document was in the collection when it was noted
# A manager's owner, and the ids that it last found missing, which `index()` adds next.
_missing = ContextVar[tuple[str | None, frozenset[str]]]("missing", default=(None, frozenset()))


def claimed(batch: Batch) -> Batch:
    """If these are the chunks that `index()` found missing, give them their manager's owner."""
    owner, ids = _missing.get()
    if owner is None or not ids.issuperset(batch.ids):
        return batch
    return replace(batch, owners=[owner] * len(batch))


class Listed(list[str]):
    """Keys from `list_keys`. The store's `delete` spares those that another namespace holds."""

    def __init__(self, keys: Iterable[str], held: Callable[[list[str]], set[str]]) -> None:
        super().__init__(keys)
        self._held, self.spared = held, set[str]()

    def doomed(self) -> list[str]:
        self.spared = self._held(self)
        return [key for key in self if key not in self.spared]


class _Began(float):
    """The time when a run of `index()` began, with what the run has seen so far.

    `index()` hands this same object back to each call, which is how a call knows its run.
    """

    def __init__(self, _: float) -> None:
        self.reached: dict[str, int] = {}  # the position of each source's last chunk so far
        self.scopes: set[tuple[str | None, ...]] = set()  # (group, *scope) of each chunk seen


class HEIRecordManager(RecordManager):
    """Remembers what `index()` has written to `store`, and is emptied when the store is cleared.

    Each `namespace` has its own documents, and cleans up only those. A chunk that several have
    indexed is stored once, until the last drops it. A document that was deleted from the store
    directly counts as missing, so the next run puts it back.
    """

    def __init__(self, store: HEIVectorStore, namespace: str = _DEFAULT) -> None:
        super().__init__(namespace)
        self._store = store
        self._name = checked_text("The namespace", f"{_PREFIX}{namespace}")
        digest = blake2b(self._name.encode(), digest_size=6).hexdigest()
        # The default namespace has no owner, so it shares its documents with plain adds.
        self._owner = "" if namespace == _DEFAULT else f"index:{digest}"

    @property
    def _collection(self) -> Collection:
        return self._store.collection

    @property
    def _entries(self) -> Entries:
        return self._collection.entries(self._name)

    def create_schema(self) -> None:
        """Every store already has the table."""

    def get_time(self) -> float:
        return _Began(time.time())

    def update(
        self,
        keys: Sequence[str],
        *,
        group_ids: Sequence[str | None] | None = None,
        time_at_least: float | None = None,
    ) -> None:
        """Note `keys` as of now. Without `group_ids` they stay in their groups.

        `index()` refreshes unchanged keys that way just before it embeds. If they lost their groups
        and the model then failed, no later run could clean them up by source.
        """
        groups: Sequence[str | None]
        if group_ids is None:
            noted = self._entries.get(keys)
            groups = [noted[key].label if key in noted else None for key in keys]
        else:
            groups = names_of("group_ids", group_ids)
        if len(groups) != len(keys):
            raise InputError(f"There are {len(keys)} keys but {len(groups)} group_ids.")
        now = float(self.get_time())
        if time_at_least is not None and now < time_at_least:
            raise InputError("time_at_least is in the future. If the clock went back, run again.")
        records = self._collection.get(keys)
        if group_ids is not None and time_at_least is not None:
            run = time_at_least if isinstance(time_at_least, _Began) else _Began(time_at_least)
            source_key, group_of = self._store.source_key, dict(zip(keys, groups, strict=True))
            run.scopes.update((group_of[r.id], *scope_of(r.metadata, source_key)) for r in records)
            changed = self._adopted(records)
            self._keep_order(records, run, changed)
            if changed:
                self._collection.put(changed.values())
        stored = {record.id for record in records}
        self._entries.put(
            Entry(key, _STORED if key in stored else "", group, now)
            for key, group in zip(keys, groups, strict=True)
        )

    def _adopted(self, records: list[Record]) -> dict[str, Record]:
        """Add this namespace to the chunks' owners, and return the chunks that this changes."""
        unowned = [record.id for record in records if record.owner is None and self._owner]
        defaults = self._collection.entries(_PREFIX + _DEFAULT).get(unowned) if unowned else {}
        changed = {}
        for record in records:
            others = owners.split(record.owner) if record.owner or record.id in defaults else []
            owner = owners.joined(name for name in (*others, self._owner) if name != owners.EDITED)
            if owner != record.owner and record.source is not None:
                changed[record.id] = replace(record, owner=owner)
        return changed

    def _keep_order(self, records: list[Record], run: _Began, changed: dict[str, Record]) -> None:
        """Move chunks so that each source reads in the order that this run lists it.

        `index()` hands the store only the new chunks of an edited document. Only this class is
        shown all of them.
        """
        whole: dict[str, list[Record]] = {}
        for listed in records:
            record = changed.get(listed.id, listed)
            source, position = record.source, record.position
            if source is None or position is None:
                continue
            step = max(0, run.reached.get(source, position - 1) + 1 - position)
            run.reached[source], moving = position + step, [record] if step else []
            if step and (record.owner or "") != self._owner:
                # Other namespaces share this chunk, so their later ones must move with it.
                if source not in whole:
                    whole[source] = list(self._collection.records({"$source": source}))
                chunks = (changed.get(chunk.id, chunk) for chunk in whole[source])
                theirs = (chunk for chunk in chunks if (chunk.owner or "") != self._owner)
                moving = [chunk for chunk in theirs if (chunk.position or 0) >= position]
            for chunk in moving:
                changed[chunk.id] = replace(chunk, position=(chunk.position or 0) + step)

    def exists(self, keys: Sequence[str]) -> list[bool]:
        noted, stored = self._entries.get(keys), {r.id for r in self._collection.get(keys)}
        _missing.set((self._owner or None, frozenset(keys) - stored))
        return [key in noted and (key in stored or noted[key].value != _STORED) for key in keys]

    def list_keys(
        self,
        *,
        before: float | None = None,
        after: float | None = None,
        group_ids: Sequence[str] | None = None,
        limit: int | None = None,
    ) -> list[str]:
        """For a run's clean-up, a group's keys are limited to the scopes that the run has seen.

        So with `source_key=("tenant", "source")`, indexing one tenant's faq.md leaves another's.
        """
        source_key = self._store.source_key
        run = before if isinstance(before, _Began) and before.scopes else None
        scoped = run is not None and group_ids is not None and len(source_key) > 1
        entries = self._entries.find(
            None if group_ids is None else names_of("group_ids", group_ids),
            -inf if after is None else float(after),
            inf if before is None else float(before),
            None if scoped else limit,
        )
        groups = {entry.key: entry.label for entry in entries}
        if run is not None and scoped:
            for record in self._collection.get(list(groups)):
                if (groups[record.id], *scope_of(record.metadata, source_key)) not in run.scopes:
                    del groups[record.id]
        return Listed(list(groups)[:limit], self._held_elsewhere)

    def _held_elsewhere(self, keys: list[str]) -> set[str]:
        others = (name for name in self._collection.namespaces() if name != self._name)
        tables = (self._collection.entries(name) for name in others if name.startswith(_PREFIX))
        return {key for table in tables for key in table.get(list(keys))}

    def delete_keys(self, keys: Sequence[str]) -> None:
        spared = list(keys.spared) if isinstance(keys, Listed) else []
        if left := [record for record in self._collection.get(spared) if record.owner]:
            for record in left:
                others = (name for name in owners.split(record.owner) if name != self._owner)
                record.owner = owners.joined(others)
            self._collection.put(left)
        self._entries.delete(keys)
        # Two namespaces that clean up at once may each have spared a chunk for the other.
        if spared and (orphans := set(spared) - self._held_elsewhere(spared)):
            self._collection.delete(orphans)

    async def aexists(self, keys: Sequence[str]) -> list[bool]:
        found, claim = await to_thread(lambda: (self.exists(keys), _missing.get()))
        _missing.set(claim)  # the thread had only a copy of this task's context
        return found

    acreate_schema = threaded(create_schema)
    aget_time = threaded(get_time)
    aupdate = threaded(update)
    alist_keys = threaded(list_keys)
    adelete_keys = threaded(delete_keys)

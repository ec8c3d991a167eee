"""The bookkeeping of LangChain's `index()`, in the same file as the documents."""

import time
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from math import inf

from langchain_core.indexing import RecordManager
from langchain_core.runnables import run_in_executor

from hei_store.adapters.langchain.claims import Listed, awaited
from hei_store.adapters.langchain.documents import names_of
from hei_store.adapters.langchain.sources import scope_of
from hei_store.adapters.langchain.store import HEIVectorStore
from hei_store.adapters.threaded import threaded
from hei_store.collection import Collection
from hei_store.model import owners
from hei_store.model.checks import checked_text
from hei_store.model.entries import Entries, Entry
from hei_store.model.errors import InputError
from hei_store.model.records import Record

_PREFIX, _DEFAULT = "langchain/", "default"  # of the namespaces of entries
_STORED = "stored"  # the value of a key whose document was in the collection when it was noted


class _Began(float):
    """When a run of `index()` began. It passes this to each call, so it carries the run's state."""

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
        awaited.set((self._owner or None, frozenset(keys) - stored))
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
                record.owner = owners.joined(
                    n for n in owners.split(record.owner) if n != self._owner
                )
            self._collection.put(left)
        self._entries.delete(keys)
        # Two namespaces that clean up at once may each have spared a chunk for the other.
        if spared and (orphans := set(spared) - self._held_elsewhere(spared)):
            self._collection.delete(orphans)

    async def acreate_schema(self) -> None:
        self.create_schema()

    async def aget_time(self) -> float:
        return self.get_time()

    async def aexists(self, keys: Sequence[str]) -> list[bool]:
        found, claim = await run_in_executor(None, lambda: (self.exists(keys), awaited.get()))
        awaited.set(claim)  # the thread had only a copy of this task's context
        return found

    aupdate = threaded(update)
    alist_keys = threaded(list_keys)
    adelete_keys = threaded(delete_keys)

"""The bookkeeping of LangChain's `index()`, in the same file as the documents."""

import time
from collections.abc import Sequence
from dataclasses import replace
from math import inf

from langchain_core.indexing import RecordManager
from langchain_core.runnables import run_in_executor

from hei_store.adapters.langchain.documents import names_of
from hei_store.adapters.langchain.store import HEIVectorStore
from hei_store.errors import InputError
from hei_store.records import Record
from hei_store.storage.entries import Entry

_STORED = "stored"  # the value of a key whose document was in the collection when it was noted


class HEIRecordManager(RecordManager):
    """Remembers what `index()` has written to `store`, and is emptied when the store is cleared.

    Each `namespace` cleans up only its own documents. A document that was deleted from the store
    directly counts as missing, so the next run puts it back.
    """

    def __init__(self, store: HEIVectorStore, namespace: str = "default") -> None:
        super().__init__(namespace)
        self._collection = store.collection
        self._entries = store.collection.entries(f"langchain/{namespace}")
        self._run: float | None = None  # when the latest run of `index()` started
        self._reached: dict[str, int] = {}  # the position of each source's last chunk in that run

    def create_schema(self) -> None:
        """Every store already has the table."""

    def get_time(self) -> float:
        return time.time()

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
        now = self.get_time()
        if time_at_least is not None and now < time_at_least:
            raise InputError("time_at_least is in the future. If the clock went back, run again.")
        records = self._collection.get(keys)
        if group_ids is not None and time_at_least is not None:
            self._keep_order(records, time_at_least)
        stored = {record.id for record in records}
        self._entries.put(
            Entry(key, _STORED if key in stored else "", group, now)
            for key, group in zip(keys, groups, strict=True)
        )

    def _keep_order(self, records: list[Record], run: float) -> None:
        """Move chunks so that each source reads in the order that this run lists it.

        `index()` hands the store only the new chunks of an edited document, so they land at its
        end. Only this class is shown all of them.
        """
        if run != self._run:
            self._run, self._reached = run, {}
        moved = []
        for record in records:
            source, position = record.source, record.position
            if source is not None and position is not None:
                if source in self._reached and position <= self._reached[source]:
                    position = self._reached[source] + 1
                    moved.append(replace(record, position=position))
                self._reached[source] = position
        if moved:
            self._collection.put(moved)

    def exists(self, keys: Sequence[str]) -> list[bool]:
        noted = self._entries.get(keys)
        lost = {key for key, entry in noted.items() if entry.value == _STORED}
        lost -= {record.id for record in self._collection.get(lost)}
        return [key in noted and key not in lost for key in keys]

    def list_keys(
        self,
        *,
        before: float | None = None,
        after: float | None = None,
        group_ids: Sequence[str] | None = None,
        limit: int | None = None,
    ) -> list[str]:
        entries = self._entries.find(
            None if group_ids is None else names_of("group_ids", group_ids),
            -inf if after is None else after,
            inf if before is None else before,
            limit,
        )
        return [entry.key for entry in entries]

    def delete_keys(self, keys: Sequence[str]) -> None:
        self._entries.delete(keys)

    async def acreate_schema(self) -> None:
        self.create_schema()

    async def aget_time(self) -> float:
        return self.get_time()

    async def aupdate(
        self,
        keys: Sequence[str],
        *,
        group_ids: Sequence[str | None] | None = None,
        time_at_least: float | None = None,
    ) -> None:
        await run_in_executor(
            None, self.update, keys, group_ids=group_ids, time_at_least=time_at_least
        )

    async def aexists(self, keys: Sequence[str]) -> list[bool]:
        return await run_in_executor(None, self.exists, keys)

    async def alist_keys(
        self,
        *,
        before: float | None = None,
        after: float | None = None,
        group_ids: Sequence[str] | None = None,
        limit: int | None = None,
    ) -> list[str]:
        return await run_in_executor(
            None, self.list_keys, before=before, after=after, group_ids=group_ids, limit=limit
        )

    async def adelete_keys(self, keys: Sequence[str]) -> None:
        await run_in_executor(None, self.delete_keys, keys)

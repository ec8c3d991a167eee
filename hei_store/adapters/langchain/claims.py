"""How `HEIRecordManager` tells the store which namespace an add or a delete is for.

LangChain's `index()` calls the manager and the store in turn, and passes only ids between them.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import replace

from hei_store.model.batches import Batch

# A manager's owner, and the ids that it last found missing, which `index()` adds next.
awaited = ContextVar[tuple[str | None, frozenset[str]]]("awaited", default=(None, frozenset()))


def claimed(batch: Batch) -> Batch:
    """If these are the chunks that `index()` found missing, give them their manager's owner."""
    owner, ids = awaited.get()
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

"""What a record manager tells the store, past `index()`, which names no namespace to it."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import replace

from hei_store.model.batches import Batch

# The owner and the ids that a manager last found missing, in this thread or task.
awaited = ContextVar[tuple[str | None, frozenset[str]]]("awaited", default=(None, frozenset()))


def claimed(batch: Batch) -> Batch:
    """Give the chunks that `index()` is adding their owner, so that they are never without it."""
    owner, ids = awaited.get()
    if owner is None or not ids.issuperset(batch.ids):
        return batch
    return replace(batch, owners=[owner] * len(batch))


class Listed(list[str]):
    """A namespace's keys. Given these, the store's `delete` spares those that another holds."""

    def __init__(self, keys: Iterable[str], held: Callable[[list[str]], set[str]]) -> None:
        super().__init__(keys)
        self._held, self.spared = held, set[str]()

    def doomed(self) -> list[str]:
        self.spared = self._held(self)
        return [key for key in self if key not in self.spared]

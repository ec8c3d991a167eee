"""Closing, copying and pickling a store that is built on a collection."""

from copy import copy
from typing import Any, Self

from hei_store.adapters.common import Closing
from hei_store.collection import Collection


class Handle(Closing):
    """Closes its collection only if it opened it."""

    collection: Collection
    _owns_collection: bool

    def close(self) -> None:
        if self._owns_collection:
            self.collection.close()

    def __copy__(self) -> Self:
        """Another handle on the same records, with the same model. Each is closed on its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), collection=copy(self.collection), _owns_collection=True)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy(self)

    def __getstate__(self) -> dict[str, Any]:
        """An unpickled store always has a handle of its own to close."""
        return vars(self if self._owns_collection else copy(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.collection!r})"

"""LangChain's key-value stores, on a collection's entries."""

import json
from abc import abstractmethod
from asyncio import to_thread
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import batched
from typing import ClassVar

from langchain_core.documents import Document
from langchain_core.stores import BaseStore

from hei_store.adapters import common
from hei_store.adapters.common import Location
from hei_store.adapters.langchain.documents import name_of, names_of
from hei_store.adapters.langchain.handle import Handle
from hei_store.collection import Collection
from hei_store.model import metadata
from hei_store.model.checks import checked_text, listed
from hei_store.model.entries import STORES, Entries, Entry, Scan
from hei_store.model.errors import InputError, NotFoundError
from hei_store.model.plain import mended

_PAGE = 1024  # keys that an async listing takes from its thread at a time


class KeyValueStore[V](BaseStore[str, V], Handle):
    """Values by key in a store file, or in memory if there is no `path`.

    Each `namespace` has its own keys. Given a path, the values are apart from the file's
    collections. Given an open collection, they are kept in it, and so are exported, cleared and
    dropped with it; it stays its owner's to close.
    """

    _kind: ClassVar[str]  # keeps each class's namespaces apart from other users of entries

    def __init__(
        self,
        path: Location = None,
        namespace: str = "default",
        *,
        read_only: bool = False,
        create: bool = True,
    ) -> None:
        self.namespace = checked_text("The namespace", namespace, 1024)
        name = "default" if isinstance(path, Collection) else STORES
        try:
            self.collection, self._owns_collection = common.open_collection(
                path, name, None, {"read_only": read_only, "create": create}, ""
            )
        except NotFoundError as error:
            if repr(STORES) not in str(error):
                raise
            raise NotFoundError(f"{path} has no docstore or byte store yet.") from None

    @property
    def _entries(self) -> Entries:
        return self.collection.entries(f"{self._kind}/{self.namespace}")

    @abstractmethod
    def _dumps(self, value: V) -> str: ...

    @abstractmethod
    def _loads(self, text: str) -> V: ...

    def mget(self, keys: Sequence[str]) -> list[V | None]:
        found = self._entries.get(keys := names_of("keys", keys))
        return [self._loads(found[key].value) if key in found else None for key in keys]

    def mset(self, key_value_pairs: Sequence[tuple[str, V]]) -> None:
        """Write all of the pairs or none. Of repeated keys the last wins."""
        entries = []
        for pair in listed("key_value_pairs", key_value_pairs):
            if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
                raise InputError("mset takes pairs, as from zip(keys, values).")
            try:
                entries.append(Entry(name_of(pair[0]), self._dumps(pair[1])))
            except InputError as error:
                raise InputError(f"Key {pair[0]!r}: {error}") from None
        self._entries.put(entries)

    def mdelete(self, keys: Sequence[str]) -> None:
        self._entries.delete(names_of("keys", keys))

    def yield_keys(self, *, prefix: str | None = None) -> Iterator[str]:
        """In sorted order. Writing meanwhile is safe."""
        start = "" if prefix is None else checked_text("The prefix", prefix)
        return (entry.key for entry in self._entries.scan(Scan("key", start, values=False)))

    async def ayield_keys(self, *, prefix: str | None = None) -> AsyncIterator[str]:
        pages = batched(self.yield_keys(prefix=prefix), _PAGE, strict=False)
        while page := await to_thread(next, pages, ()):
            for key in page:
                yield key

    def clear(self) -> None:
        """Delete this namespace's keys."""
        self._entries.delete(list(self.yield_keys()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.collection!r}, namespace={self.namespace!r})"


class HEIByteStore(KeyValueStore[bytes]):
    """A LangChain `ByteStore`, as `CacheBackedEmbeddings` takes. See `KeyValueStore`."""

    _kind = "bytes"

    def _dumps(self, value: bytes) -> str:
        if not isinstance(value, bytes | bytearray | memoryview):
            raise InputError(f"The value must be bytes, not {type(value).__name__}.")
        return bytes(value).decode("latin-1")  # which, unlike base64, leaves JSON the size it is

    def _loads(self, text: str) -> bytes:
        return text.encode("latin-1")


class HEIDocStore(KeyValueStore[Document]):
    """Documents by key, as `ParentDocumentRetriever` takes. See `KeyValueStore`.

    A document comes back with its own id, and its metadata may hold whatever a chunk's may.
    """

    _kind = "documents"

    def _dumps(self, value: Document) -> str:
        """A line of JSON for the id and one for the metadata, and then the text."""
        if not isinstance(value, Document):
            raise InputError(
                f"The value must be a Document, not {type(value).__name__}."
                " HEIByteStore takes bytes."
            )
        head = json.dumps(name_of(value.id)), metadata.dumps(value.metadata)
        return "\n".join([*head, mended(value.page_content)])

    def _loads(self, text: str) -> Document:
        key, values, content = text.split("\n", 2)
        return Document(content, id=json.loads(key), metadata=metadata.loads(values))

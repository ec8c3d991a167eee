"""Opening and closing a collection, and keeping its index usable for the other jobs."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Self

from hei_store.embedding.contract import Contract, asked_for
from hei_store.embedding.embedder import Embedder, Fingerprint
from hei_store.embedding.journal import recover
from hei_store.index.building import Built
from hei_store.index.reader import Reader
from hei_store.index.replica import Replica
from hei_store.index.upkeep import Upkeep
from hei_store.model.checks import checked_text, recall_target
from hei_store.model.config import DEFAULT_RECALL, HEIConfig, Metric
from hei_store.model.entries import Entries, namespaces
from hei_store.model.errors import DamagedIndexError, InputError, NotFoundError, StorageError
from hei_store.model.records import Record
from hei_store.storage import catalog, rows
from hei_store.storage.catalog import Header
from hei_store.storage.database import Database
from hei_store.storage.overview import CollectionInfo

_log = logging.getLogger("hei_store")
_SAMPLED = 256  # records among which to look for texts to try a model on


def _oldest(sql: Connection, header: Header) -> list[Record]:
    found = rows.page(sql, "whole", header.first_row, header.next_row, _SAMPLED)
    return rows.records_of(found, header.dimension)


class Handle:
    _borrows = False  # whether the store is in memory, and another handle's to close

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        name: str = "default",
        *,
        metric: Metric | None = None,
        config: HEIConfig | None = None,
        recall: float = DEFAULT_RECALL,
        embedder: Embedder | None = None,
        read_only: bool = False,
        create: bool = True,
    ) -> None:
        self.name, self.recall = checked_text("A collection's name", name), recall_target(recall)
        wanted = asked_for(config, metric, HEIConfig())
        self._database = Database(path, read_only, create)
        try:
            header = self._find_or_create(wanted, create)
            self.config = header.parsed_config()
            label = f"Collection {name!r}" + (f" in {self._database.label}" if self.path else "")
            self._replica = Replica(self._database, header)
            oldest = partial(self._replica.view, _oldest)
            self._contract = Contract(label, self.config, embedder, oldest)
            self._contract.check_config(asked_for(config, metric, self.config))
            recover(self)
        except BaseException:
            self._database.close()
            raise
        self._upkeep = Upkeep(self._replica, self.config)
        self._loads: list[None] = []  # one item for each `bulk` block in progress

    def _find_or_create(self, config: HEIConfig, create: bool) -> Header:
        database, name = self._database, self.name
        if header := database.read(lambda sql: catalog.named(sql, name)):
            return header
        if database.read_only or not create:
            known = ", ".join(repr(other.name) for other in database.read(catalog.headers))
            raise NotFoundError(
                f"{database.label} has no collection {name!r}. It has: {known or 'none'}."
            )
        return database.write(
            lambda sql: catalog.named(sql, name) or catalog.create(sql, name, config)
        )

    @property
    def path(self) -> Path | None:
        return self._database.path

    @property
    def read_only(self) -> bool:
        return self._database.read_only

    def info(self) -> CollectionInfo:
        return CollectionInfo.of(self._replica.latest_header())

    def _latest_header(self) -> Header:
        return self._replica.latest_header()

    def check_model(self) -> None:
        """Raise a `MismatchError` now if the `embedder` is not the collection's model.

        Otherwise that waits for the first write or search with a vector.
        """
        if not self._contract.is_settled:
            self._contract.check_model(self._latest_header())

    def use_model(self, embedder: Embedder) -> None:
        """Go on as if opened with this `embedder`. Another model's is a `MismatchError`."""
        contract = self._contract.for_model(embedder)
        if not contract.is_settled:
            contract.check_model(self._latest_header())
        self._contract = contract

    def expect_model(self, embedder: Embedder) -> bool:
        """`use_model`, but on a handle that has no other embedder the model is not called yet.

        Returns False, and does nothing, if that would let another embedder off its own check.
        """
        if self._contract.embedder in (None, embedder):
            self._contract = self._contract.for_model(embedder)
        elif self._contract.is_settled:
            self.use_model(embedder)
        return self._contract.embedder == embedder

    def entries(self, namespace: str) -> Entries:
        """A key-value table in the same file, for an adapter's bookkeeping."""
        return Entries(self, self._database, self._replica.id, namespace)

    def namespaces(self) -> list[str]:
        """The names under which there are `entries`."""
        return self._replica.view(namespaces)

    def fingerprint(self) -> Fingerprint | None:
        """What the collection recognises its model by, if it has recorded one."""
        model = self._replica.latest_header().model
        return Fingerprint.loads(model) if model else None

    def at_one_commit[T](self, work: Callable[[], T]) -> T:
        """Call `work`, whose reads of records and entries all see one commit. It cannot write."""
        return self._database.read(lambda _: work())

    @property
    def _indexes_now(self) -> bool:
        return not self._loads and not self._database.read_only

    def _tend(self, header: Header, ready: Built | None = None) -> None:
        """Take whatever steps of indexing the commit with this header has made due."""
        if self._indexes_now and self._upkeep.is_due(header):
            try:
                self._mending(partial(self._upkeep.run, ready))
            except (StorageError, NotFoundError) as error:
                # The write has committed, so it must not look failed. A later one tries again.
                self._upkeep.postpone(header)
                _log.warning("The index was not updated, so searches may be slower: %s", error)

    def _read[T](self, work: Callable[[Reader], T]) -> T:
        if not self._replica.is_loaded and not self._database.in_transaction:
            header = self._replica.latest_header()
            if self._upkeep.is_overdue(header):
                self._tend(header)
        return self._mending(lambda: self._replica.read(work))

    def _mending[T](self, work: Callable[[], T]) -> T:
        """If `work` finds the stored index damaged, rebuild it from the records and try again."""
        try:
            return work()
        except DamagedIndexError as error:
            if self._database.in_transaction:
                raise  # to the call that began the transaction, which can write once it ends
            _log.warning("Rebuilding the index of %r from its records. %s", self.name, error)
        self._replica.distrust()
        try:
            self._upkeep.relearn()
        except StorageError as error:
            _log.warning("The rebuilt index was not saved, so searches will scan: %s", error)
        return work()

    def close(self) -> None:
        """Release the file and the memory. Once all handles close, the one file is the store."""
        if not self._borrows:
            recover(self)
            self._database.close()
            self._replica.release()

    def _settings(self) -> dict[str, Any]:
        """The arguments that open this collection again."""
        settings = {name: getattr(self, name) for name in ("path", "name", "recall", "read_only")}
        return settings | {"embedder": self._contract.embedder, "create": False}

    def __getstate__(self) -> dict[str, Any]:
        if self.path is None:
            raise InputError("An in-memory store cannot go to another process. Give it a path.")
        embedder = self._contract.embedder and self._contract.embedder.portable()
        if embedder and embedder.is_absent and self.fingerprint() is None:
            self.check_model()  # against the rows, which takes the model itself
        return self._settings() | {"embedder": embedder}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        type(self).__init__(self, **settings)

    def __copy__(self) -> Self:
        """Another handle on the same records. Closing it leaves this one open."""
        twin = object.__new__(type(self))
        if self.path is None:
            vars(twin).update(vars(self), _borrows=True, _loads=[])
        else:
            twin.__setstate__(self._settings())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Collection({self.path and str(self.path)!r}, name={self.name!r})"

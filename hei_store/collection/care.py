"""Looking after a collection: calibrating, compacting, checking, copying and removing it."""

import os
from sqlite3 import Connection

from numpy.typing import ArrayLike

from hei_store.collection.handle import Handle
from hei_store.core import calibration
from hei_store.index import audit, stored
from hei_store.index.audit import Report
from hei_store.model.checks import Array
from hei_store.model.errors import InputError, NotFoundError
from hei_store.storage import catalog
from hei_store.storage.catalog import Header


class Care(Handle):
    def calibrate(self, queries: ArrayLike) -> None:
        """Make recall targets hold for query vectors like these, from now on."""
        dimension = self._replica.latest_header().dimension
        if dimension is None:
            raise InputError("Add records before calibrating.")
        checked = calibration.as_queries(queries, self.config.metric, dimension)
        self._mending(lambda: self._upkeep.calibrate_on(checked))

    def calibration_queries(self) -> Array | None:
        """The vectors that `calibrate` kept, if it has been called."""
        return self._replica.view(stored.read_queries)

    def compact(self) -> None:
        """Rebuild the index and shrink the file, leaving no trace of deleted records in it."""
        while not self._upkeep.relearn():
            pass
        self._database.vacuum()

    def check(self, repair: bool = False) -> Report:
        """Verify the file, the records and the index. `repair` rebuilds an unsound index."""
        if lasting := self._replica.view(audit.lasting_problems):
            return Report(lasting)
        faults = self._replica.view(audit.index_problems)
        if not (faults and repair):
            return Report(faults)
        self._upkeep.relearn()
        return Report(self.check().problems, repaired=faults)

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the whole store, as of one commit, to a new file. Writers need not stop."""
        self._database.backup(path)

    def drop(self) -> None:
        """Remove the collection from its file, and close this handle."""
        self._replica.change(catalog.drop)
        self.close()

    def supersede(self, name: str, version: int) -> bool:
        """Take the name and bookkeeping of another collection in the file, and drop that one.

        Returns False, and does nothing, unless that one's `info().version` is still `version`.
        """

        def swap(sql: Connection, header: Header) -> bool:
            old = catalog.named(sql, name)
            if old is None or old.id == header.id:
                raise NotFoundError(f"There is no other collection {name!r} to supersede.")
            if old.changes == version:
                catalog.supersede(sql, header, old)
            return old.changes == version

        if swapped := self._replica.change(swap):
            self.name = name
        return swapped

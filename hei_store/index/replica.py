"""Keeping one process's copy of an index level with the file."""

import threading
from collections.abc import Callable
from sqlite3 import Connection
from typing import Concatenate

from hei_store.index.reader import Reader
from hei_store.index.state import State
from hei_store.model.errors import NotFoundError
from hei_store.storage import catalog
from hei_store.storage.catalog import Header
from hei_store.storage.database import Database


class Replica:
    def __init__(self, database: Database, header: Header) -> None:
        self.database, self.id, self.name = database, header.id, header.name
        self._state: State | None = None
        self._distrusted: int | None = None  # a generation whose stored index proved damaged
        self._lock = threading.RLock()  # held only inside transactions, so never across a fork

    @property
    def is_loaded(self) -> bool:
        return self._state is not None

    def header(self, sql: Connection) -> Header:
        header = catalog.numbered(sql, self.id)
        if header is None:
            raise NotFoundError(
                f"Collection {self.name!r} was dropped from {self.database.label}, or replaced."
                " Open it again."
            )
        return header

    def latest_header(self) -> Header:
        return self.database.read(self.header)

    def view[**P, T](
        self, work: Callable[Concatenate[Connection, Header, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        """Call `work` in a read transaction, with the header. The index is not loaded."""
        return self.database.read(lambda sql: work(sql, self.header(sql), *args, **kw))

    def change[T](self, work: Callable[[Connection, Header], T]) -> T:
        """Call `work` in a write transaction, with the header."""
        return self.database.write(lambda sql: work(sql, self.header(sql)))

    def read[T](self, work: Callable[[Reader], T]) -> T:
        """Call `work` in a transaction on the latest commit, with the index of that very commit.

        Inside a write transaction, call this before changing anything.
        """
        nested = self.database.in_transaction

        def with_index(sql: Connection) -> T:
            state = self._state
            if state is None or state.header.sequence != catalog.sequence_of(sql, self.id):
                state = None  # so that it can be freed before a new generation loads
                with self._lock:
                    if not nested:  # begin again: another thread may have moved past our commit
                        self.database.renew(sql)
                    state = self._state_at(sql, self.header(sql))
            return work(Reader(sql, state, self._lock))

        return self.database.read(with_index)

    def _state_at(self, sql: Connection, header: Header) -> State:
        state, trusted = self._state, header.generation != self._distrusted
        if state is not None and state.header.sequence > header.sequence:
            return State.load(sql, header, trusted)  # a search from within an older one
        if state is None or _epoch(state.header) != _epoch(header):
            self._state = state = None  # free the old index before the new one loads
            state = State.load(sql, header, trusted)
        elif state.header.sequence < header.sequence:
            state = state.caught_up(sql, header)
        self._state = state
        return state

    def distrust(self) -> None:
        """Serve this generation from the records alone, since its stored index is damaged."""

        def mark(_: Connection, header: Header) -> None:
            with self._lock:
                self._distrusted, self._state = header.generation, None

        self.view(mark)

    def release(self) -> None:
        self._state = None


def _epoch(header: Header) -> tuple[int, int | None]:
    return header.generation, header.dimension

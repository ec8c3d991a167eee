"""Embedding the texts of one write, so that a retry pays only for the call that failed."""

import asyncio
import struct
import threading
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched, starmap
from typing import TYPE_CHECKING, Any

import numpy as np

from hei_store.embedding.embedder import difference
from hei_store.embedding.journal import PAGE, Journal, expire, recover, vector_of
from hei_store.embedding.passages import key_of
from hei_store.embedding.vectors import floats_of
from hei_store.model.checks import Array
from hei_store.model.entries import KEPT, Entry
from hei_store.model.errors import InputError, MismatchError, StorageError
from hei_store.model.plain import mended
from hei_store.runtime.progress import Progress

if TYPE_CHECKING:
    from hei_store.collection import Collection

_FEW = 32  # so few texts in a single call are embedded without looking for kept vectors


class Job:
    """Gets a vector for each text, and passes the matrix to `write`. Call `run`, `arun` or `give`.

    If the model or the write fails, or the process dies, the vectors so far are kept. A later job
    embeds two of those texts again as *spot checks*, and uses the other kept vectors only if both
    come out the same. That needs no name or fingerprint, so it works for any model.

    A *row* here is a position in `texts`, and `describe` names one for an error message.
    """

    def __init__(
        self,
        collection: Collection,
        texts: Sequence[str],
        batch_size: int,
        write: Callable[[Array], object],
        *,
        progress: bool = True,
        describe: Callable[[int], str] = "Row {}".format,
    ) -> None:
        self._collection, self._texts, self._batch_size = collection, texts, batch_size
        self._write, self._describe = write, describe
        self.embedded = 0  # texts that went to the model
        self._queue = deque(range(len(texts)))  # the rows still to embed
        self._journal: Journal | None = None
        self._keeps = False  # whether a failure would leave vectors worth keeping
        self._lock = threading.Lock()  # a cancelled task's thread may still be at work
        self._ended = False
        self._bar, self._shows_progress = Progress("Embedding", len(texts)), progress
        self._kept: list[str] | None = None  # the keys of our kept texts; None if nothing is kept
        # A kept vector's label names the attempt, and so the model, that made it.
        self._spot_checks: dict[int, str | None] = {}  # the label of each row that is to be checked
        self._held: dict[str | None, list[int]] = {}  # the rows that wait for a label's checks
        if texts:
            collection.check_model()
        # With several calls to pay for, a wrong dimension should not wait for the write.
        self._dimension = collection.info().dimension if len(texts) > batch_size else None

    def run(self, embed: Callable[[list[str]], Any]) -> None:
        self._resume()
        self._fill(lambda rows: embed(self._passages(rows)))

    def give(self, vectors: Sequence[Any]) -> None:
        """Use these vectors, one for each text, in place of a model's. Nothing is kept."""
        self._fill(lambda rows: [vectors[row] for row in rows])

    async def arun(self, embed: Callable[[list[str]], Awaitable[Any]], workers: int = 1) -> None:
        """Make `workers` calls at once. After a failure, await those already begun and paid for."""
        errors: list[Exception] = []

        async def work() -> None:
            try:
                while not errors and (rows := self._next_rows()):
                    await asyncio.to_thread(self._take, rows, await embed(self._passages(rows)))
            except Exception as error:
                errors.append(error)

        await asyncio.to_thread(self._resume)
        calls = -(-len(self._texts) // self._batch_size)
        with self._ending():
            await asyncio.gather(*(work() for _ in range(min(workers, calls))))
            if errors:
                raise errors[0]
            await asyncio.to_thread(self._finish)

    def _fill(self, vectors_for: Callable[[list[int]], Any]) -> None:
        with self._ending():
            while rows := self._next_rows():
                self._take(rows, vectors_for(rows))
            self._finish()

    def _finish(self) -> None:
        self._bar.close()
        if self._kept is not None:  # the journal has copies, and the records can reuse the space
            self._collection.entries(KEPT).delete(self._kept)
            expire(self._collection)
        self._write(self._journal.matrix() if self._journal else np.empty((0, 0), np.float32))

    @contextmanager
    def _ending(self) -> Iterator[None]:
        """Keep the journal's vectors if the block fails, and otherwise discard them."""
        try:
            yield
            self._keeps = False
        finally:
            with self._lock:
                self._ended = True
                self._bar.close()
                if self._journal and self._keeps:
                    self._journal.keep(self._collection)
                elif self._journal:
                    self._journal.discard()

    def _next_rows(self) -> list[int]:
        return [self._queue.popleft() for _ in range(min(self._batch_size, len(self._queue)))]

    def _passages(self, rows: list[int]) -> list[str]:
        return [mended(self._texts[row]) for row in rows]

    def _take(self, rows: list[int], vectors: Any) -> None:
        matrix = self._checked(rows, list(vectors))
        with self._lock:
            if not self._ended:
                self.embedded += len(rows)
                self._store(rows, matrix)
                for row in [row for row in rows if row in self._spot_checks]:
                    self._compare(row, matrix[rows.index(row)])

    def _checked(self, rows: list[int], vectors: list[Any]) -> Array:
        """The vectors as a float32 matrix. An error names the first that has another shape."""
        if len(vectors) != len(rows):
            raise InputError(f"The model gave {len(vectors)} vectors for {len(rows)} texts.")
        packed = None
        if self._dimension and all(type(vector) is list for vector in vectors):
            with suppress(struct.error, OverflowError):  # the slower way names the fault
                pack = struct.Struct(f"{self._dimension}f").pack
                packed = bytearray().join(starmap(pack, vectors))
        packed = packed or bytearray().join(map(self._packed, rows, vectors, strict=True))
        return np.frombuffer(packed, np.float32).reshape(len(rows), -1)

    def _packed(self, row: int, values: Any) -> bytes:
        """One vector as float32."""
        what = self._describe(row)
        vector = floats_of(values, what)
        if vector.ndim != 1 or not vector.size:
            raise InputError(f"{what} must be one vector, not of shape {vector.shape}.")
        self._dimension = self._dimension or len(vector)
        if len(vector) != self._dimension:
            usual, size = self._collection.info().dimension or self._dimension, len(vector)
            if usual != self._dimension:  # the rows before this one were at fault
                what, size = self._describe(0), self._dimension
            raise MismatchError(
                f"{what} has {size} dimensions; the other rows of collection"
                f" {self._collection.name!r} have {usual}. Use one model for them all."
            )
        return vector.tobytes()

    def _store(self, rows: list[int], matrix: Array) -> None:
        keys = [key_of(self._texts[row]) for row in rows] if self._keeps else None
        try:
            if self._journal is None:
                beside = self._collection if self._keeps else None
                self._journal = Journal.create(beside, len(self._texts), matrix.shape[1])
            self._journal.write(rows, matrix, keys)
        except OSError as error:
            raise StorageError(
                f"Cannot hold the vectors in a temporary file: {error}. Make room, or add fewer."
            ) from error
        if self._shows_progress:
            self._bar.update(len(rows))

    def _resume(self) -> None:
        """Queue the spot checks first, and hold back the other rows that have a kept vector."""
        if len(self._texts) <= min(self._batch_size, _FEW):
            return
        recover(self._collection)
        if self._collection.entries(KEPT).find(limit=1):
            self._kept, labelled = [], defaultdict[str | None, list[int]](list)
            for page in batched(range(len(self._texts)), PAGE, strict=False):
                for row, entry in self._lookup(page).items():
                    labelled[entry.label].append(row)
                    self._kept.append(entry.key)
            for label, rows in labelled.items():
                # A prompt shows most in the shortest text, and truncation in the longest.
                rows.sort(key=lambda row: len(self._texts[row]))
                self._spot_checks |= {rows[0]: label, rows[-1]: label}
                self._held[label] = sorted(rows[1:-1])
            fresh = set(self._queue).difference(*labelled.values())
            self._queue = deque([*self._spot_checks, *sorted(fresh)])
        # A failed single call leaves nothing worth keeping, unless it was itself a retry.
        self._keeps = len(self._texts) > self._batch_size or bool(self._kept)

    def _lookup(self, rows: Sequence[int]) -> dict[int, Entry]:
        keys = [key_of(self._texts[row]).hex() for row in rows]
        found = self._collection.entries(KEPT).get(keys)
        return {row: found[key] for row, key in zip(rows, keys, strict=True) if key in found}

    def _compare(self, row: int, vector: Array) -> None:
        """Use a label's vectors once its spot checks have passed, or queue its rows if not."""
        label, kept = self._spot_checks.pop(row), self._lookup([row]).get(row)
        if not kept or kept.label != label or difference(vector_of(kept), vector, True):
            self._queue += self._held.pop(label, [])
        elif label not in self._spot_checks.values():
            for rows in batched(self._held.pop(label, []), PAGE, strict=False):
                # Another process may have used or replaced some meanwhile.
                found = {r: e for r, e in self._lookup(rows).items() if e.label == label}
                self._queue += [row for row in rows if row not in found]
                if found:
                    self._store([*found], np.stack([*map(vector_of, found.values())]))

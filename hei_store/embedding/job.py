"""Embedding the texts of one write, so that a retry pays only for the call that failed."""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched, count, groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from hei_store.embedding.embedder import difference
from hei_store.embedding.journal import PAGE, Journal, expire, recover, vector_of
from hei_store.embedding.passages import key_of
from hei_store.embedding.vectors import floats_of, packed_lists
from hei_store.model.checks import Array
from hei_store.model.entries import KEPT, Entry
from hei_store.model.errors import InputError, MismatchError, StorageError
from hei_store.model.plain import mended
from hei_store.runtime.progress import Progress

if TYPE_CHECKING:
    from hei_store.collection import Collection

_FEW = 32  # so few texts in a single call are embedded without looking for kept vectors


@dataclass
class _Attempt:
    """The rows whose vectors were kept by one earlier, failed job."""

    label: str | None
    spot_checks: set[int]  # to be embedded again, and compared with what was kept
    rows: list[int]  # the others, which wait for the result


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
        self._journal: Journal | None = None
        self._lock = threading.Lock()  # a cancelled task's thread may still be at work
        self._ended = False
        self._bar = Progress("Embedding", len(texts)) if progress else None
        self._kept: list[str] = []  # the keys of these texts, whichever model they were kept for
        self._spot_checks: dict[int, _Attempt] = {}  # by row
        self._found_any = False  # whether the collection has kept vectors, of any texts
        self._queue = deque(range(len(texts)))  # the rows still to embed
        self._dimension: int | None = None
        if texts:
            collection.check_model()
        if len(texts) > batch_size:  # a wrong dimension should not wait for the write
            self._dimension = collection.info().dimension
        if len(texts) > min(batch_size, _FEW):
            self._find_kept()
        # A failed single call leaves nothing worth keeping, unless it was itself a retry.
        self._keeps = len(texts) > batch_size or bool(self._kept)

    def run(self, embed: Callable[[list[str]], Any]) -> None:
        with self._ending():
            for rows, texts in self._calls():
                self._take(rows, embed(texts))
            self._finish()

    async def arun(self, embed: Callable[[list[str]], Awaitable[Any]], workers: int = 1) -> None:
        """Make `workers` calls at once. After a failure, await those already begun and paid for."""
        errors: list[Exception] = []

        async def work() -> None:
            try:
                for rows, texts in self._calls():
                    await asyncio.to_thread(self._take, rows, await embed(texts))
                    if errors:
                        return
            except Exception as error:
                errors.append(error)

        needed = -(-len(self._texts) // self._batch_size)
        with self._ending():
            await asyncio.gather(*(work() for _ in range(min(workers, needed))))
            if errors:
                raise errors[0]
            await asyncio.to_thread(self._finish)

    def give(self, vectors: Sequence[Any]) -> None:
        """Use these vectors, one for each text, in place of a model's."""
        self._found_any = False  # so that the kept vectors stay for a later retry
        with self._ending():
            for rows in map(list, batched(range(len(vectors)), self._batch_size, strict=False)):
                self._store(rows, self._checked(rows, vectors[rows[0] : rows[-1] + 1]), keeps=False)
            self._finish()

    def _finish(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._found_any:  # the journal has copies now, and the records can reuse the space
            self._collection.entries(KEPT).delete(self._kept)
            expire(self._collection)
        self._write(self._journal.matrix() if self._journal else np.empty((0, 0), np.float32))

    @contextmanager
    def _ending(self) -> Iterator[None]:
        """Keep the journal's vectors if the block fails, and otherwise discard them."""
        failed = True
        try:
            yield
            failed = False
        finally:
            with self._lock:
                self._ended = True
                if self._bar is not None:
                    self._bar.close()
                if self._journal is not None and failed and self.embedded and self._keeps:
                    self._journal.keep(self._collection)
                elif self._journal is not None:
                    self._journal.discard()

    # Gathering

    def _calls(self) -> Iterator[tuple[list[int], list[str]]]:
        """The rows and texts of each call. A failed spot check adds rows to the queue meanwhile."""
        queue = self._queue
        while rows := [queue.popleft() for _ in range(min(self._batch_size, len(queue)))]:
            yield rows, [mended(self._texts[row]) for row in rows]

    def _take(self, rows: list[int], vectors: Any) -> None:
        vectors = list(vectors)
        if len(vectors) != len(rows):
            raise InputError(f"The model gave {len(vectors)} vectors for {len(rows)} texts.")
        matrix = self._checked(rows, vectors)
        with self._lock:
            if not self._ended:
                self.embedded += len(rows)
                self._store(rows, matrix, self._keeps)
                for row, vector in zip(rows, matrix, strict=True) if self._spot_checks else ():
                    self._compare(row, vector)

    def _checked(self, rows: list[int], vectors: Sequence[Any]) -> Array:
        """The vectors as a float32 matrix. An error names the first that has another shape."""
        packed = packed_lists(vectors, self._dimension) if self._dimension else None
        if packed is None:
            packed = bytearray().join(map(self._packed, rows, vectors, strict=True))
        return np.ndarray((len(rows), self._dimension or 0), np.float32, packed)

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

    def _store(self, rows: list[int], matrix: Array, keeps: bool) -> None:
        """Put vectors in the journal, each run of consecutive rows in one write."""
        keys = [key_of(self._texts[row]) for row in rows] if keeps else None
        try:
            if self._journal is None:
                shape = len(self._texts), matrix.shape[1]
                self._journal = (
                    Journal.beside(self._collection, *shape) if keeps else Journal.temporary(*shape)
                )
            start = 0
            for _, consecutive in groupby(map(int.__sub__, rows, count())):
                part = slice(start, start := start + len(list(consecutive)))
                self._journal.write(rows[part.start], matrix[part], keys and keys[part])
        except OSError as error:
            raise StorageError(
                f"Cannot hold the vectors in a temporary file: {error}. Make room, or add fewer."
            ) from error
        if self._bar is not None:
            self._bar.update(len(rows))

    # Resuming

    def _find_kept(self) -> None:
        """Queue the spot checks first, and hold back the other rows that have a kept vector."""
        recover(self._collection)
        self._found_any = bool(self._collection.entries(KEPT).find(limit=1))
        if not self._found_any:
            return
        attempts: defaultdict[str | None, list[int]] = defaultdict(list)
        for page in batched(range(len(self._texts)), PAGE, strict=False):
            for row, entry in self._lookup(page).items():
                attempts[entry.label].append(row)
                self._kept.append(entry.key)
        for label, rows in attempts.items():
            # A prompt shows most in the shortest text, and truncation in the longest.
            rows.sort(key=lambda row: len(self._texts[row]))
            attempt = _Attempt(label, {rows[0], rows[-1]}, sorted(rows[1:-1]))
            self._spot_checks |= dict.fromkeys(attempt.spot_checks, attempt)
        held = {row for rows in attempts.values() for row in rows}
        self._queue = deque([*self._spot_checks, *(row for row in self._queue if row not in held)])

    def _lookup(self, rows: Sequence[int]) -> dict[int, Entry]:
        keys = [key_of(self._texts[row]).hex() for row in rows]
        found = self._collection.entries(KEPT).get(keys)
        return {row: found[key] for row, key in zip(rows, keys, strict=True) if key in found}

    def _compare(self, row: int, vector: Array) -> None:
        """Use an attempt's vectors once its spot checks have passed, or queue its rows if not."""
        if (attempt := self._spot_checks.pop(row, None)) is None:
            return
        attempt.spot_checks.remove(row)
        kept = self._lookup([row]).get(row)
        if not kept or kept.label != attempt.label or difference(vector_of(kept), vector, True):
            self._queue += attempt.rows
            attempt.rows.clear()
        for rows in () if attempt.spot_checks else batched(attempt.rows, PAGE, strict=False):
            # Another process may have used or replaced some meanwhile.
            found = {r: e for r, e in self._lookup(rows).items() if e.label == attempt.label}
            self._queue += [row for row in rows if row not in found]
            if found:
                self._store([*found], np.stack([*map(vector_of, found.values())]), keeps=True)

"""Embedding the texts of one write, so that a retry pays only for the call that failed."""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, count, groupby
from typing import Any, Self

import numpy as np

from hei_store.collection import Collection
from hei_store.embedding.embedder import difference
from hei_store.embedding.journal import PAGE, Journal, expire, recover, vector_of
from hei_store.embedding.passages import key_of
from hei_store.embedding.vectors import floats_of, packed_lists
from hei_store.model.checks import Array
from hei_store.model.entries import KEPT, Entry
from hei_store.model.errors import InputError, MismatchError, StorageError
from hei_store.model.plain import mended
from hei_store.runtime.progress import Progress

_FEW = 32  # texts of a single call, for which no kept vectors are looked up


@dataclass
class _Run:
    """The rows whose vectors one earlier job kept."""

    label: str | None
    witnesses: set[int]  # yet to be embedded
    rows: list[int]  # the others


class Job:
    """Gathers a vector for each text. Write the records with `vectors()` inside the `with` block.

    If the block fails or the process dies, the vectors are kept, labelled by the run that made
    them. A later job embeds two of a run's texts again, its *witnesses*, and uses the rest only if
    they come out the same. That needs no name or fingerprint, so it holds for any model.
    """

    def __init__(
        self,
        collection: Collection,
        texts: Sequence[str],
        batch_size: int,
        *,
        progress: bool = True,
        describe: Callable[[int], str] = "Row {}".format,
    ) -> None:
        self._collection, self._texts, self._batch_size = collection, texts, batch_size
        self._describe = describe
        self.embedded = 0  # texts that went to the model
        self._journal: Journal | None = None
        self._lock = threading.Lock()  # a cancelled task's thread may still be at work
        self._ended = False
        self._bar = Progress("Embedding", len(texts)) if progress else None
        self._kept: list[str] = []  # the keys of these texts, whichever model they were kept for
        self._witnesses: dict[int, _Run] = {}  # by row
        self._found_any = False  # kept vectors, of these texts or of others
        self._queue = deque(range(len(texts)))
        self._dimension: int | None = None
        if texts:
            collection.check_model()
        if len(texts) > batch_size:  # a wrong dimension should not wait for the write
            self._dimension = collection.info().dimension
        if len(texts) > min(batch_size, _FEW):
            self._find_kept()
        self._keeps = len(texts) > batch_size or bool(self._kept)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._lock:
            self._ended = True
            if self._bar is not None:
                self._bar.close()
            if self._journal is not None and failure and self.embedded and self._keeps:
                self._journal.keep(self._collection)
            elif self._journal is not None:
                self._journal.discard()

    # Calling the model

    def run(self, embed: Callable[[list[str]], Any]) -> None:
        for rows, texts in self.calls():
            self.take(rows, embed(texts))

    async def arun(self, embed: Callable[[list[str]], Awaitable[Any]], workers: int) -> None:
        """After a failure no call is begun, and those under way are awaited: they are paid for."""
        errors: list[Exception] = []

        async def work() -> None:
            try:
                for rows, texts in self.calls():
                    await asyncio.to_thread(self.take, rows, await embed(texts))
                    if errors:
                        return
            except Exception as error:
                errors.append(error)

        needed = -(-len(self._texts) // self._batch_size)
        await asyncio.gather(*(work() for _ in range(min(workers, needed))))
        if errors:
            raise errors[0]

    def calls(self) -> Iterator[tuple[list[int], list[str]]]:
        """The rows and texts of each call. `take` its vectors before asking for the next."""
        queue = self._queue
        while rows := [queue.popleft() for _ in range(min(self._batch_size, len(queue)))]:
            yield rows, [mended(self._texts[row]) for row in rows]

    def take(self, rows: list[int], vectors: Any) -> None:
        vectors = list(vectors)
        if len(vectors) != len(rows):
            raise InputError(f"The model gave {len(vectors)} vectors for {len(rows)} texts.")
        matrix = self._checked(rows, vectors)
        with self._lock:
            if not self._ended:
                self.embedded += len(rows)
                self._store(rows, matrix, self._keeps)
                for row, vector in zip(rows, matrix, strict=True) if self._witnesses else ():
                    self._hear(row, vector)

    def give(self, vectors: Sequence[Any]) -> None:
        """Use these vectors, one for each text, in place of a model's."""
        if len(vectors) != len(self._texts):
            raise InputError(f"There are {len(vectors)} vectors for {len(self._texts)} texts.")
        self._found_any = False
        for rows in map(list, batched(range(len(vectors)), self._batch_size, strict=False)):
            self._store(rows, self._checked(rows, vectors[rows[0] : rows[-1] + 1]), keeps=False)

    def vectors(self) -> Array:
        """The whole matrix, for the write."""
        if self._bar is not None:
            self._bar.close()
        if self._found_any:  # the journal has ours now, and the records can reuse their pages
            self._collection.entries(KEPT).delete(self._kept)
            expire(self._collection)
        return np.empty((0, 0), np.float32) if self._journal is None else self._journal.matrix()

    # Gathering

    def _checked(self, rows: list[int], vectors: Sequence[Any]) -> Array:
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
        """Queue the witnesses first, and hold back the other rows that have a kept vector."""
        recover(self._collection)
        self._found_any = bool(self._collection.entries(KEPT).find(limit=1))
        if not self._found_any:
            return
        runs: defaultdict[str | None, list[int]] = defaultdict(list)
        for page in batched(range(len(self._texts)), PAGE, strict=False):
            for row, entry in self._lookup(page).items():
                runs[entry.label].append(row)
                self._kept.append(entry.key)
        for label, rows in runs.items():
            # A prompt shows most in the shortest text, and truncation in the longest.
            rows.sort(key=lambda row: len(self._texts[row]))
            run = _Run(label, {rows[0], rows[-1]}, sorted(rows[1:-1]))
            self._witnesses |= dict.fromkeys(run.witnesses, run)
        held = {row for rows in runs.values() for row in rows}
        self._queue = deque([*self._witnesses, *(row for row in self._queue if row not in held)])

    def _lookup(self, rows: Sequence[int]) -> dict[int, Entry]:
        keys = [key_of(self._texts[row]).hex() for row in rows]
        found = self._collection.entries(KEPT).get(keys)
        return {row: found[key] for row, key in zip(rows, keys, strict=True) if key in found}

    def _hear(self, row: int, vector: Array) -> None:
        """Once all of a run's witnesses agree, take its vectors. If one does not, embed anew."""
        if (run := self._witnesses.pop(row, None)) is None:
            return
        run.witnesses.remove(row)
        kept = self._lookup([row]).get(row)
        if kept is None or kept.label != run.label or difference(vector_of(kept), vector, True):
            self._queue += run.rows
            run.rows.clear()
        for rows in () if run.witnesses else batched(run.rows, PAGE, strict=False):
            # Another process may have used or replaced some meanwhile.
            found = {r: e for r, e in self._lookup(rows).items() if e.label == run.label}
            self._queue += [row for row in rows if row not in found]
            if found:
                self._store([*found], np.stack([*map(vector_of, found.values())]), keeps=True)

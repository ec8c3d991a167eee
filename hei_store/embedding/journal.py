"""Where vectors that have been paid for wait until their records are written.

While a write is under way they are in a *journal*, a file beside the store that outlives a killed
process. It is never synced, so a write that succeeds pays little for it. Once the write has failed
they are *kept*: moved into the collection's entries, so that the store is one file again.
"""

import json
import logging
import os
import time
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, groupby
from operator import sub
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, TYPE_CHECKING, Self

import numpy as np

from hei_store.embedding.passages import KEY_BYTES, key_of
from hei_store.model.checks import Array, as_query
from hei_store.model.entries import KEPT, Entry
from hei_store.model.errors import HEIError, InputError, NotFoundError

if TYPE_CHECKING:
    from hei_store.collection import Collection

PAGE = 2048  # vectors in memory at once
LIFETIME = 7 * 24 * 3600  # seconds for which vectors are kept after the last attempt at them
_BYTES_IN_MEMORY = 2**23
_TRIES = 100
_HEAD = 128  # a file has this many bytes of JSON, then a tag for each row, then the matrix
# A row counts only if its sum is right, since a power cut may leave any part of the file unwritten.
_TAG = np.dtype([("key", f"V{KEY_BYTES}"), ("sum", "<u8")])
_orphaned: dict[str, Entry] = {}  # the vectors that `outliving` last rescued


class Journal:
    """A matrix that is filled in any order, in a file at `path` or else in a temporary one.

    `label` is random. By it a retry can tell which kept vectors came from one model.
    """

    def __init__(self, file: IO[bytes], path: Path | None, rows: int, dimension: int, label: str):
        self._file, self._path, self._rows, self._label = file, path, rows, label
        self._vector = np.dtype((np.float32, (dimension,)))
        self._start = -(-(_HEAD + rows * _TAG.itemsize) // 64) * 64  # of the matrix, aligned

    @classmethod
    def create(cls, beside: Collection | None, rows: int, dimension: int) -> Self:
        """A journal beside a store, where `recover` looks. Failing that, a temporary one."""
        label = os.urandom(8).hex()
        if beside is not None and (stem := _stem_of(beside)):
            path = Path(f"{stem}{label}")
            with suppress(OSError):  # the folder may be another user's, or its name taken
                if file := _created(path, Path(str(beside.path)).stat().st_mode & 0o666):
                    file.write(json.dumps([rows, dimension, label]).encode().ljust(_HEAD))
                    return cls(file, path, rows, dimension, label)
        return cls(SpooledTemporaryFile(_BYTES_IN_MEMORY), None, rows, dimension, label)

    def write(self, rows: list[int], vectors: Array, keys: list[bytes] | None) -> None:
        """Fill these rows. Only those that come with their passages' keys can be kept."""
        self._write(self._start, rows, vectors)
        if keys is not None:
            tags = np.empty(len(vectors), _TAG)
            tags["key"], tags["sum"] = np.frombuffer(b"".join(keys), _TAG["key"]), _sums(vectors)
            self._write(_HEAD, rows, tags)
        self._file.flush()

    def _write(self, start: int, rows: list[int], items: Array) -> None:
        """Write to the table at byte `start`, each run of consecutive rows at once."""
        end = 0
        for _, run in groupby(map(sub, rows, count())):  # the difference is constant in a run
            first, end = end, end + len(list(run))
            self._file.seek(start + rows[first] * items[0].nbytes)
            self._file.write(items[first:end].data)

    def _read(self, start: int, item: np.dtype, first: int, most: int) -> Array:
        """Read from the table at byte `start`. Rows that were never written are zeros."""
        self._file.seek(start + first * item.itemsize)
        size = min(most, self._rows - first) * item.itemsize
        return np.frombuffer(bytearray(self._file.read(size).ljust(size, b"\0")), item)

    def matrix(self) -> Array:
        if self._rows * self._vector.itemsize > _BYTES_IN_MEMORY:
            return np.asarray(np.memmap(self._file, self._vector, "c", self._start, self._rows))
        return self._read(self._start, self._vector, 0, self._rows)

    def keep(self, collection: Collection) -> None:
        """Move the finished rows into the collection. If it cannot take them now, they stay."""
        try:
            with suppress(NotFoundError):  # the collection has been dropped
                for first in range(0, self._rows, PAGE):
                    if entries := list(self._entries(first, collection)):
                        collection.entries(KEPT).put(entries)
                expire(collection)
            self.discard()
        except (HEIError, OSError) as error:
            logging.getLogger("hei_store").warning("Embedded vectors were not kept: %s", error)
        finally:
            with suppress(OSError):
                self._file.close()

    def _entries(self, first: int, collection: Collection) -> Iterator[Entry]:
        tags = self._read(_HEAD, _TAG, first, PAGE)
        if not tags["sum"].any():
            return
        vectors = self._read(self._start, self._vector, first, PAGE)
        for row in np.flatnonzero(tags["sum"] == _sums(vectors)):
            with suppress(InputError):  # a vector that no write accepts would fail every retry
                value = b64encode(as_query(vectors[row], collection.config.metric, None).data)
                key = tags["key"][row].tobytes().hex()
                yield Entry(key, value.decode(), self._label, time.time())

    def discard(self) -> None:
        with suppress(OSError):  # the folder may hold others, and a full disk fails the last flush
            try:
                if self._path is not None:
                    self._path.unlink()
                    self._path.parent.rmdir()
            finally:
                self._file.close()


def vector_of(entry: Entry) -> Array:
    return np.frombuffer(b64decode(entry.value), np.float32)


def expire(collection: Collection) -> None:
    entries = collection.entries(KEPT)
    while old := entries.find(before=time.time() - LIFETIME, limit=PAGE):
        entries.delete([entry.key for entry in old])


def recover(collection: Collection) -> None:
    """Move into the collection the vectors in any journals that killed processes have left."""
    if collection.read_only or not (stem := _stem_of(collection)) or not stem.parent.exists():
        return
    for path in stem.parent.glob(f"{stem.name}*"):
        with suppress(OSError), path.open("r+b") as file:
            if _locked(file):
                try:
                    rows, dimension, label = json.loads(file.read(_HEAD))
                except ValueError:  # it ended before its first vector
                    rows, dimension, label = 0, 0, ""
                Journal(file, path, rows, dimension, label).keep(collection)
    with suppress(OSError):
        stem.parent.rmdir()


@contextmanager
def outliving(collection: Collection, texts: Iterable[str | None]) -> Iterator[None]:
    """Let kept vectors outlive a new in-memory collection that is lost if the block fails.

    The next such block for the same texts receives them.
    """
    kept, in_memory = collection.entries(KEPT), collection.path is None
    if in_memory and _orphaned:
        keys = (key_of(text or "").hex() for text in texts)
        kept.put(entry for key in keys if (entry := _orphaned.pop(key, None)))
    try:
        yield
    except BaseException:
        if in_memory and (paid := kept.find()):
            _orphaned.clear()
            _orphaned.update((entry.key, entry) for entry in paid)
        raise


def _sums(vectors: Array) -> Array:
    """A checksum for each row. It is never 0, which marks a row that was not written."""
    sums: Array = vectors.view(np.uint32).sum(axis=1, dtype=np.uint64) + 1
    return sums


def _stem_of(collection: Collection) -> Path | None:
    """How the paths of a collection's journals begin, if it can have any."""
    if os.name == "posix" and (path := collection.path) and path.is_file():
        return Path(f"{path}-vectors", f"{key_of(collection.name).hex()}-")
    return None


def _created(path: Path, mode: int) -> IO[bytes] | None:
    """Create and lock a journal, trying again if another process's `recover` removes it first."""
    for _ in range(_TRIES):
        with suppress(FileExistsError):
            path.parent.mkdir(mode | (mode & 0o444) >> 2)
        with suppress(FileNotFoundError), ExitStack() as unless_ours:
            file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, mode), "r+b")
            unless_ours.enter_context(file)
            if _locked(file):
                unless_ours.pop_all()
                return file
    return None


def _locked(file: IO[bytes]) -> bool:
    """Lock a journal, unless a living process has it or has just removed it."""
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(file.fileno()).st_nlink > 0

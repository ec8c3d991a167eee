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
from contextlib import ExitStack, suppress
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


class Journal:
    """A matrix that is filled in any order, in a file at `path` or else in a temporary one.

    `run` is a random label by which a retry can tell which kept vectors came from one model.
    """

    def __init__(self, file: IO[bytes], path: Path | None, rows: int, dimension: int, run: str):
        self._file, self._path, self._shape, self._run = file, path, (rows, dimension), run
        self._start = -(-(_HEAD + rows * _TAG.itemsize) // 64) * 64

    @classmethod
    def temporary(cls, rows: int, dimension: int) -> Self:
        file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        return cls(file, None, rows, dimension, os.urandom(8).hex())

    @classmethod
    def beside(cls, collection: Collection, rows: int, dimension: int) -> Self:
        """A journal beside the store, where `recover` looks. Failing that, a temporary one."""
        if (folder := _folder_of(collection)) is not None:
            run = os.urandom(8).hex()
            path = folder / f"{_prefix_of(collection)}{run}"
            with suppress(OSError):  # the folder may be another user's, or its name taken
                if file := _created(path, Path(str(collection.path)).stat().st_mode & 0o666):
                    file.write(json.dumps([rows, dimension, run]).encode().ljust(_HEAD))
                    return cls(file, path, rows, dimension, run)
        return cls.temporary(rows, dimension)

    def write(self, first: int, vectors: Array, keys: list[bytes] | None) -> None:
        """Fill consecutive rows. Only those that come with their passages' keys can be kept."""
        self._file.seek(self._start + 4 * first * self._shape[1])
        self._file.write(vectors.data)
        if keys is not None:
            tags = np.empty(len(vectors), _TAG)
            tags["key"], tags["sum"] = np.frombuffer(b"".join(keys), _TAG["key"]), _sums(vectors)
            self._file.seek(_HEAD + first * _TAG.itemsize)
            self._file.write(tags.data)
        self._file.flush()

    def matrix(self) -> Array:
        rows, dimension = self._shape
        if 4 * rows * dimension > _BYTES_IN_MEMORY:
            return np.asarray(np.memmap(self._file, np.float32, "c", self._start, self._shape))
        return self._rows(0, rows)

    def _rows(self, first: int, count: int) -> Array:
        size = 4 * self._shape[1]
        packed = self._read(self._start + first * size, count * size)
        return np.ndarray((count, self._shape[1]), np.float32, packed)

    def _read(self, start: int, size: int) -> bytearray:
        self._file.seek(start)
        return bytearray(self._file.read(size).ljust(size, b"\0"))

    def keep(self, collection: Collection) -> None:
        """Move the finished rows into the collection. If it cannot take them now, they stay."""
        try:
            with suppress(NotFoundError):  # the collection has been dropped
                for first in range(0, self._shape[0], PAGE):
                    if entries := self._entries(first, collection):
                        collection.entries(KEPT).put(entries)
                expire(collection)
            self.discard()
        except (HEIError, OSError) as error:
            logging.getLogger("hei_store").warning("Embedded vectors were not kept: %s", error)
        finally:
            with suppress(OSError):
                self._file.close()

    def _entries(self, first: int, collection: Collection) -> list[Entry]:
        count, entries = min(PAGE, self._shape[0] - first), []
        tags = np.frombuffer(self._read(_HEAD + first * _TAG.itemsize, count * _TAG.itemsize), _TAG)
        if not tags["sum"].any():
            return []
        vectors = self._rows(first, count)
        for row in np.flatnonzero(tags["sum"] == _sums(vectors)):
            with suppress(InputError):  # a vector that no write accepts would fail every retry
                value = b64encode(as_query(vectors[row], collection.config.metric, None).data)
                key = tags["key"][row].tobytes().hex()
                entries.append(Entry(key, value.decode(), self._run, time.time()))
        return entries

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
    if collection.read_only or (folder := _folder_of(collection)) is None or not folder.exists():
        return
    for path in folder.glob(f"{_prefix_of(collection)}*"):
        with suppress(OSError), path.open("r+b") as file:
            if _locked(file):
                try:
                    rows, dimension, run = json.loads(file.read(_HEAD))
                except ValueError:  # it ended before its first vector
                    rows, dimension, run = 0, 0, ""
                Journal(file, path, rows, dimension, run).keep(collection)
    with suppress(OSError):
        folder.rmdir()


def _sums(vectors: Array) -> Array:
    """A checksum for each row. It is never 0, which marks a row that was not written."""
    sums: Array = vectors.view(np.uint32).sum(axis=1, dtype=np.uint64) + 1
    return sums


def _folder_of(collection: Collection) -> Path | None:
    path = collection.path
    return Path(f"{path}-vectors") if os.name == "posix" and path and path.is_file() else None


def _prefix_of(collection: Collection) -> str:
    return key_of(collection.name).hex() + "-"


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

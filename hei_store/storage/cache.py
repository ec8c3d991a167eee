"""Copies of a large segment's arrays, in files beside the store that every process maps.

The store is the only truth, so any of these files may be deleted at any time. Each is written once
and then *sealed*: a second file lists its arrays, with the status that it had. Any later change to
either file shows against that status, and the copy is then made again.
"""

import json
import logging
import mmap
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from hei_store.core.arrays import Array, round_up
from hei_store.runtime import forks
from hei_store.runtime.threads import pause
from hei_store.storage.database import Database

SUFFIX = "-cache"  # after the store's name, in that of the folder
type Arrays = Mapping[str, Array]
_STEP = 2**23  # bytes between syncs, so that a commit's sync never queues behind many
_ALIGNMENT = 2**16
_WIDELY_READ = "sketches", "directory", "slots"
# Pages that are written become private. The system need not set memory aside for all the others.
_FLAGS = getattr(mmap, "MAP_PRIVATE", 0) | getattr(mmap, "MAP_NORESERVE", 0)


def prefix_of(parcel: int, salt: bytes) -> str:
    """What a segment's files are named by. It is random, and the segment never changes."""
    return f"{parcel:x}{salt.hex()}"


def _array(pages: mmap.mmap, name: str, dtype: str, shape: list[int], at: int) -> Array:
    """One mapped array. Huge pages speed up those that every search reads thousands of parts of."""
    array = np.ndarray(shape, dtype, pages, at)
    if name in _WIDELY_READ and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, at, array.nbytes)
    return array


class Cache:
    """One handle's use of the folder. A store in memory, or on Windows, has none."""

    def __init__(self, database: Database) -> None:
        self._file, self._mapped = (file := database.file), database.mapped
        self.folder = Path(f"{file.path}{SUFFIX}") if file.path and os.name == "posix" else None

    def arrays(self, prefix: str, kind: str, load: Callable[[], Arrays], spare: int = 0) -> Arrays:
        """What `load` gives, mapped if it can be. Mapped arrays have `spare` more rows of zeros."""
        if self.folder is None:
            return load()
        path = self.folder / f"{prefix}.{kind}"
        if (arrays := self._map(path)) is not None:
            return arrays
        with forks.this_thread.lock, self._turn():
            if (arrays := self._map(path)) is None:  # unless another process has just made it
                self.save(prefix, kind, loaded := load(), spare)
                arrays = self._map(path) or loaded
        return arrays

    def _map(self, path: Path) -> Arrays | None:
        with suppress(OSError, ValueError), path.open("rb") as file:
            status, seal = os.fstat(file.fileno()), Path(f"{path}.seal").read_bytes()
            if seal[:8] == self._checksum(path, status, listing := seal[8:]):
                pages = mmap.mmap(file.fileno(), 0, _FLAGS, trackfd=False)
                self._mapped[path.suffix] = str(path), status
                return {name: _array(pages, name, *rest) for name, *rest in json.loads(listing)}
        return None

    def _checksum(self, path: Path, status: os.stat_result, listing: bytes) -> bytes:
        """It covers the store's permissions, so that a copy follows a change to those."""
        times, store = (status.st_mtime_ns, status.st_ctime_ns), self._store()
        facts = path.name, status.st_ino, status.st_size, times, store.st_mode, store.st_gid
        return b"%08x" % zlib.crc32(listing, zlib.crc32(repr(facts).encode()))

    def _store(self) -> os.stat_result:
        assert self._file.path is not None
        return self._file.path.stat()

    def save(self, prefix: str, kind: str, arrays: Arrays, spare: int = 0) -> None:
        """A failure, such as a full disk, costs only the copy."""
        if self.folder is None or not self._file.is_writable():
            return
        path, listing, at = self.folder / f"{prefix}.{kind}", [], 0
        try:
            self._make_folder(self.folder)
            with open(self._create(path), "wb") as file:  # noqa: PTH123
                for name, array in arrays.items():
                    shape = len(array) + spare, *array.shape[1:]
                    listing.append((name, array.dtype.str, shape, file.seek(at)))
                    data = array.reshape(-1).view(np.uint8)
                    for start in range(0, len(data), _STEP):
                        pause()
                        file.write(data[start : start + _STEP].data)
                        file.flush()
                        os.fsync(file.fileno())
                    at += round_up(int(np.prod(shape)) * array.itemsize + 1, _ALIGNMENT)
                file.truncate(at)
                os.utime(file.fileno(), (0, 0))  # so that even a write at once changes its time
                os.fsync(file.fileno())
                status, text = os.fstat(file.fileno()), json.dumps(listing).encode()
            with open(self._create(Path(f"{path}.seal")), "wb") as file:  # noqa: PTH123
                file.write(self._checksum(path, status, text) + text)
        except BaseException as error:
            with suppress(OSError):
                path.unlink()
            if not isinstance(error, OSError):
                raise
            logging.getLogger("hei_store").warning("The index was not cached: %s", error)

    def _make_folder(self, folder: Path) -> None:
        with suppress(FileExistsError):
            folder.mkdir(0o700)
            mode = self._store().st_mode & 0o666
            self._share(folder, mode | (mode & 0o444) >> 2)

    def _create(self, path: Path) -> int:
        """A new file, since an old one may be mapped. Once closed, it can only be read."""
        path.unlink(missing_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400)
        self._share(descriptor, self._store().st_mode & 0o444)
        return descriptor

    def _share(self, target: Path | int, mode: int) -> None:
        """Give these permissions to the store's owner and group, but never to another group."""
        store = self._store()
        try:
            os.chown(target, store.st_uid if os.geteuid() == 0 else -1, store.st_gid)
        except OSError:
            mode &= ~0o070
        os.chmod(target, mode)  # noqa: PTH101

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Workers that start together wait for one of them to make a copy, and then share it."""
        import fcntl

        descriptor = None
        try:
            with suppress(OSError):
                if self.folder and self._file.is_writable():
                    self._make_folder(self.folder)
                    fcntl.flock(descriptor := os.open(self.folder, os.O_RDONLY), fcntl.LOCK_EX)
            yield
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def keep_only(self, wanted: Callable[[], Iterable[str]]) -> None:
        """Remove the files of all but the `wanted` prefixes, and the folder if that leaves none."""
        if self.folder is None or not self.folder.is_dir():
            return
        with suppress(OSError):
            files, kept = list(self.folder.iterdir()), set(wanted())
            for file in files:
                if file.name.partition(".")[0] not in kept:
                    file.unlink(missing_ok=True)
            self.folder.rmdir()

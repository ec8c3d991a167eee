"""Blanking the copies of records that SQLite leaves behind in its pages.

`secure_delete` zeroes a deleted record where it lies. But when SQLite repacks a page, the old bytes
of its records stay in the page's unallocated region, and outlive those records. No statement short
of `VACUUM` clears them, so the last connection to close does. It writes only zeros, and only where
sqlite.org/fileformat.html says that a page holds nothing, so an interruption does no harm.
"""

import os
import sqlite3
import struct
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from hei_store.storage import log, schema

_HEADER_SIZES = {2: 12, 5: 12, 10: 8, 13: 8}  # of a b-tree page, by its first byte
_MOST_PAGES = 2**25  # other pages begin with a page number, whose first byte is then 0 or 1
_LOCK_AT = 2**30  # the page there is unused, and unreadable on Windows


def _unallocated(page: bytes) -> range:
    """The bytes between a b-tree page's cell pointers and its cells, if any of them is set."""
    if (header := _HEADER_SIZES.get(page[0])) is None:
        return range(0)
    cells, stop = struct.unpack_from(">HH", page, 3)
    start, stop = header + 2 * cells, stop or 2**16
    if not start < stop <= len(page) or page[start:stop] == bytes(stop - start):
        return range(0)
    is_sound = min(struct.unpack_from(f">{cells}H", page, header), default=stop) >= stop
    return range(start, stop) if is_sound else range(0)


def blank(path: Path, numbers: Iterable[int] | None = None) -> None:
    """Blank these pages, or all, of a file that no one else is using."""
    with path.open("r+b", buffering=0) as file:
        size, has_pointer_maps = struct.unpack(">16xH34xI", file.read(56))
        size = 2**16 if size == 1 else size
        count = file.seek(0, os.SEEK_END) // size
        if has_pointer_maps or count >= _MOST_PAGES:
            return
        for number in range(count + 1) if numbers is None else numbers:
            if not 1 < number <= count or (at := file.seek((number - 1) * size)) == _LOCK_AT:
                continue
            if stale := _unallocated(file.read(size)):
                file.seek(at + stale.start)
                file.write(bytes(len(stale)))
        os.fsync(file.fileno())


def _written(frames: Path) -> list[int] | None:
    """The pages written since the log was created, or None if it may have been restarted."""
    if frames.stat().st_size >= log.LIMIT:
        return None
    data = frames.read_bytes()
    step = 24 + int.from_bytes(data[8:12])  # a frame's header, and a page
    return sorted({int.from_bytes(data[at : at + 4]) for at in range(32, len(data), step)})


def blank_if_last(sql: sqlite3.Connection, path: Path, opened: os.stat_result) -> None:
    """Blank what was written, and close `sql`. SQLite raises if another connection is open."""
    frames = Path(f"{path}-wal")
    if not (frames.stat().st_size and os.path.samestat(opened, path.stat())):
        return
    # With the file to itself, a checkpoint can meet no commit.
    sql.executescript(
        "PRAGMA busy_timeout = 0; PRAGMA query_only = 0; PRAGMA locking_mode = EXCLUSIVE;"
        "BEGIN IMMEDIATE"
    )
    was_rewritten = schema.take_note(sql, "rewritten")  # the log was emptied after that
    sql.execute("COMMIT")
    numbers = None if was_rewritten else _written(frames)
    if log.Outcome(*sql.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0]).blocked:
        return
    # Closing our own descriptor drops this process's locks, so `sql` must then touch nothing.
    sql.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
    with closing(sql):
        blank(path, numbers)
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", timeout=0, uri=True)) as last:
        last.execute("PRAGMA schema_version").fetchall()  # so that closing removes the log

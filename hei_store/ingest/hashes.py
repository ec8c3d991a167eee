"""The hashes of a folder's files, remembered so that a file which has not changed is not read.

As in git, a file is read again unless its size, inode and two times are what they were. Any write
sets the change time, and no program can set that back.
"""

import hashlib
import os
import time
from pathlib import Path

from hei_store.model.entries import Entries, Entry

# A file that changed this recently could change again without its times moving on.
SETTLED_NS = 2 * 10**9
# FAT, exFAT and SFTP keep no true change time, and their times are all multiples of this.
_COARSE_NS = 10**7


class FileHashes:
    """Ask it about each file of one folder, and then `save`."""

    def __init__(self, entries: Entries) -> None:
        self._entries, self._settled = entries, time.time_ns() - SETTLED_NS
        self._saved = {entry.key: entry.value for entry in entries.find()}
        self._current: dict[str, str] = {}  # by name: a file's status, a space, and its hash

    def of(self, name: str, file: os.DirEntry[str]) -> str:
        stat = file.stat()
        saved_status, _, content = self._saved.get(name, "").partition(" ")
        if saved_status != _status(stat):
            with Path(file).open("rb") as opened:
                stat = os.fstat(opened.fileno())  # the path may lead to another file by now
                content = hashlib.file_digest(opened, "sha256").hexdigest()
        has_change_time = os.name == "posix" and stat.st_ctime_ns % _COARSE_NS
        if has_change_time and stat.st_ctime_ns < self._settled:
            self._current[name] = f"{_status(stat)} {content}"
        return content

    def save(self) -> None:
        """Remember the files that `of` was asked about, and forget the others."""
        if gone := self._saved.keys() - self._current.keys():
            self._entries.delete(list(gone))
        if changed := self._current.items() - self._saved.items():
            self._entries.put(Entry(name, value) for name, value in changed)


def _status(stat: os.stat_result) -> str:
    return f"{stat.st_size}:{stat.st_ino}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"

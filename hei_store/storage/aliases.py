"""Files that have a second name.

SQLite keeps a file's log beside the name that opened it. Commits made under one name are then
hidden from the other until the log is folded in, and two logs of one file would corrupt it.
"""

import os
import re
import struct
import sys
from pathlib import Path

_MOUNTS = Path("/proc/self/mountinfo")
_kept: dict[tuple[int, int], int] = {}  # descriptors, by device and inode


def second_name(path: Path) -> str | None:
    """How the file at a resolved path has another name, and the way out. None if it has not."""
    if _is_mounted(path):
        return (
            "the file is mounted without its folder, so its log would be lost with the container."
            " Mount the folder that holds it instead."
        )
    if path.stat().st_nlink > 1:
        return (
            "the file has another hard link, and each name would keep a log of its own."
            " Remove the other link, or work on a copy."
        )
    return None


def _is_mounted(path: Path) -> bool:
    """`Path.is_mount` compares devices, so it misses some bind mounts and misjudges overlays."""
    if not os.access(_MOUNTS, os.R_OK):
        return False
    listed = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % ord(found[0]), bytes(path))
    return any(line.split(b" ")[4] == listed for line in _MOUNTS.read_bytes().split(b"\n")[:-1])


def is_in_use(path: Path) -> bool:
    """Whether a connection that may keep a log has the file open. Only Linux tells."""
    if sys.platform != "linux":
        return False
    import fcntl

    status = path.stat()
    file = status.st_dev, status.st_ino
    descriptor = _kept.pop(file, None) or os.open(path, os.O_RDONLY)
    whole_file = struct.pack("hhqqi0q", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    (lock,) = struct.unpack_from("h", fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, whole_file))
    if lock == fcntl.F_UNLCK:
        os.close(descriptor)
        return False
    _kept[file] = descriptor  # the lock may be this process's, which closing would drop
    return True

"""Which shard a row belongs to, which files make up a collection, and which nodes have them.

A set of shard files counts only once its empty `.ready` marker exists, and the marker with the
highest generation wins. So creating, resharding and dropping each commit by making one file.
"""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ray

from hei_store.model.errors import StorageError
from hei_store.runtime.staging import fsync_folder
from hei_store.sharding import calls

_MARKER = re.compile(r"([0-9a-f]{8})-(\d+)-of-(\d+)\.ready")
_OURS = re.compile(rf"{_MARKER.pattern}|[0-9a-f]{{8}}-\d+-shard-\d+-of-\d+\.hei(-[a-z]+)?")


def home_of(key: str, source: str | None, shards: int) -> int:
    """The shard for a row. This is part of the format."""
    digest = hashlib.blake2b((key if source is None else source).encode(), digest_size=8).digest()
    return int.from_bytes(digest) % shards


class Layout(NamedTuple):
    generation: int
    shards: int  # 0 before the collection is created, and after it is dropped
    origin: str  # random, so that two collections made at one path are never mixed

    @classmethod
    def first(cls) -> Layout:
        return cls(0, 0, secrets.token_hex(4))

    def successor(self, shards: int) -> Layout:
        return Layout(self.generation + 1, shards, self.origin)

    @property
    def marker(self) -> str:
        return f"{self.origin}-{self.generation}-of-{self.shards}.ready"

    @property
    def files(self) -> list[str]:
        stem = f"{self.origin}-{self.generation}-shard"
        return [f"{stem}-{index}-of-{self.shards}.hei" for index in range(self.shards)]


class Folder:
    """One path on every live node, as it was when this object was made."""

    def __init__(self, path: str) -> None:
        self.path = path
        alive = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        nodes = sorted(node["NodeID"] for node in alive)
        self._listings: dict[str, dict[str, int]] = dict(
            zip(nodes, self._on(nodes, _listing), strict=True)
        )
        # A node without CPUs, as heads often are, has asked to be given no work.
        self.workers = sorted(n["NodeID"] for n in alive if n["Resources"].get("CPU")) or nodes
        self.names = {name for listing in self._listings.values() for name in listing}

    def current(self) -> Layout | None:
        markers = filter(None, map(_MARKER.fullmatch, self.names))
        layouts = [Layout(int(marker[2]), int(marker[3]), marker[1]) for marker in markers]
        if self.names and not layouts:
            raise StorageError(f"{self.path} has shards but no .ready file. Restore it with them.")
        if len(origins := sorted({layout.origin for layout in layouts})) > 1:
            raise StorageError(
                f"{self.path} has files of different collections, starting with"
                f" {' and '.join(origins)}. Move all but one collection's away."
            )
        return max(layouts, default=None)

    def holders(self, layout: Layout) -> list[str]:
        """A node for each shard. On a shared disk, where all have every file, they take turns."""
        chosen = []
        for index, name in enumerate(layout.files):
            inodes = {node: has[name] for node, has in self._listings.items() if name in has}
            if not inodes:
                raise StorageError(
                    f"Shard {index} of {self.path} is missing: no live node has {name}."
                    " Bring its node back, or restore the file."
                )
            if len(set(inodes.values())) > 1:
                raise StorageError(
                    f"Nodes have separate copies of {self.path}/{name}. Keep only the latest."
                )
            nodes = [node for node in self.workers if node in inodes] or list(inodes)
            chosen.append(nodes[index % len(nodes)])
        return chosen

    def mark(self, layout: Layout, nodes: Iterable[str]) -> None:
        lacking = {node for node in nodes if layout.marker not in self._listings.get(node, ())}
        self._on(list(lacking), _mark, layout)

    def sweep(self, layout: Layout) -> None:
        """Remove what earlier layouts, and unfinished later ones, have left."""
        kept = (layout.marker, *layout.files)
        if stale := [name for name in self.names if not name.startswith(kept)]:
            self._on([node for node, has in self._listings.items() if has], _remove, stale)

    def _on(self, nodes: Sequence[str], work: Callable[..., Any], *arguments: Any) -> list[Any]:
        tasks = (_in_folder.options(**calls.on_node(node)) for node in nodes)
        replies = [task.remote(self.path, work, arguments) for task in tasks]
        return calls.results(replies, f"A node that may hold part of {self.path}")


@ray.remote
def _in_folder(path: str, work: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return work(Path(path).expanduser(), *arguments)
    except OSError as error:
        raise StorageError(f"Cannot keep shards in {path}: {error}.") from error


def _listing(folder: Path) -> dict[str, int]:
    """Our files' inodes, which tell one file on a shared disk from copies of it."""
    try:
        with os.scandir(folder) as found:
            return {file.name: file.inode() for file in found if _OURS.fullmatch(file.name)}
    except FileNotFoundError:
        return {}


def _mark(folder: Path, layout: Layout) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / layout.marker).touch()
    fsync_folder(folder)


def _remove(folder: Path, names: list[str]) -> None:
    for name in names:
        if (folder / name).is_dir():  # a shard's cache
            shutil.rmtree(folder / name, ignore_errors=True)
        else:
            (folder / name).unlink(missing_ok=True)

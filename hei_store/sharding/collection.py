"""`ShardedCollection`: a `Collection` whose backend is a set of shards."""

import os
from typing import Any

from hei_store.collection import Collection
from hei_store.model.checks import whole_number
from hei_store.model.config import HEIConfig
from hei_store.sharding.backend import ShardedBackend


class ShardedCollection(Collection):
    """A `Collection` spread over the Ray cluster that `ray.init` has connected to.

    `path` is a folder on each node's disk. `shards` creates the collection if there is none, and
    otherwise must match. Without a `path`, the handle attaches to the running collection with this
    `name`. The actors outlive their clients, until `stop`. The other `settings` are `Collection`'s.

    A write is all or nothing on each shard, and so for each source, but not across shards; after a
    `StorageError`, repeat it. A shard that is down or missing is a `StorageError` too. Records, and
    hits with equal scores, come shard by shard, and oldest first within each.
    """

    _backend: ShardedBackend

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        name: str = "default",
        *,
        shards: int | None = None,
        **settings: Any,
    ) -> None:
        self._count = None if shards is None else whole_number("shards", shards)
        super().__init__(path, name, **settings)

    def _open(
        self, path: str | os.PathLike[str] | None, name: str, new: HEIConfig | None, read_only: bool
    ) -> ShardedBackend:
        return ShardedBackend(path, name, self._count, new, read_only)

    @property
    def shards(self) -> int:
        return self._backend.shard_count()

    def reshard(self, shards: int) -> None:
        """Copy everything to this many new shards, on the nodes that are live now, then switch.

        Reads go on meanwhile, and writes wait. If it is interrupted, the old shards remain.
        """
        self._backend.reshard(whole_number("shards", shards))

    def stop(self) -> None:
        """Close the files and end the actors, for every client. Opening starts them again."""
        self._backend.stop()

"""The actor that makes a collection's writes, one at a time, and finishes any that broke off.

It keeps nothing that the files do not, so Ray may restart it anywhere. Reads go past it.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hei_store.model.changes import Update, Write
from hei_store.model.config import HEIConfig
from hei_store.model.errors import InputError, MismatchError, NotFoundError, StorageError
from hei_store.model.info import Terms
from hei_store.sharding import calls
from hei_store.sharding.layout import Folder, Layout, home_of
from hei_store.sharding.shard_file import ShardFile
from hei_store.sharding.shards import Shards, stop_shards

SUFFIX = "/coordinator"  # after the folder, in the actor's name


class Coordinator:
    def __init__(self, name: str) -> None:
        self._folder = name.removesuffix(SUFFIX)
        self._found: Shards | None = None  # None until the shards are found and settled
        self._term = ""
        self._existed = self._stopped = False

    def run(self, call: bytes) -> Any:
        """Call one of the methods below. After a failure, recover and call it once more."""
        if self._stopped:
            raise StorageError(f"{self._folder} was stopped. Open it again.")
        work, arguments = calls.opened(call)
        if self._found is not None:
            with suppress(StorageError):
                return self._attempt(work, arguments)
        return self._attempt(work, arguments)

    def _attempt[T](self, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        try:
            return work(self, *arguments)
        except BaseException as error:
            if not isinstance(error, InputError | NotFoundError):
                self._found = None
            raise

    # Finding the shards

    def shards(self) -> Shards:
        if self._found is None:
            folder = Folder(self._folder)
            layout = folder.current()
            if layout is None and self._existed:
                raise StorageError(f"No live node has {self._folder}. Bring its nodes back.")
            if layout is None or not layout.shards:
                raise NotFoundError(
                    f"No live node has a collection in {self._folder}. To create one, pass shards=."
                )
            self._existed = True
            shards = Shards.on(folder.holders(layout), self._folder, layout)
            self._begin(shards)
            self._finish_moves(shards)
            self._tidy(folder, layout, shards.nodes)
            shards.settle(self._term)
            self._found = shards
        return self._found

    def _begin(self, shards: Shards) -> None:
        """Hold back reads. Until the shards are settled again, any next call recovers first."""
        self._found, self._term = None, secrets.token_hex(8)
        shards.begin(self._term)

    def _tidy(self, folder: Folder, layout: Layout, holders: list[str]) -> None:
        folder.mark(layout, [*holders, *folder.workers])
        stop_shards(self._folder, but=layout.files)
        folder.sweep(layout)

    def _all[T](self, shards: Shards, work: Callable[..., T], *arguments: Any) -> list[T]:
        return shards.write(self._term, work, [arguments] * len(shards))

    def open(self, count: int | None, config: HEIConfig | None) -> tuple[Shards, HEIConfig, Terms]:
        """Given a `count` and a `config`, create the collection if there is none."""
        try:
            shards = self.shards()
        except NotFoundError:
            if count is None or config is None:
                raise
            folder = Folder(self._folder)
            blank = folder.current() or Layout.first()
            self._tidy(folder, blank, [])
            new = self._created(folder, blank.successor(count), config)
            folder.mark(new.layout, new.nodes)
            shards = self.shards()
        if count not in (None, len(shards)):
            raise MismatchError(
                f"{self._folder} has {len(shards)} shards, not {count}."
                f" Leave shards out, or open it and call reshard({count})."
            )
        return shards, *self._described(shards)

    def _described(self, shards: Shards) -> tuple[HEIConfig, Terms]:
        return self._all(shards, ShardFile.info)[0].config, self._all(shards, ShardFile.terms)[0]

    def read(self, call: bytes, first_only: bool) -> tuple[Shards, list[Any]]:
        """For a client whose own read failed. No write can disturb this one."""
        shards = self.shards()
        return shards, shards.read(call, first_only)

    # Writing

    def on_all[T](self, work: Callable[..., T], *arguments: Any) -> list[T]:
        return self._all(self.shards(), work, *arguments)

    def on_first[T](self, work: Callable[..., T], *arguments: Any) -> T:
        shards = self.shards()
        return shards.write(self._term, work, [arguments])[0]

    def settle(self, dimension: int, model: str | None) -> Terms:
        """The first shard decides between rival first writers. Empty shards are bound too."""
        terms = self.on_first(ShardFile.settle, dimension, model)
        self.on_all(ShardFile.settle, terms.dimension, terms.model)
        return terms

    def write(self, change: Write) -> None:
        """A row that changes shards is noted as leaving, written, and only then deleted."""
        shards = self.shards()
        shares = _shares(change, len(shards))
        ids = set(change.batch.ids)
        foreign = [(list(ids.difference(share.batch.ids)),) for share in shares]
        moving = any(shards.write(self._term, ShardFile.note_leaving, foreign))
        if moving:
            self._begin(shards)
        shards.write(self._term, ShardFile.store, zip(shares))
        if moving:
            self._finish_moves(shards)
            shards.settle(self._term)
            self._found = shards

    def _finish_moves(self, shards: Shards) -> None:
        """Leave one copy of each moving row: the new one if it was written, or else the old."""
        leaving = self._all(shards, ShardFile.leaving)
        if moving := {key for keys in leaving for key in keys}:
            elsewhere = [(list(moving.difference(keys)),) for keys in leaving]
            held = shards.write(self._term, ShardFile.holding, elsewhere)
            self._all(shards, ShardFile.release, {key for keys in held for key in keys})

    def update(self, change: Update) -> None:
        held = self.on_all(ShardFile.try_update, change)
        change.check_all_among(set().union(*held))
        self.shards().write(self._term, ShardFile.update, zip(map(change.among, held)))

    def clear(self) -> None:
        """Bookkeeping goes first, as it must not list records that a failure has left deleted."""
        self.on_first(ShardFile.clear)
        self.on_all(ShardFile.clear)

    # Whole layouts

    def _created(self, folder: Folder, layout: Layout, config: HEIConfig) -> Shards:
        nodes = [folder.workers[index % len(folder.workers)] for index in range(layout.shards)]
        shards = Shards.on(nodes, self._folder, layout)
        shards.begin(self._term, config)
        return shards

    def reshard(self, count: int) -> None:
        old = self.shards()
        if count == len(old):
            return
        self._found = None  # so that whatever happens, the next call sweeps up
        folder, (config, terms) = Folder(self._folder), self._described(old)
        new = self._created(folder, old.layout.successor(count), config)
        self._all(new, ShardFile.settle, terms.dimension, terms.model)
        starts = [(0,)] * len(old)
        while True:
            pages = old.write(self._term, ShardFile.page, starts)
            if not any(batch for batch, _, _ in pages):
                break
            for batch, matrix, _ in pages:
                new.write(self._term, ShardFile.store, zip(_shares(Write(batch, matrix), count)))
            starts = [(start,) for _, _, start in pages]
        (belongings,) = old.write(self._term, ShardFile.belongings, [()])
        others = [(belongings._replace(entries={}),)] * (count - 1)
        new.write(self._term, ShardFile.inherit, [(belongings,), *others])
        new.maintain(ShardFile.tend)
        self._begin(old)
        # Beside the old shards first: then no one can find all of those and not the marker.
        folder.mark(new.layout, old.nodes)
        self.shards()

    def backup(self, path: str) -> None:
        shards, target = self.shards(), Folder(path)
        if target.names:
            raise InputError(f"{path} already holds shards. Back up to a new path.")
        try:
            self._all(shards, ShardFile.back_up_into, path)
            target.mark(shards.layout, shards.nodes)
        except StorageError:
            Folder(path).sweep(Layout.first())
            raise

    def drop(self) -> None:
        """The marker of no shards stays, so that files on a node that is down remain dropped."""
        old, folder = self.shards(), Folder(self._folder)
        self._begin(old)
        nothing = old.layout.successor(0)
        folder.mark(nothing, old.nodes)
        self._tidy(folder, nothing, [])
        self._stopped = True

    def stop(self) -> None:
        stop_shards(self._folder)
        self._stopped = True


def _shares(change: Write, count: int) -> list[Write]:
    """Each shard's rows, in the batch's order, and its sources to replace."""
    batch, matrix, replacing, owner, _ = change
    chosen: list[list[int]] = [[] for _ in range(count)]
    for row, (key, source) in enumerate(zip(batch.ids, batch.sources, strict=True)):
        chosen[home_of(key, source, count)].append(row)
    homes = {source: home_of("", source, count) for source in replacing}
    return [
        Write(batch.part(rows), matrix[rows], [s for s in homes if homes[s] == shard], owner)
        for shard, rows in enumerate(chosen)
    ]

"""The actor that makes a collection's writes, one at a time, and finishes any that broke off.

It keeps nothing that the files do not, so Ray may restart it anywhere. Reads go past it.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from hei_store.model.batches import Batch
from hei_store.model.checks import Array
from hei_store.model.config import HEIConfig
from hei_store.model.errors import InputError, MismatchError, NotFoundError, StorageError
from hei_store.sharding import calls
from hei_store.sharding.layout import Folder, Layout, home_of
from hei_store.sharding.part import Part
from hei_store.sharding.shards import Shards, stop_shards
from hei_store.storage.catalog import Header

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

    def open(self, count: int | None, config: HEIConfig | None) -> tuple[Shards, Header]:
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
        return shards, self._all(shards, Part.header)[0]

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

    def pin(self, dimension: int, model: str | None) -> Header:
        """The first shard decides between rival first writers. Empty shards are bound too."""
        header = self.on_first(Part.pin, dimension, model)
        self.on_all(Part.pin, header.dimension, header.model)
        return header

    def write(
        self, batch: Batch, matrix: Array, replacing: Sequence[str], owner: str | None
    ) -> None:
        """A row that changes shards is noted as leaving, written, and only then deleted."""
        shards = self.shards()
        shares = list(_shares(batch, matrix, len(shards)))
        ids = set(batch.ids)
        foreign = [(list(ids.difference(share.ids)),) for share, _ in shares]
        moving = any(shards.write(self._term, Part.note_leaving, foreign))
        if moving:
            self._begin(shards)
        homes = {source: home_of("", source, len(shards)) for source in replacing}
        each = (
            (*share, [source for source, home in homes.items() if home == index], owner)
            for index, share in enumerate(shares)
        )
        shards.write(self._term, Part.store, each)
        if moving:
            self._finish_moves(shards)
            shards.settle(self._term)
            self._found = shards

    def _finish_moves(self, shards: Shards) -> None:
        """Leave one copy of each moving row: the new one if it was written, or else the old."""
        leaving = self._all(shards, Part.leaving)
        if moving := {key for keys in leaving for key in keys}:
            elsewhere = [(list(moving.difference(keys)),) for keys in leaving]
            held = shards.write(self._term, Part.holding, elsewhere)
            self._all(shards, Part.release, {key for keys in held for key in keys})

    def update_metadata(self, changes: list[tuple[str, dict[str, Any]]], merge: bool) -> None:
        ids = [key for key, _ in changes]
        held = [set(keys) for keys in self.on_all(Part.holding, ids)]
        known = set().union(*held)
        for key in ids:
            if key not in known:
                raise NotFoundError(f"There is no record {key!r} to update.")
        each = (([change for change in changes if change[0] in keys], merge) for keys in held)
        self.shards().write(self._term, Part.update, each)

    def clear(self) -> None:
        """Bookkeeping goes first, as it must not list records that a failure has left deleted."""
        self.on_first(Part.clear)
        self.on_all(Part.clear)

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
        folder, header = Folder(self._folder), old.write(self._term, Part.header, [()])[0]
        new = self._created(folder, old.layout.successor(count), header.parsed_config())
        self._all(new, Part.pin, header.dimension, header.model)
        starts = [(0,)] * len(old)
        while True:
            pages = old.write(self._term, Part.page, starts)
            if not any(batch for batch, _, _ in pages):
                break
            for batch, matrix, _ in pages:
                shares = _shares(batch, matrix, count)
                new.write(self._term, Part.store, ((*share, (), None) for share in shares))
            starts = [(start,) for _, _, start in pages]
        (belongings,) = old.write(self._term, Part.belongings, [()])
        others = [(belongings._replace(entries={}),)] * (count - 1)
        new.write(self._term, Part.inherit, [(belongings,), *others])
        new.maintain(Part.tend)
        self._begin(old)
        # Beside the old shards first: then no one can find all of those and not the marker.
        folder.mark(new.layout, old.nodes)
        self.shards()

    def backup(self, path: str) -> None:
        shards, target = self.shards(), Folder(path)
        if target.names:
            raise InputError(f"{path} already holds shards. Back up to a new path.")
        try:
            self._all(shards, Part.back_up_into, path)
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


def _shares(batch: Batch, matrix: Array, count: int) -> Iterator[tuple[Batch, Array]]:
    """Each shard's rows, in the batch's order."""
    chosen: list[list[int]] = [[] for _ in range(count)]
    for row, (key, source) in enumerate(zip(batch.ids, batch.sources, strict=True)):
        chosen[home_of(key, source, count)].append(row)
    return ((batch.part(rows), matrix[rows]) for rows in chosen)

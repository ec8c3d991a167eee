"""The actor that makes a collection's writes, one at a time, and finishes any that broke off.

It keeps nothing that the files do not, so Ray may restart it anywhere. Reads go past it.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hei_store.model.changes import Update, Write
from hei_store.model.config import HEIConfig
from hei_store.model.entries import KEPT, Wanted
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
        self._existed = self._stopped = False

    def run(self, call: bytes) -> Any:
        """Call one of the methods below. After a failure, recover and call it once more."""
        if self._stopped:
            raise StorageError(f"{self._folder} was stopped. Open it again.")
        if self._found is not None:
            with suppress(StorageError):
                return self._attempt(call)
        return self._attempt(call)

    def _attempt(self, call: bytes) -> Any:
        try:
            return calls.run_packed(call, self)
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
            shards = Shards(folder.holders(layout), self._folder, layout)
            shards.begin()
            self._tidy(folder, layout, shards.nodes)
            return self._settled(shards)
        return self._found

    def _hold_back_reads(self, shards: Shards) -> None:
        """Until `_settled` succeeds, whatever call comes next finds the shards again first."""
        self._found = None
        shards.begin()

    def _settled(self, shards: Shards) -> Shards:
        """Leave one copy of each moving row, the new one if it was written. Then allow reads."""
        leaving = shards.on_all(ShardFile.leaving)
        if moving := set().union(*leaving):
            held = shards.on_each(ShardFile.holding, [list(moving - set(own)) for own in leaving])
            shards.on_all(ShardFile.release, set().union(*held))
        shards.settle()
        self._found = shards
        return shards

    def _tidy(self, folder: Folder, layout: Layout, holders: list[str]) -> None:
        """Put this layout's marker on every node, and remove other layouts' actors and files."""
        folder.mark(layout, [*holders, *folder.workers])
        stop_shards(self._folder, but=layout.files)
        folder.sweep(layout)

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
        if count not in (None, shards.layout.shards):
            raise MismatchError(
                f"{self._folder} has {shards.layout.shards} shards, not {count}."
                f" Leave shards out, or open it and call reshard({count})."
            )
        return shards, shards.on_all(ShardFile.info)[0].config, shards.on_first(ShardFile.terms)

    def read(self, call: bytes, first_only: bool) -> tuple[Shards, list[Any]]:
        """For a client whose own read failed. No write can disturb this one."""
        shards = self.shards()
        return shards, shards.read(call, first_only)

    # Writing

    def on_all[T](self, work: Callable[..., T], *arguments: Any) -> list[T]:
        return self.shards().on_all(work, *arguments)

    def on_first[T](self, work: Callable[..., T], *arguments: Any) -> T:
        return self.shards().on_first(work, *arguments)

    def settle(self, dimension: int, model: str | None) -> Terms:
        """The first shard decides between rival first writers. Empty shards are bound too."""
        terms = self.on_first(ShardFile.settle, dimension, model)
        self.on_all(ShardFile.settle, terms.dimension, terms.model)
        return terms

    def write(self, change: Write) -> None:
        """A row that changes shards is noted as leaving, written, and only then deleted."""
        shards, edit = self.shards(), change.entries
        if edit and edit.expected:
            edit.check(shards.on_first(ShardFile.entries, edit.namespace, edit.wanted))
        shares, ids = _shares(change, shards.layout.shards), set(change.batch.ids)
        foreign = [list(ids.difference(share.batch.ids)) for share in shares]
        if moving := any(shards.on_each(ShardFile.note_leaving, foreign)):
            self._hold_back_reads(shards)
        shards.on_each(ShardFile.store, shares)
        if moving:
            self._settled(shards)
        if edit:
            shards.on_first(ShardFile.change_entries, edit.namespace, edit.put, edit.delete)

    def update(self, change: Update) -> None:
        held = self.on_all(ShardFile.try_update, change)
        change.check_all_among(set().union(*held))
        self.shards().on_each(ShardFile.update, map(change.among, held))

    def clear(self) -> None:
        """Bookkeeping goes first, as it must not list records that a failure has left deleted."""
        self.on_first(ShardFile.clear)
        self.on_all(ShardFile.clear)

    # Whole layouts

    def _created(self, folder: Folder, layout: Layout, config: HEIConfig) -> Shards:
        nodes = [folder.workers[index % len(folder.workers)] for index in range(layout.shards)]
        shards = Shards(nodes, self._folder, layout)
        shards.begin(config)
        return shards

    def reshard(self, count: int) -> None:
        old, config, terms = self.open(None, None)
        if count == old.layout.shards:
            return
        self._found = None  # so that whatever happens, the next call sweeps up
        folder = Folder(self._folder)
        new = self._created(folder, old.layout.successor(count), config)
        new.on_all(ShardFile.settle, terms.dimension, terms.model)
        pages = old.on_all(ShardFile.page, 0)
        while any(page.batch for page, _ in pages):
            for page, _ in pages:
                new.on_each(ShardFile.store, _shares(page, count))
            pages = old.on_each(ShardFile.page, [following for _, following in pages])
        for namespace in set(old.on_first(ShardFile.namespaces)) - {KEPT}:
            entries = old.on_first(ShardFile.entries, namespace, Wanted())
            new.on_first(ShardFile.change_entries, namespace, entries, [])
        if (queries := old.on_first(ShardFile.calibration_queries)) is not None:
            new.on_all(ShardFile.calibrate, queries)
        new.maintain(ShardFile.tend)
        self._hold_back_reads(old)
        # The marker goes on the old shards' nodes, so no one can find all of those without it.
        folder.mark(new.layout, old.nodes)
        self.shards()

    def backup(self, path: str) -> None:
        shards, target = self.shards(), Folder(path)
        if target.names:
            raise InputError(f"{path} already holds shards. Back up to a new path.")
        try:
            shards.on_all(ShardFile.back_up_into, path)
            target.mark(shards.layout, shards.nodes)
        except StorageError:
            Folder(path).sweep(Layout.first())
            raise

    def drop(self) -> None:
        """A marker for zero shards stays, so that files on a node that is down remain dropped."""
        old, folder = self.shards(), Folder(self._folder)
        self._hold_back_reads(old)
        nothing = old.layout.successor(0)
        folder.mark(nothing, old.nodes)
        self._tidy(folder, nothing, [])
        self._stopped = True

    def stop(self) -> None:
        stop_shards(self._folder)
        self._stopped = True


def _shares(change: Write, count: int) -> list[Write]:
    """Each shard's rows, in the batch's order, and its sources to replace."""
    batch, matrix, replacing, owner, *_ = change
    chosen: list[list[int]] = [[] for _ in range(count)]
    for row, (key, source) in enumerate(zip(batch.ids, batch.sources, strict=True)):
        chosen[home_of(key, source, count)].append(row)
    homes = {source: home_of("", source, count) for source in replacing}
    return [
        Write(batch.part(rows), matrix[rows], [s for s in homes if homes[s] == shard], owner)
        for shard, rows in enumerate(chosen)
    ]

"""The actor that owns a shard's file, and calls to all of a collection's shards at once.

Shards work under a *term*, a token that the coordinator gives them all. A write must name the
term, so one that was left in flight by a failure cannot land later. A read counts only if every
shard spent all of it in the same settled term, so it never sees a row in the middle of a move.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

from hei_store.model.config import HEIConfig
from hei_store.model.errors import NotFoundError, StorageError
from hei_store.sharding import calls
from hei_store.sharding.calls import Actor
from hei_store.sharding.layout import Layout
from hei_store.sharding.shard_file import ShardFile

_THREADS = 8  # few, as each keeps its own scratch memory for searching


class _State(NamedTuple):
    term: str | None = None
    settled: bool = False


@ray.remote
class _Shard:
    """Ray restarts it with only its path: it has no term then, and no way to create a file."""

    def __init__(self, path: str) -> None:
        self._path, self._state = path, _State()
        self._file: ShardFile | None = None
        self._writing = threading.Lock()

    def begin(self, term: str, config: HEIConfig | None) -> None:
        with self._writing:
            self._state = _State(term)
            if self._file is not None:
                try:
                    self._file.terms()
                    return
                except StorageError, NotFoundError:  # the file may have been restored
                    self._file.close()
            try:
                self._file = ShardFile(self._path, config)
            except NotFoundError as error:
                raise StorageError(f"A shard is missing. {error} Restore the file.") from error

    def settle(self, term: str) -> None:
        with self._writing:
            self._check(self._state.term == term)
            self._state = _State(term, settled=True)

    def write(self, term: str, call: bytes) -> bytes:
        with self._writing:
            self._check(self._state.term == term and self._file is not None)
            assert self._file is not None
            with self._file.deferring():
                return calls.run_packed(call, self._file)

    def read(self, call: bytes) -> tuple[str | None, bytes]:
        state = self._state
        self._check(state.settled)
        reply = calls.run_packed(call, self._file)
        self._check(self._state is state)
        return state.term, reply

    def maintain(self, call: bytes) -> bytes:
        self._check(self._file is not None)
        return calls.run_packed(call, self._file)

    def close(self) -> None:
        with self._writing:
            self._state = _State()
            if self._file is not None:
                self._file.close()

    def _check(self, current: bool) -> None:
        if not current:
            raise StorageError(f"{self._path} was restarted or is recovering. Try again.")


@dataclass(frozen=True)
class Shards:
    folder: str
    layout: Layout
    nodes: list[str]
    actors: list[Actor]

    @classmethod
    def on(cls, nodes: list[str], folder: str, layout: Layout) -> Shards:
        """Find the actors, or start them on these nodes, which they then never leave."""
        actors = [
            calls.named(_Shard, f"{folder}/{file}", max_concurrency=_THREADS, **calls.on_node(node))
            for file, node in zip(layout.files, nodes, strict=True)
        ]
        return cls(folder, layout, nodes, actors)

    def __len__(self) -> int:
        return len(self.actors)

    def begin(self, term: str, config: HEIConfig | None = None) -> None:
        """Wait for restarts and for earlier writes. With a `config`, create the files."""
        patient = (actor.begin.options(max_task_retries=calls.RETRIES) for actor in self.actors)
        self._results(begin.remote(term, config) for begin in patient)

    def settle(self, term: str) -> None:
        self._results(actor.settle.remote(term) for actor in self.actors)

    def write[T](self, term: str, work: Callable[..., T], each: Iterable[Sequence[Any]]) -> list[T]:
        """Call a method of `ShardFile` on as many shards as there are lists of arguments."""
        packed = [calls.packed(work, *arguments) for arguments in each]
        pairs = zip(self.actors, packed, strict=False)
        return calls.unpacked(self._results(a.write.remote(term, call) for a, call in pairs))

    def read(self, call: bytes, first_only: bool = False) -> list[Any]:
        actors = self.actors[:1] if first_only else self.actors
        replies = self._results(actor.read.remote(call) for actor in actors)
        if len({term for term, _ in replies}) > 1:
            raise StorageError(f"Rows of {self.folder} moved during a read. Try again.")
        return calls.unpacked([reply for _, reply in replies])

    def maintain[T](self, work: Callable[..., T], *arguments: Any) -> list[T]:
        """For work that changes no record, and so needs no term."""
        call = calls.packed(work, *arguments)
        return calls.unpacked(self._results(actor.maintain.remote(call) for actor in self.actors))

    def _results(self, replies: Iterable[Any]) -> list[Any]:
        return calls.results(list(replies), f"Shard {{index}} of {self.folder}")


def stop_shards(folder: str, but: Sequence[str] = ()) -> None:
    """Close the folder's shard files, except those named, and end their actors."""
    doomed = []
    for name, actor in calls.running().items():
        parent, _, file = name.rpartition("/")
        if parent == folder and file.endswith(".hei") and file not in but:
            doomed.append(actor)
    # One that cannot close has still lost nothing: its write-ahead log is read on the next opening.
    ray.wait([actor.close.remote() for actor in doomed], num_returns=len(doomed) or 1, timeout=60)
    for actor in doomed:
        ray.kill(actor)

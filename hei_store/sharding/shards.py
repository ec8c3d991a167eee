"""The actor that owns a shard's file, and calls to all of a collection's shards at once.

Shards work under a *term*, a random token that the coordinator gives them all. A write must name
the current term, so one that a failure left in flight cannot land later. A term starts *unsettled*,
while rows may be moving between shards. A read counts only if every shard spent all of it in the
same settled term, so it never sees a row twice or not at all.
"""

import pickle
import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import ray

from hei_store.model.config import HEIConfig
from hei_store.model.errors import NotFoundError, StorageError
from hei_store.sharding import calls
from hei_store.sharding.layout import Layout
from hei_store.sharding.shard_file import ShardFile

_THREADS = 8  # few, as each keeps its own scratch memory for searching
# Ray sends a result of over 100 kB by way of its object store, which takes milliseconds longer.
_INLINE, _MOST_PARTS = 80_000, 32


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
                self._file = ShardFile(self._path, Path(self._path).parent.name, config, False)
            except NotFoundError as error:
                raise StorageError(f"A shard is missing. {error} Restore the file.") from error

    def settle(self, term: str) -> None:
        with self._writing:
            self._check(self._state.term == term)
            self._state = _State(term, settled=True)

    def write(self, term: str, call: bytes) -> bytes:
        with self._writing, ShardFile.deferring.set(True):
            self._check(self._state.term == term)
            return self.run(call)

    def read(self, call: bytes, parts: int) -> Any:
        """The term and a reply, which is cut into so many `parts`."""
        state = self._state
        self._check(state.settled)
        reply = self.run(call)
        self._check(self._state is state)
        step = len(reply) // parts + 1
        cut = [(state.term, reply[at * step : (at + 1) * step]) for at in range(parts)]
        return cut if parts > 1 else cut[0]

    def run(self, call: bytes) -> bytes:
        """The result is pickled here, since Ray would deliver its arrays read-only."""
        self._check(self._file is not None)
        return pickle.dumps(calls.run_packed(call, self._file))

    def close(self) -> None:
        with self._writing:
            self._state = _State()
            if self._file is not None:
                self._file.close()

    def _check(self, current: bool) -> None:
        if not current:
            raise StorageError(f"{self._path} was restarted or is recovering. Try again.")


class Shards:
    """One layout's actors. Any that is not running starts on its node, and never leaves it."""

    def __init__(self, nodes: list[str], folder: str, layout: Layout) -> None:
        self.nodes, self.layout, self._folder, self._term = nodes, layout, folder, ""
        self._actors = [
            calls.named(_Shard, f"{folder}/{file}", max_concurrency=_THREADS, **calls.on_node(node))
            for file, node in zip(layout.files, nodes, strict=True)
        ]

    def begin(self, config: HEIConfig | None = None) -> None:
        """Start a term, once restarts and earlier writes are over. A `config` creates the files."""
        self._term = secrets.token_hex(8)
        patient = (actor.begin.options(max_task_retries=calls.RETRIES) for actor in self._actors)
        self._results(begin.remote(self._term, config) for begin in patient)

    def settle(self) -> None:
        self._results(actor.settle.remote(self._term) for actor in self._actors)

    def on_each[T](self, work: Callable[..., T], each: Iterable[Any]) -> list[T]:
        """Call a method of `ShardFile` in this term, with one of these arguments for each shard."""
        return self._write([calls.packed(work, argument) for argument in each])

    def on_all[T](self, work: Callable[..., T], *arguments: Any) -> list[T]:
        return self._write([calls.packed(work, *arguments)] * len(self._actors))

    def on_first[T](self, work: Callable[..., T], *arguments: Any) -> T:
        answers: list[T] = self._write([calls.packed(work, *arguments)])
        return answers[0]

    def _write(self, packed: list[bytes]) -> list[Any]:
        pairs = zip(self._actors, packed, strict=False)
        replies = self._results(actor.write.remote(self._term, call) for actor, call in pairs)
        return list(map(pickle.loads, replies))

    def read(self, call: bytes, first_only: bool, size: int = 0) -> list[Any]:
        """`size` is about how many bytes each shard will answer with."""
        actors = self._actors[:1] if first_only else self._actors
        if (parts := min(size // _INLINE + 1, _MOST_PARTS)) == 1:
            sent = [actor.read.remote(call, 1) for actor in actors]
        else:
            sent = [
                r for a in actors for r in a.read.options(num_returns=parts).remote(call, parts)
            ]
        replies = calls.results(sent, f"Shard {{index}} of {self._folder}", parts)
        if len({term for term, _ in replies}) > 1:
            raise StorageError(f"Rows of {self._folder} moved during a read. Try again.")
        whole = batched((part for _, part in replies), parts, strict=True)
        return [pickle.loads(b"".join(reply)) for reply in whole]

    def maintain[T](self, work: Callable[..., T], *arguments: Any) -> list[T]:
        """For work that changes no record, and so needs no term."""
        call = calls.packed(work, *arguments)
        return list(map(pickle.loads, self._results(a.run.remote(call) for a in self._actors)))

    def _results(self, replies: Iterable[Any]) -> list[Any]:
        return calls.results(list(replies), f"Shard {{index}} of {self._folder}")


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

"""Making the rows that one sync owns match a list of sources.

Each row names its owner. Beside the rows, a *ledger* holds a digest of each source that they came
from, so that an unchanged source need not be loaded. A source's entry is deleted before its rows
change and written after, so an interruption can cost a reload but never hide a change.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import takewhile
from threading import Event
from typing import NamedTuple

from hei_store.collection import Collection
from hei_store.embedding.embedder import BATCH, Embedder
from hei_store.embedding.passages import own_text, passage_of
from hei_store.ingest.vectors import VectorSupply
from hei_store.model.batches import check_records
from hei_store.model.entries import Entry
from hei_store.model.errors import InputError
from hei_store.model.filters import And, Attribute, Condition
from hei_store.model.records import Record
from hei_store.runtime.progress import OnProgress

LEDGER = "sync:"  # a ledger's namespace is this, followed by the owner


class UnreadableError(InputError):
    """One source cannot be loaded. A sync names it, keeps its rows and goes on."""


class Source(NamedTuple):
    name: str
    digest: str  # differs whenever `load` would give other chunks
    load: Callable[[], Iterable[Record]]  # chunks in order; an empty id becomes a stable one


@dataclass
class SyncReport:
    """What a sync did, or in a dry run would do, by source."""

    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # with the reason; their rows are kept
    skipped: list[str] = field(default_factory=list)  # files of kinds that have no reader
    excluding: list[str] = field(default_factory=list)  # a folder's patterns, given or remembered
    embedded: int = 0  # chunks that went to the model
    reused: int = 0  # chunks written with a vector that was already known
    ignored: list[str] = field(default_factory=list)  # by a .gitignore, or as junk or secrets
    warnings: dict[str, str] = field(default_factory=dict)  # files read with no text, or only part

    def __str__(self) -> str:
        kinds = "added", "updated", "unchanged", "removed", "failed"
        sources = ", ".join(f"{len(getattr(self, kind)):,} {kind}" for kind in kinds)
        return f"Sources: {sources}. Chunks: {self.embedded:,} embedded, {self.reused:,} reused."


def digest_of(*parts: object) -> str:
    return blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


class Sync:
    """One run. Sources are written a few at a time, each whole in one transaction."""

    def __init__(
        self,
        collection: Collection,
        owner: str,
        *,
        dry_run: bool = False,
        payloads: bool = False,
        check_model: bool = True,
    ) -> None:
        self.report, self._check_model = SyncReport(), check_model
        self._collection, self._owner, self._dry_run = collection, owner, dry_run
        # Reading a payload takes LlamaIndex, which a sync that writes none should not need.
        self._supply = VectorSupply(collection, passage_of if payloads else own_text, dry_run)
        self._ledger = collection.entries(LEDGER + owner)
        self._noted = {entry.key: entry.value for entry in self._ledger.find()}
        self.counts = collection.sources(owner)  # how many rows each of its sources has
        self.stored = self.counts.keys() | self._noted.keys()  # an empty source is only noted

    def run(
        self,
        sources: Sequence[Source],
        embedder: Embedder,
        keep: Callable[[str], bool] = lambda source: False,
        on_progress: OnProgress | None = None,
    ) -> SyncReport:
        """Write what changed, then remove the sources not listed, except those to `keep`."""
        changed = []
        for source in sources:
            if self._noted.get(source.name) == _note(source, self.counts.get(source.name, 0)):
                self.report.unchanged.append(source.name)
            else:
                changed.append(source)
        gone = sorted(self.stored - {source.name for source in sources})
        with nullcontext() if self._dry_run else self._collection.bulk():
            if changed:
                self._write_all(changed, embedder, on_progress or (lambda done, total: None))
            # Last, so that a renamed source finds its vectors even after an interruption.
            self.remove([name for name in gone if not keep(name)])
        return self.report

    def remove(self, names: list[str]) -> None:
        self.report.removed += names
        if names and not self._dry_run:
            self._ledger.delete(names)
            self._collection.put([], replacing=names, owner=self._owner)

    def _write_all(self, changed: list[Source], embedder: Embedder, tell: OnProgress) -> None:
        tell(0, len(changed))
        if self._check_model or self._collection.fingerprint() is not None:
            self._collection.use_model(embedder)
        ended = Event()
        batches = self._batches(changed, ended)
        # Another thread loads the next batch while this one embeds and writes.
        with ThreadPoolExecutor(1, "hei-load") as loader:
            try:
                ahead = loader.submit(next, batches)
                done = 0
                while done < len(changed):
                    done, batch = ahead.result()
                    if done < len(changed):
                        ahead = loader.submit(next, batches)
                    if batch:
                        self._write(batch, embedder)
                    tell(done, len(changed))
            finally:
                ended.set()

    def _batches(
        self, changed: list[Source], ended: Event
    ) -> Iterator[tuple[int, dict[Source, list[Record]]]]:
        """The chunks of a few sources at a time, each with how many sources are then done."""
        batch: dict[Source, list[Record]] = {}
        size = 0
        for done, source in enumerate(changed, 1):
            if ended.is_set():
                return
            try:
                chunks = takewhile(lambda _: not ended.is_set(), source.load())
                batch[source] = self._owned(source.name, chunks)
                size += len(batch[source])
            except UnreadableError as error:
                self.report.failed[source.name] = str(error)
            if size >= BATCH or done == len(changed):
                yield done, batch
                batch, size = {}, 0

    def _owned(self, source: str, chunks: Iterable[Record]) -> list[Record]:
        """The chunks as they are to be stored: with an id, a source, a position and an owner."""
        records, seen = [], Counter[str | None]()
        for position, chunk in enumerate(chunks):
            seen[chunk.text] += 1
            key = chunk.id or digest_of(self._owner, source, chunk.text, seen[chunk.text])
            records.append(
                replace(chunk, id=key, source=source, position=position, owner=self._owner)
            )
        return records

    def _write(self, batch: dict[Source, list[Record]], embedder: Embedder) -> None:
        names = [source.name for source in batch]
        records = [record for chunks in batch.values() for record in chunks]
        check_records(records)
        self._supply.hold(self._replaced(names, records))

        def write() -> None:
            self._ledger.delete(names)
            self._collection.put(records, replacing=names, owner=self._owner)

        paid = self._supply.fill(records, embedder, write)
        if not self._dry_run:
            self._ledger.put(Entry(s.name, _note(s, len(chunks))) for s, chunks in batch.items())
        for name in names:
            (self.report.updated if name in self.stored else self.report.added).append(name)
        self.report.embedded += paid
        self.report.reused += len(records) - paid

    def _replaced(self, names: list[str], records: list[Record]) -> Iterable[Record]:
        """This sync's records of these sources, and any others that have the ids of `records`."""
        found = {}
        if old := frozenset(name for name in names if name in self.counts):
            owned = Condition(Attribute.OWNER, "in", frozenset([self._owner]))
            ours = And((Condition(Attribute.SOURCE, "in", old), owned))
            found = {record.id: record for record in self._collection.records(ours)}
        found |= {r.id: r for r in self._collection.get({r.id for r in records} - found.keys())}
        for record in records:
            if record.id in found and found[record.id].owner != self._owner:
                raise InputError(
                    f"The id {record.id!r} belongs to a row that this sync did not add, so it will"
                    " not replace it. Delete that row first, or use another id."
                )
        return found.values()


def _note(source: Source, rows: int) -> str:
    """A source's entry in the ledger. The count shows if another writer has deleted a row since."""
    return f"{source.digest}/{rows}"

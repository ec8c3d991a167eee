"""Making the rows that one sync owns match a list of sources.

Each row carries its owner. Beside the rows, a ledger holds the version of each source that they
came from, so that an unchanged source need not be loaded. A source's entry is deleted before its
rows change and written after, so an interruption can cost a reload but never hide a change.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import NamedTuple

from hei_store.collection import Collection
from hei_store.embedding.embedder import BATCH, Embedder
from hei_store.embedding.passages import own_text, passage_of
from hei_store.ingest.vectors import KnownVectors, embedded
from hei_store.model.batches import check_records
from hei_store.model.entries import Entry
from hei_store.model.errors import InputError
from hei_store.model.records import Record

LEDGER = "sync:"  # followed by the owner, the namespace of its entries
type OnProgress = Callable[[int, int], object]  # given the steps done, and the steps in all


class UnreadableError(InputError):
    """One source cannot be loaded. A sync names it, keeps its rows and goes on."""


class Source(NamedTuple):
    name: str
    version: str  # differs whenever `load` would give other chunks
    load: Callable[[], list[Record]]  # chunks in order; one with an empty id is given a stable one


@dataclass
class SyncReport:
    """What a sync did, or in a dry run would do, by source."""

    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # why; their stored rows are kept
    skipped: list[str] = field(default_factory=list)  # files of kinds that have no reader
    excluding: list[str] = field(default_factory=list)  # a folder's patterns, given or remembered
    embedded: int = 0  # chunks that went to the model
    reused: int = 0  # chunks written with a vector that was already known

    def __str__(self) -> str:
        kinds = "added", "updated", "unchanged", "removed", "failed"
        sources = ", ".join(f"{len(getattr(self, kind)):,} {kind}" for kind in kinds)
        return f"Sources: {sources}. Chunks: {self.embedded:,} embedded, {self.reused:,} reused."


def digest(*parts: object) -> str:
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
        self._passage_of = passage_of if payloads else own_text
        self._ledger = collection.entries(LEDGER + owner)
        self._versions = {entry.key: entry.value for entry in self._ledger.find()}
        self._counts = collection.sources(owner)
        self._stored = self._counts.keys() | self._versions.keys()

    def run(
        self,
        sources: Sequence[Source],
        embedder: Embedder,
        keep: Callable[[str], bool] = lambda source: False,
        on_progress: OnProgress | None = None,
    ) -> SyncReport:
        """Write what changed, then remove the sources not listed, but for those to `keep`."""
        changed = []
        for source in sources:
            # The count notices rows that were deleted or taken over since the last run.
            if self._versions.get(source.name) == _stamp(source, self._counts.get(source.name, 0)):
                self.report.unchanged.append(source.name)
            else:
                changed.append(source)
        gone = sorted(self._stored - {source.name for source in sources})
        with nullcontext() if self._dry_run else self._collection.bulk():
            if changed:
                self._write_all(changed, embedder, on_progress or (lambda done, total: None))
            # Last, so that a renamed source finds its vectors even after an interruption.
            self._remove([name for name in gone if not keep(name)])
        return self.report

    def remove_all(self) -> SyncReport:
        self._remove(sorted(self._stored))
        return self.report

    def _remove(self, names: list[str]) -> None:
        self.report.removed += names
        if names and not self._dry_run:
            self._ledger.delete(names)
            self._collection.put([], replacing=names, owner=self._owner)

    def _write_all(self, changed: list[Source], embedder: Embedder, tell: OnProgress) -> None:
        tell(0, len(changed))
        if self._check_model or self._collection.fingerprint() is not None:
            self._collection.use_model(embedder)
        known = KnownVectors(self._collection, self._passage_of, {s.name for s in changed})
        batch: dict[Source, list[Record]] = {}
        size = 0
        for done, source in enumerate(changed, 1):
            try:
                batch[source] = self._owned(source.name, source.load())
                size += len(batch[source])
            except UnreadableError as error:
                self.report.failed[source.name] = str(error)
            if size >= BATCH or done == len(changed):
                self._write(batch, embedder, known)
                batch, size = {}, 0
                tell(done, len(changed))

    def _owned(self, source: str, chunks: Iterable[Record]) -> list[Record]:
        records, seen = [], Counter[str | None]()
        for position, chunk in enumerate(chunks):
            seen[chunk.text] += 1
            key = chunk.id or digest(self._owner, source, chunk.text, seen[chunk.text])
            records.append(
                replace(chunk, id=key, source=source, position=position, owner=self._owner)
            )
        return records

    def _write(
        self, batch: dict[Source, list[Record]], embedder: Embedder, known: KnownVectors
    ) -> None:
        records = [record for chunks in batch.values() for record in chunks]
        check_records(records)
        self._check_ids_are_ours(records)
        pairs = [(self._passage_of(record) or "", record) for record in records]
        wanted = [passage for passage, record in pairs if not len(record.vector)]
        vectors = known.find(wanted)
        new = list(dict.fromkeys(passage for passage in wanted if passage not in vectors))
        names, paid = [source.name for source in batch], len(new)
        if self._dry_run:
            for passage in new:
                known.pretend_written(passage)
        elif names:
            with embedded(self._collection, embedder, new) as (fresh, paid):
                vectors |= fresh
                for passage, record in pairs:
                    record.vector = record.vector if len(record.vector) else vectors[passage]
                    known.written(passage, record)
                self._ledger.delete(names)
                self._collection.put(records, replacing=names, owner=self._owner)
            self._ledger.put(Entry(s.name, _stamp(s, len(chunks))) for s, chunks in batch.items())
        for name in names:
            (self.report.updated if name in self._stored else self.report.added).append(name)
        self.report.embedded += paid
        self.report.reused += len(records) - paid

    def _check_ids_are_ours(self, records: list[Record]) -> None:
        for stored in self._collection.get([record.id for record in records]):
            if stored.owner != self._owner:
                raise InputError(
                    f"The id {stored.id!r} belongs to a row that this sync did not add, so it will"
                    " not replace it. Delete that row first, or use another id."
                )


def _stamp(source: Source, chunks: int) -> str:
    return f"{source.version}/{chunks}"

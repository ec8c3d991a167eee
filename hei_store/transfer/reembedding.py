"""Moving a collection to another model, beside the old one, which stays in use until the end."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import batched

from hei_store.collection import Collection
from hei_store.embedding.embedder import BATCH, Embedder
from hei_store.embedding.passages import passage_of
from hei_store.embedding.vectors import NO_VECTOR
from hei_store.ingest.vectors import VectorSupply
from hei_store.model.batches import check_records
from hei_store.model.errors import InputError, MismatchError
from hei_store.model.info import STAGING
from hei_store.model.records import Record
from hei_store.runtime.progress import OnProgress
from hei_store.transfer.loading import PathLike


@dataclass(frozen=True)
class ReembedReport:
    collection: str
    model: str
    rows: int
    embedded: int  # by this run

    def __str__(self) -> str:
        return (
            f"{self.collection!r} now holds {self.rows:,} rows from {self.model}."
            f" This run embedded {self.embedded:,}."
        )


def reembed(
    path: PathLike,
    embedder: Embedder,
    name: str = "default",
    *,
    on_progress: OnProgress | None = None,
) -> ReembedReport:
    """Embed every record again, into a new collection that then takes the old one's name.

    Others may read and write the old one meanwhile: the name moves only once the new one has caught
    up, and they must then reopen it. Call this again after an interruption, and finished rows are
    kept. A record with no text is an `InputError`, raised before anything is embedded.
    """
    with Collection(path, name, create=False) as old:
        for record in old.records():
            _passage(record)
        _ = embedder.fingerprint  # a model that cannot load should fail before any change
        with _staging(path, old, embedder) as new:
            paid = 0
            while True:
                version = old.info().version
                with new.bulk():
                    paid += _catch_up(new, old, embedder, on_progress)
                if new.supersede(name, version):
                    return ReembedReport(name, embedder.name, new.count(), paid)


def _staging(path: PathLike, old: Collection, embedder: Embedder) -> Collection:
    """Open the new collection, as an earlier run with this model left it, or else empty."""
    name = old.name + STAGING
    try:
        with Collection(path, name, config=old.config, embedder=embedder) as earlier:
            earlier.check_model()
    except MismatchError:  # left by an abandoned move to some other model
        Collection(path, name).drop()
    return Collection(path, name, config=old.config, embedder=embedder)


def _catch_up(new: Collection, old: Collection, embedder: Embedder, tell: OnProgress | None) -> int:
    """Make `new` hold the records of `old`. Return how many texts that took embedding."""
    seen, paid, total = set[str](), 0, old.count()
    supply = VectorSupply(new, _passage)
    for page in batched(old.records(), BATCH, strict=False):
        # Records are compared as they are stored, since in Python 1 == True and NaN != NaN.
        done = set(check_records(new.get(record.id for record in page)))
        pairs = zip(page, check_records(page), strict=True)
        if stale := [replace(r, vector=NO_VECTOR) for r, fields in pairs if fields not in done]:
            paid += supply.fill(stale, embedder, partial(new.put, stale))
        seen.update(record.id for record in page)
        if tell:
            tell(len(seen), total)
    if new.count() > len(seen):
        new.delete([record.id for record in new.records() if record.id not in seen])
    return paid


def _passage(record: Record) -> str:
    passage = None if record.text is None else passage_of(record)
    if passage is None:
        raise InputError(f"Record {record.id!r} has no text to embed. Give it one, or delete it.")
    return passage

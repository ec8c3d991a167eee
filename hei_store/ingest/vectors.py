"""Giving records their vectors, without paying the model twice for one passage."""

from collections.abc import Callable, Iterable
from itertools import islice

from hei_store.collection import Collection
from hei_store.embedding.embedder import BATCH, Embedder
from hei_store.embedding.job import Job
from hei_store.embedding.passages import key_of
from hei_store.embedding.vectors import NO_VECTOR
from hei_store.model.checks import Array
from hei_store.model.filters import Attribute, Condition
from hei_store.model.plain import mended
from hei_store.model.records import Record

type PassageOf = Callable[[Record], str | None]


class VectorSupply:
    """Vectors for one sync or re-embedding: stored ones where it can, or else the model's."""

    def __init__(
        self, collection: Collection, passage_of: PassageOf, dry_run: bool = False
    ) -> None:
        self._collection, self._passage_of, self._dry_run = collection, passage_of, dry_run
        # To save memory, passages and texts are kept as their digests, from `key_of`.
        self._ids: dict[bytes, str] = {}  # by passage: a record that this run has read or written
        self._held: dict[bytes, Array] = {}  # by passage: the vector of a record that it replaced
        self._exhausted: set[bytes] = set()  # texts whose stored records have all been read
        self._limit = BATCH  # the most records that the next lookup reads

    def hold(self, records: Iterable[Record]) -> None:
        """Remember records that are about to be replaced, as their text may move to a later one."""
        for record in records:
            if (passage := self._passage_of(record)) is not None:
                self._held[key_of(passage)] = record.vector.copy()

    def fill(self, records: list[Record], embedder: Embedder, write: Callable[[], object]) -> int:
        """Set each missing vector, then call `write`. Return how many texts went to the model."""
        passages = [self._passage_of(record) or "" for record in records]
        waiting: dict[str, list[Record]] = {}
        for passage, record in zip(passages, records, strict=True):
            if not len(record.vector):
                waiting.setdefault(passage, []).append(record)
        for passage, vector in self._find(waiting).items():
            for record in waiting.pop(passage):
                record.vector = vector
        if self._dry_run:  # later batches would find these records' vectors
            self._held.update(dict.fromkeys(map(key_of, passages), NO_VECTOR))
            return len(waiting)

        def finish(vectors: Array) -> None:
            for alike, vector in zip(waiting.values(), vectors, strict=True):
                for record in alike:
                    record.vector = vector
            write()

        job = Job(self._collection, list(waiting), embedder.batch_size, finish, progress=False)
        job.run(embedder.passages)
        self._ids.update(zip(map(key_of, passages), (r.id for r in records), strict=True))
        return job.embedded

    def _find(self, waiting: dict[str, list[Record]]) -> dict[str, Array]:
        """The vectors that are already known, for some of these passages."""
        keys = {passage: key_of(passage) for passage in waiting}
        found = {passage: self._held[key] for passage, key in keys.items() if key in self._held}
        keys = {passage: key for passage, key in keys.items() if passage not in found}
        while unknown := [passage for passage, key in keys.items() if key not in self._ids]:
            # A LlamaIndex node is stored under its text, which is only a part of its passage.
            texts = {mended(r.text or "") for passage in unknown for r in waiting[passage]}
            if not self._look_up(texts.union(unknown)):
                break
        for record in self._collection.get(self._ids[k] for k in keys.values() if k in self._ids):
            passage = self._passage_of(record)
            if passage is not None and passage in keys:  # unless a writer has since changed it
                found[passage] = record.vector
        return found

    def _look_up(self, texts: set[str]) -> bool:
        """Note the passages of some records with these texts. Return whether there may be more.

        One text may be stored any number of times, so this stops at a limit, and the caller asks
        again for only the texts that it still needs. The limit doubles, which keeps a whole run
        from reading the same records more than a few times over.
        """
        wanted = frozenset(text for text in texts if key_of(text) not in self._exhausted)
        stored = self._collection.records(Condition(Attribute.TEXT, "in", wanted), page_size=BATCH)
        count = 0
        for record in islice(stored, self._limit):
            count += 1
            if (passage := self._passage_of(record)) is not None:
                self._ids[key_of(passage)] = record.id
        if count < self._limit:
            self._exhausted.update(map(key_of, wanted))
            return False
        self._limit *= 2
        return True

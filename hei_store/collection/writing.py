"""Adding, changing and deleting records. Each call is one transaction."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from sqlite3 import Connection
from typing import Any

from numpy.typing import ArrayLike

from hei_store.collection.handle import Handle
from hei_store.collection.reading import matching_rows
from hei_store.embedding.journal import recover
from hei_store.index import building
from hei_store.model import batches, filters, metadata, source_keys
from hei_store.model.batches import Batch, Fields
from hei_store.model.checks import Array, as_matrix, checked_text, in_order, listed, names
from hei_store.model.errors import InputError, NotFoundError
from hei_store.model.filters import FilterLike
from hei_store.model.records import Record
from hei_store.storage import catalog, rows
from hei_store.storage.catalog import Header


class Writing(Handle):
    def upsert(
        self,
        ids: Iterable[str],
        vectors: ArrayLike,
        texts: Iterable[str | None] | None = None,
        metadatas: Iterable[Mapping[str, Any] | None] | None = None,
        sources: Iterable[str | None] | None = None,
    ) -> None:
        """Add records, or replace whole those with the same ids. Of repeated ids the last wins.

        An `InputError` names the first bad row, and nothing is written.
        """
        self.write(batches.check_columns(ids, texts, metadatas, sources), vectors)

    def replace_source(
        self,
        source: str,
        ids: Iterable[str],
        vectors: ArrayLike,
        texts: Iterable[str | None] | None = None,
        metadatas: Iterable[Mapping[str, Any] | None] | None = None,
    ) -> None:
        """Make these the only chunks of `source`. A reader sees the old ones or the new ones."""
        ids = in_order("ids", ids)
        batch = batches.check_columns(ids, texts, metadatas, [source] * len(ids))
        self.write(batch, vectors, replacing=[checked_text("The source", source)])

    def put(
        self, batch: Iterable[Record], *, replacing: Iterable[str] = (), owner: str | None = None
    ) -> None:
        """`upsert` for whole records. The same transaction first deletes the `replacing` sources.

        With an `owner`, it deletes only that owner's rows of them.
        """
        batch = listed("The batch", batch)
        checked = batches.check_records(batch)
        self.write(checked, [record.vector for record in batch], replacing=replacing, owner=owner)

    def write(
        self,
        batch: Batch,
        vectors: ArrayLike,
        *,
        replacing: Iterable[str] = (),
        owner: str | None = None,
    ) -> None:
        """`put` for an adapter, which has checked its records before paying to embed them."""
        owner = None if owner is None else checked_text("The owner", owner)
        sources = names("sources", replacing)
        matrix = as_matrix(vectors, self.config.metric)
        if len(matrix) != len(batch):
            raise InputError(f"There are {len(batch)} ids but {len(matrix)} vectors.")
        if len(set(batch.ids)) < len(batch):
            last = list({key: row for row, key in enumerate(batch.ids)}.values())
            batch, matrix = batch.part(last), matrix[last]
        self._commit(batch, matrix, sources, owner)

    def _commit(
        self, batch: Batch, matrix: Array, replacing: Sequence[str], owner: str | None
    ) -> None:
        """Write a batch of distinct ids."""
        count, dimension = matrix.shape
        if count:
            self.check_model()  # which may call the model, so not while others wait to write
        model = self._contract.model_to_record(dimension, batch.texts) if count else None

        def admit(header: Header) -> None:
            self._contract.check_model(header)
            self._contract.check_dimension(header, dimension, "row 0")
            self.config.check_fits(dimension, header.slots + count)

        def write(sql: Connection, header: Header) -> Header:
            if count:
                admit(header)
                if header.dimension is None:
                    header = header._replace(dimension=dimension)
                if model and header.model is None:
                    catalog.set_model(sql, header, model)
            doomed = rows.numbers_where(sql, header, "source", replacing, owner)
            return rows.change(sql, header, doomed, batch, matrix)

        if self._indexes_now and (empty := self._upkeep.empty_before(count)):
            admit(empty)  # so that a refusal need not wait for the learning
            self._tend(
                *building.while_writing(self._replica, self.config, write, matrix, batch.texts)
            )
        else:
            self._tend(self._replica.change(write))

    def update_metadata(
        self, ids: Iterable[str], metadatas: Iterable[Mapping[str, Any]], *, merge: bool = True
    ) -> None:
        """Set these keys and keep the others, or with `merge=False` replace all of the metadata.

        An unknown id is a `NotFoundError`, and nothing is written.
        """
        changes = batches.check_columns(ids, None, metadatas, None)

        def update(sql: Connection, header: Header) -> Header:
            stored = rows.by_id(sql, header, changes.ids)
            records = partial(rows.records_of, list(stored.values()), header.dimension)
            source_keys.refuse_moves(self.entries(source_keys.NAMESPACE), records, changes, merge)
            updated: dict[str, Fields] = {}
            for change in changes:
                if change.id not in stored:
                    raise NotFoundError(f"There is no record {change.id!r} to update.")
                old = updated.get(change.id) or Fields(*stored[change.id][1:-1])
                kept = metadata.loads(old.metadata) if merge else {}
                merged = kept | metadata.loads(change.metadata)
                (updated[change.id],) = batches.checked(*zip(old._replace(metadata=merged)))  # type: ignore[arg-type]
            vectors = [stored[key][-1] for key in updated]
            return rows.change(sql, header, (), Batch.of([*updated.values()]), vectors)

        self._tend(self._replica.change(update))

    def delete(
        self,
        ids: Iterable[str] | None = None,
        *,
        filter: FilterLike = None,
        sources: Iterable[str] | None = None,
    ) -> int:
        """Delete the records that meet every condition given, and return how many there were."""
        tree = filters.parse(filter)
        if ids is None and sources is None and tree is None:
            raise InputError("delete needs ids, a filter or sources. To delete all, use clear().")
        keys = None if ids is None else names("ids", ids)
        origins = None if sources is None else names("sources", sources)

        def remove(sql: Connection, header: Header) -> tuple[Header, int]:
            chosen = []
            if keys is not None:
                chosen.append(rows.numbers_where(sql, header, "id", keys))
            if origins is not None:
                chosen.append(rows.numbers_where(sql, header, "source", origins))
            if tree is not None:
                chosen.append(self._replica.read(partial(matching_rows, tree)).tolist())
            doomed = set(chosen[0]).intersection(*chosen[1:])
            return rows.change(sql, header, doomed), len(doomed)

        if tree is not None:  # load what the filter needs before the write lock is taken
            self._read(lambda reader: reader.allowed(tree))
        header, deleted = self._mending(lambda: self._replica.change(remove))
        self._tend(header)
        return deleted

    def clear(self) -> None:
        """Delete every record and all bookkeeping. The dimension, metric and model stay."""
        recover(self)  # so that what a killed process left goes too
        self._replica.change(catalog.clear)
        self._replica.release()

    @contextmanager
    def bulk(self) -> Iterator[None]:
        """Index many writes once, at the end. Each is still durable and searchable at once."""
        self._loads.append(None)
        try:
            yield
        finally:
            self._loads.pop()
        self._tend(self._replica.latest_header())

"""A batch's puts and deletes, as one write of entries and records."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from langgraph.store.base import PutOp, get_text_at_path

from hei_store.adapters.common import check_writable
from hei_store.adapters.langgraph import filters, items
from hei_store.adapters.langgraph.items import Stored
from hei_store.collection import Collection
from hei_store.embedding.job import Job
from hei_store.model import batches, metadata
from hei_store.model.checks import Array, checked_text, listed
from hei_store.model.errors import InputError, MismatchError

_LONGEST_KEY, _LONGEST_PLACE = 4000, 4000  # which leave room for the rest of an id and a label
_BATCH = 512  # texts for each call of the model


def seconds_of(what: str, minutes: object) -> float:
    if isinstance(minutes, Real) and not isinstance(minutes, bool) and float(minutes) > 0:
        return 60 * float(minutes)
    raise InputError(f"{what} must be a number of minutes above 0, or None, not {minutes!r}.")


def checked_fields(what: str, fields: Iterable[str]) -> list[str]:
    return [checked_text(f"Each of {what}", field) for field in listed(what, fields)]


class Puts:
    """Checks everything as it is made, so that a fault shows before the model is paid.

    `fields` are those to embed where a put names none, or None if the store embeds nothing.
    """

    def __init__(
        self,
        collection: Collection,
        ops: Sequence[PutOp],
        fields: list[str] | None,
        dimension: int | None,
    ) -> None:
        check_writable(collection)
        self._collection, self._fields, self._dimension = collection, fields, dimension
        self._deleted: list[str] = []
        self._values: dict[str, tuple[float, str]] = {}  # by key, the TTL and the value as JSON
        self._rows: list[batches.Fields] = []
        for key, op in {items.key_of(op.namespace, op.key): op for op in ops}.items():
            try:
                self._add(key, op)
            except InputError as error:
                raise InputError(f"Item {op.key!r:.80} in {op.namespace!r:.80}: {error}") from None
        self._batch = batches.checked(*batches.Batch.of(self._rows).columns)
        # A text that several vectors stand for is embedded once.
        self._texts = {text: n for n, text in enumerate(dict.fromkeys(self._batch.texts))}

    def _add(self, key: str, op: PutOp) -> None:
        checked_text("The namespace with the key", key, _LONGEST_KEY)
        if op.value is None:
            self._deleted.append(key)
            return
        if len(items.place_of(op.namespace)) > _LONGEST_PLACE:
            raise InputError("The namespace is too long; the limit is about 2,000 bytes.")
        if not isinstance(op.value, Mapping):
            raise InputError(f"The value must be a dict, not {type(op.value).__name__}.")
        text = metadata.dumps(op.value)
        self._values[key] = 0.0 if op.ttl is None else seconds_of("ttl", op.ttl), text
        if self._fields is None or op.index is False:
            return
        fields = self._fields if op.index is None else checked_fields("index", op.index)
        value = metadata.loads(text)
        outline: Any = filters.outline(op.namespace, value) | {"version": items.version_of(text)}
        for n, passage in enumerate(_passages(value, fields)):
            self._rows.append(batches.Fields(f"{key} {n}", key, n, None, outline, passage, None))

    def job(self) -> Job:
        """The job that embeds the texts, and then writes everything in one transaction."""
        texts = [text or "" for text in self._texts]
        return Job(self._collection, texts, _BATCH, self._write, describe=self._describe)

    def _describe(self, row: int) -> str:
        source = self._batch.sources[self._batch.texts.index(list(self._texts)[row])]
        return f"The vector of {source!r}"

    def _write(self, vectors: Array) -> None:
        if len(vectors) and self._dimension not in (None, vectors.shape[1]):
            raise MismatchError(
                f'The model gives {vectors.shape[1]} dimensions, but index["dims"] is'
                f" {self._dimension}."
            )
        table, embedded = self._collection.entries(items.TABLE), set(self._batch.sources)
        old, now, entries = table.get(list(self._values)), time.time_ns(), []
        # A batch's items are a nanosecond apart, which keeps them in the order given.
        for updated, (key, (ttl, text)) in enumerate(self._values.items(), now):
            is_new = key not in old or old[key].stamp <= now / 1e9
            created = updated if is_new else Stored.of(old[key]).created
            entries.append(Stored(created, updated, ttl, text).entry(key, key in embedded))
        self._collection.write(
            self._batch,
            vectors[[self._texts[text] for text in self._batch.texts]],
            replacing=[*self._values, *self._deleted],
            entries=table.edit(entries, self._deleted),
        )


def _passages(value: dict[str, Any], fields: list[str]) -> list[str]:
    """The distinct texts at these paths."""
    try:
        texts = [text for field in fields for text in get_text_at_path(value, field)]
    except TypeError:  # LangGraph makes JSON of a dict, and JSON has no dates
        return _passages(json.loads(json.dumps(value, default=str)), fields)
    return list(dict.fromkeys(texts))

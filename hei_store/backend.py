"""What a `Collection` asks of the place that holds its records: one file, or a set of shards."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, Self

from hei_store.core.snapshot import Explanation, Snapshot
from hei_store.model.changes import Deletion, Update, Write
from hei_store.model.checks import Array
from hei_store.model.config import HEIConfig
from hei_store.model.entries import Entry, Wanted
from hei_store.model.filters import Field, Filter
from hei_store.model.info import CollectionInfo, Report, Terms
from hei_store.model.records import Hit, Record
from hei_store.model.request import Request


class Backend(Protocol):
    """Every argument has been checked. A method without a docstring is as `Collection` describes.

    A pickle or a copy is another handle on the same records.
    """

    name: str
    label: str  # how errors name the collection
    config: HEIConfig
    path: Path | None
    read_only: bool
    bulk_loads: list[None]  # an item for each `bulk` block in progress, which puts off `tend`

    def info(self) -> CollectionInfo: ...
    def terms(self) -> Terms: ...
    def count(self, tree: Filter | None) -> int: ...
    def sources(self, owner: str | None) -> dict[str, int]: ...
    def at_one_commit[T](self, work: Callable[[], T]) -> T: ...

    def oldest(self) -> list[Record]:
        """A few of the first records."""

    def listing(self, tree: Filter | None, part: slice) -> dict[str, int]:
        """Part of the ids that match, each with a stamp that shows if its record changes later."""

    def facets(self, field: Field, tree: Filter | None) -> list[tuple[Any, int]]:
        """Values and their counts, in any order. A value that recurs has the sum of them."""

    def get(self, stamps: Mapping[str, int], tree: Filter | None) -> dict[str, Record]:
        """The records with these ids, but for those that have changed and fail the filter."""

    def search(self, request: Request) -> list[Hit]: ...

    def search_many(self, requests: list[Request]) -> list[list[Hit]]:
        """For one or more requests that differ only in their vectors."""

    def search_ids(self, request: Request) -> list[tuple[str, float]]: ...
    def explain(self, request: Request) -> Explanation: ...
    def candidates_among(self, ids: list[str], request: Request) -> set[str]: ...
    def snapshot(self) -> Snapshot: ...

    def threads_help(self, request: Request) -> bool:
        """Whether many searches like this one would finish sooner on a thread pool."""

    def write(self, change: Write, seen: Terms | None) -> bool:
        """`seen` are the terms that the model was checked against. If outdated, return False."""

    def update(self, change: Update) -> None: ...
    def delete(self, change: Deletion) -> int: ...
    def clear(self) -> None: ...

    def tend(self, rows: int | None = None) -> None:
        """Take the steps of indexing that are due. Each of the changes above ends with this.

        After a change to only a few `rows`, the steps are left to the background.
        """

    def namespaces(self) -> list[str]: ...
    def entries(self, namespace: str, wanted: Wanted) -> list[Entry]: ...

    def change_entries(self, namespace: str, put: list[Entry], delete: list[str]) -> int:
        """Return how many were deleted."""

    def calibrate(self, queries: Array) -> None: ...
    def calibration_queries(self) -> Array | None: ...
    def compact(self) -> None: ...
    def check(self, repair: bool) -> Report: ...
    def backup(self, path: str | os.PathLike[str]) -> None: ...
    def supersede(self, name: str, version: int) -> bool: ...
    def drop(self) -> None: ...
    def close(self) -> None: ...
    def __copy__(self) -> Self: ...

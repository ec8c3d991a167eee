"""Parquet: a record a row, with the header in the schema's metadata."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hei_store.errors import InputError, needs_extra
from hei_store.transfer.loading import PAGE, pages
from hei_store.transfer.rows import MARK

with needs_extra("parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

UNIT = "row"
_COLUMNS = {
    **dict.fromkeys(("id", "text", "metadata", "source"), pa.string()),
    "position": pa.int64(),
    **dict.fromkeys(("owner", "payload"), pa.string()),
    "vector": pa.list_(pa.float32()),
}


def write(path: Path, header: dict[str, Any], rows: Iterable[dict[str, Any]]) -> None:
    schema = pa.schema(_COLUMNS, {MARK: json.dumps(header)})
    with pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True) as writer:
        for page in pages(rows):
            writer.write_table(pa.Table.from_pylist(page, schema))


def read_header(path: Path) -> Any:
    with _opened(path) as file:
        header = (file.schema_arrow.metadata or {}).get(MARK.encode())
        return None if header is None else json.loads(header)


def read_rows(path: Path) -> Iterator[tuple[int, Any]]:
    with _opened(path) as file:
        batches = (batch.to_pylist(maps_as_pydicts="strict") for batch in file.iter_batches(PAGE))
        yield from enumerate((row for batch in batches for row in batch), 1)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as data:
        try:
            # The header holds the frameworks' bookkeeping, which can pass the usual limit.
            yield pq.ParquetFile(
                data, thrift_string_size_limit=2**31 - 1, page_checksum_verification=True
            )
        except (pa.ArrowException, KeyError, OSError, ValueError) as error:
            raise InputError(f"It is damaged, or not a Parquet file: {error}") from error

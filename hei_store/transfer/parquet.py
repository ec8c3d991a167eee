"""Parquet: a record a row, with the header in the schema's metadata."""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from hei_store.model.errors import InputError, needs_extra
from hei_store.transfer.loading import PAGE
from hei_store.transfer.rows import COLUMNS, MARK

with needs_extra("parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

UNIT = "row"
# Parquet's own checksums leave out the footer, which holds the header and names the columns.
_CHECKSUM = f"{MARK}.crc32"
_TYPES = {"position": pa.int64(), "vector": pa.list_(pa.float32())}  # the others are strings
_COLUMNS = {name: _TYPES.get(name, pa.string()) for name in COLUMNS}


def write(path: Path, header: dict[str, Any], rows: Iterable[dict[str, Any]]) -> None:
    encoded = json.dumps(header).encode()
    schema, checksum = pa.schema(_COLUMNS, {MARK: encoded}), zlib.crc32(encoded)
    with pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True) as writer:
        for page in batched(rows, PAGE, strict=False):
            writer.write_table(pa.Table.from_pylist(page, schema))
            checksum = reduce(_summed, page, checksum)
        writer.add_key_value_metadata({_CHECKSUM: str(checksum)})


def read_header(path: Path) -> Any:
    with _opened(path) as file:
        header = _note(file, MARK)
        return None if header is None else json.loads(header)


def read_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """Damage to an export's footer is raised only after the last row."""
    with _opened(path) as file:
        expected, checksum = _note(file, _CHECKSUM), zlib.crc32(_note(file, MARK) or b"")
        batches = (batch.to_pylist(maps_as_pydicts="strict") for batch in file.iter_batches(PAGE))
        for number, row in enumerate((row for batch in batches for row in batch), 1):
            if expected is not None:
                checksum = _summed(checksum, row)
            yield number, row
        if expected not in (None, str(checksum).encode()):
            raise ValueError(f"it does not match its checksum, {_CHECKSUM}.")


def _note(file: Any, key: str) -> bytes | None:
    return (file.metadata.metadata or {}).get(key.encode())


def _summed(checksum: int, row: dict[str, Any]) -> int:
    fields = [row[name] for name in _COLUMNS if name != "vector"]
    vector = np.asarray(row["vector"], "<f4")
    return zlib.crc32(ascii(fields).encode() + vector.tobytes(), checksum)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as data:
        try:
            # The header holds the frameworks' bookkeeping, which can pass the usual limit.
            yield pq.ParquetFile(
                data, thrift_string_size_limit=2**31 - 1, page_checksum_verification=True
            )
        except (pa.ArrowException, KeyError, OSError, TypeError, ValueError) as error:
            raise InputError(f"It is damaged, or not a Parquet file: {error}") from error

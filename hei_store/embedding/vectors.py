"""The frameworks' vectors, which are lists, as arrays."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import starmap
from typing import Any

import numpy as np

from hei_store.model.checks import Array, as_floats

NO_VECTOR = np.empty(0, np.float32)  # of a record that is yet to be embedded


def floats_of(values: Any, what: str) -> Array:
    """`as_floats`, but a flat list is read by `struct`, which is three times as fast as NumPy."""
    if isinstance(values, list):
        with suppress(struct.error, OverflowError):  # `as_floats` names the fault
            return np.frombuffer(bytearray(struct.pack(f"{len(values)}f", *values)), np.float32)
    return as_floats(values, what)


def packed_lists(vectors: Sequence[Any], dimension: int) -> bytearray | None:
    """Many lists as float32, or None unless each is `dimension` numbers."""
    if all(type(vector) is list for vector in vectors):
        with suppress(struct.error, OverflowError):
            return bytearray().join(starmap(struct.Struct(f"{dimension}f").pack, vectors))
    return None

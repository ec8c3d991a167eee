"""The frameworks' vectors, which are lists, as arrays."""

import struct
from contextlib import suppress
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

"""Checks on arguments. Each returns the value in its standard form, or raises an `InputError`."""

import inspect
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hei_store.model.errors import InputError, MismatchError
from hei_store.model.plain import without_gaps

Array = NDArray[Any]
MAX_RECORD_CHARACTERS = 2**26  # text, metadata and payload together
MAX_NAME_CHARACTERS = 4096  # an id, a source or a collection's name
MAX_MAGNITUDE = 1e15  # of a coordinate, for dot and Euclidean scores to stay within float32
_SURELY_SOUND = MAX_MAGNITUDE**2 / 2  # a squared length under this rules out any bad coordinate
_FLOAT32 = np.dtype(np.float32)
_vdot: Any = inspect.unwrap(np.vdot)  # without the dispatch to other kinds of array, which is slow


def whole_number(name: str, value: object, least: int = 1) -> int:
    """Return `value` as an int, or raise an `InputError` that names the argument."""
    if type(value) is int and value >= least:
        return value
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least:
        return int(value)
    raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def recall_target(value: object) -> float:
    """Return `value` as a recall in (0, 1], or raise an `InputError`."""
    if type(value) is float and 0.0 < value <= 1.0:
        return value
    if isinstance(value, Real) and 0 < float(value) <= 1:
        return float(value)
    raise InputError(f"recall must be above 0 and at most 1, not {value!r}.")


def one_of(name: str, value: object, choices: tuple[Any, ...]) -> None:
    """Raise an `InputError` that lists the choices, unless `value` is among them."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def checked_text(what: str, value: object, limit: int = MAX_NAME_CHARACTERS) -> str:
    """Return `value` if it is text that SQLite can hold, or raise an `InputError`."""
    if not isinstance(value, str):
        raise InputError(f"{what} must be a string, not {type(value).__name__}.")
    if len(value) > limit:
        raise InputError(f"{what} has {len(value):,} characters; the limit is {limit:,}.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{what} is not valid Unicode: character {error.start} is a lone surrogate."
            ) from error
    return value


def listed[T](name: str, values: Iterable[T]) -> list[T]:
    """Return `values` as a list, with None for pandas' gaps.

    One string is refused, as it would pass for its letters, and a table for its columns' names.
    """
    if type(values) not in (list, tuple):
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise InputError(f"{name} must be a list, not a single {type(values).__name__}.")
        if hasattr(type(values), "columns"):
            raise InputError(
                f"{name} must be a list, not a whole table. Pass one column, or for metadata"
                ' its rows, as from frame.to_dict("records").'
            )
    return without_gaps(list(values))


def in_order[T](name: str, values: Iterable[T]) -> list[T]:
    """`listed` for values that pair up with vectors by position, which a set's would not."""
    if isinstance(values, (set, frozenset)):
        raise InputError(f"{name} must be a list in the order of the records, not a set.")
    return listed(name, values)


def names(name: str, values: Iterable[str]) -> list[str]:
    """Check a list of ids or sources."""
    return [checked_text(f"Each of {name}", value) for value in listed(name, values)]


def as_floats(values: ArrayLike, what: str) -> Array:
    """A float32 array of the one layout that kernels are compiled for; a copy only if need be."""
    if type(values) is np.ndarray and values.dtype == _FLOAT32 and values.flags.carray:
        return values
    try:
        array = np.asarray(values)
        if array.dtype == object:  # as is a pandas column with a vector in each cell
            array = np.asarray(array.tolist())
    except ValueError as error:
        raise InputError(_ragged(values, what)) from error
    if array.dtype.kind not in "fiub":
        raise InputError(f"{what} must hold only real numbers, not values of type {array.dtype}.")
    with np.errstate(over="ignore"):  # too large a value becomes infinite, and is refused as such
        return np.require(array, np.float32, ["C", "A", "W", "E"])


def _ragged(rows: Any, what: str) -> str:
    lengths = [len(row) if hasattr(row, "__len__") else 0 for row in rows]
    usual = max(dict.fromkeys(lengths), key=lengths.count)
    for row, length in enumerate(lengths):
        if length != usual:
            return f"Row {row} has {length} dimensions, but other rows have {usual}."
    return f"{what} must hold only numbers."


def as_matrix(vectors: ArrayLike, metric: str, dimension: int | None = None) -> Array:
    """Check a batch of vectors. An `InputError` names the first bad row."""
    matrix = as_floats(vectors, "Vectors")
    if matrix.shape == (0,):
        return matrix.reshape(0, dimension or 0)
    if matrix.ndim != 2:
        raise InputError(f"Vectors must form a matrix, one row each, not shape {matrix.shape}.")
    if dimension is not None and matrix.shape[1] != dimension:
        raise MismatchError(f"Row 0 has {matrix.shape[1]} dimensions; expected {dimension}.")
    for row in np.flatnonzero(~(np.einsum("ij,ij->i", matrix, matrix) < _SURELY_SOUND)):
        _check_values(f"Row {row}", matrix[row], metric)
    return matrix


def as_query(vector: ArrayLike, metric: str, dimension: int | None = None) -> Array:
    """Check one query vector."""
    query = as_floats(vector, "The query")
    if query.ndim != 1:
        raise InputError(f"The query must be one vector, not an array of shape {query.shape}.")
    if dimension is not None and len(query) != dimension:
        raise MismatchError(f"The query has {len(query)} dimensions; expected {dimension}.")
    if not _vdot(query, query) < _SURELY_SOUND:
        _check_values("The query", query, metric)
    return query


def _check_values(what: str, vector: Array, metric: str) -> None:
    if np.isnan(vector).any():
        raise InputError(f"{what} holds a NaN.")
    if np.isinf(vector).any():
        raise InputError(f"{what} holds an infinite value, or one too large for float32.")
    if metric != "cosine" and np.abs(vector).max() > MAX_MAGNITUDE:
        raise InputError(
            f"{what} holds a value beyond {MAX_MAGNITUDE:g}, the limit for dot and Euclidean"
            " scores."
        )


def rounded(matrix: Array, precision: str) -> Array:
    """Checked vectors in this precision. A row that it cannot hold is an `InputError`."""
    if precision == "float32":
        return matrix
    peaks = np.maximum(matrix.max(1, initial=0), -matrix.min(1, initial=0))
    limits = np.finfo(precision)
    for row in np.flatnonzero((peaks > limits.max) | ((peaks < limits.tiny) & (peaks > 0))):
        raise InputError(
            f"Row {row} has {peaks[row]:g} as its largest magnitude, and {precision} holds"
            f" {limits.tiny:g} to {limits.max:g}. Scale the vectors, or use float32."
        )
    return matrix.astype(precision)

"""Every error that the package raises on purpose."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class HEIError(Exception):
    """The base of all of this package's errors."""


class InputError(HEIError, ValueError):
    """An argument is malformed or past a limit. Nothing was changed."""


class MismatchError(InputError):
    """A dimension, configuration or embedding model differs from the collection's own."""


class NotFoundError(HEIError, LookupError):
    """A store, collection or record that had to exist does not."""


class StorageError(HEIError):
    """The file cannot be used: it is not a store, is read-only or closed, or the disk failed."""


class DamagedIndexError(StorageError):
    """A stored part of the index is unsound. The records can rebuild it."""


class MissingExtraError(HEIError, ImportError):
    """An optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the import of an optional dependency, so that its absence names the remedy."""
    try:
        yield
    except ModuleNotFoundError as error:
        if extra in ("chroma", "ray") and sys.version_info >= (3, 15):  # as in pyproject.toml
            raise MissingExtraError(
                f"{error.name} does not install on Python 3.15 or later. Use Python 3.14 for this,"
                f' with: pip install "hei-store[{extra}]"'
            ) from error
        raise MissingExtraError(
            f'{error.name} is not installed. Run: pip install "hei-store[{extra}]"'
            f' (in a checkout: pip install ".[{extra}]")'
        ) from error

"""A model's files, in a folder or on the Hugging Face hub. Only a missing file costs a request."""

import json
import os
from contextlib import suppress
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple, Self

from hei_store.model.errors import NotFoundError

_PATIENCE = 10  # seconds for the hub's first answer


class Unsupported(Exception):
    """Only sentence-transformers can run these files. The message is a clause that says why."""


def hub_cache() -> Path:
    """Where sentence-transformers downloads to, so that both runtimes share their files."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(os.getenv("SENTENCE_TRANSFORMERS_HOME") or HF_HUB_CACHE).expanduser()


def _home(name: str) -> Path:
    return hub_cache() / f"models--{name.replace('/', '--')}"


def full_name(name: str, organisation: str) -> str:
    """A name with no owner is the organisation's, unless it was downloaded as it stands."""
    return name if "/" in name or _home(name).is_dir() else f"{organisation}/{name}"


class Repository(NamedTuple):
    """One version of a model."""

    folder: Path
    files: frozenset[str]  # all that it has, whether or not they have been downloaded
    hub_name: str | None = None

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        paths = [*folder.glob("*"), *folder.glob("*/*")]
        return cls(folder, frozenset(path.relative_to(folder).as_posix() for path in paths))

    @classmethod
    def on_hub(cls, name: str, revision: str | None) -> Self:
        """A branch or tag stays at the commit that was first downloaded."""
        # The hub's library has functions that read its cache, but importing them would add a
        # quarter to the time of a search from the command line.
        home, commit = _home(name), revision or "main"
        with suppress(OSError):
            commit = (home / "refs" / commit).read_text()
        with suppress(OSError, ValueError, KeyError):
            listing = json.loads((home / "trees" / f"{commit}.json").read_bytes())
            return cls(home / "snapshots" / commit, frozenset(listing["files"]), name)
        return cls(*_download(name, commit, "config.json"), name)

    def path(self, file: str) -> Path:
        """Where a file is, once it has been downloaded."""
        if self.hub_name and not (self.folder / file).exists():
            _download(self.hub_name, self.folder.name, file)
        return self.folder / file

    def read(self, file: str) -> Any:
        """A JSON file's content. One that the model lacks is empty."""
        return json.loads(self.path(file).read_bytes()) if file in self.files else {}


def _download(name: str, revision: str, file: str) -> tuple[Path, frozenset[str]]:
    """Fetch a file, and with it the list of all the files. Returns their folder and that list."""
    from httpx2 import HTTPError
    from huggingface_hub import model_info, snapshot_download

    try:
        # This fails at once without a network, where a download would keep trying.
        info = model_info(name, revision=revision, timeout=_PATIENCE)
        folder = snapshot_download(
            name, revision=revision, cache_dir=hub_cache(), allow_patterns=escape(file)
        )
    except (OSError, ValueError, HTTPError) as error:
        raise NotFoundError(f"Cannot download the model {name}: {error}") from error
    return Path(folder), frozenset(sibling.rfilename for sibling in info.siblings or ())

"""Keeping a collection in step with a folder of documents."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from hei_store.collection import Collection
from hei_store.embedding.local import LocalModel
from hei_store.embedding.vectors import NO_VECTOR
from hei_store.ingest.engine import LEDGER, Source, Sync, SyncReport, UnreadableError, digest_of
from hei_store.ingest.hashes import FileHashes
from hei_store.ingest.readers import READERS, check_encoding
from hei_store.ingest.splitting import Splitter
from hei_store.model.checks import names
from hei_store.model.entries import Entry
from hei_store.model.errors import InputError, MissingExtraError, NotFoundError
from hei_store.model.records import Record
from hei_store.runtime.progress import OnProgress

_OWNER = "folder:"  # followed by the folder's absolute path
_OPTIONS = "folders"  # the namespace of entries that hold each folder's `_Remembered`
_HASHES = "hashes:"  # followed by a folder's path, the namespace of its `FileHashes`


@dataclass
class _Remembered:
    exclude: list[str] = field(default_factory=list)
    chunk_tokens: int | None = None
    encoding: str | None = None
    drives: list[str] = field(default_factory=list)  # mount points that had documents


def sync_folder(
    collection: Collection,
    folder: str | os.PathLike[str],
    model: LocalModel,
    *,
    exclude: Iterable[str] = (),
    chunk_tokens: int | None = None,
    encoding: str | None = None,
    reset: bool = False,
    dry_run: bool = False,
    on_progress: OnProgress | None = None,
) -> SyncReport:
    """Make the collection hold the folder's Markdown, text, reStructuredText, HTML and PDF files.

    Files are compared by content, but one that nothing has touched is not read again. The model is
    loaded only if one has changed. A file or subfolder that cannot be read is listed in the
    report's `failed`, and keeps its stored chunks.

    Hidden names are left out, as are names and relative paths that match a pattern in `exclude`.
    `encoding` applies to text that is not Unicode.

    The collection remembers these three options for the folder, and later patterns add to earlier
    ones, until a call with `reset`. A folder that is missing, or has lost every document as an
    unmounted drive does, is a `NotFoundError`.
    """
    root = existing_folder(folder)
    check_encoding(encoding)
    remembered = collection.entries(_OPTIONS)
    entry = remembered.get([_name(root)]).get(_name(root))
    saved = _Remembered(*json.loads(entry.value)) if entry else _Remembered()
    kept = _Remembered() if reset else saved
    patterns = [_relative(root, pattern) for pattern in names("exclude", exclude)]
    options = _Remembered(
        list(dict.fromkeys(kept.exclude + patterns)),
        kept.chunk_tokens if chunk_tokens is None else chunk_tokens,
        encoding or kept.encoding,
    )
    splitter = Splitter(model, options.chunk_tokens)
    sync = Sync(collection, _OWNER + _name(root), dry_run=dry_run)
    report, sources = sync.report, []
    report.excluding = options.exclude
    hashes = FileHashes(collection.entries(_HASHES + _name(root)))
    for file in _files(root, options.exclude, report):
        name = _name(file.path)
        try:
            content = hashes.of(name, file)
        except OSError as error:
            report.failed[name] = f"{error.strerror}."
            continue
        load = partial(_chunks, root, file.path, content, splitter, options.encoding)
        sources.append(Source(name, digest_of(content, splitter.settings, options.encoding), load))
    if not sources and not report.failed and sync.counts:
        raise NotFoundError(
            f"{os.fspath(folder)} has no documents left to index, so nothing was changed. If it is"
            " on a drive, check that it is mounted. To remove its rows, use hei forget."
        )
    if new := {source.name for source in sources} - sync.stored:
        _check_no_overlap(collection, root, new)
    options.drives = _drives(root, kept.drives, sources, report)
    if options != saved and not dry_run:  # saved first, so a rerun need not repeat them
        if options.chunk_tokens != saved.chunk_tokens:
            splitter.check()
        remembered.put([Entry(_name(root), json.dumps(astuple(options), default=int))])

    def unread(source: str) -> bool:
        """Whether a file, or a folder above it, failed. Its rows are then kept."""
        return any(str(place) in report.failed for place in (source, *Path(source).parents))

    sync.run(sources, model.embedder, unread, on_progress)
    if not dry_run and not collection.read_only:
        hashes.save()
    return report


def forget_folder(
    collection: Collection, folder: str | os.PathLike[str], *, dry_run: bool = False
) -> SyncReport:
    """Remove what `sync_folder` added from a folder, whether or not it still exists."""
    name, known = _name(Path(folder).expanduser().resolve()), synced_folders(collection)
    if name not in known:
        raise NotFoundError(f"{name} is not indexed here. These are: {', '.join(known) or 'none'}.")
    sync = Sync(collection, _OWNER + name, dry_run=dry_run)
    sync.remove(sorted(sync.stored))
    if not dry_run:
        collection.entries(_OPTIONS).delete([name])
        FileHashes(collection.entries(_HASHES + name)).save()  # with no files, which forgets all
    return sync.report


def synced_folders(collection: Collection) -> list[str]:
    prefix = LEDGER + _OWNER
    return [
        name.removeprefix(prefix) for name in collection.namespaces() if name.startswith(prefix)
    ]


def existing_folder(folder: str | os.PathLike[str]) -> Path:
    root = Path(folder).expanduser().resolve()
    if root.is_file():
        raise InputError(f"{os.fspath(folder)} is a file. Give the folder that holds it.")
    if not root.is_dir():
        raise NotFoundError(f"There is no folder {os.fspath(folder)}. Nothing was changed.")
    return root


def _name(path: str | Path) -> str:
    """A path as text that can be stored, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _drives(root: Path, known: list[str], sources: list[Source], report: SyncReport) -> list[str]:
    """The subfolders that are mounted drives, or were. One that is away is reported as failed."""
    above = _folders_above(source.name for source in sources)
    filled = {str(folder) for folder in above if root in folder.parents}
    away = [drive for drive in known if drive not in filled and not os.path.ismount(drive)]
    for drive in away:
        report.failed[drive] = "Its drive is not mounted. If it has gone for good, use --reset."
    return sorted([*away, *filter(os.path.ismount, filled)])


def _relative(root: Path, pattern: str) -> str:
    """Strip a leading ./ or `root` and a final slash, with which a pattern would never match."""
    path = root / pattern
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else pattern


def _files(root: Path, exclude: list[str], report: SyncReport) -> Iterator[os.DirEntry[str]]:
    """The files that have a reader. The others, and what cannot be listed, go in the report."""

    def wanted(name: str, parent: str) -> bool:
        """`parent` is the relative path of the name's folder, with a final slash if it has any."""
        return not name.startswith(".") and not any(
            fnmatch(name, pattern) or fnmatch(parent + name, pattern) for pattern in exclude
        )

    def reachable(path: Path) -> bool:
        return path == root or (
            path.is_relative_to(root)
            and wanted(path.name, path.relative_to(root).as_posix().removesuffix(path.name))
            and reachable(path.parent)
        )

    pending = [(str(root), "")]
    while pending:
        folder, parent = pending.pop()
        try:
            files = sorted(os.scandir(folder), key=lambda file: file.name)
        except OSError as error:
            report.failed[_name(folder)] = f"{error.strerror}."
            continue
        for file in (file for file in files if wanted(file.name, parent)):
            readable = os.path.splitext(file.name)[1].lower() in READERS  # noqa: PTH122
            try:
                if file.is_dir(follow_symlinks=False):  # links to folders can form loops
                    pending.append((file.path, f"{parent}{file.name}/"))
                elif readable and file.is_symlink() and not Path(file).exists():
                    report.failed[_name(file.path)] = "It is a link to a file that is missing."
                elif not readable or not file.is_file():
                    report.skipped.append(_name(file.path))
                elif file.is_symlink() and not reachable(Path(file).resolve()):
                    report.failed[_name(file.path)] = (
                        "It is a link to a file that is outside the folder, hidden or"
                        " excluded. Copy the file here, or exclude the link."
                    )
                else:
                    yield file
            except OSError as error:
                report.failed[_name(file.path)] = f"{error.strerror}."


def _check_no_overlap(collection: Collection, root: Path, sources: set[str]) -> None:
    """Two syncs would each keep a copy of a shared file, and searches would find both."""
    for other in sorted(_folders_above(sources) - {Path(_name(root))}):
        if shared := collection.sources(_OWNER + str(other)).keys() & sources:
            raise InputError(
                f"{min(shared)} is already indexed as part of {other}. Index that folder again,"
                " or first remove it with hei forget."
            )


def _folders_above(files: Iterable[str]) -> set[Path]:
    folders = set(map(Path, {file.rpartition(os.sep)[0] for file in files}))
    return folders.union(*(folder.parents for folder in folders))


def _chunks(
    root: Path, file: str, content: str, splitter: Splitter, encoding: str | None
) -> list[Record]:
    path = Path(file)
    try:
        data = path.read_bytes()
        extracts = READERS[path.suffix.lower()](data, encoding)
    except MissingExtraError, UnreadableError:
        raise
    except Exception as error:  # a parser can fail on a damaged file in any way at all
        raise UnreadableError(str(error) or type(error).__name__) from error
    if hashlib.sha256(data).hexdigest() != content:
        raise UnreadableError("It changed while the folder was being indexed. Index it again.")
    origin = {"source": _name(path), "path": _name(path.relative_to(root).as_posix())}
    records = []
    for extract in extracts:
        line, counted = 1, 0
        for offset, chunk in splitter.split(extract.text, extract.markdown):
            line, counted = line + extract.text.count("\n", counted, offset), offset
            place: dict[str, Any] = {"line": line} if extract.verbatim else {}
            if extract.page is not None:
                place["page"] = extract.page
            records.append(Record("", NO_VECTOR, chunk, origin | place))
    return records

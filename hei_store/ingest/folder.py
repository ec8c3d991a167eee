"""Keeping a collection in step with a folder of documents."""

import hashlib
import json
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path

from hei_store.collection import Collection
from hei_store.embedding.local import LocalModel
from hei_store.embedding.vectors import NO_VECTOR
from hei_store.ingest.engine import LEDGER, Source, Sync, SyncReport, UnreadableError, digest_of
from hei_store.ingest.hashes import FileHashes
from hei_store.ingest.readers.decoding import check_encoding
from hei_store.ingest.readers.document import MAX_BYTES, check_bytes
from hei_store.ingest.readers.kinds import read
from hei_store.ingest.splitting import Splitter
from hei_store.ingest.walking import Walk, stored_name
from hei_store.model.checks import names
from hei_store.model.entries import Entry
from hei_store.model.errors import InputError, NotFoundError
from hei_store.model.records import Record
from hei_store.runtime.progress import OnProgress

_OWNER = "folder:"  # followed by the folder's absolute path
_OPTIONS = "folders"  # the namespace of entries that hold each folder's `_Remembered`
_HASHES = "hashes:"  # followed by a folder's path, the namespace of its `FileHashes`
_OUR_KEYS = "source", "path", "line", "page", "headings", "lead"  # of a chunk's metadata


@dataclass
class _Remembered:
    exclude: list[str] = field(default_factory=list)
    chunk_tokens: int | None = None
    encoding: str | None = None
    drives: list[str] = field(default_factory=list)  # mount points that had documents
    ignore: bool = True


def sync_folder(
    collection: Collection,
    folder: str | os.PathLike[str],
    model: LocalModel,
    *,
    exclude: Iterable[str] = (),
    chunk_tokens: int | None = None,
    encoding: str | None = None,
    ignore: bool | None = None,
    reset: bool = False,
    dry_run: bool = False,
    on_progress: OnProgress | None = None,
) -> SyncReport:
    """Make the collection hold the folder's documents, tables, notebooks and source code.

    Files are compared by content, but one that nothing has touched is not read again. The model is
    loaded only if one has changed. A file or subfolder that cannot be read is listed in the
    report's `failed`, and keeps its stored chunks. One that gave no text, or only part of its
    text, is listed in `warnings`.

    Hidden names are left out, as are names and relative paths that match a pattern in `exclude`.
    So is what a .gitignore lists, or looks like installed packages or secrets, unless `ignore` is
    False. `encoding` applies to text that is not Unicode.

    The collection remembers these four options for the folder, and later patterns add to earlier
    ones, until a call with `reset`. A folder that is missing, or has lost every document as an
    unmounted drive does, is a `NotFoundError`.
    """
    root = existing_folder(folder)
    check_encoding(encoding)
    remembered = collection.entries(_OPTIONS)
    entry = remembered.get([stored_name(root)]).get(stored_name(root))
    saved = _Remembered(*json.loads(entry.value)) if entry else _Remembered()
    kept = _Remembered() if reset else saved
    patterns = [_relative(root, pattern) for pattern in names("exclude", exclude)]
    options = _Remembered(
        list(dict.fromkeys(kept.exclude + patterns)),
        kept.chunk_tokens if chunk_tokens is None else chunk_tokens,
        encoding or kept.encoding,
        ignore=kept.ignore if ignore is None else ignore,
    )
    splitter = Splitter(model, options.chunk_tokens)
    sync = Sync(collection, _OWNER + stored_name(root), dry_run=dry_run)
    report, sources = sync.report, []
    report.excluding = options.exclude
    hashes = FileHashes(collection.entries(_HASHES + stored_name(root)))
    for file in Walk(root, options.exclude, options.ignore, report).files():
        name = stored_name(file.path)
        try:
            check_bytes(file.stat().st_size)
            content = hashes.of(name, file)
        except (OSError, UnreadableError) as error:
            report.failed[name] = f"{error.strerror}." if isinstance(error, OSError) else str(error)
            continue
        load = partial(_chunks, root, file.path, content, splitter, options.encoding, report)
        sources.append(Source(name, digest_of(content, splitter.settings, options.encoding), load))
    if not sources and not report.failed and sync.counts:
        raise NotFoundError(
            f"{os.fspath(folder)} has no documents left to index, so nothing was changed. If it is"
            " on a drive, check that it is mounted. To remove its rows, use hei forget."
            + " To index what is ignored, use --no-ignore."
            * bool(report.ignored)
        )
    if new := {source.name for source in sources} - sync.stored:
        _check_no_overlap(collection, root, new)
    options.drives = _drives(root, kept.drives, sources, report)
    if options != saved and not dry_run:  # saved first, so a rerun need not repeat them
        if options.chunk_tokens != saved.chunk_tokens:
            splitter.check()
        remembered.put([Entry(stored_name(root), json.dumps(astuple(options), default=int))])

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
    name, known = stored_name(Path(folder).expanduser().resolve()), synced_folders(collection)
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


def _check_no_overlap(collection: Collection, root: Path, sources: set[str]) -> None:
    """Two syncs would each keep a copy of a shared file, and searches would find both."""
    for other in sorted(_folders_above(sources) - {Path(stored_name(root))}):
        if shared := collection.sources(_OWNER + str(other)).keys() & sources:
            raise InputError(
                f"{min(shared)} is already indexed as part of {other}. Index that folder again,"
                " or first remove it with hei forget."
            )


def _folders_above(files: Iterable[str]) -> set[Path]:
    folders = set(map(Path, {file.rpartition(os.sep)[0] for file in files}))
    return folders.union(*(folder.parents for folder in folders))


def _chunks(
    root: Path,
    file: str,
    content: str,
    splitter: Splitter,
    encoding: str | None,
    report: SyncReport,
) -> Iterator[Record]:
    path = Path(file)
    try:
        with path.open("rb") as opened:
            data = opened.read(MAX_BYTES + 1)
    except OSError as error:
        raise UnreadableError(f"{error.strerror}.") from error
    if hashlib.sha256(data).hexdigest() != content:
        raise UnreadableError("It changed while the folder was being indexed. Index it again.")
    document = read(path.suffix.lower(), data, encoding)
    if document.warnings:
        report.warnings[stored_name(path)] = " ".join(document.warnings)
    shared = {f"front_{k}" if k in _OUR_KEYS else k: v for k, v in document.metadata.items()}
    shared |= {"source": stored_name(path), "path": stored_name(path.relative_to(root).as_posix())}
    line = counted = 0
    for chunk in splitter.split(document):
        line, counted = line + document.text.count("\n", counted, chunk.offset), chunk.offset
        place = {
            "line": document.lines and document.lines[line],
            "page": bisect_right(document.pages, chunk.content),
            "headings": chunk.headings,
            "lead": len(chunk.lead),
        }
        known = {key: value for key, value in place.items() if value}
        yield Record("", NO_VECTOR, chunk.lead + chunk.body, shared | known)

"""Finding the files of a folder that are to be indexed."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import webencodings

from hei_store.ingest.engine import SyncReport
from hei_store.ingest.readers.code import GRAMMARS
from hei_store.ingest.readers.kinds import READERS
from hei_store.model.errors import needs_extra

_INSTALLED = frozenset({"__MACOSX", "bower_components", "node_modules", "site-packages"})
# Code in these folders was built or copied. Documents in them may well be wanted.
_BUILT = re.compile(r"(^|/)(_?build|_static|dist|target|third_party|vendor|[^/]+_files)/")
_UNWANTED = re.compile(
    r"""~\$.*                                      # the lock on an open Office file
    | .*[.-](min|bundle|chunk)\.[cm]?js
    | (.*[ _.-])? (secrets?|credentials?|passwords|(access|api)_?keys) (\ ?\(\d+\))?
        \.(?!(html?|markdown|mdx?|pdf|rst|te?xt|xhtml)$) [^.]+
    | (secrets?|credentials?|passwords?|(access|api)_?keys?)\.txt
    | local_settings\.py | wp-config\.php | (set)?env\.(ba)?sh""",
    re.VERBOSE | re.IGNORECASE,
)

# Each rule's folder, its pattern and whether it is only for folders. The first that matches wins.
type _Rules = list[tuple[str, Any, bool]]


def stored_name(path: str | Path) -> str:
    """A path as text that can be stored, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


class Walk:
    """One pass over a folder. What it leaves out, and what it cannot list, go in the report."""

    def __init__(self, root: Path, exclude: list[str], ignore: bool, report: SyncReport) -> None:
        self._root, self._exclude, self._ignore, self._report = root, exclude, ignore, report

    def files(self) -> list[os.DirEntry[str]]:
        """The files that have a reader. A link counts only if it leads to a file that is wanted."""
        wanted = list(self._wanted())
        paths, found, report = {file.path for file in wanted}, [], self._report
        for file in wanted:
            name, readable = stored_name(file.path), _suffix(file) in READERS
            try:
                if readable and file.is_symlink() and not Path(file).exists():
                    report.failed[name] = "It is a link to a file that is missing."
                elif not readable or not file.is_file():
                    report.skipped.append(name)
                elif file.is_symlink() and os.path.realpath(file) not in paths:
                    report.failed[name] = (
                        "It is a link to a file that is outside the folder, hidden, ignored or"
                        " excluded. Copy the file here, or exclude the link."
                    )
                else:
                    found.append(file)
            except OSError as error:
                report.failed[name] = f"{error.strerror}."
        return found

    def _wanted(self) -> Iterator[os.DirEntry[str]]:
        pending = [(str(self._root), "", self._rules_above())]
        while pending:
            folder, parent, rules = pending.pop()  # `parent` is relative, with any final slash
            try:
                files = sorted(os.scandir(folder), key=lambda file: file.name)
                rules = self._rules_in(Path(folder)) + rules
            except OSError as error:
                self._report.failed[stored_name(folder)] = f"{error.strerror}."
                continue
            for file in files:
                if file.name.startswith(".") or any(
                    fnmatch(file.name, pattern) or fnmatch(parent + file.name, pattern)
                    for pattern in self._exclude
                ):
                    continue
                is_folder = file.is_dir(follow_symlinks=False)  # links to folders can form loops
                if self._ignore and (
                    _is_junk(file, parent, is_folder) or _is_ignored(file.path, is_folder, rules)
                ):
                    self._report.ignored.append(stored_name(file.path))
                elif is_folder:
                    pending.append((file.path, f"{parent}{file.name}/", rules))
                else:
                    yield file

    def _rules_above(self) -> _Rules:
        """Those of the repository around the folder, unless they ignore the folder itself."""
        folders = [self._root, *self._root.parents]
        top = next((at for at, folder in enumerate(folders) if (folder / ".git").exists()), 0)
        rules = [rule for folder in folders[1 : top + 1] for rule in self._rules_in(folder)]
        return [] if _is_ignored(str(self._root), True, rules) else rules

    def _rules_in(self, folder: Path) -> _Rules:
        if not self._ignore or not (file := folder / ".gitignore").is_file():
            return []
        with needs_extra("index"):
            from pathspec import GitIgnoreSpec

        rules: _Rules = []
        for line in webencodings.decode(file.read_bytes(), "utf-8")[0].splitlines():
            with suppress(ValueError, re.error):  # git too passes over a malformed line
                only_folders = line.rstrip().endswith("/")
                bare = line.rstrip()[:-1] if only_folders else line
                for pattern in GitIgnoreSpec.from_lines([bare]).patterns:
                    rules.append((str(folder).rstrip(os.sep), pattern, only_folders))
        return rules[::-1]


def _suffix(file: os.DirEntry[str]) -> str:
    return os.path.splitext(file.name)[1].lower()  # noqa: PTH122


def _is_junk(file: os.DirEntry[str], parent: str, is_folder: bool) -> bool:
    if is_folder:
        return file.name in _INSTALLED or Path(file, "pyvenv.cfg").is_file()
    built = _suffix(file) in GRAMMARS and _BUILT.search(parent)
    return bool(built or _UNWANTED.fullmatch(file.name))


def _is_ignored(path: str, is_folder: bool, rules: _Rules) -> bool:
    """As git decides it: by the rules for the path itself, once the folders above it are in."""
    for folder, pattern, only_folders in rules:
        if is_folder or not only_folders:
            found = pattern.match_file(path[len(folder) + 1 :].replace(os.sep, "/"))
            if found and not found.match.lastgroup:  # the group marks a match of a folder above
                return bool(pattern.include)
    return False

"""Reading relevance labels: BEIR folders, and tables of labelled pairs. Any file may be gzipped."""

import csv
import gzip
import json
import math
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hei_store.model.checks import whole_number
from hei_store.model.errors import InputError, NotFoundError

_QRELS_COLUMNS = "query-id", "corpus-id", "score"
_PAIR_COLUMNS = ("question1", "question2", "is_duplicate"), ("sentence1", "sentence2", "score")
_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas"}
_ABOVE_HEADER = 20  # lines in which to look for the header
_ESCAPED = re.compile(r'"[^"]*(""[^"]*)+"')


@dataclass(frozen=True, repr=False)
class Labels:
    """Texts by id, and how relevant documents are to queries. A grade above 0 is relevant."""

    documents: dict[str, str]
    queries: dict[str, str]
    grades: dict[str, dict[str, int]]  # by query, then by document
    own: dict[str, str] = field(default_factory=dict)  # the document that a query is, if any

    def relevant(self, query: str) -> list[str]:
        return [document for document, grade in self.grades.get(query, {}).items() if grade > 0]

    def __repr__(self) -> str:
        return f"<Labels: {len(self.queries):,} queries, {len(self.documents):,} documents>"


def read_beir(folder: str | os.PathLike[str], split: str | None = None) -> Labels:
    """Read `corpus.jsonl`, `queries.jsonl` and `qrels/SPLIT.tsv`, keeping the graded queries.

    With no `split`, the grades are `qrels/test.tsv` or `qrels.tsv`. A title goes before its text.
    A missing file is a `NotFoundError`, and an `InputError` names a malformed line.
    """
    folder = Path(folder)
    qrels = find_file(
        folder, *([f"qrels/{split}.tsv"] if split else ["qrels/test.tsv", "qrels.tsv"])
    )
    documents, asked = (
        _texts(find_file(folder, f"{name}.jsonl")) for name in ("corpus", "queries")
    )
    grades: dict[str, dict[str, int]] = {}
    for line, cells in _table(qrels, _QRELS_COLUMNS, _separator(qrels)):
        query, document, cell = (cells[name].strip() for name in _QRELS_COLUMNS)
        grade = _number(qrels, line, cell)
        if not grade.is_integer():
            raise InputError(f"{qrels}, line {line}: a grade is a whole number, not {cell!r}.")
        if query not in asked:
            raise InputError(f"{qrels}, line {line}: queries.jsonl has no query {query!r}.")
        grades.setdefault(query, {})[document] = int(grade)
    # Published sets grade a few documents that they lack, so only a total mismatch is an error.
    if not any(document in documents for graded in grades.values() for document in graded):
        raise InputError(f"{qrels} grades no document of corpus.jsonl. Check its corpus-id column.")
    queries = {query: asked[query] for query in grades}
    own = {
        query: query
        for query, text in queries.items()
        if documents.get(query) == text and grades[query].get(query, 0) <= 0
    }
    return Labels(documents, queries, grades, own)


def read_pairs(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    threshold: float | None = None,
    split: str | None = None,
    limit: int | None = None,
    verbatim: bool = False,
) -> Labels:
    """Read a table of two texts and a label, separated by commas, semicolons or tabs.

    `columns` names those three in the header; by default they have QQP's or STS-B's names, or are
    the last three. Every distinct text is a document. Each pair labelled 1, or at least
    `threshold`, is a query: its first text should find its second, with its own row left out.
    `split` keeps the queries with that value in a "split" column, and `limit` thins them evenly.
    A text paired with itself is no query. `verbatim` takes every quotation mark in a tab-separated
    file as text; otherwise the quoting of a spreadsheet is undone.

    A missing file is a `NotFoundError`, and an `InputError` names a malformed line.
    """
    path, names = Path(path), [name.strip().lower() for name in columns or ()]
    if columns is not None and len(names) != 3:
        raise InputError(f"columns must name two texts and a label, not {columns!r}.")
    ids: dict[str, str] = {}
    pairs = []
    separator = _separator(path)
    quoted = separator != "\t" or (not verbatim and _is_quoted(path))
    for line, cells in _table(path, [*names, *["split"] * (split is not None)], separator, quoted):
        names = names or _pair_columns(path, cells)
        first, second, cell = (cells[name] for name in names)
        if not quoted and not verbatim:
            first, second = _unescaped(first), _unescaped(second)
        if separator == ";":  # which spreadsheets choose where the comma is the decimal sign
            cell = cell.replace(",", ".")
        label = _number(path, line, cell, f" If {names[2]!r} is not the label, name the columns.")
        if threshold is None and label not in (0, 1):
            raise InputError(
                f"{path}, line {line}: the label {cell!r} is neither 0 nor 1."
                " Give a threshold, the least score at which a pair matches."
            )
        texts = [text for text in (first, second) if text.strip()]
        for text in texts:
            ids.setdefault(text, str(len(ids)))
        matches = label == 1 if threshold is None else label >= threshold
        in_split = split is None or cells["split"].strip().lower() == split.lower()
        if matches and in_split and len(texts) == 2:
            pairs.append((f"line {line}", first, second))
    if limit is not None:
        pairs = pairs[:: len(pairs) // whole_number("limit", limit) or 1][:limit]
    pairs = [(query, first, second) for query, first, second in pairs if first != second]
    if not pairs:
        raise InputError(f"{path} has no matching pair. Check the labels, threshold and split.")
    return Labels(
        documents={document: text for text, document in ids.items()},
        queries={query: first for query, first, _ in pairs},
        grades={query: {ids[second]: 1} for query, _, second in pairs},
        own={query: ids[first] for query, first, _ in pairs},
    )


def find_file(folder: Path, *names: str) -> Path:
    """The first of `names` that is in `folder`, gzipped or not."""
    for path in (folder / f"{name}{suffix}" for name in names for suffix in ("", ".gz")):
        if path.is_file():
            return path
    raise NotFoundError(f"{folder} has no {' or '.join(names)}, gzipped or not.")


def _header(path: Path) -> str:
    """The first line that has three cells, or else nothing. Titles may come before it."""
    lines = islice(_lines(path), _ABOVE_HEADER)
    return next((line for line in lines if max(_widths(line).values()) >= 3), "")


def _widths(line: str) -> dict[str, int]:
    """For each separator, how many filled cells it divides the line into."""
    bare = re.sub(r'"[^"]+"', "text", line)
    return {mark: sum(bool(c.strip('"\r\n ')) for c in bare.split(mark)) for mark in _SEPARATORS}


def _separator(path: Path) -> str:
    """The one that gives the header the most cells. A file's name says little about it."""
    widths = _widths(_header(path))
    usual = "," if _is_csv(path) else "\t"
    return max([usual, *widths], key=widths.__getitem__)


def _is_csv(path: Path) -> bool:
    return ".csv" in map(str.lower, path.suffixes)


def _is_quoted(path: Path) -> bool:
    """Not so for GLUE's tables, in which a quotation mark is text even at the start of a cell."""
    return _is_csv(path) or bool(re.match(r'"[^"]*"\t', _header(path)))


def _unescaped(cell: str) -> str:
    """Undo the quoting that spreadsheets and pandas give a cell that holds a quotation mark."""
    return cell[1:-1].replace('""', '"') if _ESCAPED.fullmatch(cell) else cell


def _lines(path: Path) -> Iterator[str]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield from file
    except FileNotFoundError as error:
        raise NotFoundError(f"There is no file {path}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _table(
    path: Path, needed: Sequence[str], mark: str, quoted: bool = True
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each line's number, and its cells by the header's names in lower case."""
    separator, first = _SEPARATORS[mark], _header(path)
    above = next((n for n, line in enumerate(_lines(path)) if line == first), 0) if first else 0
    reader = csv.reader(
        chain("\n" * above, islice(_lines(path), above, None)),  # titles count as empty lines
        delimiter=mark,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
        skipinitialspace=mark != "\t",
    )
    filled = (cells for cells in reader if "".join(cells).strip())
    try:
        header = [name.strip().lower() for name in next(filled, [])]
        named = [name for name in header if name]
        if len(named) < 3 or not set(needed) <= set(named) or len(set(named)) < len(named):
            raise InputError(
                f"{path} must begin with a header of three or more different names, separated by"
                f" {separator}{', among them ' * bool(needed)}{', '.join(needed)}. Found {header}."
            )
        for cells in filled:
            if len(cells) < header.index(named[-1]) + 1 or "".join(cells[len(header) :]).strip():
                raise InputError(
                    f"{path}, line {reader.line_num}: expected {len(header)} cells separated by"
                    f" {separator}, found {len(cells)}."
                )
            yield reader.line_num, {n: c for n, c in zip(header, cells, strict=False) if n}
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error


def _pair_columns(path: Path, cells: dict[str, str]) -> list[str]:
    for known in _PAIR_COLUMNS:
        if cells.keys() >= set(known):
            return list(known)
    names = [name for name in cells if name != "split"][-3:]
    if len(names) < 3 or not any(map(str.isalpha, names[-1])):
        raise InputError(f"{path} must begin with a header that names two texts and a label.")
    return names


def _number(path: Path, line: int, cell: str, advice: str = "") -> float:
    try:
        number = float({"true": "1", "false": "0"}.get(cell.strip().lower(), cell))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(
            f"{path}, line {line}: the label {cell!r} is not a number like 1 or 4.5.{advice}"
        )
    return number


def _texts(path: Path) -> dict[str, str]:
    texts: dict[str, str] = {}
    for line, content in enumerate(_lines(path), 1):
        if not content.strip():
            continue
        try:
            entry = json.loads(content)
        except ValueError as error:
            raise InputError(f"{path}, line {line} is not one JSON object: {error}") from error
        match entry:
            case {"_id": str() | int() as key, "text": str() as text}:
                text = f"{entry.get('title') or ''} {text}".strip()
                if texts.setdefault(str(key), text) != text:
                    raise InputError(f"{path}, line {line}: another text has the id {key!r}.")
            case _:
                raise InputError(f'{path}, line {line}: expected an "_id" and a string "text".')
    return texts

"""A folder's sync reads only the files that may have changed, and misses no edit."""

import hashlib
import os
import shutil
import time
from pathlib import Path

import pytest

from hei_store import Collection
from hei_store.ingest import forget_folder, hashes, sync_folder
from tests.ingest.parts import quick


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "notes").mkdir()
    for name in "abc":
        (tmp_path / "notes" / f"{name}.txt").write_text(f"old {name}")
    return tmp_path / "notes"


@pytest.fixture
def run(path, folder, minilm, monkeypatch):
    """Syncs the folder, and gives the names of the files that were hashed and that changed."""
    model, hashed, digest = quick(minilm)[0], [], hashlib.file_digest
    monkeypatch.setattr(hashes, "SETTLED_NS", 0)
    monkeypatch.setattr(
        hashlib, "file_digest", lambda f, kind: hashed.append(Path(f.name).stem) or digest(f, kind)
    )

    def run(read_only=False, **options):
        hashed.clear()
        time.sleep(0.02)  # a tick of the file system's clock
        with Collection(path, read_only=read_only) as docs:
            report = sync_folder(docs, folder, model, **options)
        return "".join(hashed), "".join(Path(name).stem for name in report.added + report.updated)

    return run


def test_only_a_changed_file_is_read(run, folder):
    assert [run(), run()] == [("abc", "abc"), ("", "")]
    (folder / "b.txt").write_text("longer than before")
    assert [run(dry_run=True), run(), run()] == [("b", "b"), ("b", "b"), ("", "")]


@pytest.mark.parametrize("in_place", [True, False])
def test_an_edit_that_keeps_the_size_and_modification_time_is_read(run, folder, in_place):
    run()
    file = folder / "a.txt"
    before, edited = file.stat(), file if in_place else folder / ".draft"
    edited.write_text("new a")
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    edited.replace(file)
    assert run() == ("a", "a")


def test_a_link_is_read_when_its_target_changes(run, folder):
    (folder / "l.txt").symlink_to("a.txt")
    run()
    (folder / "a.txt").write_text("new a")
    assert run() == ("al", "al")


def test_a_touched_or_copied_file_is_read_once_and_is_unchanged(run, folder):
    run()
    (folder / "a.txt").touch()
    Path(shutil.copy2(folder / "b.txt", folder / ".copy")).replace(folder / "b.txt")
    assert [run(read_only=True), run(), run()] == [("ab", ""), ("ab", ""), ("", "")]


@pytest.mark.parametrize(("name", "value"), [("SETTLED_NS", 10**12), ("_COARSE_NS", 1)])
def test_times_that_are_recent_or_coarse_are_not_trusted(run, monkeypatch, name, value):
    monkeypatch.setattr(hashes, name, value)
    assert [run(), run()] == [("abc", "abc"), ("abc", "")]


def test_new_options_split_unread_files_again(run):
    run()
    assert run(chunk_tokens=32) == ("", "abc")


def test_the_names_of_files_go_when_they_do(run, folder, path):
    run()
    (folder / "a.txt").unlink()
    run()
    with Collection(path) as docs:
        keys = {Path(e.key).name for name in docs.namespaces() for e in docs.entries(name).find()}
        assert keys == {"b.txt", "c.txt"}
        forget_folder(docs, folder)
        assert docs.namespaces() == []

"""The files beside a large store that its processes map. Nothing done to them costs a hit."""

import os
import shutil
import stat
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from hei_store import Collection, HEIConfig
from hei_store.storage import blobs
from tests.store.stress import SMALL, fill, ids_of, in_children, vectors_for
from tests.store.test_failures import leave_room

pytestmark = pytest.mark.usefixtures("large")
QUERIES = vectors_for(6, seed=77)


def folder_of(path):
    return Path(f"{path}-cache")


def copies(path):
    return sorted(file for file in folder_of(path).iterdir() if file.suffix != ".seal")


def answers(docs):
    found = [docs.search(query, text=f"word{n}") for n, query in enumerate(QUERIES)]
    found += [docs.search(query, filter={"n": {"$gt": 99}}) for query in QUERIES]
    return [[(hit.id, hit.score) for hit in hits] for hits in found]


def build(path, config=SMALL, first=0):
    with Collection(path, config=config) as docs:
        for start, count in ((0, 400), (400, 30), (430, 5)):
            fill(docs, count, first + start)
        answers(docs)


def unmapped_answers(path):
    with patch("hei_store.index.segment.MAP_FROM", 2**62), Collection(path) as docs:
        return answers(docs)


@pytest.mark.parametrize("config", [SMALL, HEIConfig.paper(k=5, r=2)], ids=["default", "paper"])
def test_a_later_handle_maps_the_first_segment_and_gives_the_same_hits(path, config):
    build(path, config)
    assert {file.suffix for file in copies(path)} == {".codes", ".postings", ".words"}
    with Collection(path) as docs, patch.object(blobs, "load", wraps=blobs.load) as load:
        assert answers(docs) == (found := answers(docs))
        assert {call.args[1].start for call in load.call_args_list} == {400}
    assert found == unmapped_answers(path)


def rewritten(file, change):
    status, mode = file.stat(), file.stat().st_mode
    file.chmod(0o600)
    with file.open("r+b") as opened:
        change(opened)
    file.chmod(mode)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def scramble(file):
    noise = np.random.default_rng(0).bytes(min(file.stat().st_size, 2**16))
    rewritten(file, lambda opened: opened.write(noise))


def cut_short(file):
    rewritten(file, lambda opened: opened.truncate(10))


@pytest.mark.parametrize("is_open", [False, True], ids=["closed", "mapped"])
@pytest.mark.parametrize("pattern", ["*.codes", "*.postings", "*.words", "*.seal"])
@pytest.mark.parametrize("harm", [Path.unlink, scramble, cut_short])
def test_harm_to_a_file_changes_no_hit(path, harm, pattern, is_open):
    build(path)
    expected = unmapped_answers(path)

    def search():  # in a child, which a crash would end
        with Collection(path) as docs:
            assert not is_open or answers(docs) == expected
            for file in [*folder_of(path).glob(pattern)]:
                harm(file)
            assert answers(docs) == expected

    in_children(search)


def test_another_stores_files_and_stale_ones_are_not_used(path, tmp_path):
    build(other := tmp_path / "other.hei", first=1000)
    build(path)
    expected = unmapped_answers(path)
    for theirs, ours in zip(copies(other), copies(path), strict=True):
        for suffix in ("", ".seal"):
            Path(f"{ours}{suffix}").unlink()
            shutil.copy2(f"{theirs}{suffix}", f"{ours}{suffix}")
    with Collection(path) as docs:
        assert answers(docs) == expected
    shutil.copyfile(other, path)  # as when a backup is restored
    with Collection(path) as docs:
        assert answers(docs) == unmapped_answers(other)


def test_an_open_handle_follows_merges_and_only_the_latest_files_stay(path):
    build(path)
    with Collection(path) as reader, Collection(path) as writer:
        names = set()
        for start in range(435, 900, 31):
            vectors = fill(writer, 31, start)
            writer.delete([str(start - 400)])
            assert ids_of(reader.search(vectors[0], 1)) == [str(start)]
            assert answers(reader) == unmapped_answers(path)
            (name,) = {file.stem for file in copies(path)}
            names.add(name)
        assert len(names) > 2
        assert reader.check().problems == ()


@pytest.mark.parametrize("end", [Collection.compact, Collection.clear, Collection.drop])
def test_the_files_go_with_the_index_that_they_copy(path, end):
    build(path)
    old = copies(path)
    with Collection(path) as docs:
        end(docs)
    assert not any(file.exists() for file in old)
    assert folder_of(path).exists() == (end is Collection.compact)


def test_the_files_are_no_more_readable_than_the_store(path):
    build(path)
    for mode in (0o600, 0o640):
        path.chmod(mode)
        with Collection(path) as docs:
            answers(docs)
        modes = {stat.S_IMODE(file.stat().st_mode) for file in folder_of(path).iterdir()}
        assert modes == {mode & 0o444}


def test_searches_go_on_if_there_is_no_room_for_the_files(path, caplog):
    build(path)
    expected = unmapped_answers(path)
    shutil.rmtree(folder_of(path))

    def search():
        with Collection(path) as docs:
            leave_room(40_000)
            assert answers(docs) == expected
            assert "not cached" in caplog.text

    in_children(search)
    assert not folder_of(path).exists()

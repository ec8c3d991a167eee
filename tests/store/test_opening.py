import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from hei_store import Collection, InputError, NotFoundError, StorageError, list_collections
from hei_store.model.entries import Entry
from tests.store.stress import FORK, fill, ids_of, in_children


def run(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_stores_without_a_path_share_nothing_and_leave_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Collection() as first, Collection() as second:
        fill(first, 300)
        first.compact()
        assert (first.count(), second.count()) == (300, 0)
        assert list(tmp_path.iterdir()) == []


def test_collections_in_one_file_are_listed_cleared_and_dropped_apart(path):
    with Collection(path, "a") as a, Collection(path, "b", metric="dot") as b:
        query = fill(a, 300)[0]
        b.upsert(["0"], [[1, 2]])
        a.entries("notes").put([Entry("key")])
        listed = [(i.name, i.count, i.dimension, i.config.metric) for i in list_collections(path)]
        assert listed == [("a", 300, 32, "cosine"), ("b", 1, 2, "dot")]
        watcher = Collection(path, "a")
        assert watcher.search(query)
        a.clear()
        assert watcher.search(query) == a.entries("notes").find() == []
        a.drop()
        Collection(path, "a").close()
        with watcher, pytest.raises(NotFoundError, match="dropped"):
            watcher.upsert(["x"], [query])
        assert [hit.score for hit in b.search([1, 1])] == [3]


def test_a_collection_supersedes_another_only_if_that_is_unchanged(docs, path):
    fill(docs, 2)
    docs.entries("notes").put([Entry("key")])
    version = docs.info().version
    with Collection(path, "new") as new:
        new.upsert(["x"], [[1]])
        docs.delete(["0"])
        assert not new.supersede("default", version)
        assert new.supersede("default", docs.info().version)
        assert new.entries("notes").find() == [Entry("key")]
    assert [(info.name, info.dimension) for info in list_collections(path)] == [("default", 1)]


@pytest.mark.parametrize("how", [{"read_only": True}, {"create": False}])
def test_a_mistyped_path_or_name_opened_to_read_creates_nothing(path, how):
    with pytest.raises(NotFoundError, match="no store at"):
        Collection(path.parent / "typo" / "docs.hei", **how)
    Collection(path, "papers").close()
    before = path.read_bytes()
    with pytest.raises(NotFoundError, match=r"no collection 'paper'\. It has: 'papers'"):
        Collection(path, "paper", **how)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize("content", [b"\n", b"notes", b"not a store " * 1000, None])
def test_another_kind_of_file_is_refused_by_name_and_left_untouched(path, content):
    if content:
        path.write_bytes(content)
    else:
        with closing(sqlite3.connect(path)) as sql:
            sql.execute("CREATE TABLE records (id)")
    before = path.read_bytes()
    with pytest.raises(StorageError, match=r"docs\.hei is .*not a hei_store file"):
        Collection(path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(StorageError, match="is a folder"):
        Collection(tmp_path)


def test_after_closing_the_one_file_is_the_store_and_no_handle_remains(path, monkeypatch):
    monkeypatch.setattr("hei_store.file.backend._LONG_SEARCH", 0)  # opens more connections
    docs = Collection(path)
    vectors = fill(docs, 300)
    docs.search_many(vectors)
    docs.close()
    docs.close()
    assert list(path.parent.iterdir()) == [path]
    assert not [fd for fd in Path("/dev/fd").iterdir() if str(path) in str(fd.resolve())]
    with pytest.raises(StorageError, match="closed"):
        docs.search(vectors[0])
    with Collection(path.rename(path.with_name("moved.hei"))) as moved:
        assert moved.search(vectors[7], 1)[0].id == "7"


def test_a_file_deleted_while_open_takes_no_more_writes_and_spares_its_successor(docs, path):
    fill(docs, 1)
    for file in path.parent.iterdir():
        file.unlink()
    with Collection(path) as successor:
        fill(successor, 2)
        for call in (docs.count, lambda: fill(docs, 1)):
            with pytest.raises(StorageError, match="deleted, moved or replaced"):
                call()
        docs.close()
        with Collection(path) as witness:
            assert witness.count() == 2


def test_a_read_only_handle_refuses_every_write_and_sees_those_of_others(docs, path):
    vectors = fill(docs, 40)
    with Collection(path, read_only=True) as reader:
        for write in (
            lambda: fill(reader, 1),
            lambda: reader.delete(["0"]),
            lambda: reader.update_metadata(["0"], [{}]),
            lambda: reader.calibrate(vectors),
            lambda: reader.entries("notes").put([]),
            reader.clear,
            reader.compact,
            reader.drop,
        ):
            with pytest.raises(StorageError, match="read-only"):
                write()
        docs.delete(["0"])
        assert len(reader.search(vectors[0], 99)) == 39


def test_a_store_that_may_not_be_written_opens_for_search_and_follows_its_owner(indexed, path):
    turn = FORK.Barrier(2, timeout=60)
    with tempfile.TemporaryDirectory() as folder, Collection(path) as original:
        copy = Path(folder, "docs.hei")
        original.backup(copy)
        expected = original.search(indexed[3], text="word3")

        def reader():
            if os.getuid() == 0:
                os.setuid(65534)  # permissions do not bind root
            with Collection(copy) as docs:
                assert docs.search(indexed[3], text="word3") == expected
                with pytest.raises(StorageError, match="read-only"):
                    docs.delete(["3"])
                assert list(Path(folder).iterdir()) == [copy]
                turn.wait()
                turn.wait()
                assert "3" not in ids_of(docs.search(indexed[3]))

        def owner():
            turn.wait()
            Path(folder).chmod(0o755)
            with Collection(copy) as docs:
                docs.delete(["3"])
            Path(folder).chmod(0o555)
            turn.wait()

        Path(folder).chmod(0o555)
        in_children(reader, owner)


def test_a_backup_never_overwrites_and_can_save_a_store_in_memory(path):
    with Collection() as docs:
        query = fill(docs, 300)[0]
        docs.backup(path)
        with pytest.raises(InputError, match="already exists"):
            docs.backup(path)
        with Collection(path) as saved:
            assert saved.search(query) == docs.search(query)


def test_importing_loads_no_framework_torch_or_pandas():
    program = "import sys; from hei_store import Collection; print(*sys.modules)"
    heavy = {"langchain_core", "llama_index", "torch", "pandas", "sentence_transformers", "ray"}
    assert not heavy & set(run(program).stdout.split())


USE = """
import sys
from numba.core import event
from hei_store import Collection
from tests.store.stress import fill, lowered_thresholds

with lowered_thresholds(), event.install_recorder("numba:compile") as compiling:
    docs = Collection(sys.argv[1])
    for start in (0, 300, 330):
        query = fill(docs, 30 if start else 300, start)[0]
    docs.search(query, filter={"n": {"$gt": 3}}, text="word5")
print(len(compiling.buffer))
"""


def test_a_second_process_compiles_nothing_and_one_that_never_closes_leaves_one_file(tmp_path):
    run(USE, tmp_path / "first.hei")
    second = run(USE, tmp_path / "second.hei")
    assert (second.stdout, second.stderr) == ("0\n", "")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["first.hei", "second.hei"]


def test_reopening_gives_the_same_hits_and_writes_nothing(indexed, path):
    before, answers = path.read_bytes(), []
    for _ in range(2):
        with Collection(path) as docs:
            answers.append(docs.search_many(np.array(indexed[::40])))
    assert answers[0] == answers[1]
    assert path.read_bytes() == before

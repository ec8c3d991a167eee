"""A format 1 file when its migration is killed, cannot run, or is run by another process."""

import os
import shutil
import signal
import sqlite3
import threading
from contextlib import closing
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from hei_store import Collection, StorageError
from hei_store.storage import pool, schema
from tests.formats.make import DELETED, ROWS, record
from tests.store.stress import FORK, ids_of, in_children, vectors_for
from tests.synthetic import exact_top

FORMAT_1 = Path(__file__).with_name("format-1.hei")
VECTORS = vectors_for(ROWS)
LIVE = [n for n in range(ROWS) if str(n) != DELETED]


def check_searches(docs, live=LIVE):
    """Dense, filtered and keyword, over both segments and the tail."""
    assert list(docs.records()) == [record(n) for n in live]
    for n in (7, 410, 433):
        nearest = [str(live[row]) for row in exact_top(VECTORS[live], VECTORS[n])]
        assert ids_of(docs.search(VECTORS[n], recall=1.0)) == nearest
        assert docs.search(VECTORS[n], 1)[0].id == docs.search(text=f"part{n}")[0].id == str(n)
        assert ids_of(docs.search(VECTORS[0], filter=record(n).metadata)) == [str(n)]
    assert docs.count({"n": {"$lt": 420}}) == sum(n < 420 for n in live)
    assert docs.count({"$source": "0.txt"}) == sum(n < 10 for n in live)


@pytest.fixture(scope="module", autouse=True)
def kernels_are_loaded(tmp_path_factory):
    """So that no child has to load them."""
    with Collection(shutil.copyfile(FORMAT_1, tmp_path_factory.mktemp("warm") / "a.hei")) as docs:
        check_searches(docs)


def format_of(path):
    with closing(sqlite3.connect(path)) as sql:
        return sql.execute("PRAGMA user_version").fetchone()[0]


def migrate_until_killed(path, step, delay):
    """Die as the `step`th new kind of statement begins, or `delay` seconds into a commit."""
    connect, seen, steps = pool.Pool._connect, set(), count()

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def trace(statement):
        kind = "".join(filter(str.isalpha, statement[:40]))
        is_new = kind not in seen and not statement.startswith(("SELECT", "--"))
        seen.add(kind)
        if (is_new or statement == "COMMIT") and next(steps) == step:
            die()
        if statement == "COMMIT" and delay is not None:
            threading.Timer(delay, die).start()

    def traced(self, mode):
        sql = connect(self, mode)
        sql.set_trace_callback(trace)
        return sql

    pool.Pool._connect = traced
    pool.READ_CACHE_KIB = 64  # so that uncommitted pages reach the log, as a large file's do
    with Collection(path) as docs:
        docs.count({"n": 1})  # which builds the filter columns


def outcome_of_a_kill(path, step=None, delay=None):
    """Whether the child was killed, and the format that it left."""
    shutil.copyfile(FORMAT_1, path)
    child = FORK.Process(target=migrate_until_killed, args=(path, step, delay))
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    with Collection(path, read_only=True) as docs:
        check_searches(docs)
        left = format_of(path)
    with Collection(path) as docs:
        check_searches(docs)
        assert docs.check().problems == ()
    assert (format_of(path), list(path.parent.iterdir())) == (schema.today(), [path])
    return bool(child.exitcode), left


def test_a_kill_at_any_statement_leaves_one_format_whole(path):
    formats = []
    while (outcome := outcome_of_a_kill(path, step=len(formats)))[0]:
        formats.append(outcome[1])
    assert formats == sorted(formats)
    assert formats.count(1) > 15 and formats.count(schema.today()) > 5


def test_a_kill_during_or_after_the_commit_leaves_one_format_whole(path):
    outcomes = [outcome_of_a_kill(path, delay=2**n / 10_000) for n in range(10)]
    assert any(was_killed for was_killed, _ in outcomes)


@pytest.fixture
def read_only_disk():
    with TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        path = shutil.copyfile(FORMAT_1, Path(folder, "docs.hei"))
        path.chmod(0o644)
        path.parent.chmod(0o555)
        yield path


def give_up_root():
    """Permissions do not bind root."""
    if os.getuid() == 0:
        os.setuid(65534)


@pytest.mark.parametrize("read_only", [False, True])
def test_it_is_searched_on_a_read_only_disk(read_only_disk, read_only):
    def reader():
        give_up_root()
        with Collection(read_only_disk, read_only=read_only) as docs:
            check_searches(docs)
            assert docs.check().problems == ()
            with pytest.raises(StorageError, match="read-only"):
                docs.delete(["3"])

    in_children(reader)
    assert list(read_only_disk.parent.iterdir()) == [read_only_disk]
    assert read_only_disk.read_bytes() == FORMAT_1.read_bytes()


def migrate_and_write(path):
    with Collection(path) as docs:
        docs.delete(["3"])
        docs.update_metadata(["8"], [{"n": -1}])
        assert docs.count({"n": -1}) == 1
        docs.update_metadata(["8"], [{"n": 8}])
        docs.update_metadata(["9"], [{"late": True}])


def check_the_writes(docs):
    assert ids_of(docs.search(VECTORS[0], filter={"late": True})) == ["9"]
    assert (docs.count({"n": {"$lt": 9}}), docs.count({"$source": "0.txt"})) == (7, 8)
    assert "3" not in ids_of(docs.search(VECTORS[3]) + docs.search(text="part3"))
    assert docs.check().problems == ()


def test_a_read_only_handle_follows_another_processs_migration(path):
    shutil.copyfile(FORMAT_1, path)
    begun, done = FORK.Event(), FORK.Event()

    def reader():
        def across_the_migration():
            begun.set()
            assert done.wait(60)
            check_searches(unused)

        with Collection(path, read_only=True) as docs, Collection(path, read_only=True) as unused:
            check_searches(docs)
            unused.at_one_commit(lambda: (unused.count(), across_the_migration()))
            check_the_writes(docs)
            check_the_writes(unused)

    def writer():
        assert begun.wait(60)
        migrate_and_write(path)
        done.set()

    in_children(reader, writer)


def test_a_reader_that_may_not_write_follows_the_owners_migration(read_only_disk):
    turn = FORK.Barrier(2, timeout=60)

    def reader():
        give_up_root()
        with Collection(read_only_disk) as docs:
            check_searches(docs)
            turn.wait()
            turn.wait()
            check_the_writes(docs)

    def owner():
        turn.wait()
        read_only_disk.parent.chmod(0o755)
        migrate_and_write(read_only_disk)
        read_only_disk.parent.chmod(0o555)
        turn.wait()

    in_children(reader, owner)

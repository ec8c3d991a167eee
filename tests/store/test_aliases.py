"""A file with a second name would have a second log."""

import shutil
import subprocess
import sys

import pytest

from hei_store import Collection, StorageError
from tests.store.stress import fill, ids_of, in_children

USE = """
import sys
from hei_store import Collection, StorageError
try:
    docs = Collection(sys.argv[1])
    print(len(list(docs.records())))
    docs.delete(["0"])
except StorageError as error:
    print(error)
"""


@pytest.fixture
def closed(path):
    with Collection(path) as docs:
        fill(docs, 3)
    return path


def use_mounted(source, target, store, options="bind"):
    """What `USE` prints where `source` is mounted, which no other process sees."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a private mount namespace")
    script = f'mount -o {options} "$1" "$2" && shift 2 && exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", script, "sh", source, target, sys.executable]
    return subprocess.check_output([*command, "-c", USE, store], text=True)


@pytest.fixture
def inside(tmp_path):
    target = tmp_path / "a container\\é" / "inside.hei"
    target.parent.mkdir()
    target.touch()
    return target


@pytest.mark.parametrize("options", ["bind", "bind,ro"])
def test_a_file_mounted_alone_is_read_but_not_written(closed, inside, options):
    count, refusal = use_mounted(closed, inside, inside, options).splitlines()
    assert count == "3"
    assert refusal.startswith(str(inside))
    assert "Mount the folder" in refusal
    assert list(inside.parent.iterdir()) == [inside]


def test_an_empty_file_mounted_alone_is_refused(path, inside):
    path.touch()
    assert "Mount the folder" in use_mounted(path, inside, inside)


def test_a_file_mounted_alone_is_not_read_while_the_host_has_a_log(docs, path, inside):
    fill(docs, 3)
    assert "is in use under another name" in use_mounted(path, inside, inside, "bind,ro")


def test_a_mounted_folder_is_written(closed, inside):
    assert use_mounted(closed.parent, inside.parent, inside.with_name(closed.name)) == "3\n"
    with Collection(closed) as docs:
        assert docs.count() == 2


def test_a_hard_linked_file_is_read_but_written_under_neither_name(closed):
    link = closed.with_name("link.hei")
    link.hardlink_to(closed)
    for name in (closed, link):
        with Collection(name) as docs, pytest.raises(StorageError, match="another hard link"):
            assert docs.count() == 3
            docs.delete(["0"])
    link.unlink()
    with Collection(closed) as docs:
        assert docs.delete(["0"]) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_a_link_to_an_open_store_is_refused_and_leaves_its_locks_alone(docs, path):
    fill(docs, 1)
    link = path.with_name("link.hei")
    link.hardlink_to(path)
    with pytest.raises(StorageError, match=r"link\.hei is in use under another name"):
        Collection(link)
    link.unlink()
    subprocess.run([sys.executable, "-c", USE, path], check=True)
    assert path.with_name("docs.hei-wal").exists()
    assert docs.count() == 0


def test_a_symbolic_link_shares_the_log(docs, path, tmp_path):
    link = tmp_path / "elsewhere" / "link.hei"
    link.parent.mkdir()
    link.symlink_to(path)
    in_children(lambda: fill(Collection(link), 2))
    assert ids_of(docs.records()) == ["0", "1"]
    assert list(link.parent.iterdir()) == [link]


def test_a_read_without_locks_is_refused_if_the_file_changes_under_it(closed):
    link = closed.with_name("link.hei")
    link.hardlink_to(closed)
    with Collection(closed) as reader:
        link.unlink()

        def write():
            with Collection(closed) as writer:
                fill(writer, 200)

        with pytest.raises(StorageError, match="changed during a read"):
            reader.at_one_commit(write)
        assert reader.count() == 200

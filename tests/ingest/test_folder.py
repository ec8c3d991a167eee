import os
import shutil
import sys
from pathlib import Path

import pytest

from hei_store import Collection, InputError, NotFoundError
from hei_store.ingest import forget_folder, sync_folder, synced_folders
from hei_store.ingest.readers.document import MAX_BYTES
from hei_store.local_model import LocalModel
from tests.ingest.documents import pdf
from tests.ingest.parts import prose, quick, write_pdf

TEXT = "# Café\n\nThe tide is high — “très” haut.\nSecond line."


@pytest.fixture
def docs(path):
    with Collection(path) as collection:
        yield collection


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "notes" / "deep").mkdir(parents=True)
    return tmp_path / "notes"


@pytest.fixture
def model(minilm):
    return quick(minilm)[0]


def held(docs):
    found = {}
    for record in docs.records():
        found.setdefault(record.metadata["path"], []).append(record.text)
    return found


def test_edits_renames_and_deletions_leave_no_duplicates_or_leftovers(docs, folder, model):
    for seed, name in enumerate(("same.md", "edited.txt", "renamed.rst", "deep/gone.md")):
        (folder / name).write_text(prose(200, seed, "\n\n"))
    sync_folder(docs, folder, model)
    (folder / "edited.txt").write_text("X" + prose(200, 1, "\n\n"))
    (folder / "renamed.rst").rename(folder / "deep/moved.rst")
    (folder / "deep/gone.md").unlink()
    report = sync_folder(docs, folder, model)
    assert str(report).startswith("Sources: 1 added, 1 updated, 1 unchanged, 2 removed, 0 failed")
    assert 1 <= report.embedded <= 3 < report.reused
    with Collection() as fresh:
        sync_folder(fresh, folder, model)
        assert held(docs) == held(fresh)


def test_an_unchanged_folder_loads_no_model_and_writes_nothing(docs, folder, model):
    (folder / "a.md").write_text(TEXT)
    (folder / "empty.md").touch()
    sync_folder(docs, folder, model)
    version, unloaded = docs.info().version, LocalModel()
    assert len(sync_folder(docs, folder, unloaded).unchanged) == 2
    assert unloaded._transformer is None and docs.info().version == version


def test_an_edit_that_keeps_the_size_and_time_is_noticed(docs, folder, model):
    file = folder / "a.txt"
    file.write_text("before")
    sync_folder(docs, folder, model)
    status = file.stat()
    file.write_text("after!")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    sync_folder(docs, folder, model)
    assert held(docs) == {"a.txt": ["after!"]}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("bom.md", TEXT.encode("utf-8-sig")),
        ("NOTEPAD.TXT", TEXT.replace("\n", "\r\n").encode("utf-16")),
        ("big endian.txt", ("\ufeff" + TEXT).encode("utf-16-be")),
        ("-[odd] 'name' é%.Md", TEXT.replace("\n", "\r\n").encode()),
        ("mac.rst", TEXT.replace("\n", "\r").encode()),
    ],
)
def test_files_as_other_systems_save_them_index_like_clean_ones(docs, folder, model, name, data):
    (folder / name).write_bytes(data)
    sync_folder(docs, folder, model)
    assert held(docs) == {name: [TEXT]}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode names")
def test_a_name_that_is_not_unicode_is_indexed(docs, folder, model):
    (folder / os.fsdecode(b"caf\xe9.txt")).write_text("text")
    sync_folder(docs, folder, model)
    assert held(docs) == {"caf\\xe9.txt": ["text"]}


def test_a_legacy_encoding_is_never_guessed_and_never_applied_to_unicode(docs, folder, model):
    (folder / "old.txt").write_bytes(TEXT.encode("cp1252"))
    (folder / "new.txt").write_bytes(TEXT.encode())
    (reason,) = sync_folder(docs, folder, model).failed.values()
    assert "Line 1 is not valid UTF-8" in reason and "--encoding" in reason
    sync_folder(docs, folder, model, encoding="windows-1252")
    assert held(docs) == {"old.txt": [TEXT], "new.txt": [TEXT]}
    with pytest.raises(InputError, match="Unknown encoding"):
        sync_folder(docs, folder, model, encoding="klingon")


def test_html_gives_its_visible_text_in_its_declared_encoding(docs, folder, model):
    page = (
        '<meta charset="windows-1252"><title>Tides</title><style>p{}</style><nav>Home</nav>'
        '<h1>Café</h1><p>Fish &amp; <a href="x">my_chips</a><script>alert(1)</script><p>Two'
    )
    (folder / "page.HTML").write_bytes(page.encode("cp1252"))
    sync_folder(docs, folder, model)
    assert held(docs) == {"page.HTML": ["# Café\n\nFish & my_chips\n\nTwo"]}
    assert next(docs.records()).metadata["title"] == "Tides"


def test_chunks_know_their_page_or_line(docs, folder, model):
    write_pdf(folder / "a.pdf", "Café on page one", "", "Glaciers on page three")
    lines = [f"Line {number} is about the tide." for number in range(1, 200)]
    (folder / "b.txt").write_text("\n".join(lines))
    sync_folder(docs, folder, model)
    pages = {r.metadata["page"]: r.text for r in docs.records({"path": "a.pdf"})}
    assert pages == {1: "Café on page one", 3: "Glaciers on page three"}
    chunks = list(docs.records({"path": "b.txt"}))
    assert len(chunks) > 3 and all(c.text.startswith(lines[c.metadata["line"] - 1]) for c in chunks)


def test_unreadable_files_are_named_and_keep_their_rows_while_the_rest_go_on(docs, folder, model):
    write_pdf(folder / "damaged.pdf", "once fine")
    for name in ("binary.txt", "link.md"):
        (folder / name).write_text("once fine")
    sync_folder(docs, folder, model)
    (folder / "damaged.pdf").write_bytes(b"%PDF-1.4 cut short")
    (folder / "binary.txt").write_bytes("text".encode("utf-16-le"))
    (folder / "link.md").unlink()
    (folder / "link.md").symlink_to(folder / "nowhere")
    write_pdf(folder / "scan.pdf", "")
    (folder / "new.md").write_text("new")
    report = sync_folder(docs, folder, model)
    kept = {"damaged.pdf", "binary.txt", "link.md"}
    assert {Path(name).name for name in report.failed} == kept | {"scan.pdf"}
    assert held(docs) == {name: ["once fine"] for name in kept} | {"new.md": ["new"]}


def test_a_folder_that_is_missing_or_cannot_be_listed_keeps_its_rows(
    docs, folder, model, monkeypatch
):
    (folder / "deep/a.md").write_text("kept")
    sync_folder(docs, folder, model)
    listing = os.scandir

    def deny(path):  # permissions do not stop root, who runs the tests in a container
        if path == str(folder / "deep"):
            raise PermissionError(13, "Permission denied")
        return listing(path)

    monkeypatch.setattr(os, "scandir", deny)
    assert sync_folder(docs, folder, model).failed == {str(folder / "deep"): "Permission denied."}
    shutil.rmtree(folder)
    with pytest.raises(NotFoundError):
        sync_folder(docs, folder, model)
    assert held(docs) == {"deep/a.md": ["kept"]}
    forget_folder(docs, folder)
    assert docs.count() == 0 and synced_folders(docs) == []


def test_folders_never_remove_or_duplicate_each_others_rows(docs, folder, model):
    other = folder.with_name("notes2")
    other.mkdir()
    for place in (folder / "deep", other):
        (place / "README.md").write_text(f"About {place.name}")
    sync_folder(docs, folder, model)
    sync_folder(docs, other, model)
    with pytest.raises(InputError, match="already indexed as part of"):
        sync_folder(docs, folder / "deep", model)
    (other / "README.md").rename(other / "new.md")
    sync_folder(docs, other, model)
    assert held(docs) == {"deep/README.md": ["About deep"], "new.md": ["About notes2"]}


def test_hidden_excluded_and_unknown_files_are_left_out(docs, folder, model):
    for name in ("a.md", ".hidden.md", "deep/draft.md", "b.tmp.md", "photo.png"):
        (folder / name).write_text(name)
    (folder / "loop").symlink_to(folder)
    report = sync_folder(docs, folder, model, exclude=["deep/", "*.tmp.md"])
    assert list(held(docs)) == ["a.md"]
    assert [Path(name).name for name in report.skipped] == ["loop", "photo.png"]


def test_a_folder_that_looks_unmounted_keeps_its_rows(docs, folder, model):
    assert not sync_folder(docs, folder, model).failed
    (folder / "a.md").write_text("kept")
    sync_folder(docs, folder, model)
    (folder / "a.md").rename(folder / ".keep")
    with pytest.raises(NotFoundError, match=r"mounted.*hei forget"):
        sync_folder(docs, folder, model)
    assert held(docs) == {"a.md": ["kept"]}


def test_a_subfolder_keeps_its_rows_while_its_drive_is_away(docs, folder, model, monkeypatch):
    (folder / "plain").mkdir()
    for name in "a.md", "deep/b.md", "plain/c.md":
        (folder / name).write_text(name)
    with monkeypatch.context() as mounted:
        mounted.setattr(os.path, "ismount", lambda path: path == str(folder / "deep"))
        assert not sync_folder(docs, folder, model).failed
    (folder / "deep/b.md").unlink()
    (folder / "plain/c.md").unlink()
    for _ in range(2):
        assert list(sync_folder(docs, folder, model).failed) == [str(folder / "deep")]
        assert sorted(held(docs)) == ["a.md", "deep/b.md"]
    assert not sync_folder(docs, folder, model, reset=True).failed
    assert list(held(docs)) == ["a.md"]


def test_a_bare_folder_keeps_its_rows_when_a_drive_inside_it_is_away_too(
    docs, folder, model, monkeypatch
):
    for name in "a.md", "deep/b.md":
        (folder / name).write_text(name)
    with monkeypatch.context() as mounted:
        mounted.setattr(os.path, "ismount", lambda path: path == str(folder / "deep"))
        sync_folder(docs, folder, model)
    shutil.rmtree(folder)
    folder.mkdir()
    with pytest.raises(NotFoundError, match="mounted"):
        sync_folder(docs, folder, model)
    assert sorted(held(docs)) == ["a.md", "deep/b.md"]


def test_a_link_cannot_bring_in_a_file_that_is_outside_hidden_or_excluded(docs, folder, model):
    (folder / ".git").mkdir()
    for number, name in enumerate(("a.md", "../key", ".env", ".git/config", "deep/draft.md")):
        (folder / name).write_text(name)
        (folder / f"{number}.txt").symlink_to(name)
    report = sync_folder(docs, folder, model, exclude=["deep"])
    assert held(docs) == {"a.md": ["a.md"], "0.txt": ["a.md"]}
    assert len(report.failed) == 4


@pytest.mark.parametrize("pattern", ["./deep", "./deep/*.md", "{}/deep/"])
def test_an_excluded_path_may_be_written_as_a_shell_completes_it(docs, folder, model, pattern):
    for name in ("a.md", "deep/draft.md"):
        (folder / name).write_text(name)
    sync_folder(docs, folder, model, exclude=[pattern.format(folder)])
    assert list(held(docs)) == ["a.md"]


def test_a_folders_options_are_remembered_until_reset(docs, folder, model):
    (folder / "a.txt").write_bytes(f"Café {prose(20)}".encode("cp1252"))
    for name in ("secret.md", "draft.md"):
        (folder / name).write_text(name)
    sync_folder(docs, folder, model, exclude=["secret*"], chunk_tokens=32, encoding="windows-1252")
    sync_folder(docs, folder, model, exclude=["draft*"])
    sync_folder(docs, folder, model, exclude=["x"], chunk_tokens=64, dry_run=True)
    with pytest.raises(InputError, match="at most 256"):
        sync_folder(docs, folder, model, chunk_tokens=999)
    report = sync_folder(docs, folder, model)
    assert (report.unchanged, report.added) == ([str(folder / "a.txt")], [])
    assert report.excluding == ["secret*", "draft*"]
    assert len(sync_folder(docs, folder, model, reset=True).added) == 2
    assert sync_folder(docs, folder, model, exclude=["secret*"]).excluding == ["secret*"]
    forget_folder(docs, folder)
    assert docs.namespaces() == []


@pytest.mark.parametrize(
    ("page", "codec", "text"),
    [
        ('<meta charset="utf-16"><p>café!!</p>', "cp1252", "café!!"),
        ('<meta charset="utf8"><p>café</p>', "cp1252", "café"),
        ('<meta charset="iso-2022-jp"><p>日本語</p>', "iso-2022-jp", "日本語"),
        ('<meta charset="iso-2022-jp"><p>日本語</p>', "utf-8", "日本語"),
        ("<p>10<sup>3</sup> m</p>", "utf-8", "10^3 m"),
        ("<header>Top</header><main>Body</main>", "utf-8", "Top\n\nBody"),
    ],
)
def test_html_is_not_garbled(docs, folder, model, page, codec, text):
    (folder / "a.html").write_bytes(page.encode(codec))
    sync_folder(docs, folder, model, encoding="windows-1252")
    assert held(docs) == {"a.html": [text]}


def test_chunks_have_their_headings_and_their_files_front_matter(docs, folder, model):
    note = "---\nsource: the web\ntag: sea\n---\n<!--\nno\n-->\n# Sea\nWet.\n## Tide\nHigh."
    (folder / "a.md").write_text(note)
    pages = ["Guide 1", "Tides", "High."], ["Low.", "x" * 90, "2 Winds", "Calm."]
    (folder / "b.pdf").write_bytes(pdf(*pages, marks=[("Tides", 0), ("Winds", 1)]))
    sync_folder(docs, folder, model)
    *_, last = docs.records({"tag": "sea"})
    assert last.text == "# Sea\n\n## Tide\nHigh."
    assert last.metadata == {
        "front_source": "the web",
        "tag": "sea",
        "source": str(folder / "a.md"),
        "path": "a.md",
        "line": 10,
        "headings": ["Sea", "Tide"],
        "lead": 7,
    }
    places = [
        (r.metadata["page"], *r.metadata["headings"]) for r in docs.records({"path": "b.pdf"})
    ]
    assert places == [(1, "Tides"), (2, "Tides"), (2, "Winds")]


def test_a_vector_is_reused_only_under_the_same_headings_whose_words_find_it(docs, folder, minilm):
    model, counting = quick(minilm)
    for name in "Swallows", "Storks":
        (folder / f"{name}.md").write_text(f"# {name}\n\n{prose(60, joiner='\n\n')}")
        assert sync_folder(docs, folder, model).reused == 0
    assert all((r.vector == counting.vector(r.text)).all() for r in docs.records())
    assert len(docs.search(text="storks", k=99)) == docs.count({"path": "Storks.md"}) > 3


def test_a_file_that_is_too_large_or_gives_no_text_is_named_and_the_rest_go_on(docs, folder, model):
    for name in "big.txt", "app.html", "fine.md":
        (folder / name).write_text("once fine")
    sync_folder(docs, folder, model)
    os.truncate(folder / "big.txt", MAX_BYTES + 1)
    (folder / "app.html").write_text("<script src=app.js></script>")
    (folder / "__init__.py").touch()
    report = sync_folder(docs, folder, model)
    assert "the limit is 100,000,000" in report.failed[str(folder / "big.txt")]
    assert list(report.warnings) == [str(folder / "app.html")]
    assert held(docs) == {"big.txt": ["once fine"], "fine.md": ["once fine"]}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_each_gitignore_of_the_repository_is_respected_unless_asked(docs, folder, model):
    kept = ["deep/keep.txt", "deep/top.md", "out.md/a.md"]
    left = ["a.txt", "top.md", "deep/b.txt", "deep/own.md", "out/keep.txt", "private.md"]
    write(folder, dict.fromkeys(kept + left, "text"))
    write(folder.parent, {".git/HEAD": "", ".gitignore": "/notes/private.md"})
    write(folder, {".gitignore": "\ufeff*.txt\r\n/top.md\r\nout/\r\n!\r\nbad\\"})
    write(folder, {"deep/.gitignore": "!keep.txt\nown.md", "out/.gitignore": "!keep.txt"})
    assert len(sync_folder(docs, folder, model).ignored) == len(left)
    assert sorted(held(docs)) == kept
    sync_folder(docs, folder, model, ignore=False)
    assert not sync_folder(docs, folder, model).removed
    assert sorted(held(docs)) == sorted(kept + left)
    write(folder.parent, {".gitignore": "*"})  # a folder that is named is wanted
    sync_folder(docs, folder, model, reset=True)
    assert sorted(held(docs)) == [*kept, "private.md"]


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ("*\n!*/\n!*.md", "a.md sea/b.md sea/deep/d.md"),
        ("sea/**\n!sea/b.md", "a.md sea/b.md"),
        ("sea/**/", "a.md sea/b.md sea/c.txt"),
        ("*.txt\n!sea/", "a.md sea/b.md sea/deep/d.md"),
        ("/*\n!/sea", "sea/b.md sea/c.txt sea/deep/d.md"),
        ("sea/\n!sea/b.md", "a.md"),
    ],
)
def test_a_gitignore_lets_files_back_in_as_git_does(docs, folder, model, rules, kept):
    write(folder, dict.fromkeys(["a.md", "sea/b.md", "sea/c.txt", "sea/deep/d.md"], "text"))
    write(folder, {".gitignore": rules})
    sync_folder(docs, folder, model)
    assert sorted(held(docs)) == kept.split()


def test_secrets_and_junk_are_left_out(docs, folder, model):
    kept = ["build/guide.md", "password_reset.py", "secrets.md"]
    left = """.env id_rsa tls.key uv.lock package-lock.json config.yaml secrets.py a.min.js
        Passwords.csv ann_accessKeys.csv ~$draft.docx node_modules/a/README.md dist/a.js
        env/pyvenv.cfg env/a.py page_files/a.js passwords.txt"""
    write(folder, dict.fromkeys(kept + left.split(), "text"))
    (folder / "link.md").symlink_to("secrets.py")
    assert list(sync_folder(docs, folder, model).failed) == [str(folder / "link.md")]
    assert sorted(held(docs)) == kept


def test_a_window_does_not_repeat_the_headings_of_its_chunks(docs, folder, model):
    (folder / "a.md").write_text("# Sea\nWet.\n## Tide\nHigh.\n## Wind\nCalm.")
    sync_folder(docs, folder, model)
    (hit,) = docs.search(text="calm", window=1)
    assert hit.passage == "# Sea\n\n## Tide\nHigh.\n## Wind\nCalm."

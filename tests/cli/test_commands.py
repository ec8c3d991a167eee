import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from hei_store import Collection
from hei_store.cli.app import app, main
from hei_store.local_model import LocalModel

FILES = {
    "birds.md": "# Birds\n\nSwallows fly south to Africa when the weather turns cold.",
    "bread.txt": "Yeast makes the dough rise. Order part XK-42.",
    "deep/bank.html": "<p>The central bank raised interest rates.</p>",
}


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def hei(tmp_path, monkeypatch, capsys, minilm):
    """Runs a command in a folder of notes, sharing the real model's weights between runs."""
    load, weights = LocalModel._load, minilm.transformer
    monkeypatch.setattr(
        LocalModel, "_load", lambda model: weights if model.name == minilm.name else load(model)
    )
    monkeypatch.delenv("HEI_STORE", raising=False)
    monkeypatch.chdir(tmp_path)
    Path("notes/deep").mkdir(parents=True)
    for name, text in FILES.items():
        Path("notes", name).write_text(text)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        return Result(stop.value.code, *capsys.readouterr())

    return run


def paths(result):
    return [hit["metadata"]["path"] for hit in result.json["hits"]]


def test_a_folder_is_indexed_and_searched_in_every_mode(hei):
    assert "3 added" in hei("index", "notes").out
    found = hei("search", "Where do birds spend the winter?", "--explain").out
    assert found.startswith("1. notes/birds.md:1  score 0.") and "Swallows fly south" in found
    assert "exact scan" in found
    assert paths(hei("search", "XK-42", "--mode", "keyword", "--json")) == ["bread.txt"]
    hybrid = hei("search", "inflation", "--mode", "hybrid", "-k", "1", "--per-source", "--json")
    assert paths(hybrid) == ["deep/bank.html"]
    assert paths(hei("search", "birds", "-f", '{"path": "bread.txt"}', "--json")) == ["bread.txt"]
    assert hei("search", "zebra", "--mode", "keyword")[:2] == (0, "No passages match.\n")
    assert len(hei("forget", "notes", "--json").json["removed"]) == 3


def test_a_dry_run_lists_the_changes_and_creates_nothing(hei):
    assert "Would add notes/birds.md" in hei("index", "notes", "--dry-run").out
    assert not Path("store.hei").exists()


def test_a_plain_second_run_says_what_it_still_leaves_out(hei):
    hei("index", "notes", "--exclude", "deep")
    again = hei("index", "notes").out
    assert "0 added" in again and "Excluded: deep" in again
    assert "1 added" in hei("index", "notes", "--reset").out


def test_an_unreadable_file_is_named_and_gives_exit_code_1(hei):
    Path("notes/bad.pdf").write_text("not a PDF")
    code, out, err = hei("index", "notes")
    assert code == 1 and "3 added" in out and "Cannot read: notes/bad.pdf" in err


def test_what_is_ignored_or_gives_no_text_is_named(hei):
    Path("notes/app.html").write_text("<script></script>")
    Path("notes/.gitignore").write_text("birds.md")
    code, out, err = hei("index", "notes")
    assert code == 0 and "Warning: notes/app.html: It gave no text." in err
    assert "Ignored: notes/birds.md." in out
    assert "1 added" in hei("index", "notes", "--no-ignore").out


def test_stored_text_is_never_markup_or_terminal_codes(hei):
    text = "tide [bold]x[/nope] :smile: \x1b[2J \x9b \u202e"
    with Collection("store.hei", "[red]\x1b") as docs:
        docs.upsert(["a"], [[1.0]], [text], sources=["[/]\x07\n2. fake"])
    out = hei("search", "tide", "--mode", "keyword").out + hei("info").out
    assert r"tide [bold]x[/nope] :smile: \x1b[2J \x9b \u202e" in out
    assert r"1. [/]\x07\n2. fake" in out and r"[red]\x1b" in out
    assert out.replace("\n", "").isprintable()
    assert hei("search", "tide", "--mode", "keyword", "--json").json["hits"][0]["text"] == text


def test_json_output_is_strict_json_whatever_the_metadata(hei):
    with Collection("store.hei") as docs:
        docs.upsert(["a"], [[1]], ["tide"], [{"depth": float("nan"), "range": [float("-inf")]}])
    (hit,) = hei("search", "tide", "--mode", "keyword", "--json").json["hits"]
    assert hit["metadata"] == {"depth": "NaN", "range": ["-Infinity"]}


def test_the_model_and_its_prompts_are_remembered_through_reembed_and_export(hei, minilm):
    hei("index", "notes", "--query-prompt", "a question about cooking: ")
    before = hei("search", "birds", "--json").json["hits"][0]["score"]
    assert hei("search", "birds", "--query-prompt", "").code == 2
    moved = hei("reembed", "-m", minilm.name, "--passage-prompt", "a passage: ", "--json")
    assert moved.json["embedded"] == 3
    after = hei("search", "birds", "--json").json
    assert after["hits"][0]["score"] != before
    assert hei("export", "all.parquet").out == "Wrote 3 rows to all.parquet.\n"
    assert hei("import", "all.parquet", "-s", "new.hei").out == "Imported 3 rows into 'default'.\n"
    assert hei("search", "birds", "-s", "new.hei", "--json").json == after
    again = hei("index", "notes", "-s", "new.hei", "--json").json  # split anew, for the prompt
    assert (len(again["updated"]), again["embedded"]) == (3, 0)


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="ONNX Runtime has no build")
def test_a_store_remembers_int8_until_it_is_reembedded(hei, minilm):
    hei("index", "notes", "--int8")
    assert hei("info", "--json").json["collections"][0]["model"] == f"{minilm.name}:int8"
    Path("notes/tide.txt").write_text("High tide is at noon.")
    assert "1 added" in hei("index", "notes").out
    assert paths(hei("search", "the sea", "-k", "1", "--json")) == ["tide.txt"]
    refused = hei("search", "the sea", "-m", minilm.name)
    assert refused.code == 2 and ":int8" in refused.err
    assert hei("reembed", "-m", minilm.name, "--json").json["embedded"] == 4
    assert hei("search", "the sea").code == 0 and hei("search", "the sea", "--int8").code == 2


def test_a_search_names_the_collections_that_there_are(hei):
    Collection("store.hei", "docs").close()
    code, _, err = hei("search", "tide", "-c", "dogs")
    assert code == 3 and "It has: 'docs'" in err


def test_vectors_of_unknown_origin_need_the_model_that_made_them(hei, minilm):
    with Collection("store.hei", "right") as right, Collection("store.hei", "wrong") as wrong:
        right.upsert(["a"], minilm.embed_passages(["tide"]), ["tide"])
        wrong.upsert(["a"], np.ones((1, 384)), ["tide"])
    assert "--model" in hei("search", "sea", "-c", "right").err
    assert hei("search", "sea", "-c", "right", "-m", minilm.name).code == 0
    assert "does not give" in hei("index", "notes", "-c", "wrong", "-m", minilm.name).err


def test_a_store_is_described_copied_compacted_and_mended(hei):
    with Collection("store.hei") as docs:
        docs.upsert(map(str, range(500)), np.random.default_rng(0).random((500, 64)))
        docs.delete(map(str, range(100, 500)))
    assert hei("info", "--json").json["collections"][0]["count"] == 100
    sizes = hei("compact", "--json").json
    assert sizes["bytes_after"] < sizes["bytes_before"]
    assert hei("backup", "copy.hei").code == 0 and hei("backup", "copy.hei").code == 2
    with closing(sqlite3.connect("store.hei")) as sql, sql:
        sql.execute("UPDATE codes SET checksum = 0")
    assert hei("check").code == 1 and hei("check", "-s", "copy.hei").out == "default: sound\n"
    assert hei("check", "--repair", "--json").json["collections"]["default"]["repaired"]


def test_eval_and_diagnose_give_figures_and_plots(hei):
    hei("index", "notes")
    Path("questions.txt").write_text("Where do birds go?\r\n\r\nWhy does bread rise?", "utf-8-sig")
    quality = hei("eval", "--questions", "questions.txt", "--plot", "eval.png", "--json").json
    assert (quality["queries"], quality["recall"]) == (2, 1.0)
    assert "Recall@10 against exact search" in hei("eval").out
    assert hei("diagnose", "--plot", "views.png", "--json").json["rows"] == 3
    assert all(Path(name).read_bytes()[1:4] == b"PNG" for name in ("eval.png", "views.png"))
    Path("pairs.csv").write_text("a,b,label\nA cat naps,A kitten sleeps,1\nRates rose,Oak trees,0")
    assert hei("eval", "--labels", "pairs.csv", "-k", "1", "--json").json["found"]["hit"] == 1


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["index", "typo"], 3, "no folder typo"),
        (["index", "notes/birds.md"], 2, "is a file"),
        (["index", "notes", "--encoding", "klingon"], 2, "Unknown encoding"),
        (["index", "notes", "--chunk-tokens", "999"], 2, "at most 256 tokens"),
        (["search", "x"], 3, "no store at store.hei"),
        (["search", " "], 2, "question is empty"),
        (["search", "x", "-f", "year=3"], 2, "not valid JSON"),
        (["search", "x", "--mode", "magic"], 2, "magic"),
        (["info", "-s", "notes/birds.md"], 4, "not a hei_store file"),
        (["import", "notes"], 3, "not a Chroma folder"),
        (["import", "notes/bread.txt"], 2, ".parquet or .jsonl"),
        (["compact"], 3, "no store"),
        (["reembed"], 2, "--model"),
        (["import", "all.jsonl", "--int8"], 2, "--model"),
        (["index", "notes", "--int8", "--device", "cuda"], 2, "not on cuda"),
    ],
)
def test_a_mistake_gets_a_message_and_an_exit_code_and_creates_nothing(
    hei, arguments, code, message
):
    result = hei(*arguments)
    assert (result.code, result.out) == (code, "") and message in result.err
    assert [path.name for path in Path().iterdir()] == ["notes"]


def test_a_missing_extra_names_the_install_command(hei, monkeypatch):
    monkeypatch.setitem(sys.modules, "selectolax.lexbor", None)
    Path("notes/page.html").write_text("<p>Tides")
    code, _, err = hei("index", "notes")
    assert code == 5 and 'pip install ".[index]"' in err


def test_the_installed_command_gives_info_without_loading_the_engine(path):
    Collection(path).close()
    script = shutil.which("hei", path=Path(sys.executable).parent)
    command = [sys.executable, "-X", "importtime", script, "info", "--store", path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "default" in done.stdout and "typer" in loaded
    assert not loaded & {"numba", "torch", "langchain_core", "pyarrow"}


def test_the_manual_names_every_command_and_option():
    from typer.main import get_command

    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    for name, command in get_command(app).commands.items():
        flags = [parameter.opts[0] for parameter in command.params]
        for word in (f"hei {name}", *(flag for flag in flags if flag.startswith("-"))):
            assert word in manual

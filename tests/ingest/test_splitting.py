import random
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from hei_store import InputError
from hei_store.ingest.readers.kinds import read
from hei_store.ingest.splitting import Splitter, sections
from hei_store.local_model import LocalModel
from tests.ingest.parts import prose

LAYOUTS = {
    "paragraphs": prose(800, joiner="\n\n"),
    "lines": prose(800, joiner="\n").replace(".", ""),
    "one line": prose(800),
    "no punctuation": prose(800).replace(".", ""),
}


@pytest.fixture(scope="module")
def splitter(minilm):
    return Splitter(minilm)


def split(splitter, text, suffix=".txt"):
    return list(splitter.split(read(suffix, text.encode())))


def length(minilm, text):
    """In tokens, as the model reads it."""
    shared = getattr(tokenizer := minilm.transformer.tokenizer, "backend_tokenizer", tokenizer)
    return len(counter(shared).encode(text))


@cache
def counter(shared):
    tokenizer = Tokenizer.from_str(shared.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@pytest.mark.parametrize("suffix", [".txt", ".md"])
@pytest.mark.parametrize(
    "text",
    [prose(200), "海港的潮水很高" * 400, "a,b;" * 1500, "# T\n\n```\n" + "x = 1\n" * 500 + "```"],
    ids=["prose", "chinese", "no spaces", "code"],
)
def test_chunks_fit_the_model_and_leave_nothing_out(minilm, splitter, text, suffix):
    chunks = split(splitter, text, suffix)
    assert all(text.startswith(chunk.body, chunk.offset) for chunk in chunks)
    assert "".join("".join(chunk.body.split()) for chunk in chunks) == "".join(text.split())
    lengths = [length(minilm, chunk.lead + chunk.body) for chunk in chunks]
    assert 128 < max(lengths) <= minilm.transformer.max_seq_length


def test_a_prompt_counts_toward_the_limit(minilm):
    model = LocalModel(passage_prompt="represent this passage for search: ")
    model._transformer = minilm.transformer
    for chunk in split(Splitter(model, 32), prose(20).replace(".", "")):
        assert length(minilm, model.passage_prompt + chunk.body) <= 32


def test_chunks_longer_than_the_model_reads_are_refused(minilm):
    with pytest.raises(InputError, match="at most 256 tokens"):
        split(Splitter(minilm, 300), "text")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_inserted_character_changes_only_a_few_chunks(splitter, layout):
    text = LAYOUTS[layout]
    before = {chunk.body for chunk in split(splitter, text)}
    assert len(before) > 40
    for at in (0, *random.Random(0).sample(range(len(text)), 3)):
        after = {chunk.body for chunk in split(splitter, f"{text[:at]}#{text[at:]}")}
        assert 1 <= len(after - before) <= 6


@settings(max_examples=100)
@given(st.text("ab .\n#", max_size=400))
def test_sections_cover_the_text_in_order(text):
    assert "".join(text[start:stop] for start, stop in sections(text, 24)) == text


@pytest.fixture(scope="module")
def narrow(minilm):
    return Splitter(minilm, 32)


PIECES = [
    "# A\n",
    "## B c\n",
    "```\n",
    "|a|b|\n|-|-|\n",
    "|1|2|\n",
    "\n",
    "- ",
    "  ",
    "> ",
    "oak. ",
]


@settings(max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([*PIECES, "tide " * 20, "=" * 40]), max_size=40).map("".join))
def test_any_markdown_is_split_whole_into_chunks_that_fit(minilm, narrow, text):
    document = read(".md", text.encode())
    chunks = list(narrow.split(document))
    assert "".join("".join(c.body.split()) for c in chunks) == "".join(document.text.split())
    assert all(length(minilm, chunk.lead + chunk.body) <= 32 for chunk in chunks)


@pytest.mark.parametrize(
    ("suffix", "layout"),
    [
        (".md", "# Sea\n\n## Empty\n\n## Tides\n\n{}\n\n## Last\n"),
        (".md", "Sea\n===\nTides\n-----\n```sh\n# oak\n{}\n```\n"),
        (".md", "# Sea\n\n## Tides\n\n- ~~~\n  {}\n  ~~~\n\n---\n"),
        (".rst", ".. _sea:\n\n===\nSea\n===\n\nTides\n=====\n\n{}\n"),
        (".html", "<title>Sea</title><h2>Tides</h2><pre>{}</pre>"),
    ],
)
@pytest.mark.parametrize("words", [20, 23, 24, 25, 26, 27, 28, 90])
def test_every_chunk_has_words_of_its_own_under_its_headings(narrow, suffix, layout, words):
    for chunk in split(narrow, layout.format("oak " * words), suffix):
        assert chunk.headings == ["Sea", "Tides"] and "oak" in chunk.body
        assert "Sea" in chunk.lead + chunk.body and "Tides" in chunk.lead + chunk.body


def test_a_file_of_headings_alone_is_kept(splitter):
    assert [chunk.body for chunk in split(splitter, "# Sea\n\n# Sky", ".md")] == ["# Sea\n\n# Sky"]


@pytest.mark.parametrize(
    ("suffix", "header", "row"),
    [
        (".md", f"Times:\nPort | Note\n{'-' * 300} | ---\n", "p{} | Calm. Then wind.\n"),
        (".csv", "Times;\n;\nPort;Note\n", "p{};Calm. Then wind.\n"),
        (".csv", "Where;\nPort;Note\n", "p{};Calm. Then wind.\n"),
        (".csv", "Where;;When\nPort;Note;Day\n", "p{};Calm. Then wind.;1\n"),
        (".html", "<table><tr><td>Port<td>Note", "<tr><td>p{}<td>Calm. Then wind."),
    ],
)
def test_a_long_table_is_cut_between_rows_under_its_header(splitter, suffix, header, row):
    chunks = split(splitter, header + "".join(map(row.format, range(200))), suffix)
    assert len(chunks) > 5
    for chunk in chunks:
        assert (chunk.lead + chunk.body).count("Port | Note") == 1
        assert chunk.body.count("Calm") == chunk.body.count("| Calm. Then wind.") > 0


def test_code_is_cut_at_its_definitions(splitter):
    lines = "        go();\n" * 100
    source = "class Sea {\n    // Up.\n    void rise() { up(); }\n\n"
    source += f"    void fall() {{\n{lines}    }}\n}}\n"
    first, second, *rest = split(splitter, source + "class Sky { int a; }", ".java")
    assert first.body == "class Sea {\n    // Up.\n    void rise() { up(); }"
    assert (first.headings, second.lead) == (["Sea", "rise"], "class Sea {\n")
    assert (rest[0].lead, rest[0].headings) == ("class Sea {\n    void fall() {\n", ["Sea", "fall"])
    assert (rest[-1].lead, rest[-1].body) == ("", "class Sky { int a; }")

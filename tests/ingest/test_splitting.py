import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hei_store import InputError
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


@pytest.mark.parametrize("markdown", [False, True])
@pytest.mark.parametrize(
    "text",
    [prose(200), "海港的潮水很高" * 400, "a,b;" * 1500, "# T\n\n```\n" + "x = 1\n" * 500 + "```"],
    ids=["prose", "chinese", "no spaces", "code"],
)
def test_chunks_fit_the_model_and_leave_nothing_out(minilm, on_torch, splitter, text, markdown):
    chunks = list(splitter.split(text, markdown))
    assert all(text.startswith(chunk, offset) for offset, chunk in chunks)
    assert "".join("".join(chunk.split()) for _, chunk in chunks) == "".join(text.split())
    lengths = [len(on_torch.transformer.tokenizer(chunk)["input_ids"]) for _, chunk in chunks]
    assert 128 < max(lengths) <= minilm.transformer.max_seq_length


def test_a_prompt_counts_toward_the_limit(minilm, on_torch):
    model = LocalModel(passage_prompt="represent this passage for search: ")
    model._transformer = minilm.transformer
    for _, chunk in Splitter(model, 32).split(prose(20).replace(".", "")):
        assert len(on_torch.transformer.tokenizer(model.passage_prompt + chunk)["input_ids"]) <= 32


def test_chunks_longer_than_the_model_reads_are_refused(minilm):
    with pytest.raises(InputError, match="at most 256 tokens"):
        list(Splitter(minilm, 300).split("text"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_inserted_character_changes_only_a_few_chunks(splitter, layout):
    text = LAYOUTS[layout]
    before = {chunk for _, chunk in splitter.split(text)}
    assert len(before) > 40
    for at in (0, *random.Random(0).sample(range(len(text)), 3)):
        after = {chunk for _, chunk in splitter.split(f"{text[:at]}#{text[at:]}")}
        assert 1 <= len(after - before) <= 6


@settings(max_examples=100)
@given(st.text("ab .\n#", max_size=400))
def test_sections_cover_the_text_in_order(text):
    assert "".join(text[start:stop] for start, stop in sections(text, 24)) == text

import numpy as np
import pytest

from hei_store import StorageError
from hei_store.analysis.cache import embed_cached
from hei_store.analysis.paper import main
from hei_store.local_model import LocalModel

TOPICS = "chess", "French", "the guitar", "welding", "calculus", "swimming"
PAIRS = [(f"How do I learn {topic}?", f"How can I learn {topic}?") for topic in TOPICS]


@pytest.fixture
def data(tmp_path):
    qqp = "".join(f"{a}\t{b}\t1\n" for a, b in PAIRS)
    stsb = "".join(f"dev\t{a}\t{b}\t{n}\n" for n, (a, b) in enumerate(PAIRS))
    (tmp_path / "qqp.tsv").write_text("question1\tquestion2\tis_duplicate\n" + qqp)
    (tmp_path / "stsb.tsv").write_text("split\tsentence1\tsentence2\tscore\n" + stsb)
    return tmp_path


def test_one_command_prints_the_three_tables(data, capsys):
    main([str(data), "--queries", "3"])
    text = capsys.readouterr().out
    assert "Table 1: QQP retrieval, 12 rows, 3 queries" in text
    assert "Table 2: STS-B retrieval, 12 rows, 2 queries" in text
    assert "Table 3: QQP diversity, 12 rows" in text
    both = [line.replace("|", " ").split() for line in text.splitlines() if "Both" in line]
    assert [cells[1:3] for cells in both[:2]] == [["100.00", "100.00"]] * 2
    assert 0 < float(both[2][1]) < 1


def test_missing_data_is_reported_before_any_table(data, capsys):
    (data / "stsb.tsv").unlink()
    with pytest.raises(SystemExit) as stop:
        main([str(data)])
    printed = capsys.readouterr()
    assert stop.value.code == 1 and "has no stsb.tsv" in printed.err and not printed.out


def test_the_cache_embeds_each_text_once_for_each_prompt(minilm, tmp_path, monkeypatch):
    asked, embed = [], minilm.embed_passages
    monkeypatch.setattr(minilm, "embed_passages", lambda texts: asked.extend(texts) or embed(texts))
    embed_cached(minilm, ["a longer text", "short"], tmp_path, "set")
    texts = ["short", "new", "a longer text", "new"]
    np.testing.assert_allclose(
        embed_cached(minilm, texts, tmp_path, "set"), embed(texts), atol=1e-5
    )
    assert sorted(asked) == ["a longer text", "new", "short"]
    monkeypatch.setattr(minilm, "passage_prompt", "query: ")
    embed_cached(minilm, ["short"], tmp_path, "set")
    assert len(asked) == 4


def test_a_damaged_cache_names_the_way_out(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "set.json").write_text('["one", "two"]')
    np.save(tmp_path / "model" / "set.npy", np.ones((1, 4)))
    with pytest.raises(StorageError, match=r"2 texts but 1 vectors\. Delete"):
        embed_cached(LocalModel("model"), ["one"], tmp_path, "set")

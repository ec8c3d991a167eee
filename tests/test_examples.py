import runpy
from pathlib import Path
from pydoc_data.topics import topics

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["langchain_rag.py", "llama_index_rag.py"])
def test_the_example_answers_from_pythons_language_reference(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for topic in ("assert", "break", "del", "global", "lambda", "pass", "shifting", "power"):
        Path(f"{topic}.txt").write_text(topics[topic], encoding="utf-8")
    question = "Which exception does raising 0.0 to a negative power result in?"
    monkeypatch.setattr("sys.argv", [str(EXAMPLES / name), ".", question])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    answer, sources = capsys.readouterr().out.splitlines()
    assert "ZeroDivisionError" in answer
    assert len(answer) < 100
    assert sources.startswith("Sources: power.txt")

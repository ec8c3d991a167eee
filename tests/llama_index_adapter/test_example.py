import runpy
from pathlib import Path
from pydoc_data.topics import topics

EXAMPLE = Path(__file__).parents[2] / "examples" / "llama_index_rag.py"


def test_the_example_answers_from_pythons_language_reference(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for topic in ("assert", "break", "del", "global", "lambda", "pass", "shifting", "power"):
        Path(f"{topic}.txt").write_text(topics[topic], encoding="utf-8")
    question = "Which exception does raising 0.0 to a negative power result in?"
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), ".", question])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    answer, sources = capsys.readouterr().out.splitlines()
    assert "ZeroDivisionError" in answer and len(answer) < 100
    assert sources.startswith("Sources: power.txt")

import runpy
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import httpx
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


def test_the_assistant_keeps_two_tenants_articles_and_memories_in_one_file(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):  # the second run finds the first one's file
        runpy.run_path(str(EXAMPLES / "assistant.py"), run_name="__main__")
        *turns, first, second = capsys.readouterr().out.splitlines()
        assert turns == [
            "bakery: Can I eat RY-7?",
            "  Article: Loaf RY-7 is made of rye and walnuts. The baguette has no nuts.",
            "  Memories: ['I am allergic to nuts.']",
            "garage: When do you open?",
            "  Article: The garage opens at nine. It is closed at weekends.",
            "  Memories: []",
        ]
        assert first.startswith("Page 1: Tyre WT-16")
        assert len({text for page in (first, second) for text in page[8:].split(" | ")}) == 4
    assert [file.name for file in tmp_path.iterdir()] == ["assistant.hei"]


@pytest.fixture
def service(tmp_path):
    """The address of the example service, once both of its workers have started."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--app-dir", EXAMPLES, "--workers", "2", "--fd", str(listener.fileno())]
        patient = ["--timeout-worker-healthcheck", "300", "--no-access-log"]
        command = [sys.executable, "-m", "uvicorn", "tenants_api:app", *options, *patient]
        with subprocess.Popen(
            command, cwd=tmp_path, pass_fds=[listener.fileno()], stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                started = (line for line in server.stderr if "startup complete" in line)
                assert next(started) and next(started)
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.terminate()
                server.communicate()


def test_the_service_keeps_tenants_apart_under_several_workers(service):
    def call(method, path, **options):  # on a new connection, which either worker may take
        return httpx.request(method, service + path, timeout=300, trust_env=False, **options)

    def use(tenant):
        for edition in range(3):
            chunks = [f"Shop {tenant} closes at {edition + 5} in the evening.", "Parking is free."]
            call("PUT", f"/{tenant}/documents/faq", json={"chunks": chunks}).raise_for_status()
            hits = call("GET", f"/{tenant}/search", params={"question": "When do you shut?"}).json()
            assert [hit["text"] for hit in hits] == chunks

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(use, range(12)))
    assert call("GET", "/nobody/search", params={"question": "Hello?"}).status_code == 404
    assert call("GET", "/1/search", params={"question": "Hello?", "k": 0}).status_code == 422

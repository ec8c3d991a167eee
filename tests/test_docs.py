"""Every Python block in the README and the docs runs. A page's blocks build on one another."""

import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^ *```python\b.*\n((?s:.*?))^ *```", re.MULTILINE)


def blocks_of(page):
    """Each block's code, padded so that a traceback gives the line in the page."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1])
        for block in BLOCK.finditer(text)
    ]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks_of(page)]


def test_pages_with_code_are_found():
    assert ROOT / "docs" / "langchain.md" in PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = ModuleType("__main__")  # a real module, as dataclasses and pydantic look theirs up
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for code in blocks_of(page):
        exec(compile(code, page, "exec"), vars(module))

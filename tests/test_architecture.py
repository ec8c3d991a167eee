"""The rules that docs/architecture.md and docs/api.md state."""

import ast
import re
import sys
from pathlib import Path

import pytest

import hei_store
from hei_store import Collection, HEIIndex
from tests.store.stress import fill

PACKAGE = Path(hei_store.__file__).parent
# Each may import only those before it.
LAYERS = "model runtime core storage retrieval index embedding backend file collection".split()  # noqa: SIM905


def layer_of(file):
    return Path(file).relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports_of(file):
    """What a module imports as it loads, which leaves out imports for type checkers."""
    for node in ast.parse(file.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hei_store."):
            yield node.module.split(".")[1]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    files = [file for file in PACKAGE.rglob("*.py") if layer_of(file) == layer]
    assert files
    used = {name for file in files for name in imports_of(file)}
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_only_storage_speaks_sql():
    speaks = re.compile(r"import sqlite3|from sqlite3|\.execute(many|script)?\(")
    files = [f for f in PACKAGE.rglob("*.py") if speaks.search(f.read_text(encoding="utf-8"))]
    # The Chroma importer reads Chroma's own database.
    assert {layer_of(file) for file in files if file.name != "chroma.py"} == {"storage"}


def test_a_dense_search_passes_through_six_files_and_never_calls_up(path):
    entered, calls = [], set()

    def trace(frame, event, _):
        ours = [f.f_code.co_filename for f in (frame.f_back, frame)]
        if event == "call" and Path(ours[1]).is_relative_to(PACKAGE):
            entered.append((ours[1], frame.f_code.co_name))
            if Path(ours[0]).is_relative_to(PACKAGE):
                calls.add(tuple(LAYERS.index(layer_of(file)) for file in ours))

    with Collection(path) as docs:
        query = fill(docs, 300)[0]
        docs.search(query)
        sys.setprofile(trace)
        try:
            docs.search(query)
        finally:
            sys.setprofile(None)
    kernel = [name for _, name in entered].index("_search")
    assert len({file for file, _ in entered[: kernel + 1]}) <= 6
    assert all(called <= caller for caller, called in calls)


@pytest.mark.parametrize("kind", [Collection, HEIIndex])
def test_the_api_page_lists_every_public_method(kind):
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    section = page.split(f"\n## {kind.__name__}\n")[1].split("\n## ")[0]
    listed = set(re.findall(r"^\| `(\w+)[(`]", section, re.MULTILINE))
    assert {n for n in dir(kind) if n[0] != "_" and callable(getattr(kind, n))} <= listed

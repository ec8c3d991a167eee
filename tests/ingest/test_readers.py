import subprocess
import sys

from tests.ingest.parts import prose, write_pdf

THREADS = """
import gc, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from hei_store.ingest.readers.kinds import READERS

def read(data):
    gc.collect(0)
    try:
        return READERS[".pdf"](data, None)
    except RuntimeError as error:
        return str(error)

whole = Path(sys.argv[1]).read_bytes()
files = [whole, whole, whole, whole[:200]]
alone = list(map(read, files))
sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(8) as pool:
    assert list(pool.map(read, files * 60)) == alone * 60
print(len(alone[0].pages))
"""


def test_threads_read_pdfs_as_one_thread_does(tmp_path):
    write_pdf(file := tmp_path / "pages.pdf", *(prose(1, seed) for seed in range(6)))
    assert subprocess.check_output([sys.executable, "-c", THREADS, file], text=True) == "6\n"


def test_no_converter_loads_until_a_file_needs_it():
    program = "import sys, hei_store.cli.app, hei_store.ingest; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    converters = "anydoc bs4 html_to_markdown lxml pypdfium2 selectolax tree_sitter"
    assert not set(converters.split()) & set(loaded)

"""From a real documentation site to an answer: how often it is among the first three chunks.

The site is Scrapy 2.8's manual, from the Debian 12 package python-scrapy-doc. The questions are
model-labelled. A chunk answers one if it is from the expected page and holds the key phrase.
"""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, Table
from hei_store import Collection, Hit
from hei_store.ingest import sync_folder
from hei_store.local_model import LocalModel

QUESTIONS = Path(__file__).parents[1] / "questions" / "scrapy.tsv"
SITE = Path("/usr/share/doc/python-scrapy-doc/html")
COPIES = "_*"  # the folders in which Sphinx keeps each page's source, and the code


def words(text: str) -> str:
    """Only the letters and digits, so that no converter gains by its markup."""
    return "".join(re.findall(r"[^\W_]", text.lower()))


def answers(hit: Hit, label: dict[str, str]) -> bool:
    own = hit.text[hit.metadata.get("lead", 0) :]  # a repeated heading is no answer
    return hit.metadata["path"] == label["page"] and words(label["phrase"]) in words(own)


def run(bench: Bench) -> Iterator[Table]:
    site = bench.site or SITE
    if not site.is_dir():
        yield Table("Answers: skipped; give --site or install python-scrapy-doc", ["Questions"])
        return
    with QUESTIONS.open(encoding="utf-8") as file:
        labels = list(csv.DictReader(file, dialect=csv.excel_tab))
    model = LocalModel()
    with Collection(bench.scratch / "site.hei") as docs:
        sync_folder(docs, site, model, exclude=[COPIES])
        table = Table(
            f"Answers to {len(labels)} model-labelled questions, among {docs.count():,} chunks",
            ["Search", "First %", "In the top three %", "Its page in the top three %"],
        )
        for mode in "dense", "keyword", "hybrid":
            first = top = page = 0
            for label in labels:
                question = label["question"]
                vector = None if mode == "keyword" else model.embed_query(question)
                hits = docs.search(vector, 3, recall=1, text=question, mode=mode)
                first += any(answers(hit, label) for hit in hits[:1])
                top += any(answers(hit, label) for hit in hits)
                page += any(hit.metadata["path"] == label["page"] for hit in hits)
            table.add(mode, *(100 * count / len(labels) for count in (first, top, page)))
    yield table

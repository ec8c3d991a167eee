"""What a sync reads depends on its own sources, and not on the rest of the collection."""

from collections import Counter

import numpy as np
import pytest

from hei_store import Collection, Record
from hei_store.ingest import sync, sync_folder
from hei_store.model.entries import Entry
from hei_store.storage.pool import Pool
from tests.ingest.parts import chunks, count_reads, quick


def fill(docs, rows):
    """Add another sync's rows, two to a document, and its ledger."""
    vectors = np.random.default_rng(0).standard_normal((rows, 8), np.float32)
    sources = [f"/other/{row // 2}.md" for row in range(rows)]
    docs.put(
        Record(str(row), vectors[row], f"row {row}", {"source": name}, name, owner="name:other")
        for row, name in enumerate(sources)
    )
    docs.entries("sync:name:other").put(Entry(name) for name in sources[::2])


@pytest.fixture
def work(monkeypatch):
    """Counts the rows that SQLite returns, and its instructions, which show a scan of an index."""
    counts, connect = Counter(), Pool._connect

    def counting(self, mode):
        sql = connect(self, mode)
        sql.row_factory = lambda _, row: counts.update(["rows"]) or row
        sql.set_progress_handler(lambda: counts.update(["instructions"]), 10)
        return sql

    return lambda: monkeypatch.setattr(Pool, "_connect", counting) or counts


@pytest.mark.parametrize("kind", ["folder", "records"])
def test_a_change_costs_no_more_in_a_collection_twenty_times_the_size(tmp_path, minilm, work, kind):
    model, folder = quick(minilm)[0], tmp_path / "notes"
    folder.mkdir()

    def run(rows, **texts):
        with Collection(tmp_path / f"{rows}.hei") as docs:
            if kind == "records":
                wanted = chunks(**{name: [text] for name, text in texts.items()})
                return sync(docs, wanted, model.embedder, name="s")
            for file in folder.iterdir():
                file.unlink()
            for name, text in texts.items():
                (folder / f"{name}.txt").write_text(text)
            return sync_folder(docs, folder, model)

    for rows in (1000, 20_000):
        with Collection(tmp_path / f"{rows}.hei") as docs, docs.bulk():
            run(rows, a="old", b="same", c="doomed")
            fill(docs, rows)
    counts, costs = work(), []
    for rows in (1000, 20_000):
        counts.clear()
        report = run(rows, a="new", b="same", d="row 7")
        assert [len(of) for of in (report.updated, report.added, report.removed)] == [1, 1, 1]
        assert (report.embedded, report.reused) == (1, 1)
        costs.append(dict(counts))
    small, large = costs
    assert large["rows"] <= 1.25 * small["rows"] < 200
    assert large["instructions"] <= 1.25 * small["instructions"]


def test_other_syncs_documents_of_the_same_name_are_not_read(minilm, monkeypatch):
    embedder = quick(minilm)[0].embedder
    with Collection() as docs:
        for tenant in "abc":
            sync(docs, chunks(faq=[f"of {tenant}"]), embedder, name=tenant)
        read = count_reads(docs, monkeypatch)
        sync(docs, chunks(faq=["new"]), embedder, name="a")
        assert len(read) == 1

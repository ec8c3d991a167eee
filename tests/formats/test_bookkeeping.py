"""Indexing that the first release began goes on from where it stopped."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from hei_store import Collection, list_collections
from hei_store.ingest import forget_folder, synced_folders
from tests.formats import released
from tests.formats.released import TOPICS

NEW = "Sourdough needs no added yeast."
EDITED = {"birds": TOPICS["birds"], "bread": [NEW, TOPICS["bread"][1]]}


@pytest.fixture
def stored(path):
    return shutil.copyfile(Path(__file__).with_name("format-1-frameworks.hei"), path)


def paid_for():
    """The passages that were embedded since the last call, without the model check's probes."""
    ours = [text for text in released.embedded if text == NEW or text in str(TOPICS)]
    released.embedded.clear()
    return ours


def texts_by_source(docs):
    found = {}
    for record in sorted(docs.records(), key=lambda record: record.position):
        found.setdefault(Path(record.source).stem, []).append(record.text)
    return found


@pytest.fixture(autouse=True)
def nothing_paid_yet():
    released.embedded.clear()


def test_every_collection_opens_whole_before_and_after_migration(stored):
    def contents(name, read_only):
        with Collection(stored, name, read_only=read_only) as docs:
            assert (texts_by_source(docs), docs.check().problems) == (TOPICS, ())
            entries = {space: docs.entries(space).find() for space in docs.namespaces()}
            assert entries
            return [(record, record.vector.tolist()) for record in docs.records()], entries

    before = {info.name: contents(info.name, True) for info in list_collections(stored)}
    assert len(before) == 5
    assert {name: contents(name, False) for name in before} == before


def test_langchains_record_manager_skips_and_cleans_up(stored):
    def counts(topics):
        result = released.index_with_langchain(docs, topics)
        return result["num_added"], result["num_skipped"], result["num_deleted"]

    with Collection(stored, "record-manager") as docs:
        assert (counts(TOPICS), paid_for()) == ((0, 6, 0), [])
        assert (counts(EDITED), paid_for()) == ((1, 3, 3), [NEW])
        assert texts_by_source(docs) == EDITED
        assert counts({}) == (0, 0, 4)
        assert (docs.count(), docs.check().problems) == (0, ())


def check_a_sync(docs, sync, read_again=0):
    def counts(topics):
        report = sync(topics)
        return tuple(map(len, (report.added, report.updated, report.unchanged, report.removed)))

    assert (counts(TOPICS), paid_for()) == ((0, read_again, 3 - read_again, 0), [])
    assert (counts(TOPICS), paid_for()) == ((0, 0, 3, 0), [])
    assert (counts(EDITED), paid_for()) == ((0, 1, 1, 1), [NEW])
    assert (texts_by_source(docs), docs.check().problems) == (EDITED, ())
    assert (counts(EDITED), paid_for()) == ((0, 0, 2, 0), [])


def test_a_sync_of_documents_skips_and_cleans_up(stored):
    with Collection(stored, "sync") as docs:
        check_a_sync(docs, lambda topics: released.sync_with_langchain(docs, topics))


def move_folder(stored, folder):
    """Make the file say that it was synced from this folder, as it holds absolute paths."""
    with Collection(stored, "folder", read_only=True) as docs:
        (old,) = synced_folders(docs)
    columns = {"records": ["source", "owner", "metadata"], "entries": ["namespace", "key"]}
    with closing(sqlite3.connect(stored)) as sql, sql:
        for table, names in columns.items():
            changes = ", ".join(f"{name} = replace({name}, :old, :new)" for name in names)
            sql.execute(f"UPDATE {table} SET {changes}", {"old": old, "new": str(folder)})


def test_a_folder_sync_skips_cleans_up_and_remembers_what_to_exclude(stored, tmp_path):
    (folder := tmp_path.resolve() / "notes").mkdir()
    move_folder(stored, folder)
    with Collection(stored, "folder") as docs:
        # The readers have changed since, so each file is read once more. No text is paid for twice.
        check_a_sync(docs, lambda topics: released.sync_files(docs, folder, topics), read_again=3)
        forget_folder(docs, folder)
        assert (docs.count(), docs.namespaces()) == (0, [])


def test_a_llama_index_refreshes_only_what_changed(stored):
    with Collection(stored, "llama-index") as docs:
        index = released.llama_index_of(docs)
        assert index.storage_context.index_store.get_index_struct("notes").index_id == "notes"
        assert sorted(index.ref_doc_info) == sorted(TOPICS)
        best = index.as_retriever().retrieve(TOPICS["pumps"][1])[0].node
        assert (best.ref_doc_id, best.text) == ("pumps", TOPICS["pumps"][1])
        assert index.docstore.get_node(best.prev_node.node_id).text == TOPICS["pumps"][0]
        assert index.refresh_ref_docs(released.llama_documents(TOPICS)) == [False] * 3
        assert paid_for() == []
        assert index.refresh_ref_docs(released.llama_documents(EDITED)) == [False, True]
        assert paid_for() == EDITED["bread"]
        index.delete_ref_doc("pumps")
        assert (texts_by_source(docs), docs.check().problems) == (EDITED, ())


def test_a_llama_index_pipeline_skips_and_cleans_up(stored):
    with Collection(stored, "pipeline") as docs:
        assert not released.ingest_with_llama_index(docs, TOPICS)
        assert paid_for() == []
        released.ingest_with_llama_index(docs, EDITED)
        assert paid_for() == EDITED["bread"]
        assert (texts_by_source(docs), docs.check().problems) == (EDITED, ())

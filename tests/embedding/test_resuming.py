"""What a failed write had paid for is used by the next attempt, and by nothing else."""

import asyncio
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.documents import Document
from llama_index.core.schema import TextNode

from hei_store import Collection, HEIVectorStore, InputError, StorageError
from hei_store.adapters.llama_index import HEIVectorStoreIndex
from hei_store.embedding import journal
from hei_store.ingest import sync_documents
from hei_store.model.entries import KEPT
from tests.embedding.service import ForLlamaIndex, Service
from tests.ingest.parts import vector_of

TEXTS = [f"confidential {n}" for n in range(700)]
SPOT_CHECKS = 2


def add(service, path, texts=TEXTS):
    HEIVectorStore.from_texts(texts, service, path=path, batch_size=100).close()


def add_awaiting(service, path):
    asyncio.run(HEIVectorStore.afrom_texts(TEXTS, service, path=path, batch_size=100)).close()


def sync(service, path):
    with HEIVectorStore(service, path) as store:
        sync_documents(store, [Document(t, metadata={"source": "a"}) for t in TEXTS], name="s")


def insert(service, path, **options):
    nodes, model = [TextNode(text=text) for text in TEXTS], ForLlamaIndex(service=service)
    HEIVectorStoreIndex(nodes, path=path, embed_model=model, **options).close()


def insert_awaiting(service, path):
    insert(service, path, use_async=True)


def paid(*services):
    return sum("confidential" in text for service in services for text in service.bill)


def kept(path):
    with Collection(path) as docs:
        return len(docs.entries(KEPT).find())


def fail(path, load=add, **options):
    with pytest.raises(ConnectionError):
        load(service := Service(quota=600, **options), path)
    return service


def kill(path):
    program = (
        "import sys; from hei_store import HEIVectorStore;"
        "from tests.embedding.service import Service;"
        "texts = [f'confidential {n}' for n in range(700)];"
        "store = HEIVectorStore(Service(quota=600, fatal=True), sys.argv[1]);"
        "store.add_texts(texts, batch_size=100)"
    )
    run = subprocess.run([sys.executable, "-c", program, path], cwd=Path(__file__).parents[2])
    assert run.returncode == -signal.SIGKILL


def assert_whole(path, seed=0):
    with Collection(path) as docs:
        assert sorted(record.text for record in docs.records()) == sorted(TEXTS)
        assert all(np.array_equal(r.vector, vector_of(r.text, seed)) for r in docs.records())
    assert kept(path) == 0 and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("load", [add, add_awaiting, sync, insert, insert_awaiting])
def test_a_retry_pays_again_only_for_its_spot_checks(path, load):
    first = fail(path, load)
    assert list(path.parent.iterdir()) == [path] and b"confidential" not in path.read_bytes()
    with Collection(path) as docs:
        assert (docs.count(), docs.search(np.ones(8)), docs.namespaces()) == (0, [], [])
    load(second := Service(), path)
    assert paid(first, second) == len(TEXTS) + SPOT_CHECKS
    assert_whole(path)


def test_a_killed_process_loses_nothing_and_a_torn_vector_is_not_trusted(path):
    kill(path)
    (left,) = Path(f"{path}-vectors").iterdir()
    contents = left.read_bytes()
    assert b"confidential" not in contents
    left.write_bytes(contents.replace(vector_of(TEXTS[5]).tobytes(), bytes(32)))
    add(service := Service(), path)
    assert paid(service) == 100 + SPOT_CHECKS + 1
    assert_whole(path)


def test_the_journal_of_a_living_write_is_left_alone(path):
    class Watched(Service):
        def embed_documents(self, texts):
            assert kept(path) == 0
            return super().embed_documents(texts)

    add(Watched(), path)
    assert_whole(path)


def test_another_models_vectors_are_not_used(path):
    fail(path, seed=1)
    add(Service(), path)
    assert_whole(path)


@settings(max_examples=25, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 39), st.integers(1, 9))), st.randoms())
def test_any_history_of_failures_ends_in_the_right_vectors(attempts, random):
    texts = TEXTS[:35] + TEXTS[:5]
    with Collection() as docs:
        for seed, quota, size in [*attempts, (0, None, 7)]:
            random.shuffle(texts)
            store = HEIVectorStore(Service(seed, quota=quota), docs, check_model=False)
            try:
                store.add_texts(texts, batch_size=size)
                break
            except ConnectionError:
                assert docs.count() == 0
        assert [record.text for record in docs.records()] == texts
        assert all(np.array_equal(r.vector, vector_of(r.text, seed)) for r in docs.records())
        assert not docs.entries(KEPT).find()


def test_a_small_quota_gets_there_in_the_end(path):
    services = [Service(quota=200) for _ in range(4)]
    for service in services[:-1]:
        with pytest.raises(ConnectionError):
            add(service, path)
    add(services[-1], path)
    assert paid(*services) == len(TEXTS) + 3 * SPOT_CHECKS
    assert_whole(path)


def test_a_failure_of_the_write_itself_keeps_every_vector(path):
    def refuse(*_, **__):
        raise StorageError("The disk is full.")

    with HEIVectorStore(service := Service(), path) as store, pytest.raises(StorageError):
        store.collection.write = refuse
        store.add_texts(TEXTS)
    add(service, path)
    assert paid(service) == len(TEXTS) + SPOT_CHECKS


def test_a_bad_vector_is_not_kept(path):
    class Glitch(Service):
        def embed_documents(self, texts):
            return [[np.nan] * 8 if t == TEXTS[50] else vector_of(t) for t in texts]

    with pytest.raises(InputError, match="Row 50 holds a NaN"):
        add(Glitch(), path)
    add(service := Service(), path)
    assert paid(service) == 1 + SPOT_CHECKS
    assert_whole(path)


def test_kept_vectors_go_with_a_clear_or_with_age(path, monkeypatch):
    fail(path)
    with Collection(path) as docs:
        docs.clear()
    assert kept(path) == 0
    fail(path)
    add(Service(), path, [f"other {n}" for n in range(200)])
    assert kept(path) == 600
    monkeypatch.setattr(journal, "LIFETIME", 0)
    add(Service(), path, [f"more {n}" for n in range(200)])
    assert kept(path) == 0


@pytest.mark.parametrize("remove", [Collection.drop, Collection.clear])
def test_what_a_killed_process_left_goes_with_the_collection(path, remove):
    with Collection(path) as docs:
        kill(path)
        remove(docs)
    assert list(path.parent.iterdir()) == [path] and kept(path) == 0


def test_a_load_that_succeeds_stores_each_vector_once(tmp_path):
    with HEIVectorStore(Service(), tmp_path / "one call") as store:
        store.add_texts(TEXTS, ids=TEXTS, batch_size=len(TEXTS))
    with HEIVectorStore(Service(), tmp_path / "many") as store:
        store.add_texts(TEXTS, ids=TEXTS, batch_size=100)
    one, many = (file.stat().st_size for file in tmp_path.iterdir())
    assert one == many


@pytest.mark.parametrize("take", [Path.touch, lambda name: name.symlink_to("nowhere")])
def test_an_add_resumes_where_no_journal_can_be_made(path, take):
    take(Path(f"{path}-vectors"))
    first, second = Service(quota=300), Service()
    with pytest.raises(ConnectionError):
        add(first, path)
    add(second, path)
    assert paid(first, second) == len(TEXTS) + SPOT_CHECKS

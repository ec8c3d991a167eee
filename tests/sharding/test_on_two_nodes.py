"""One file, so that the cluster starts once however the tests are spread over processes."""

import os
import pickle
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import ray
from langchain_tests.integration_tests import VectorStoreIntegrationTests
from langgraph.store.memory import InMemoryStore
from llama_index.core import Document, MockEmbedding, VectorStoreIndex

from hei_store import (
    Collection,
    Embedder,
    HEIVectorStore,
    InputError,
    MismatchError,
    NotFoundError,
    Record,
    ShardedCollection,
    StorageError,
)
from hei_store.adapters import llama_index
from hei_store.adapters.langchain import HEIDocStore
from hei_store.adapters.langgraph import HEIStore
from hei_store.analysis import evaluate
from hei_store.model.batches import Batch
from hei_store.model.entries import Entry, OutdatedError
from hei_store.sharding import calls, vocabulary
from hei_store.sharding.layout import Folder, home_of
from tests.formats import released
from tests.langchain.models import Model
from tests.langchain.parts import CLONES, chunks, index_texts, window
from tests.langgraph_adapter.test_oracle import Twins
from tests.synthetic import exact_top, recall_of, topical

QUERIES = topical(5, 6, seed=1)
ONE = np.ones((1, 6))
ON = [next(f"s{n}" for n in count() if home_of("", f"s{n}", 2) == shard) for shard in (0, 1)]


def contents(store, filter=None):
    return sorted(((r, r.vector.tolist()) for r in store.records(filter)), key=lambda r: r[0].id)


def actors(pattern):
    return [actor for name, actor in calls.running().items() if re.search(pattern, name)]


def model(name, seed):
    vector = topical(1, 8, seed)[0]
    return Embedder(name, lambda texts: [vector] * len(texts), lambda text: vector)


@contextmanager
def failing(file, statement):
    """Make one kind of statement on a shard's records fail, as a full disk would."""
    with closing(sqlite3.connect(file, isolation_level=None)) as sql:
        sql.execute(
            f"CREATE TRIGGER t BEFORE {statement} ON records BEGIN SELECT raise(FAIL, 'full'); END"
        )
        try:
            yield
        finally:
            sql.execute("DROP TRIGGER t")


def test_an_agents_memory_on_shards_agrees_with_the_oracle(sharded):
    index = {"embed": Model(size=6), "fields": ["text"]}
    store = HEIStore(sharded, index=index, check_model=False)
    twins = Twins(0, store, InMemoryStore(index=index))
    for step in [twins.write, twins.get, twins.search, twins.list_namespaces] * 15:
        step()
    count = sharded.count()
    store.put(("brief",), "a", {"text": "t"}, ttl=1e-9)
    assert (store.sweep_ttl(), sharded.count()) == (1, count)
    stale = sharded.entries("n").edit([Entry("a")], expected=[Entry("a", "never written")])
    with pytest.raises(OutdatedError):
        sharded.write(Batch.of([]), [], entries=stale)


def test_a_docstore_on_shards_keeps_its_documents(sharded):
    HEIDocStore(sharded).mset([("a", *chunks("parent"))])
    with pickle.loads(pickle.dumps(HEIDocStore(sharded))) as copied:
        assert copied.mget(list(copied.yield_keys())) == chunks("parent")


def test_placement_is_part_of_the_format():
    assert [home_of(key, None, 1000) for key in ("a", "é")] == [343, 743]
    assert home_of("other", "a", 1000) == home_of("a", None, 1000)


def test_exact_searches_equal_a_single_files(twins):
    sharded, single = twins
    lock = threading.Lock()  # which cannot travel, so the reranker must run here

    def rerank(question, passages):
        with lock:
            return [len(passage) for passage in passages]

    for options in [
        {},
        {"k": 700},
        {"filter": {"year": {"$gte": 2020}}},
        {"filter": lambda record: record.metadata["year"] % 2},
        {"text": "w3 v5", "mode": "keyword"},
        {"text": "w3 v5"},
        {"text": "w3 v5", "fusion": "rrf", "group_by": "team", "window": 1},
        {"mmr": 0.4, "min_score": 0.5},
        {"group_by": "$source", "window": 2, "filter": {"year": {"$lt": 2015}}},
        {"text": "w1", "mode": "dense", "rerank": rerank, "k": 3},
        {"text": "w3 v5", "mmr": 0.5, "k": 2, "fusion": "rrf"},
        {"text": "w3 v5", "offset": 45},
        {"text": "w1", "rerank": rerank, "k": 3, "offset": 19},
        {"offset": 595},
        {"group_by": ("team", "year"), "offset": 10},
        {"mode": "maxsim"},
    ]:
        for query in QUERIES:
            hits = sharded.search(query, recall=1.0, **options)
            assert hits and hits == single.search(query, recall=1.0, **options), options
    assert hits[0].vector.flags.writeable
    assert sharded.search_ids(query, recall=1.0) == single.search_ids(query, recall=1.0)
    assert sharded.search_many(QUERIES, 3, recall=1.0) == single.search_many(QUERIES, 3, recall=1.0)
    assert sharded.explain(QUERIES[0], filter={"year": 2001}).matching == 24


def test_a_keyword_search_takes_one_round_trip_until_the_words_change(twins):
    sharded, single = twins

    def trips(text):
        with patch.object(calls, "results", wraps=calls.results) as results:
            hits = sharded.search(QUERIES[0], text=text, recall=1.0)
        assert hits == single.search(QUERIES[0], text=text, recall=1.0)
        return results.call_count

    for rewritten in ("w3 w3", "v5 v5"):  # the second changes neither the rows nor the words' total
        for store in twins:
            store.upsert(["0"], ONE, [rewritten])
        assert trips("w3 v5") == 2
        assert [trips("w3") for _ in range(2 * vocabulary.PATIENCE)][-1] == 1
        assert trips("v5 unheard w1") == trips("") == 1


def test_other_reads_and_writes_equal_a_single_files(twins):
    def use(store):
        store.replace_source("doc3", ["new", "599", "0"], QUERIES[:3], ["x", "y", "z"])
        store.put([Record("own", QUERIES[0], source="doc4", owner="me", payload="p")])
        store.put([], replacing=["doc4", "doc5"], owner="me")
        store.update_metadata(["1", "100", "200", "1"], [{"a": 1}, {"a": 2}, {}, {"b": (3,)}])
        store.entries("notes").put([Entry("k", "v", "label"), Entry("gone")])
        store.calibrate(topical(200, 6, seed=2))
        store.compact()
        return (
            store.delete(filter={"year": 2003}),
            store.delete(iter(["2", "300", "nowhere"]), sources=["doc0"]),
            store.entries("notes").delete(["gone"]),
            store.entries("notes").find(["label"]),
            store.namespaces(),
            list(store.facets("year", {"team": {"$exists": True}}).items()),
            sorted(r.id for at in range(0, 700, 90) for r in store.records(offset=at, limit=90)),
            store.calibration_queries().tolist(),
            (store.count(), store.count({"team": "t1"}), store.info().count, store.sources()),
            store.get(["500", "nowhere", "1", "500"]),
            (contents(store), contents(store, {"team": "t2"}), store.check()),
        )

    assert use(twins[0]) == use(twins[1])


def test_no_method_of_a_collection_is_written_again_for_shards():
    own = {name for name in vars(ShardedCollection) if not name.startswith("_")}
    assert own == {"shards", "reshard", "stop"}


def test_a_read_of_one_commit_refuses_to_span_a_write(twins):
    sharded, _ = twins
    assert sharded.at_one_commit(sharded.count) == 600
    with pytest.raises(StorageError, match="changed as it was read"):
        sharded.at_one_commit(lambda: ShardedCollection(name="shared").delete(["1"]))


def test_separate_copies_of_a_shard_are_refused(sharded, nodes):
    first, second = nodes.files("store/shared/*.hei")
    copy = Path(shutil.copy(first, second.parent))
    try:
        with pytest.raises(StorageError, match="separate copies"):
            (folder := Folder("~/store/shared")).holders(folder.current())
    finally:
        copy.unlink()


def test_ties_come_shard_by_shard_and_oldest_first(sharded):
    sharded.upsert(list("dcba"), ONE.repeat(4, 0), sources=[ON[1], ON[0]] * 2)
    assert [hit.id for hit in sharded.search(ONE[0])] == ["c", "a", "d", "b"]


def test_bad_input_reaches_no_shard(sharded):
    sharded.upsert(["a"], ONE, sources=ON[:1])
    before, lock = sharded.info(), threading.Lock()
    with pytest.raises(InputError, match="Row 1 holds a NaN"):
        sharded.upsert(["b", "c"], [ONE[0], ONE[0] * np.nan], sources=ON)
    with pytest.raises(InputError, match="Row 1: Metadata key 'x'"):
        sharded.upsert(["b", "c"], QUERIES[:2], metadatas=[{}, {"x": object()}], sources=ON)
    with pytest.raises(NotFoundError, match="'nowhere'"):
        sharded.update_metadata(["a", "nowhere"], [{"x": 1}, {"x": 1}])
    with pytest.raises(InputError, match="use clear"):
        sharded.delete()
    with pytest.raises(InputError, match="Use a dict filter"):
        sharded.delete(filter=lambda record: lock.locked())
    with pytest.raises(ZeroDivisionError):
        sharded.count(lambda record: 1 / 0)
    with pytest.raises(InputError, match="each document on one shard"):
        sharded.search(ONE, mode="maxsim", group_by="team")
    with pytest.raises(StorageError, match="read-only"):
        ShardedCollection(name="shared", read_only=True).clear()
    assert sharded.info() == before


def test_opening_checks_what_is_recorded(running):
    with pytest.raises(MismatchError, match="has 2 shards, not 3"):
        ShardedCollection("~/store", "shared", shards=3)
    with pytest.raises(MismatchError, match="cosine"):
        ShardedCollection("~/store", "shared", metric="dot")
    with pytest.raises(NotFoundError, match="is running"):
        ShardedCollection(name="absent")
    with pytest.raises(InputError, match="cannot name a folder"):
        ShardedCollection("~/store", "../up", shards=2)


@pytest.mark.parametrize("options", [{}, {"shards": 1, "create": False}])
def test_opening_creates_nothing_unless_asked(nodes, options):
    with pytest.raises(NotFoundError, match="pass shards="):
        ShardedCollection("~/store", "unseen", **options)
    assert not nodes.files("store/unseen/*")


def test_it_is_evaluated_like_a_single_file(twins):
    ours, single = (evaluate(store, QUERIES, filter={"year": 2001}, recall=1.0) for store in twins)
    assert (ours.rows, ours.recall, ours.gold_recall, ours.candidates) == (24, 1, 1, 24)
    assert ours.plans == single.plans


class TestLangChain(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, sharded):
        with HEIVectorStore(self.get_embeddings(), ShardedCollection(name="shared")) as store:
            yield store


MODEL = TestLangChain.get_embeddings()  # the shared collection keeps the first model that it meets


def test_namespaces_keep_their_own_documents(sharded):
    store = HEIVectorStore(MODEL, sharded)
    for name in "ns":
        index_texts(store, name, f"{name}1", "terms", f"{name}2")
    assert [window(store, text) for text in ("n1", "s2")] == ["n1 terms n2", "s1 terms s2"]
    assert len(store.similarity_search("any", k=9, group_by="$source")) == 2
    index_texts(store, "n")
    assert window(store, "terms") == "s1 terms s2" and store.count() == 3


def test_source_key_tells_tenants_apart(sharded):
    store = HEIVectorStore(MODEL, sharded, source_key=("tenant", "source"))
    for tenant in "nsn":
        store.add_documents(chunks(f"{tenant}1", f"{tenant}2", tenant=tenant), replace_sources=True)
    assert window(store, "n2") == "n1 n2"
    with pytest.raises(InputError, match="source_key"):
        sharded.update_metadata([next(sharded.records({"tenant": "n"})).id], [{"tenant": "s"}])
    HEIVectorStore(path=sharded).delete(sources=[("n", "faq.md")])
    assert window(store, "s1") == "s1 s2" and store.count() == 2


@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_is_another_handle_that_closes_alone(sharded, clone):
    with clone(sharded) as twin:
        twin.upsert(["a"], ONE, ["owls"])
    with clone(HEIVectorStore(MODEL, sharded)) as store:
        assert store.similarity_search("owls")[0].id == "a"
    assert sharded.count() == 1
    with pytest.raises(StorageError, match="closed"):
        twin.count()


def test_a_pickled_handle_can_be_loaded_before_its_process_joins_the_cluster(sharded, nodes):
    sharded.upsert(["a"], ONE)
    program = f"""if True:
        import pickle, sys, pytest, ray
        docs = pickle.load(sys.stdin.buffer)
        with pytest.raises(ValueError, match="ray.init"):
            docs.count()
        ray.init({nodes.cluster.address!r}, log_to_driver=False)
        docs.upsert(["b"], [docs.get(["a"])[0].vector])
    """
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(sharded), check=True)
    assert sharded.count() == 2


def test_llama_index_accepts_it(sharded):
    context = llama_index.HEIVectorStore(sharded).storage_context()
    documents = [Document(text=f"About {key}.", id_=key) for key in ON]
    index = VectorStoreIndex.from_documents(documents, context, embed_model=MockEmbedding(6))
    index.delete_ref_doc(ON[0])
    assert [node.text for node in index.as_retriever().retrieve("?")] == [f"About {ON[1]}."]


def test_readers_see_each_id_once_while_two_clients_move_it(sharded):
    ids = list("abcdef")

    def move(turn):
        client = ShardedCollection(name="shared")
        for step in range(turn, turn + 15):
            client.upsert(ids, ONE.repeat(6, 0), sources=[ON[(step + n) % 2] for n in range(6)])

    sharded.upsert(ids, ONE.repeat(6, 0))
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(move, turn) for turn in (0, 1)]
        while not all(writer.done() for writer in writers):
            assert sharded.count() == 6
            assert sorted(hit.id for hit in sharded.search(ONE[0])) == ids
    assert [writer.result() for writer in writers] == [None, None]
    assert sorted(record.id for record in sharded.records()) == ids


def test_a_move_that_fails_to_arrive_keeps_the_old_row(sharded, nodes):
    sharded.upsert(["a"], ONE, ["old"], sources=ON[:1])
    with failing(nodes.files("store/shared/*.hei")[1], "INSERT"):
        with pytest.raises(StorageError, match="full"):
            sharded.upsert(["a"], ONE, ["new"], sources=ON[1:])
        assert [record.text for record in sharded.records()] == ["old"]
    sharded.upsert(["a"], ONE, ["new"], sources=ON[1:])
    assert [record.text for record in sharded.records()] == ["new"]


def test_a_half_made_move_is_never_seen_and_a_new_coordinator_finishes_it(sharded, nodes):
    sharded.upsert(["a"], ONE, ["old"], sources=ON[:1])
    with failing(nodes.files("store/shared/*.hei")[0], "DELETE"):
        with pytest.raises(StorageError, match="full"):
            sharded.upsert(["a"], ONE, ["new"], sources=ON[1:])
        with pytest.raises(StorageError, match="full"):
            sharded.count()
        ray.kill(*actors("shared/coordinator"), no_restart=False)
    assert [record.text for record in sharded.records()] == ["new"]


def test_a_shard_killed_during_writes_comes_back_with_every_acknowledged_row(sharded):
    acknowledged, halfway = [], threading.Event()

    def write():
        for batch in range(30):
            ids = [f"{batch}/{row}" for row in range(20)]
            sharded.upsert(ids, topical(20, 6, batch))
            acknowledged.extend(ids)
            if batch == 10:
                halfway.set()

    (victim,) = actors("shared/.*shard-1")
    process = victim.__ray_call__.remote(lambda _: os.getpid())
    with ThreadPoolExecutor() as pool:
        pid, writer = ray.get(process), pool.submit(write)
        assert halfway.wait(60)
        os.kill(pid, signal.SIGKILL)
        writer.result()
    assert ray.get(victim.__ray_call__.remote(lambda _: os.getpid())) != pid
    assert sorted(record.id for record in sharded.records()) == sorted(acknowledged)
    assert len(acknowledged) == 600 and sharded.check().ok


def test_a_missing_file_is_an_error_even_after_a_restart(twins, nodes, tmp_path):
    sharded, single = twins
    files = nodes.files("store/shared/*shard-1*")
    for file in files:
        shutil.move(file, tmp_path)
    with pytest.raises(StorageError, match=r"Shard 1 .* is missing"):
        sharded.search(ONE[0])
    (victim,) = actors("shared/.*shard-1")
    ray.kill(victim, no_restart=False)
    with pytest.raises(ray.exceptions.RayTaskError, match="A shard is missing"):
        ray.get(victim.begin.options(max_task_retries=-1).remote("term", None))
    for attempt in (sharded.count, lambda: ShardedCollection("~/store", "shared", shards=2)):
        with pytest.raises(StorageError, match="is missing"):
            attempt()
    assert not nodes.files("store/shared/*shard-1*")
    for file in files:
        shutil.move(tmp_path / file.name, file)
    assert contents(sharded) == contents(single)


def test_a_collection_outlives_its_creator_and_binds_empty_shards(nodes):
    program = (
        "import sys, ray, hei_store; ray.init(sys.argv[1]);"
        "hei_store.ShardedCollection('~/store', 'bound', shards=2, metric='dot')"
    )
    subprocess.run([sys.executable, "-c", program, nodes.cluster.address], check=True)
    first, rival = (ShardedCollection(name="bound", embedder=model(f"m{n}", n)) for n in (1, 2))
    plain = ShardedCollection(name="bound")
    first.upsert(["a"], np.ones((1, 8)), sources=ON[:1])
    with pytest.raises(MismatchError, match="vectors from m1"):
        rival.search(np.ones(8))
    with pytest.raises(MismatchError, match="vectors from m1"):
        rival.upsert(["b"], np.ones((1, 8)), sources=ON[1:])
    for attempt in (lambda: plain.upsert(["b"], ONE, sources=ON[1:]), lambda: plain.search(ONE[0])):
        with pytest.raises(MismatchError, match="has 6 dimensions"):
            attempt()
    with Collection(nodes.files("store/bound/*.hei")[1], "bound", read_only=True) as empty:
        info = empty.info()
    assert (info.count, info.dimension, info.model, info.config.metric) == (0, 8, "m1", "dot")
    assert plain.fingerprint().name == "m1"
    first.drop()
    assert not nodes.files("store/bound/*.hei*") and not actors("/bound/")
    with pytest.raises(StorageError):
        plain.count()


def test_default_recall_holds_and_resharding_survives_interruption(nodes):
    vectors, queries = topical(34_000), topical(200, seed=1)  # enough for two shards to train
    truth = [exact_top(vectors, query).astype(str) for query in queries]
    store = ShardedCollection("~/store", "large", shards=1)
    with store.bulk():
        store.upsert(map(str, range(len(vectors))), vectors)
        assert store.info().unsealed == len(vectors)
    store.entries("notes").put([Entry("k", "v")])
    before = contents(store)

    with ThreadPoolExecutor() as pool:
        resharding = pool.submit(store.reshard, 2)
        while not (nodes.files("store/large/*of-2.hei") or resharding.done()):
            time.sleep(0.005)
        ray.kill(*actors("large/coordinator"))
        with pytest.raises(StorageError, match="coordinator"):
            resharding.result()
    store, other = (ShardedCollection("~/store", "large", shards=1) for _ in range(2))
    assert store.count() == len(vectors) and not nodes.files("store/large/*of-2*")

    store.backup("~/copy")
    store.reshard(2)
    assert (other.shards, other.info().unsealed) == (2, 0) and contents(other) == before
    assert other.entries("notes").find() == [Entry("k", "v")]
    assert "exact" not in other.explain(queries[0]).plan
    assert recall_of([[h.id for h in hits] for hits in other.search_many(queries)], truth) >= 0.985

    store.stop()
    for file in nodes.files("copy/large/*"):  # as if it had stopped between switching and sweeping
        shutil.copy(file, file.parents[2] / "store/large")
    store = ShardedCollection("~/store", "large", shards=2)
    assert store.count() == len(vectors) and not nodes.files("store/large/*of-1*")
    store.stop()


def test_shards_that_the_first_release_wrote_open_whole_and_go_on(nodes):
    stored = Path(released.__file__).with_name("format-1-sharded") / "docs"
    for disk, pattern in [("a", "*shard-0*"), ("a", "*.ready"), ("b", "*shard-1*")]:
        (folder := nodes.root / disk / "old" / "docs").mkdir(parents=True, exist_ok=True)
        shutil.copy(*stored.glob(pattern), folder)
    expected = {str(n): released.sharded_record(n) for n in range(released.SHARDED_ROWS)}
    docs = ShardedCollection("~/old", "docs")
    assert (docs.shards, docs.count()) == (2, len(expected) + 6)
    assert docs.get(list(expected)) == list(expected.values())
    for record in (expected["3"], expected["77"], expected["699"]):
        assert docs.search(record.vector, 1)[0].id == record.id
        assert docs.search(text=f"part{record.id}")[0].id == record.id
        assert [hit.id for hit in docs.search(np.ones(8), filter=record.metadata)] == [record.id]

    result = released.index_with_langchain(docs, {"birds": released.TOPICS["birds"]})
    assert (result["num_added"], result["num_skipped"], result["num_deleted"]) == (0, 2, 4)
    docs.put(expected.values())
    docs.update_metadata(["100", "200"], [{"n": -1}] * 2)
    assert (docs.count(), docs.count({"n": -1})) == (len(expected) + 2, 2)
    assert docs.check().problems == ()
    docs.stop()


def test_the_manual_runs(nodes, tmp_path, monkeypatch):
    """Its blocks are marked `py`, which keeps them from the test that has no cluster."""
    page, namespace = Path(__file__).parents[2] / "docs" / "sharding.md", {}
    monkeypatch.chdir(tmp_path)
    with patch("ray.init"):
        for code in re.findall(r"```py\n(.*?)```", page.read_text(), re.DOTALL):
            exec(code, namespace)
    assert len(list(tmp_path.rglob("*.hei"))) == 3 and not actors(str(tmp_path))


def test_a_lost_node_is_an_error_until_its_disk_is_back(twins, nodes):
    sharded, single = twins
    assert {file.parents[2].name for file in nodes.files("store/shared/*.hei")} == {"a", "b"}
    nodes.lose("b")
    with pytest.raises(StorageError):
        sharded.search(ONE[0])
    with pytest.raises(StorageError):
        sharded.upsert(["a"], ONE)
    nodes.start("b")
    assert contents(sharded) == contents(single)
    assert len(nodes.files("store/shared/*.hei")) == 2

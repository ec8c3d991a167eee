import asyncio
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.base import GetOp, InvalidNamespaceError, PutOp, SearchOp

from hei_store import Collection, HEIVectorStore, InputError, MismatchError, StorageError
from hei_store.adapters.langchain import embedder_of
from hei_store.adapters.langgraph import HEIStore
from hei_store.cli.opening import existing
from hei_store.storage import writing
from hei_store.transfer import export_file, import_file, reembed
from tests.langchain.models import AsyncOnly, Model
from tests.langchain.parts import CLONES
from tests.langgraph_adapter.parts import NS, keys_of


class State(TypedDict):
    said: str
    recalled: list[str]


def graph_on(store):
    def remember(state: State, runtime: Runtime[dict]):
        namespace = "memories", runtime.context["user"]
        found = runtime.store.search(namespace, query=state["said"], limit=1)
        runtime.store.put(namespace, state["said"], {"text": state["said"]})
        return {"recalled": keys_of(found)}

    graph = StateGraph(State, dict).add_node(remember).add_edge(START, "remember")
    return graph.compile(store=store)


async def test_a_graph_remembers_for_each_user_across_runs(path, index):
    with HEIStore(path, index=index) as store:
        for said in ("I like tea.", "I keep bees."):
            graph_on(store).invoke({"said": said}, context={"user": "1"})
    with HEIStore(path, index=index) as store:
        for user, recalled in ("1", ["I keep bees."]), ("10", []):
            state = await graph_on(store).ainvoke({"said": "I keep bees."}, context={"user": user})
            assert state["recalled"] == recalled


def test_a_put_replaces_the_vectors_and_keeps_the_items_age_and_place(store):
    store.put(NS, "z", {"text": "old", "notes": ["x", "y"]}, index=["notes[*]"])
    store.put(NS, "a", {"text": "unembedded"}, index=False)
    store.put(NS, "m", {"text": "other"})
    before = store.get(NS, "z")
    store.put(NS, "z", {"text": "new"})
    after = store.get(NS, "z")
    assert before.updated_at == before.created_at == after.created_at < after.updated_at
    assert keys_of(store.search(NS)) == ["z", "a", "m"]
    assert sorted(record.text for record in store.collection.records()) == ["new", "other"]
    store.delete(NS, "z")
    assert store.collection.count() == 1


def test_dates_are_stored_embedded_and_compared(path, model):
    with HEIStore(path, index={"embed": model}) as store:
        for day in (1, 2, 3):
            store.put(NS, day, {"on": date(2025, 1, day), "iso": f"2025-01-0{day}", "pair": (1, 2)})
        store.put(NS, "undated", {"on": "never"})
        assert store.get(NS, 1).value == {
            "on": date(2025, 1, 1),
            "iso": "2025-01-01",
            "pair": (1, 2),
        }
        for wanted in (
            {"on": {"$gt": datetime(2025, 1, 2, tzinfo=UTC)}},
            {"iso": {"$gt": "2025-01-02"}},
        ):
            for query in (None, "when"):
                assert keys_of(store.search(NS, query=query, filter=wanted)) == ["3"]


def test_nan_is_not_none(store):
    store.put(NS, "a", {"text": "t", "n": float("nan")})
    for wanted, keys in (None, []), ({"$ne": None}, ["a"]), ({"$gt": 0}, []):
        assert keys_of(store.search(NS, query="t", filter={"n": wanted})) == keys


def test_a_batch_reads_first_and_pays_once_for_a_text(store, model):
    store.put(NS, "a", {"text": "old"})
    puts = [PutOp(NS, key, {"text": "same"}) for key in "aab"]
    *_, item, found = store.batch([*puts, GetOp(NS, "a"), SearchOp(NS)])
    assert (item.value, keys_of(found), model.batches[-1]) == ({"text": "old"}, ["a"], ["same"])
    assert [item.score for item in store.search(NS, query="same")] == pytest.approx([1, 1])


def test_many_items_are_searched_through_the_stored_index(store):
    values = [{"text": f"t{n}", "n": n, "rows": [{"odd": n % 50 == 7}]} for n in range(1200)]
    store.batch([PutOp(("u", str(v["n"] % 2)), str(v["n"]), v) for v in values])
    assert store.collection.info().unsealed == 0
    assert keys_of(store.search(("u", "1"), query="t33", limit=1)) == ["33"]
    assert keys_of(store.search(("u", "0"), query="t33", filter={"n": {"$lt": 2}})) == ["0"]
    assert len(store.search((), query="t", filter={"rows": [{"odd": True}]}, limit=99)) == 24
    assert keys_of(store.search((), offset=1198, limit=sys.maxsize)) == ["1197", "1199"]


def test_pages_of_an_approximate_search_never_repeat_an_item():
    with HEIStore(index={"embed": Model(size=64)}, recall=0.5) as store:
        store.batch([PutOp(NS, str(n), {"n": n}) for n in range(3000)])
        pages = [store.search(NS, query="q", offset=5 * page, limit=5) for page in range(12)]
    assert len({item.key for page in pages for item in page}) == 60


def test_a_put_that_fails_changes_nothing(store, model, monkeypatch):
    store.put(NS, "a", {"text": "old"})
    model.table["bad"] = [float("nan")] * 8
    with pytest.raises(InputError, match="NaN"):
        store.batch([PutOp(NS, "a", None), PutOp(NS, "b", {"text": "bad"})])

    def fail(*_):
        raise OSError("after the entry was written")

    monkeypatch.setattr(writing, "change", fail)
    with pytest.raises(OSError, match="after the entry"):
        store.put(NS, "a", {"text": "new"})
    (item,) = store.search((), query="old")
    assert (item.value, item.score) == ({"text": "old"}, pytest.approx(1))


def test_a_score_is_that_of_the_value_returned_though_a_writer_intervenes(store, monkeypatch):
    store.put(NS, "a", {"text": "old"})
    search = store.collection.search

    def overtaken(*arguments, **options):
        monkeypatch.undo()
        hits = search(*arguments, **options)
        store.put(NS, "a", {"text": "new"})
        return hits

    monkeypatch.setattr(store.collection, "search", overtaken)
    (item,) = store.search(NS, query="new")
    assert (item.value, item.score) == ({"text": "new"}, pytest.approx(1))


def rewrite(store, writer):
    with store:
        for n in range(20):
            notes = [f"{writer} {n} {part}" for part in range(1 + n % 3)]
            store.put(NS, "shared", {"notes": notes}, index=["notes[*]"])
            store.put(("own", str(writer)), n, {}, index=False)


def test_processes_that_rewrite_one_item_leave_it_with_its_own_vectors(store):
    start = multiprocessing.get_context("fork").Process
    workers = [start(target=rewrite, args=(store, writer)) for writer in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(store.search(("own",), limit=99)) == 60
    assert [r.text for r in store.collection.records()] == store.get(NS, "shared").value["notes"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.put(NS, "k", {"text": "t", "pet": object()}), "'k'.*'pet' holds"),
        (lambda s: s.put(NS, "k", ["text"]), "must be a dict, not list"),
        (lambda s: s.put(NS, "k", {"text": "t"}, index="text"), "index must be a list"),
        (lambda s: s.put(NS, "k", {"text": "t"}, ttl=-1), "minutes above 0"),
        (lambda s: s.put(NS, "k" * 5000, {"text": "t"}), "limit is 4,000"),
        (lambda s: s.put(("é" * 1500,), "k", {"text": "t"}), "namespace is too long"),
        (lambda s: s.put("users", "k", {"text": "t"}), "must be a tuple"),
        (lambda s: s.search("users"), "must be a tuple"),
        (lambda s: s.search(NS, filter={"n": {"$in": [1]}}), r"Unknown filter operator '\$in'"),
        (lambda s: s.search(NS, filter={"n": {"$gt": None}}), "needs a number"),
        (lambda s: s.search(NS, filter="n"), "must be a dict"),
        (lambda s: s.search(NS, query=7), "must be a string"),
        (lambda s: s.search(NS, offset=-1), "offset must be"),
        (lambda s: s.list_namespaces(max_depth=-1), "max_depth must be"),
        (lambda s: s.batch(["get"]), "LangGraph's operations"),
        (lambda s: HEIStore(index={"dims": 8}), "embed"),
        (
            lambda s: HEIStore(index={"embed": Model(), "text_fields": []}),
            "Use dims, embed, fields",
        ),
        (lambda s: HEIStore(ttl={"default_ttl": "1"}), "default_ttl must be"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_paid(store, model, call, message):
    with pytest.raises(InputError, match=message):
        call(store)
    assert (model.batches, store.search(())) == ([], [])


def test_a_label_with_a_dot_cannot_reach_another_namespace(store):
    store.put(NS, "k", {})
    for op in GetOp(("users.1",), "k"), SearchOp(("users.1",)), PutOp(("users.1",), "k", None):
        with pytest.raises(InvalidNamespaceError):
            store.batch([op])


def test_another_model_or_dimension_is_refused(store, path, model):
    store.put(NS, "a", {"text": "t"})
    with HEIStore(path, index={"embed": Model(model_name="other")}) as other:
        for call in (lambda: other.put(NS, "b", {}), lambda: other.search(NS, query="t")):
            with pytest.raises(MismatchError, match="from hashing; this model, other"):
                call()
    with HEIStore(index={"embed": model, "dims": 9}) as wrong:
        with pytest.raises(MismatchError, match=r"gives 8 dimensions, but .* is 9"):
            wrong.put(NS, "a", {})
        assert wrong.get(NS, "a") is None


def test_one_file_opens_with_and_without_an_index(path, index):
    with HEIStore(path) as plain, HEIStore(path, index=index) as indexed:
        plain.put(NS, "early", {"text": "a"}, index=["text"])
        indexed.put(NS, "late", {"text": "b"})
        assert keys_of(plain.search(NS, query="b")) == ["early", "late"]
        assert keys_of(indexed.search(NS, query="b")) == ["late", "early"]
        plain.put(NS, "late", {"text": "c"})
        assert [item.score for item in indexed.search(NS, query="b")] == [None, None]


async def test_async_calls_await_the_model(model):
    with HEIStore(index={"embed": AsyncOnly(model), "fields": ["text"]}) as store:
        await asyncio.gather(*(store.aput(NS, n, {"text": f"t{n}"}) for n in range(8)))
        await store.adelete(NS, "0")
        assert keys_of(await store.asearch(NS, query="t3", limit=1)) == ["3"]
        assert (await store.aget(NS, "0"), await store.alist_namespaces()) == (None, [NS])


def test_an_async_function_is_checked_though_it_needs_the_loops_only_thread(path, model):
    async def use(model):
        async def embed(texts):
            return await asyncio.to_thread(model.embed_documents, texts)

        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        with HEIStore(path, index={"embed": embed, "fields": ["text"]}) as store:
            await asyncio.gather(*(store.aput(NS, n, {"text": f"t{n}"}) for n in range(8)))
            return keys_of(await store.asearch(NS, query="t3", limit=1))

    assert asyncio.run(use(model)) == ["3"]
    assert sum(map(len, model.batches)) == 4 + 8 + 1
    with pytest.raises(MismatchError):
        asyncio.run(use(Model(model_name="other")))


@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_is_another_handle(store, clone):
    store.start_ttl_sweeper()
    with clone(store) as twin:
        twin.put(NS, "a", {"text": "t"})
    assert keys_of(store.search(NS, query="t")) == ["a"]
    with pytest.raises(StorageError, match="closed"):
        twin.get(NS, "a")


def test_an_open_collection_stays_its_owners(path, index):
    with Collection(path, "mine") as collection:
        with HEIStore(collection, index=index) as store:
            store.put(NS, "a", {"text": "t"})
        assert collection.count() == 1


def test_memory_lives_beside_the_documents_and_moves_as_they_do(path, index, model, tmp_path):
    with HEIStore(path, index=index) as store, HEIVectorStore(model, path, "docs") as documents:
        store.put(NS, "a", {"text": "t"})
        store.put(NS, "b", {}, ttl=5)
        documents.clear()
        export_file(store.collection, tmp_path / "memory.jsonl")
        before = store.search(NS)
    with existing(path, None) as chosen:
        assert chosen.name == "docs"
    import_file(tmp_path / "memory.jsonl", moved := tmp_path / "moved.hei")
    reembed(moved, embedder_of(other := Model(size=4, model_name="other")), "langgraph")
    with HEIStore(moved, index={"embed": other}) as store:
        assert (found := store.search(NS, query="t")) == before
        assert [item.score for item in found] == [pytest.approx(1), None]


def test_a_missing_extra_names_the_install_command():
    code = "import sys; sys.modules['langgraph'] = None; import hei_store.adapters.langgraph"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "hei-store[langgraph]"' in run.stderr

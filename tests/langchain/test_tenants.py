"""Documents of one name that belong to different syncs, namespaces or tenants."""

import asyncio
import json
import random
from pathlib import Path

import pytest
from langchain_core.documents import Document
from langchain_core.indexing import aindex, index
from llama_index.core import MockEmbedding
from typer.testing import CliRunner

from hei_store import HEIVectorStore, InputError, MismatchError
from hei_store.adapters.langchain import HEIRecordManager
from hei_store.adapters.llama_index import HEIVectorStoreIndex
from hei_store.cli.app import app
from hei_store.ingest import sync_documents
from hei_store.model.entries import Entry
from tests.embedding.service import Service
from tests.langchain.parts import chunks, contents, index_texts, window

KEY = ("tenant", "source")
FULL = {"cleanup": "full", "key_encoder": "sha256"}


def by_sync(store, tenant, documents):
    sync_documents(store, documents, name=tenant)


def by_namespace(store, tenant, documents):
    index(documents, HEIRecordManager(store, tenant), store, batch_size=2, **FULL)


def by_async_namespace(store, tenant, documents):
    asyncio.run(aindex(documents, HEIRecordManager(store, tenant), store, **FULL))


def by_replacing(store, tenant, documents):
    store.add_documents(documents, replace_sources=True)


def by_one_manager(store, tenant, documents):
    options = {"cleanup": "scoped_full", "source_id_key": "source", "cleanup_batch_size": 1}
    index(documents, HEIRecordManager(store), store, **FULL | options)


WRITERS = [
    *((write, key) for write in (by_sync, by_namespace, by_async_namespace) for key in (None, KEY)),
    (by_replacing, KEY),
    (by_one_manager, KEY),
]


@pytest.fixture(params=WRITERS)
def shared(request, model, path):
    """Each of two tenants has a faq.md, and the first has edited its own since."""
    write, key = request.param
    with HEIVectorStore(model, path, source_key=key) as store:
        for texts in ("n1", "n0", "n3"), ("s1", "s2", "s3"), ("n1", "n2", "n3"):
            write(store, texts[0][0], chunks(*texts, tenant=texts[0][0]))
        yield store


def test_windows_and_groups_keep_to_one_tenants_document(shared):
    assert [window(shared, text) for text in ("n3", "s1")] == ["n1 n2 n3", "s1 s2 s3"]
    (near,) = shared.similarity_search("n2", k=1, window=1, filter={"tenant": "n"})
    assert near.page_content == "n1\nn2\nn3"
    for options in {"group_by": "$source"}, {"mode": "maxsim"}:
        found = shared.similarity_search("n1", k=9, **options)
        assert [document.metadata["tenant"] for document in found] == ["n", "s"]


def test_llama_index_and_the_command_line_see_the_same_documents(shared, path):
    expected = ["n1\nn2\nn3", "s1\ns2\ns3"]
    options = {"path": path, "embed_model": MockEmbedding(8), "check_model": False}
    with HEIVectorStoreIndex(**options) as nodes:
        retriever = nodes.as_retriever(similarity_top_k=9, group_by="$source", window=9)
        assert sorted(node.text for node in retriever.retrieve("any")) == expected
    flags = ["--mode", "keyword", "--per-source", "--window", "9", "--json"]
    result = CliRunner().invoke(app, ["search", "n1 s1", "--store", str(path), *flags])
    assert sorted(hit["text"] for hit in json.loads(result.stdout)["hits"]) == expected


@pytest.mark.parametrize("write", [by_sync, by_namespace])
def test_a_chunk_that_is_edited_by_hand_stays_in_its_document(store, write):
    write(store, "n", chunks("n1", "n2", "n3"))
    store.add_documents(chunks("other"))
    store.add_documents(chunks("new"), ids=[store.similarity_search("n2", k=1)[0].id])
    assert [window(store, text) for text in ("n1", "new", "other")] == [*["n1 new n3"] * 2, "other"]


@pytest.mark.parametrize("write", [by_namespace, by_async_namespace])
def test_a_namespace_writes_each_new_chunk_once(store, write):
    write(store, "n", chunks("n1", "n2", "n3"))
    assert store.collection.info().deleted == 0


@pytest.mark.parametrize("write", [by_namespace, by_async_namespace])
@pytest.mark.parametrize("names", [("n", "s"), ("default", "s"), ("s", "default")])
def test_a_shared_chunk_stays_until_the_last_namespace_drops_it(store, write, names):
    for name in names:
        write(store, name, chunks("terms"))
    assert store.count() == 1
    for name, left in zip(names, (1, 0), strict=True):
        write(store, name, [])
        assert store.count() == left and HEIRecordManager(store, name).list_keys() == []


def test_two_clean_ups_at_once_leave_no_chunk_behind(store):
    managers = [HEIRecordManager(store, name) for name in "ns"]
    for name in "ns":
        index_texts(store, name, "terms")
    listings = [manager.list_keys() for manager in managers]
    for keys in listings:
        store.delete(keys)
    for manager, keys in zip(managers, listings, strict=True):
        manager.delete_keys(keys)
    assert store.count() == 0


@pytest.mark.parametrize("seed", range(8))
def test_namespaces_that_share_chunks_each_read_in_their_own_order(store, seed):
    rng, documents = random.Random(seed), {}
    for _ in range(8):
        name = rng.choice(["default", "n", "s"])
        texts = [f"{name}{n}" for n in rng.sample(range(6), rng.randint(1, 4))]
        common = [f"common{n}" for n in range(3) if rng.random() < 0.7]
        for text, at in zip(
            common, sorted(rng.sample(range(len(texts) + len(common)), len(common))), strict=True
        ):
            texts.insert(at, text)
        documents[name] = texts
        index_texts(store, name, *texts, batch_size=rng.choice([2, 100]))
        assert contents(store) == sorted({text for texts in documents.values() for text in texts})
        for owner, texts in documents.items():
            own = next(text for text in texts if text.startswith(owner))
            assert window(store, own).split() == texts


def test_a_run_adopts_the_chunks_that_its_namespace_noted_without_an_owner(store):
    for name in "ns":
        store.add_documents(chunks(f"{name}1", f"{name}2"), ids=[f"{name}1", f"{name}2"])
        store.collection.entries(f"langchain/{name}").put(
            Entry(f"{name}{n}", "stored") for n in "12"
        )
    options = {"key_encoder": lambda document: document.page_content}
    assert (
        index(chunks("n1", "n2"), HEIRecordManager(store, "n"), store, **options)["num_added"] == 0
    )
    assert [window(store, text) for text in ("n1", "s1")] == ["n1 n2", "s1 s2"]


async def test_every_constructor_takes_source_key(model):
    documents = [*chunks("n", tenant="n"), *chunks("s", tenant="s")]
    texts, metadatas = ["n", "s"], [document.metadata for document in documents]
    pairs = list(zip(texts, model.embed_documents(texts), strict=True))
    for store in (
        HEIVectorStore.from_documents(documents, model, source_key=KEY),
        HEIVectorStore.from_texts(texts, model, metadatas, source_key=list(KEY)),
        HEIVectorStore.from_embeddings(pairs, model, metadatas, source_key=KEY),
        await HEIVectorStore.afrom_documents(documents, model, source_key=KEY),
        await HEIVectorStore.afrom_texts(texts, model, metadatas, source_key=KEY),
    ):
        await store.aadd_documents(chunks("n2", tenant="n"), replace_sources=True)
        assert contents(store) == ["n2", "s"]


@pytest.fixture
def keyed(model):
    store = HEIVectorStore(model, source_key=KEY)
    store.add_documents([*chunks("n", tenant="n"), *chunks("s", tenant=7), *chunks("nobody's")])
    store.add_texts(["loose"], [{"tenant": "n"}])
    return store


@pytest.mark.parametrize(
    ("arguments", "gone"),
    [
        ({"sources": [("n", "faq.md")]}, {"n"}),
        ({"sources": [(7, Path("faq.md")), (None, "faq.md")]}, {"s", "nobody's"}),
        ({"sources": ['["n", "faq.md"]']}, {"n"}),
        ({"sources": ["faq.md"], "filter": {"tenant": "n"}}, {"n"}),
        ({"sources": ["faq.md"]}, {"n", "s", "nobody's"}),
        ({"sources": ["n"]}, set()),
    ],
)
def test_deleting_by_source(keyed, arguments, gone):
    before = set(contents(keyed))
    keyed.delete(**arguments)
    assert before - set(contents(keyed)) == gone


def test_a_source_of_the_wrong_shape_is_refused(keyed, store):
    for target, source in (keyed, ("n",)), (keyed, ("n", None)), (store, ("n", "faq.md")):
        with pytest.raises(InputError, match="must be a name, or values for"):
            target.delete(sources=[source])


def test_a_chunk_that_lacks_a_key_replaces_no_tenants_chunks(keyed):
    keyed.add_documents(chunks("anyone's"), replace_sources=True)
    keyed.add_texts(["loose too"], [{"tenant": "n"}], replace_sources=True)
    assert contents(keyed) == ["anyone's", "loose", "loose too", "n", "s"]
    with pytest.raises(InputError, match=r'Row 0 has no source.*metadata\["source"\]'):
        sync_documents(keyed, [Document("loose", metadata={"tenant": "n"})], name="n")


def test_different_values_never_make_one_source(model):
    store, long = HEIVectorStore(model, source_key=KEY), "x" * 5000
    pairs = [("a/b", "c"), ("a", "b/c"), ('a", "b', "c"), ("None", "c"), (None, "c")]
    pairs += [(["a"], "c"), (["b"], "c"), (long, "1"), (long, "2")]
    for tenant, source in pairs * 2:
        store.add_texts(["text"], [{"tenant": tenant, "source": source}], replace_sources=True)
    assert store.count() == len(pairs)


def test_chunks_whose_source_is_missing_are_not_one_document(store):
    for text in "ab":
        store.add_texts([text], [{"source": float("nan")}], replace_sources=True)
    assert [window(store, text) for text in "ab"] == ["a", "b"]


def test_one_sync_holds_several_tenants_and_keeps_those_named(model):
    store = HEIVectorStore(model, source_key=KEY)
    sync_documents(store, [chunks(name, tenant=name)[0] for name in "nse"], name="all")
    assert window(store, "n") == "n"
    assert sync_documents(store, [], name="all", keep=["faq.md"]).removed == []
    sync_documents(store, [], name="all", keep=[("s", "faq.md")])
    assert contents(store) == ["s"]


def test_the_file_records_source_key_and_refuses_another(model, path):
    with (
        HEIVectorStore(model, path) as earlier,
        HEIVectorStore(model, path, source_key=KEY) as store,
    ):
        store.clear()
        for tenant in "ns":
            earlier.add_documents(chunks(tenant, tenant=tenant), replace_sources=True)
        assert contents(store) == ["n", "s"]
    with HEIVectorStore(model, path, read_only=True) as store:
        assert store.source_key == KEY
    for other in "source", ("team", "source"):
        with pytest.raises(MismatchError, match="tenant"):
            HEIVectorStore(model, path, source_key=other)
    assert list(path.parent.iterdir()) == [path]


def test_a_store_that_was_written_without_source_key_takes_one_on(model, path):
    with HEIVectorStore(model, path) as store:
        store.add_documents([*chunks("n1", "n2", tenant="n"), *chunks("s1", tenant="s")])
        sync_documents(store, chunks("e1", "e2", tenant="e"), name="e")
        store.collection.upsert(["other"], [model.embed_query("x")], ["x"], sources=["theirs"])
    with pytest.raises(MismatchError, match="once for writing"):
        HEIVectorStore(model, path, source_key=KEY, read_only=True)
    with HEIVectorStore(model, path, source_key=KEY) as store:
        assert window(store, "n2") == "n1 n2"
        store.add_documents(chunks("s2", tenant="s"), replace_sources=True)
        assert sync_documents(store, chunks("e1", tenant="e"), name="e").embedded == 0
        assert contents(store) == ["e1", "n1", "n2", "s2", "x"]
        assert store.collection.get(["other"])[0].source == "theirs"


@pytest.mark.parametrize("key", [(), ("a", "a"), {"a", "b"}, 5, ["a", 5]])
def test_a_malformed_source_key_creates_nothing(model, path, key):
    with pytest.raises(InputError, match="source_key"):
        HEIVectorStore(model, path, source_key=key)
    assert not path.exists()


def test_a_tenant_that_pandas_made_a_float_is_the_same_tenant():
    with HEIVectorStore(Service(), source_key=KEY) as store:
        for text, tenant in ("old", 7), ("other", 7.5), ("new", 7.0):
            store.add_texts([text], [{"tenant": tenant, "source": "a"}], replace_sources=True)
        assert [record.text for record in store.collection.records()] == ["other", "new"]


@pytest.mark.parametrize("name", ["caf\udce9.md", 7.0])
def test_any_name_alone_deletes_its_documents(name):
    with HEIVectorStore(Service(), source_key=KEY) as store:
        store.add_texts(["a", "b"], [{"tenant": "north", "source": s} for s in (name, "b.md")])
        store.delete(sources=[name])
        assert [record.text for record in store.collection.records()] == ["b"]


@pytest.mark.parametrize(("change", "merge"), [({"tenant": "south"}, True), ({"n": 1}, False)])
def test_an_update_cannot_leave_a_chunk_in_another_tenants_document(change, merge):
    north = {"tenant": "north", "source": "a"}
    with HEIVectorStore(Service(), source_key=KEY) as store:
        store.add_texts(["moved"], [north], ids=["x"])
        with pytest.raises(InputError, match="source_key"):
            store.collection.update_metadata(["x"], [change], merge=merge)
        store.collection.update_metadata(["x"], [north | {"seen": True}], merge=merge)
        store.add_texts(["moved"], [north | {"tenant": "south"}], ids=["x"])
        store.add_texts(["new"], [north], replace_sources=True)
        assert store.count() == 2

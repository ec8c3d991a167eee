import numpy as np
import pytest
from llama_index.core.schema import TextNode

from hei_store import Collection, InputError, list_collections
from hei_store.adapters.llama_index import records_of
from hei_store.embedding.embedder import BATCH
from hei_store.ingest import sync
from hei_store.transfer import reembed
from tests.ingest.parts import Counting, chunks, texts_by_source

SOURCES = {"a": [f"text {n}" for n in range(2 * BATCH + 10)]}


@pytest.fixture
def old(path):
    with Collection(path, metric="dot") as collection:
        sync(collection, chunks(**SOURCES), Counting().embedder, name="s")
        yield collection


def interrupted(path, model):
    def stop():
        if model.seen:
            raise KeyboardInterrupt

    model.before = stop
    with pytest.raises(KeyboardInterrupt):
        reembed(path, model.embedder)
    model.before = lambda: None


def assert_moved(path, model):
    (info,) = list_collections(path)
    assert (info.name, info.model, info.config.metric) == ("default", model.embedder.name, "dot")
    with Collection(path) as new:
        assert all(np.array_equal(r.vector, model.vector(r.text)) for r in new.records())


def test_an_interruption_leaves_the_old_collection_and_the_next_run_resumes(path, old):
    model = Counting(seed=1, dimension=12)
    interrupted(path, model)
    assert old.info().dimension == 8 and texts_by_source(old) == SOURCES
    assert reembed(path, model.embedder).embedded == BATCH + 10
    assert model.seen == SOURCES["a"]
    assert_moved(path, model)
    with Collection(path) as new:
        assert sync(new, chunks(**SOURCES), model.embedder, name="s").unchanged == ["a"]


def test_the_remains_of_a_move_to_another_model_are_not_mixed_in(path, old):
    interrupted(path, Counting(seed=1))
    reembed(path, (model := Counting(seed=2)).embedder)
    assert_moved(path, model)


def test_writes_made_meanwhile_are_carried_over(path, old):
    model, ids = Counting(seed=1), [record.id for record in old.records()]
    old.update_metadata([ids[2]], [{"flag": 1}])

    def write():
        if len(model.seen) == BATCH:
            old.delete([ids[0]])
            old.upsert([ids[1], "new"], np.ones((2, 8)), ["edited", "added"])
            old.update_metadata([ids[2]], [{"flag": True}])

    model.before = write
    assert reembed(path, model.embedder).embedded == len(ids) + 2
    assert_moved(path, model)
    with Collection(path) as new:
        found = new.get([*ids[:3], "new"])
    assert [record.text for record in found] == ["edited", "text 2", "added"]
    assert found[1].metadata["flag"] is True


def test_a_node_is_embedded_with_its_metadata_as_before(path):
    (record,) = records_of([TextNode(text="body", metadata={"title": "T"}, embedding=[1.0])])
    with Collection(path) as old:
        old.put([record])
    reembed(path, (model := Counting()).embedder)
    assert model.seen == ["title: T\n\nbody"]


def test_a_record_without_text_stops_it_before_it_starts(path, old):
    old.upsert(["image"], np.ones((1, 8)))
    with pytest.raises(InputError, match="'image' has no text"):
        reembed(path, (model := Counting(seed=1)).embedder)
    assert not model.seen and len(list_collections(path)) == 1


def test_a_text_that_many_records_share_is_embedded_once(path):
    with Collection(path, metric="dot") as old:
        old.upsert(map(str, range(2 * BATCH)), np.ones((2 * BATCH, 8)), ["footer"] * 2 * BATCH)
    model = Counting(seed=1)
    assert reembed(path, model.embedder).embedded == 1
    assert_moved(path, model)

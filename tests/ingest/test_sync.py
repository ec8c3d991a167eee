import itertools
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hei_store import Collection, InputError, MismatchError, Record
from hei_store.embedding.embedder import BATCH
from hei_store.ingest import sync
from hei_store.ingest.engine import Source, Sync
from hei_store.model.entries import Entries
from tests.ingest.parts import Counting, chunks, count_reads, texts_by_source


@pytest.fixture
def docs(path):
    with Collection(path) as collection:
        yield collection


@pytest.fixture
def model():
    return Counting()


STATES = st.dictionaries(
    st.sampled_from("abcd"), st.lists(st.sampled_from("stuvwxyz"), min_size=1, max_size=4)
)


@settings(max_examples=40)
@given(st.lists(STATES, min_size=2, max_size=5))
def test_any_history_leaves_the_last_state_and_embeds_only_new_text(states):
    model, old = Counting(), {}
    with Collection() as docs:
        for new in states:
            model.seen.clear()
            planned = sync(docs, chunks(**new), model.embedder, name="s", dry_run=True)
            assert texts_by_source(docs) == old and not model.seen
            report = sync(docs, chunks(**new), model.embedder, name="s")
            assert report == planned and texts_by_source(docs) == new
            assert sorted(model.seen) == sorted(
                set().union(*new.values()).difference(*old.values())
            )
            assert set(report.added) == new.keys() - old.keys()
            assert set(report.removed) == old.keys() - new.keys()
            assert set(report.unchanged) == {name for name in new if new[name] == old.get(name)}
            assert all(np.array_equal(r.vector, model.vector(r.text)) for r in docs.records())
            old = new


def test_text_that_moves_to_a_later_batch_is_not_embedded_again(docs, model):
    filler = [f"filler {n}" for n in range(BATCH)]
    sync(docs, chunks(a=["moving"], b=["staying"]), model.embedder, name="s")
    sync(docs, chunks(a=filler, b=["moving", "filler 3"]), model.embedder, name="s")
    assert model.seen == ["moving", "staying", *filler]


def test_text_survives_when_an_earlier_batch_takes_its_id(docs, model):
    filler = [f"filler {n}" for n in range(BATCH)]
    sync(docs, [Record("7", [], "moving", source="b")], model.embedder, name="s")
    records = [Record("7", [], "new", source="a"), *chunks(a=filler, b=["moving"])]
    sync(docs, records, model.embedder, name="s")
    assert model.seen == ["moving", "new", *filler]


def test_a_dry_run_counts_text_that_two_batches_share_once(docs, model):
    records = chunks(a=[f"filler {n}" for n in range(BATCH)], b=["filler 3", "new"])
    planned = sync(docs, records, model.embedder, name="s", dry_run=True)
    assert planned == sync(docs, records, model.embedder, name="s")
    assert (planned.embedded, planned.reused) == (BATCH + 1, 1)


def test_text_with_a_surrogate_is_found_under_its_mended_form(docs, model):
    sync(docs, chunks(a=["caf\udce9"]), model.embedder, name="s")
    assert sync(docs, chunks(b=["caf\udce9"]), model.embedder, name="s").embedded == 0


def test_one_changed_source_reads_only_the_records_that_it_needs(docs, model, monkeypatch):
    wanted = {f"s{n}": [f"{n} first", f"{n} second"] for n in range(300)}
    sync(docs, chunks(**wanted), model.embedder, name="s")
    read = count_reads(docs, monkeypatch)
    sync(docs, chunks(**wanted), model.embedder, name="s")
    assert not read
    wanted["s5"] = ["5 first", "new", "200 second"]
    assert sync(docs, chunks(**wanted), model.embedder, name="s").embedded == 1
    assert len(set(read)) == 3


def test_a_text_that_is_stored_many_times_hides_no_other_and_is_not_all_read(
    docs, model, monkeypatch
):
    texts = ["footer"] * 10 * BATCH + ["rare"]
    docs.upsert(map(str, range(len(texts))), list(map(model.vector, texts)), texts)
    read = count_reads(docs, monkeypatch)
    assert sync(docs, chunks(a=["footer", "rare", "new"]), model.embedder, name="s").embedded == 1
    assert len(read) < 2 * BATCH
    assert all(np.array_equal(r.vector, model.vector(r.text)) for r in docs.records())


def test_rows_of_other_writers_are_reused_but_never_removed(docs, model):
    docs.upsert(["mine"], [model.vector("by hand")], ["by hand"], sources=["a"])
    sync(docs, chunks(a=["theirs"]), model.embedder, name="other")
    assert sync(docs, chunks(a=["by hand", "theirs"]), model.embedder, name="s").embedded == 0
    assert sync(docs, [], model.embedder, name="s").removed == ["a"]
    assert sorted(record.text for record in docs.records()) == ["by hand", "theirs"]


def test_an_id_that_belongs_to_another_writer_is_refused(docs, model):
    docs.upsert(["7"], [model.vector("mine")], ["mine"])
    with pytest.raises(InputError, match="'7' belongs to a row that this sync did not add"):
        sync(docs, [Record("7", [], "new", source="a")], model.embedder, name="s")
    assert [record.text for record in docs.records()] == ["mine"] and "new" not in model.seen


def test_kept_sources_stay_and_rows_deleted_by_hand_come_back(docs, model):
    sync(docs, chunks(a=["x", "y"], b=["z"]), model.embedder, name="s")
    docs.delete([next(docs.records()).id])
    report = sync(docs, chunks(a=["x", "y"]), model.embedder, name="s", keep=["b"])
    assert report.updated == ["a"] and texts_by_source(docs) == {"a": ["x", "y"], "b": ["z"]}


def test_an_interrupted_sync_resumes_where_it_stopped(docs, model):
    wanted = {f"s{n}": [f"{n} {m}" for m in range(BATCH // 2)] for n in range(5)}

    def interrupt():
        if model.seen:
            raise KeyboardInterrupt

    model.before = interrupt
    with pytest.raises(KeyboardInterrupt):
        sync(docs, chunks(**wanted), model.embedder, name="s")
    assert texts_by_source(docs) == {name: wanted[name] for name in ("s0", "s1")}
    model.before = lambda: None
    assert sync(docs, chunks(**wanted), model.embedder, name="s").unchanged == ["s0", "s1"]
    assert texts_by_source(docs) == wanted and len(model.seen) == docs.count()


def test_a_stop_between_the_rows_and_the_ledger_hides_no_change(docs, model, monkeypatch):
    sync(docs, chunks(a=["old"]), model.embedder, name="s")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Entries, "put", lambda *_: 1 / 0)
        sync(docs, chunks(a=["new"]), model.embedder, name="s")
    sync(docs, chunks(a=["old"]), model.embedder, name="s")
    assert texts_by_source(docs) == {"a": ["old"]}


def test_a_reader_sees_old_chunks_or_new_ones_and_never_a_mix(docs, path, model):
    def write(version):
        sync(docs, chunks(a=[f"{version} {n}" for n in range(20)]), model.embedder, name="s")

    write(0)
    writer = threading.Thread(target=lambda: [write(version) for version in range(1, 15)])
    with Collection(path) as reader:
        reader.search(model.vector("q"))
        writer.start()
        while writer.is_alive():
            hits = reader.search(model.vector("q"), k=100)
            assert len(hits) == 20 and len({hit.text.split()[0] for hit in hits}) == 1
    assert texts_by_source(docs)["a"][0] == "14 0"


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([Record("", [], "text")], "Row 0 has no source"),
        ([Record("", [], None, source="a")], "neither a text nor a vector"),
        ([Record("1", [], "x", source="a"), Record("1", [], "y", source="b")], "given 2 times"),
        ([Record("", [], "x", {"when": object()}, "a")], "'when'"),
    ],
)
def test_bad_records_change_nothing(docs, model, records, message):
    sync(docs, chunks(old=["x"]), model.embedder, name="s")
    with pytest.raises(InputError, match=message):
        sync(docs, records, model.embedder, name="s")
    assert texts_by_source(docs) == {"old": ["x"]}


def test_another_model_is_refused_before_anything_is_removed(docs, model):
    sync(docs, chunks(a=["x"]), model.embedder, name="s")
    with pytest.raises(MismatchError):
        sync(docs, chunks(b=["y"]), Counting(seed=1).embedder, name="s")
    assert texts_by_source(docs) == {"a": ["x"]}


def test_the_next_source_loads_while_one_is_embedded_and_stops_if_that_fails(docs, model):
    loading = threading.Event()

    def endless():
        loading.set()
        return itertools.repeat(Record("", [], "more"))

    def fail():
        assert loading.wait(60)
        raise KeyboardInterrupt

    model.before, first = fail, chunks(a=map(str, range(BATCH)))
    with pytest.raises(KeyboardInterrupt):
        Sync(docs, "test").run(
            [Source("a", "", first.copy), Source("b", "", endless)], model.embedder
        )
    assert docs.count() == 0

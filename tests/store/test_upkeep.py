"""The index looks after itself: recall through churn, and the space that it takes."""

import io
import sys
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import pytest

from hei_store import Collection, InputError
from hei_store.core.learning import generation
from hei_store.core.learning.generation import Generation
from hei_store.index import upkeep
from tests.store.stress import SMALL, fill, ids_of, in_children, vectors_for
from tests.synthetic import recall_of, topical

ROWS = 30_000


class Mirrored:
    """A collection with the real thresholds, beside the vectors that it should hold."""

    def __init__(self, docs):
        self.docs, self.live = docs, {}

    def upsert(self, numbers, vectors, batch=1000):
        ids = [str(n) for n in numbers]
        for at in range(0, len(ids), batch):
            self.docs.upsert(ids[at : at + batch], vectors[at : at + batch])
        self.live.update(zip(ids, vectors, strict=True))

    def delete_share(self, share, seed=0):
        ids = np.random.default_rng(seed).permutation(list(self.live)).tolist()
        ids = ids[: int(share * len(ids))]
        assert self.docs.delete(ids) == len(ids)
        for key in ids:
            del self.live[key]

    def recall(self, queries):
        ids, vectors = np.array(list(self.live)), np.array(list(self.live.values()), np.float64)
        scores = queries @ (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).T
        found = [ids_of(self.docs.search(query)) for query in queries]
        assert all(len(hits) == 10 and self.live.keys() >= set(hits) for hits in found)
        return recall_of(found, ids[np.argpartition(scores, -10)[:, -10:]])

    def plans(self, queries):
        return {self.docs.explain(query).plan for query in queries}


@pytest.fixture
def store():
    with Collection() as docs:
        yield Mirrored(docs)


def test_recall_holds_through_new_topics_replacement_and_mass_deletion(store):
    old, new = (topical(150, seed=1, world=world) for world in (0, 1))
    store.upsert(range(ROWS), topical(ROWS), ROWS)
    for start in range(ROWS, ROWS + 15_000, 5000):
        store.upsert(range(start, start + 5000), topical(5000, seed=start, world=1), batch=100)
        assert min(store.recall(old), store.recall(new)) >= 0.98
    assert "hyperedges" in store.plans(old) & store.plans(new)
    half = range(0, len(store.live), 2)
    store.upsert(half, topical(len(half), seed=2))
    assert min(store.recall(old), store.recall(new)) >= 0.98
    assert "hyperedges" in store.plans(old)
    store.delete_share(0.95)
    assert min(store.recall(old), store.recall(new)) >= 0.98
    assert store.docs.info().deleted == 0


def test_recall_holds_through_twenty_rounds_of_adds_and_deletes(store):
    queries = topical(100, seed=99)
    store.upsert(range(ROWS), topical(ROWS), ROWS)
    for turn in range(1, 21):
        store.upsert(range(turn * ROWS, turn * ROWS + 1000), topical(1000, seed=turn))
        store.delete_share(0.03, turn)
        if turn % 5 == 0:
            assert store.recall(queries) >= 0.98
    assert "hyperedges" in store.plans(queries)


def test_recall_holds_among_thousands_of_near_copies(store):
    originals, rng = topical(4, seed=5), np.random.default_rng(0)
    copies = np.repeat(originals, 2000, 0) + rng.normal(0, 0.05, (8000, 96)).astype(np.float32)
    store.upsert(range(ROWS), topical(ROWS), ROWS)
    store.upsert(range(ROWS, ROWS + 8000), copies)
    assert store.recall(np.repeat(originals, 20, 0) + rng.normal(0, 0.05, (80, 96))) >= 0.98
    assert store.recall(topical(100, seed=1)) >= 0.98


def test_rows_added_one_at_a_time_are_indexed_as_well_and_as_small_as_a_bulk_load(
    tmp_path, lowered
):
    vectors, sizes = topical(900, 384), []
    for batch in (1, 900):
        with Collection(tmp_path / f"{batch}.hei", config=SMALL) as docs:
            Mirrored(docs).upsert(range(900), vectors, batch)
            assert docs.info().unsealed < upkeep.TAIL
            assert docs.snapshot().generation.atoms and docs.snapshot().calibration
        sizes.append(docs.path.stat().st_size)
    assert sizes[0] < 1.2 * sizes[1]


def test_catching_up_encodes_only_the_new_rows(indexed, path):
    with Collection(path) as writer, Collection(path) as reader:
        reader.search(indexed[0])
        writer.delete(["0"])
        vectors = fill(writer, 3, start=500)
        with patch.object(
            Generation, "encode", autospec=True, side_effect=Generation.encode
        ) as spy:
            assert reader.search(vectors[0], 1)[0].id == "500"
        assert [len(call.args[1]) for call in spy.call_args_list] == [3]


def test_a_bulk_block_indexes_once_at_its_end_and_is_searchable_meanwhile(docs, lowered):
    with docs.bulk():
        for start in range(0, 300, 100):
            assert docs.search(fill(docs, 100, start)[0], 1)[0].id == str(start)
        assert docs.info().unsealed == 300
    assert docs.info().unsealed == 0


def test_the_next_handle_indexes_what_an_abandoned_load_left(docs, path, lowered):
    with suppress(KeyboardInterrupt), docs.bulk():
        query = fill(docs, 300)[0]
        raise KeyboardInterrupt
    with Collection(path) as later:
        assert later.search(query, 1)[0].id == "0"
        assert later.info().unsealed == 0


def test_calibration_on_a_users_queries_outlasts_a_rebuild(indexed, path):
    with Collection(path) as docs:
        docs.compact()
        usual = docs.snapshot().calibration
        with pytest.raises(InputError, match="at least"):
            docs.calibrate(vectors_for(3))
        docs.calibrate(vectors_for(64, seed=9))
        docs.compact()
        assert docs.snapshot().calibration not in (usual, None)


def test_repeated_upserts_do_not_grow_the_file(path):
    sizes = []
    for _ in range(4):
        with Collection(path) as docs:
            for _ in range(10):
                fill(docs, 300)
        sizes.append(path.stat().st_size)
    assert sizes[-1] <= 1.1 * sizes[0]


def test_compacting_returns_the_space_and_leaves_deleted_text_in_no_file(indexed, path):
    def on_disk():
        return b"".join(file.read_bytes() for file in path.parent.iterdir())

    secrets, vector = ["zanzibar" + suffix for suffix in "ABCD"], vectors_for(1, seed=77)
    with Collection(path) as docs, Collection(path) as other:
        docs.compact()
        before = path.stat().st_size
        docs.upsert([secrets[0]], vector, [secrets[1] * 9999], [{secrets[2]: 1}], [secrets[3]])
        fill(docs, 3000, start=1000)
        assert other.search(vector[0], 1)[0].id == secrets[0]
        docs.delete(filter={"$or": [{"n": {"$gte": 1000}}, {secrets[2]: 1}]})
        docs.compact()
        assert sum(file.stat().st_size for file in path.parent.iterdir()) <= before + 2**15
        assert len(other.search(vector[0], 9999)) == len(indexed)
        # In a child, since closing a file drops every lock that the process holds on it.
        in_children(lambda: sys.exit(b"zanzibar" in on_disk() or vector.tobytes() in on_disk()))


@pytest.mark.parametrize("terminal", [True, False])
def test_long_steps_show_progress_only_on_a_terminal(docs, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("hei_store.runtime.progress.DELAY", 0)
    fill(docs, 10_001)
    assert [step in screen.getvalue() for step in ("Writing", "Indexing")] == [terminal] * 2
    assert len(list(docs.records())) == 10_001


def test_an_index_that_was_learned_without_atoms_gets_them_at_its_next_calibration(path, lowered):
    with Collection(path, config=SMALL) as docs:
        with patch.object(generation, "TRAIN_AT", 400):
            fill(docs, 300)
        assert not docs.snapshot().generation.atoms
        fill(docs, 90, 300)
        assert docs.snapshot().generation.atoms

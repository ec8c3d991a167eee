"""Any sequence of operations, through two handles, agrees with a dict and NumPy."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from hei_store import Collection, HEIConfig, Record, View
from hei_store.index.upkeep import Upkeep
from hei_store.storage import catalog
from tests.store.stress import SMALL, STAGES, ids_of, vectors_for
from tests.synthetic import exact_scores

HANDLES, SEEDS, TAGS = st.integers(0, 1), st.integers(0, 10**6), st.integers(0, 7)
SIZES = st.sampled_from([1, 5, 25, 30, 45, 250])


class Store(RuleBasedStateMachine):
    def __init__(self, config):
        super().__init__()
        self.config, self.folder = config, tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "docs.hei")
        self.handles = [Collection(self.path, config=config) for _ in range(2)]
        self.model = {}

    def teardown(self):
        assert self.handles[0].check().problems == ()
        assert list(self.handles[1].records(page_size=50)) == list(self.model.values())
        for handle in self.handles:
            handle.close()
        self.folder.cleanup()

    def remember(self, record):
        self.model.pop(record.id, None)
        self.model[record.id] = record

    def forget(self, doomed):
        return len([self.model.pop(key) for key, r in list(self.model.items()) if doomed(r)])

    def some_ids(self, size, seed):
        return [str(n) for n in np.random.default_rng(seed).choice(1500, size, replace=False)]

    @rule(handle=HANDLES, size=SIZES, seed=SEEDS, batches=st.integers(1, 4))
    def upsert(self, handle, size, seed, batches):
        for own in range(seed, seed + batches):
            pairs = enumerate(zip(self.some_ids(size, own), vectors_for(size, own), strict=True))
            batch = [
                Record(key, vector, f"w{(own + n) % 8}", {"tag": n % 8}, f"s{own % 8}", n)
                for n, (key, vector) in pairs
            ]
            self.handles[handle].put(batch)
            for record in batch:
                self.remember(record)

    @rule(handle=HANDLES, size=SIZES, seed=SEEDS, tag=TAGS)
    def retag(self, handle, size, seed, tag):
        ids = [key for key in self.some_ids(size, seed) if key in self.model]
        self.handles[handle].update_metadata(ids, [{"tag": tag}] * len(ids))
        for key in ids:
            self.model[key].metadata = {"tag": tag}

    @rule(handle=HANDLES, size=SIZES, seed=SEEDS, tag=TAGS, by=st.integers(0, 2))
    def delete(self, handle, size, seed, tag, by):
        ids = set(self.some_ids(size, seed))
        which, doomed = [
            ({"ids": ids}, lambda r: r.id in ids),
            ({"filter": {"tag": {"$lte": tag}}}, lambda r: r.metadata["tag"] <= tag),
            ({"sources": [f"s{tag}"]}, lambda r: r.source == f"s{tag}"),
        ][by]
        assert self.handles[handle].delete(**which) == self.forget(doomed)

    @rule(handle=HANDLES, seed=SEEDS, k=st.sampled_from([1, 10, 2000]), tag=st.none() | TAGS)
    def search(self, handle, seed, k, tag):
        docs, query = self.handles[handle], vectors_for(1, seed)[0]
        wanted = None if tag is None else {"tag": tag}
        matching = {key: r for key, r in self.model.items() if tag in (None, r.metadata["tag"])}
        vectors = np.reshape([r.vector for r in matching.values()], (-1, len(query)))
        scores = dict(zip(matching, exact_scores(vectors, query, self.config.metric), strict=True))
        exact, default = (docs.search(query, k, wanted, recall) for recall in (1.0, None))
        best = sorted(scores.values(), reverse=True)[:k]
        assert [hit.score for hit in exact] == pytest.approx(best, abs=1e-4)
        assert len(default) == len(exact) or self.config.stage1 == "overlap"
        for hits in (exact, default):
            assert len(set(ids_of(hits))) == len(hits)
            assert np.allclose([h.score for h in hits], [scores[h.id] for h in hits], atol=1e-4)
            assert all(hit.metadata == matching[hit.id].metadata for hit in hits)
        worded = {key for key, r in matching.items() if r.text == f"w{seed % 8}"}
        assert set(ids_of(docs.search(None, 2000, wanted, text=f"w{seed % 8}"))) == worded

    @rule(handle=HANDLES, how=st.sampled_from(["reopen"] * 4 + ["compact"] * 3 + ["clear"]))
    def start_afresh(self, handle, how):
        if how == "reopen":
            self.handles[handle].close()
            self.handles[handle] = Collection(self.path)
        elif how == "compact":
            self.handles[handle].compact()
        else:
            self.handles[handle].clear()
            self.model.clear()

    @invariant()
    def one_handle_follows_every_step_while_the_other_may_lag(self):
        assert self.handles[1].count() == len(self.model)
        self.search(0, len(self.model), 5, None)


@pytest.mark.parametrize(
    ("config", "examples"),
    [
        (SMALL, 16),
        (HEIConfig("euclidean", (View(atoms=64), View("negative", 4, 2))), 6),
        (HEIConfig.paper(k=5, r=2, metric="dot"), 6),
    ],
    ids=["default", "two views", "paper"],
)
def test_the_store_agrees_with_a_simple_model(config, examples, lowered, monkeypatch):
    reached = Counter()

    def counting(name, step):
        def counted(self, *arguments):
            result = step(self, *arguments)
            reached[name, len(self._shelf.read(catalog.spans))] += 1
            return result

        return counted

    for name in STAGES[1:]:
        monkeypatch.setattr(Upkeep, name, counting(name, getattr(Upkeep, name)))
    limits = settings(max_examples=examples, stateful_step_count=25)
    run_state_machine_as_test(lambda: Store(config), settings=limits)
    assert {("relearn", 1), ("seal", 2)} <= reached.keys()
    if config is SMALL:
        assert ("seal", 1) in reached
        assert any(name == "recalibrate" for name, _ in reached)

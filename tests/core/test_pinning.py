import weakref

import numpy as np

from hei_store import HEIIndex
from hei_store.core.searching import search


def test_a_search_keeps_its_tables_when_a_racing_thread_caches_others(monkeypatch):
    index, compiled = HEIIndex.build(np.eye(4)), search.search

    def raced(*arguments):
        memory = weakref.ref(vars(index.snapshot).pop("_arrays")._native)
        assert memory() is not None
        return compiled(*arguments)

    monkeypatch.setattr(search, "search", raced)
    assert index.search([0, 0, 1, 0], k=1)[0].tolist() == [2]

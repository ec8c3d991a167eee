"""Vectors stored as float16."""

import numpy as np
import pytest

from hei_store import Collection, HEIConfig, HEIIndex, InputError, MismatchError
from hei_store.transfer import export_file, import_file
from tests.store.stress import SMALL, fill, ids_of
from tests.synthetic import exact_top, topical


def halved(vectors):
    return np.asarray(vectors).astype(np.float16).astype(np.float32)


def test_every_stage_of_the_index_gives_the_rounded_vectors_exact_scores(path, lowered):
    with Collection(path, config=SMALL, precision="float16") as docs:
        stored = halved([*fill(docs, 400), *fill(docs, 30, 400), *fill(docs, 5, 430)])
    with Collection(path) as docs, Collection() as full:
        full.upsert(map(str, range(435)), stored)
        for _ in range(2):
            assert docs.check().problems == ()
            vectors = np.array([record.vector for record in docs.records()])
            assert vectors.dtype == np.float32 and np.array_equal(vectors, stored)
            for query in stored[[3, 410, 434]]:
                ours, theirs = (c.search(query, recall=1.0) for c in (docs, full))
                assert [(h.id, h.score) for h in ours] == [(h.id, h.score) for h in theirs]
            assert ids_of(docs.search(stored[7], 1, text="word7")) == ["7"]
            docs.compact()


def test_the_file_is_smaller_and_the_neighbours_hardly_change(tmp_path):
    vectors, sizes = topical(2050, 384), {}
    for precision in ("float32", "float16"):
        with Collection(tmp_path / precision, precision=precision) as docs:
            docs.upsert(map(str, range(2000)), vectors[:2000])
            found = [set(map(int, ids_of(docs.search(q, recall=1.0)))) for q in vectors[2000:]]
        sizes[precision] = docs.path.stat().st_size
    truth = [set(exact_top(vectors[:2000], query)) for query in vectors[2000:]]
    assert sum(len(a & b) for a, b in zip(found, truth, strict=True)) >= 498
    assert sizes["float16"] < 0.7 * sizes["float32"]


@pytest.mark.parametrize("value", [70_000, -1e10, 1e-6])
def test_a_row_that_float16_cannot_hold_is_refused_by_number(value):
    with Collection(precision="float16") as docs:
        with pytest.raises(InputError, match=r"Row 2 has .* float16"):
            docs.upsert(list("abc"), [[1, 1e-9], [0, 0], [value, 0]])
        assert docs.count() == 0


def test_the_precision_is_fixed_at_creation_and_survives_an_export(path, tmp_path):
    with Collection(path, precision="float16") as docs:
        docs.upsert(["a"], [[0.1, 0.2]])
        export_file(docs, tmp_path / "out.jsonl")
    with pytest.raises(MismatchError, match="stores float16 vectors, not float32"):
        Collection(path, precision="float32")
    with pytest.raises(InputError, match="precision must be one of"):
        Collection(precision="int8")
    import_file(tmp_path / "out.jsonl", tmp_path / "copy.hei")
    with Collection(tmp_path / "copy.hei", precision="float16") as copy:
        assert np.array_equal(copy.get(["a"])[0].vector, halved([0.1, 0.2]))


def test_an_index_in_memory_rounds_as_a_store_does():
    index = HEIIndex.build([[0.1, 0.2]], HEIConfig(precision="float16"))
    assert np.array_equal(index.vectors, halved([[0.1, 0.2]]))

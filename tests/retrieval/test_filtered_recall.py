import numpy as np
import pytest

from tests.retrieval.conftest import ROWS
from tests.retrieval.small import rows_of
from tests.synthetic import exact_top, recall_of

N = np.arange(ROWS)


@pytest.fixture(scope="module")
def scores(library):
    return library.queries @ library.vectors.T / np.linalg.norm(library.vectors, axis=1)


def recall_under(library, scores, case):
    """`case(i)` gives query i's filter, and the mask of the rows that it should allow."""
    found, truth = [], []
    for i, query in enumerate(library.queries):
        spec, mask = case(i)
        found.append(rows_of(library.docs.search(query, filter=spec)))
        truth.append(np.argpartition(np.where(mask, scores[i], -np.inf), -10)[-10:])
        assert len(found[-1]) == 10 and mask[found[-1]].all()
    return recall_of(found, truth)


@pytest.mark.parametrize(
    "case",
    [
        lambda i: ({"tenant": i % 100}, i % 100 == N % 100),
        lambda i: ({"parity": i % 2}, i % 2 == N % 2),
        lambda i: ({"tenant": {"$ne": i % 100}}, i % 100 != N % 100),
        lambda i: ({"n": {"$gte": 200 * i}}, 200 * i <= N),
        lambda i: ({"parity": 0, "n": {"$lt": 999 + 200 * i}}, (N % 2 == 0) & (999 + 200 * i > N)),
    ],
    ids=["1%", "50%", "99%", "range", "two keys"],
)
def test_default_recall_holds_under_a_filter(library, scores, case):
    assert recall_under(library, scores, case) >= 0.99


@pytest.mark.parametrize("nearest", [5, 12, 30, 300, 2000])
def test_recall_holds_when_the_querys_neighbourhood_is_excluded(library, scores, nearest):
    def case(i):
        near, mask = np.argpartition(scores[i], -nearest)[-nearest:], np.ones(ROWS, bool)
        mask[near] = False
        return {"n": {"$nin": near.tolist()}}, mask

    assert recall_under(library, scores, case) >= 0.99


def test_recall_holds_when_the_filter_follows_the_geometry(library, scores):
    regions = np.array([record.metadata["region"] for record in library.docs.records()])

    def case(i):
        own = int(regions[scores[i].argmax()])
        return {"region": {"$ne": own}}, regions != own

    assert recall_under(library, scores, case) >= 0.99


def test_a_broad_filter_still_uses_hyperedges(library):
    spec = {"tenant": {"$ne": 0}}
    plans = [library.docs.explain(query, filter=spec).plan for query in library.queries]
    assert plans.count("hyperedges") > len(plans) / 2


def test_a_filter_that_hides_the_neighbourhood_is_scanned(library, scores):
    for query, own in zip(library.queries[:20], scores, strict=False):
        spec = {"n": {"$nin": np.argsort(-own)[:300]}}
        assert library.docs.explain(query, filter=spec).plan == "sketch scan"


def test_only_the_five_farthest_rows_match(library):
    query = library.queries[0]
    farthest = exact_top(library.vectors, query, ROWS)[-5:].tolist()
    spec = {"n": {"$in": farthest}}
    assert rows_of(library.docs.search(query, 4, spec)) == farthest[:4]
    assert rows_of(library.docs.search(query, 10, spec)) == farthest

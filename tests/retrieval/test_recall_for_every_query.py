"""Kinds of query that the stored rows are no guide to. Each must get 0.98 by default."""

import numpy as np
import pytest

from hei_store import Collection, HEIConfig, HEIIndex
from hei_store.core.vectors import unit
from tests.synthetic import topical

WIDTH, ROWS, ASKED = 160, 24_000, 150
LATER = 4150  # enough to be sealed, and too few for a new calibration


class Form:
    """Templated text: one vector for the form, and one for the word in each of its blanks."""

    def __init__(self, seed, blanks=((0.5, 16), (0.45, 9), (0.3, 14), (0.25, 6), (0.2, 40))):
        self.rng = np.random.default_rng(seed)
        self.form = self.anywhere(1)
        self.blanks = [weight * self.anywhere(words) for weight, words in blanks]

    def anywhere(self, count):
        return unit(self.rng.standard_normal((count, WIDTH)))

    def filled(self, count, blanks=None, noise=0.04):
        words = sum(self.rng.choice(blank, count) for blank in self.blanks[:blanks])
        return unit(self.form + words + noise * self.anywhere(count))


def loaded(*loads, **options):
    docs = Collection(**options)
    for rows in loads:
        docs.upsert(map(str, range(docs.count(), docs.count() + len(rows))), rows)
    return docs


def recall(docs, queries, k=10, **options):
    def share(query):
        last = docs.search(query, k, options.get("filter"), recall=1.0)[-1].score
        return np.mean([hit.score >= last for hit in docs.search(query, k, **options)])

    return np.mean([*map(share, queries)])


@pytest.fixture(scope="module")
def shop():
    """A catalogue, and then tickets that share some of its form and its first blank."""
    listing, ticket = Form(1), Form(2)
    ticket.form, ticket.blanks[0] = unit(ticket.form + listing.form), listing.blanks[0]
    rows = listing.filled(ROWS), ticket.filled(LATER)
    with loaded(*rows) as docs:
        assert docs.info().unsealed == 0
        yield docs, listing, ticket, np.vstack(rows)


@pytest.mark.parametrize("k", [1, 10, 50])
def test_a_subject_added_after_learning(shop, k):
    docs, _, ticket, _ = shop
    assert recall(docs, ticket.filled(ASKED), k) >= 0.98


@pytest.mark.parametrize("blanks", [1, 2, 3])
def test_questions_that_fill_only_some_blanks(shop, blanks):
    docs, listing, *_ = shop
    assert recall(docs, listing.filled(ASKED, blanks, noise=0.25)) >= 0.98


def test_a_higher_target_finds_more_for_such_questions(shop):
    docs, listing, *_ = shop
    asked = listing.filled(ASKED, 1, noise=0.25)
    assert recall(docs, asked, recall=0.7) < 0.98 < 0.995 <= recall(docs, asked, recall=0.999)


def test_unrelated_questions(shop):
    docs, listing, *_ = shop
    assert recall(docs, listing.anywhere(ASKED)) >= 0.98


def test_queries_like_the_rows_stay_cheap(shop):
    docs, listing, *_ = shop
    assert np.mean([docs.explain(query).candidates for query in listing.filled(50)]) < ROWS / 20


def test_a_varied_minority_among_templated_rows():
    form, varied = Form(3), unit(topical(1200 + ASKED, WIDTH))
    with loaded(np.vstack([form.filled(ROWS), varied[ASKED:]])) as docs:
        assert recall(docs, varied[:ASKED]) >= 0.98


@pytest.mark.parametrize("later", [False, True])
def test_queries_between_two_subjects(later):
    varied, form = unit(topical(ROWS + ASKED, WIDTH)), Form(4)
    loads = varied[ASKED:], form.filled(LATER)
    with loaded(*loads) if later else loaded(np.vstack(loads)) as docs:
        assert recall(docs, varied[:ASKED] + form.filled(ASKED)) >= 0.98


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])
def test_queries_between_a_learned_subject_and_an_unlike_later_one(tmp_path, metric):
    """The later one is so varied that a sample of it says nothing of its best rows."""
    old, new = unit(topical(ROWS + ASKED, WIDTH)), unit(topical(LATER + ASKED, WIDTH, world=1))
    loaded(old[ASKED:], new[ASKED:], path=tmp_path / "docs.hei", metric=metric).close()
    with Collection(tmp_path / "docs.hei") as docs:
        assert docs.info().unsealed == 0
        assert docs.check().ok
        assert recall(docs, unit(old[:ASKED] + new[:ASKED])) >= 0.98


def test_queries_between_a_learned_subject_and_one_that_came_in_two_loads():
    old, new = (
        unit(topical(48_000 + ASKED, WIDTH)),
        unit(topical(2 * LATER + ASKED, WIDTH, world=1)),
    )
    with loaded(old[ASKED:], *np.split(new[ASKED:], 2)) as docs:
        assert recall(docs, old[:ASKED] + new[:ASKED]) >= 0.98


def test_later_rows_like_the_earlier_ones_cost_no_scan():
    rows, asked = topical(ROWS + LATER, WIDTH), topical(50, WIDTH, seed=1) + topical(50, WIDTH, 2)
    with loaded(rows) as at_once, loaded(rows[:ROWS], rows[ROWS:]) as in_turn:
        usual, now = (
            np.median([docs.explain(query).candidates for query in asked])
            for docs in (at_once, in_turn)
        )
    assert now < usual + LATER / 4


@pytest.mark.parametrize("spread", [0.3, 0.4])
def test_dot_product_finds_long_rows_that_are_not_close(spread):
    lengths = np.random.default_rng(0).lognormal(0, spread, (40_000, 1))
    asked = unit(topical(2 * ASKED, 256, seed=1))
    with loaded(unit(topical(40_000, 256)) * lengths, metric="dot") as docs:
        assert docs.check().ok
        assert recall(docs, asked) >= 0.98
        assert recall(docs, asked + asked[::-1]) >= 0.98


def test_queries_between_a_majority_and_a_distant_minority():
    many, few = Form(6), Form(7)
    with loaded(np.vstack([many.filled(ROWS), few.filled(1500)])) as docs:
        assert recall(docs, many.filled(ASKED) + few.filled(ASKED)) >= 0.98


@pytest.fixture(scope="module")
def mixed_lengths():
    rng = np.random.default_rng(5)
    flat = unit(rng.standard_normal((40_000 + ASKED, 20)) @ rng.standard_normal((20, WIDTH)))
    flat = unit(flat + 0.25 * unit(rng.standard_normal(flat.shape)))
    with loaded(flat[ASKED:] * rng.lognormal(0, 0.35, (40_000, 1)), metric="euclidean") as docs:
        yield docs, flat[:ASKED]


@pytest.mark.parametrize("length", [0.1, 0.25, 0.5, 4])
def test_euclidean_queries_of_any_length(mixed_lengths, length):
    docs, queries = mixed_lengths
    assert recall(docs, length * queries) >= 0.98


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("target", [0.5, 0.99])
def test_every_stored_row_finds_itself(metric, target):
    """A few forms with light blanks give atoms that are nearly equal."""
    forms = [Form(seed, [(0.15, 12)] * 4) for seed in range(5)]
    rows = np.vstack([form.filled(4000, noise=0.1) for form in forms] + [Form(9).anywhere(60)])
    index = HEIIndex.build(rows, HEIConfig(metric=metric))
    found = index.search(rows, k=1, recall=target)[0][:, 0]
    assert np.array_equal(found, np.arange(len(rows)))


def test_every_row_sealed_after_learning_finds_itself(shop):
    docs, *_, rows = shop
    found = [hit.id for (hit,) in docs.search_many(rows[ROWS:], k=1)]
    assert found == [str(row) for row in range(ROWS, len(rows))]

import sys
from dataclasses import replace

import numpy as np
import pytest

from hei_store import Collection, HEIConfig, HEIIndex, InputError, MissingExtraError, View
from hei_store.analysis import diagnose, plot_diversity
from tests.plain_paper import PlainIndex, selection
from tests.synthetic import topical

PAPER = HEIConfig.paper(k=6)


def noise(rows, dimension):
    return np.random.default_rng(0).standard_normal((rows, dimension), np.float32)


@pytest.fixture(scope="module")
def hubs():
    """Independent coordinates, but for a few that are strong in every row, as in e5."""
    vectors = noise(3000, 128)
    vectors[:, :6] += 5
    vectors[:, 6:12] -= 5
    return diagnose(vectors)


def test_the_figures_follow_the_papers_definitions():
    vectors = topical(250, 48, topics=12)
    vectors[:, 5] = 0
    diagnosis = diagnose(vectors, PAPER, compare=False)
    lines = *diagnosis.views, diagnosis.combined
    for line, views in zip(lines, (PAPER.views[:1], PAPER.views[1:], PAPER.views), strict=True):
        picks = [selection(vector, view) for vector in vectors for view in views]
        counts = np.bincount(np.ravel(picks), minlength=48)
        p, plain = counts / counts.sum(), PlainIndex(vectors, replace(PAPER, views=views))
        entropy = -sum(share * np.log2(share) for share in p if share)
        sizes = [len(rows) for rows in plain.lists.values()]
        assert line.counts == tuple(counts)
        assert line.entropy == pytest.approx(entropy)
        assert line.normalised_entropy == pytest.approx(entropy / np.log2(48))
        assert line.gini == pytest.approx(np.abs(p[:, None] - p).sum() / (2 * 48 * p.sum()))
        assert line.cv == pytest.approx(p.std() / p.mean())
        assert line.unused == (counts == 0).sum() >= 1
        assert (line.lists, line.longest_list) == (len(sizes), max(sizes))
        assert (line.mean_list, line.median_list) == (np.mean(sizes), np.median(sizes))
        assert line.pool == pytest.approx(np.mean([len(plain.stage1(v)) - 1 for v in vectors]))


def test_the_prediction_holds_for_independent_features_and_falls_short_for_topics():
    uneven = noise(6000, 200) * np.linspace(0.8, 1.2, 200, dtype=np.float32)
    diagnosis = diagnose(uneven, PAPER, compare=False)
    for line in (*diagnosis.views, diagnosis.combined):
        assert line.predicted_pool == pytest.approx(line.pool, rel=0.15)
    topics = diagnose(
        np.repeat(uneven[:60], 100, axis=0) + 0.3 * uneven, PAPER, compare=False
    ).combined
    assert topics.pool > 2 * topics.predicted_pool


def test_the_verdict_blames_hub_coordinates_and_clears_the_atoms(hubs):
    assert hubs.coordinates.normalised_entropy < 0.85 < 0.95 < hubs.learned.normalised_entropy
    assert "raw coordinates are used very unevenly" in hubs.verdict
    assert "learned atoms are used evenly" in hubs.verdict
    assert "searches scan" in hubs.verdict
    assert f"{hubs.coordinates.gini:.3f}" in str(hubs) and "positive + negative" in str(hubs)


def test_a_few_rows_get_no_verdict_on_evenness():
    verdict = diagnose(noise(20, 64)).verdict
    assert "too few rows" in verdict and "evenly" not in verdict


def test_vectors_too_narrow_for_the_papers_views_are_still_diagnosed():
    diagnosis = diagnose(noise(50, 3))
    assert diagnosis.coordinates is None and sum(diagnosis.learned.counts) == 50 * 6


def test_a_matrix_an_index_and_a_collection_of_the_same_rows_agree():
    vectors = topical(400, 32)
    with Collection(config=PAPER) as docs:
        docs.upsert(map(str, range(450)), np.vstack([vectors, noise(50, 32)]))
        docs.delete(map(str, range(400, 450)))
        found = [diagnose(data, compare=False) for data in (docs, HEIIndex.build(vectors, PAPER))]
    assert found == [diagnose(vectors, PAPER, compare=False)] * 2


def test_learned_and_coordinate_views_combine_side_by_side():
    config = HEIConfig(views=(View(atoms=64), View(atoms=128), *PAPER.views), stage1="overlap")
    diagnosis = diagnose(topical(900, 32), config, sample=500)
    assert [view.name for view in diagnosis.views][:3] == ["learned 1", "learned 2", "positive"]
    assert (diagnosis.rows, diagnosis.combined.features) == (500, 64 + 128 + 32)
    pools = [view.pool for view in diagnosis.views]
    assert max(pools) < diagnosis.combined.pool < sum(pools)


def test_a_collections_own_atoms_show_drift_until_it_is_compacted():
    config = HEIConfig(views=(View(atoms=128),), stage1="overlap")
    with Collection(config=config) as docs:
        docs.upsert(map(str, range(3000)), topical(3000))
        docs.compact()
        assert "atoms are used evenly" in diagnose(docs, compare=False).verdict
        with docs.bulk():  # which holds back the relearning
            docs.upsert(map(str, range(3000)), topical(3000, world=1) + 1)
            assert "compact()" in diagnose(docs, compare=False).verdict
        docs.compact()
        assert "atoms are used evenly" in diagnose(docs, compare=False).verdict


@pytest.mark.parametrize(
    ("data", "message"), [([], "two rows"), ([[1.0]], "two rows"), ([[1], [np.nan]], "Row 1")]
)
def test_unusable_data_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        diagnose(data)


def test_the_plot_sets_coordinates_beside_atoms(hubs, tmp_path):
    raw, learned = plot_diversity(hubs, tmp_path / "use.png").axes
    assert "Raw coordinates" in raw.get_title() and "Learned atoms" in learned.get_title()
    counts = np.array(hubs.coordinates.counts)
    assert raw.patches[0].get_data().values[0] == pytest.approx(counts.max() / counts.mean())
    assert (tmp_path / "use.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="Cannot save"):
        plot_diversity(hubs, tmp_path / "use.docx")


def test_the_plot_names_its_extra(hubs, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(MissingExtraError, match=r"hei-store\[plot\]"):
        plot_diversity(hubs)

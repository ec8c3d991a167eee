import zlib

import numpy as np
import pytest

from hei_store import Collection, Embedder, HEIConfig, MismatchError


def embedder(name, seed=0, dimension=16, prompt="", limit=None, gain=1.0):
    def embed(text):
        rng = np.random.default_rng([seed, zlib.crc32(text[:limit].encode())])
        return gain * rng.standard_normal(dimension)

    return Embedder(name, lambda texts: [*map(embed, texts)], lambda text: embed(prompt + text))


def create(path, **options):
    with Collection(path, embedder=embedder("original"), **options) as docs:
        docs.upsert(["a"], np.ones((1, 16)))


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"seed": 1}, "embeds a short passage differently"),
        ({"prompt": "query: "}, "embeds a short query differently"),
        ({"limit": 500}, "embeds a long passage differently"),
        ({"dimension": 8}, "gives 8 dimensions"),
    ],
)
def test_another_model_is_refused_naming_both(path, change, difference):
    create(path)
    with pytest.raises(MismatchError, match=f"from original; this model, other, {difference}"):
        Collection(path, embedder=embedder("other", **change)).check_model()


def test_the_same_model_opens_under_another_name_and_normalising_matters_only_to_dot(path):
    create(path)
    create(path, name="dot", metric="dot")
    scaled = embedder("wrapped", gain=3)
    with Collection(path, embedder=scaled) as docs:
        assert docs.search(np.ones(16)) and docs.info().model == "original"
    with pytest.raises(MismatchError, match="another length"):
        Collection(path, "dot", embedder=scaled).check_model()


def test_a_handle_opened_before_the_first_write_is_held_to_that_model(path):
    with Collection(path, embedder=embedder("other", seed=1)) as early:
        create(path)
        with pytest.raises(MismatchError, match="original"):
            early.upsert(["b"], np.ones((1, 16)))
        with pytest.raises(MismatchError, match="original"):
            early.search(np.ones(16))
        assert early.count() == 1


def test_the_model_is_probed_once_for_a_handle(path):
    model, calls = embedder("counted"), []

    def embed_query(text):
        calls.append(text)
        return model.embed_query(text)

    with Collection(path, embedder=Embedder("counted", model.embed_passages, embed_query)) as docs:
        for key in "abc":
            docs.upsert([key], np.ones((1, 16)))
            docs.search(np.ones(16))
    assert len(calls) == 2


def test_another_dimension_is_refused_even_after_clearing(path):
    create(path)
    with Collection(path) as docs:
        docs.clear()
        with pytest.raises(
            MismatchError, match="16-dimensional vectors from original; row 0 has 2"
        ):
            docs.upsert(["b"], [[1, 2]])
        with pytest.raises(MismatchError, match="the query has 2"):
            docs.search([1, 2])


def test_the_metric_and_configuration_are_remembered_and_others_refused(path):
    create(path, metric="euclidean")
    with Collection(path) as docs:
        assert docs.search(np.zeros(16))[0].score == -4
    with pytest.raises(MismatchError, match="euclidean metric, not cosine"):
        Collection(path, metric="cosine")
    with pytest.raises(MismatchError, match="was created with"):
        Collection(path, config=HEIConfig.paper(metric="euclidean"))

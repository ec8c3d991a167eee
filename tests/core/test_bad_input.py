import numpy as np
import pytest

from hei_store import HEIConfig, HEIIndex, InputError


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([[1, 2], [3, np.nan]], "Row 1 holds a NaN"),
        ([[1, 2], [3, 4], [np.inf, 0]], "Row 2 holds an infinite"),
        ([[1e300, 2]], "too large for float32"),
        ([[1, 2], [3, 4], [5]], "Row 2 has 1 dimensions"),
        ([["a", "b"]], "real numbers"),
        ([[1, None]], "real numbers"),
        ([[1j, 2]], "real numbers"),
        ([1, 2], "matrix"),
        (np.zeros((2, 0)), "1 to 8,192"),
        (np.zeros((2, 8193)), "1 to 8,192"),
    ],
)
def test_bad_vectors_are_refused_by_cause(vectors, message):
    with pytest.raises(InputError, match=message):
        HEIIndex.build(vectors)


def test_a_value_whose_score_would_overflow_is_refused():
    with pytest.raises(InputError, match="Row 0 holds a value beyond"):
        HEIIndex.build([[1e20, 0]], HEIConfig(metric="dot"))


@pytest.mark.parametrize(
    ("query", "options", "message"),
    [
        ([1, np.nan], {}, "query holds a NaN"),
        (np.array([np.inf, 0], np.float32), {}, "query holds an infinite"),
        ([1, 2, 3], {}, "3 dimensions; expected 2"),
        ([[1, 2], [np.nan, 0]], {}, "Row 1 holds a NaN"),
        (np.zeros((1, 1, 2)), {}, "one vector"),
        ([1, 2], {"k": 0}, "k must be"),
        ([1, 2], {"k": 2.5}, "k must be"),
        ([1, 2], {"recall": 95}, "recall must be"),
        ([1, 2], {"recall": float("nan")}, "recall must be"),
        ([1, 2], {"budget": -1}, "budget must be"),
        ([1, 2], {"recall": 0.9, "budget": 10}, "not both"),
    ],
)
def test_bad_queries_are_refused_by_cause(query, options, message):
    with pytest.raises(InputError, match=message):
        HEIIndex.build([[1, 0], [0, 1]]).search(query, **options)


def test_any_layout_of_array_gives_the_same_hits(index, queries):
    frozen = queries[0].copy()
    frozen.flags.writeable = False
    forms = frozen, np.asfortranarray(queries)[0], queries[0].astype(">f8"), queries[0].tolist()
    for form in forms:
        assert np.array_equal(index.search(form)[0], index.search(queries[0])[0])


def test_too_few_queries_cannot_calibrate(index, queries):
    with pytest.raises(InputError, match="at least 32"):
        index.calibrate(queries[:5])

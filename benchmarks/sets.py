"""Sets of any size and of three dimensions, put together from the real ones."""

import numpy as np

from benchmarks.harness import Bench, Corpus
from hei_store.core.vectors import unit


def of_size(bench: Bench, rows: int) -> tuple[str, Corpus]:
    """MiniLM rows: qqp, then the dictionary. Past those, each row blends two real ones."""
    qqp, rows = bench.corpus("qqp", rows), bench.rows(rows)
    if len(qqp.vectors) >= rows:
        return "qqp", qqp
    dictionary = bench.corpus("dictionary")
    real, texts = np.vstack([qqp.vectors, dictionary.vectors]), qqp.texts + dictionary.texts
    queries = np.stack([qqp.queries, dictionary.queries], 1).reshape(-1, real.shape[1])
    questions = [
        text for pair in zip(qqp.questions, dictionary.questions, strict=True) for text in pair
    ]
    first, second = np.random.default_rng(0).integers(len(real), size=(2, max(rows - len(real), 0)))
    vectors = np.vstack([real[:rows], unit(real[first] + 0.8 * real[second])])
    texts = texts[:rows] + [texts[row] for row in first]
    label = f"qqp + dictionary, {len(first) / rows:.0%} synthetic"
    return label, Corpus(vectors, texts, queries[:1000], questions[:1000])


def of_dimension(bench: Bench, dimension: int, rows: int) -> tuple[str, Corpus]:
    """At 768, MiniLM and e5 side by side. At 1,536, those beside a random function of them."""
    minilm = bench.corpus("qqp", rows)
    if dimension == 384:
        return "qqp", minilm
    e5 = bench.corpus("qqp_e5", rows)
    mixing = np.random.default_rng(0).standard_normal((768, 768), np.float32)

    def widened(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        both = unit(np.hstack([one, other]))
        return (
            both if dimension == 768 else unit(np.hstack([both, unit(np.sin(2 * both @ mixing))]))
        )

    return "MiniLM + e5" if dimension == 768 else "synthetic", minilm._replace(
        vectors=widened(minilm.vectors, e5.vectors), queries=widened(minilm.queries, e5.queries)
    )

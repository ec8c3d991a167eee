import itertools

import numpy as np
import pytest

from hei_store import Collection, InputError
from hei_store.core.searching.bm25 import Statistics
from hei_store.index.searcher import Searcher
from hei_store.index.wording import question_keys
from hei_store.model.request import with_options
from hei_store.retrieval import pipeline
from hei_store.retrieval.ranking import Rankings
from tests.retrieval.small import holding, rows_of
from tests.synthetic import exact_scores, topical

MODES = [
    {"mode": "dense"},
    {"mode": "keyword"},
    {"mode": "hybrid"},
    {"mode": "hybrid", "fusion": "rrf"},
    {"mode": "maxsim"},
]
each_mode = pytest.mark.parametrize("mode", MODES, ids=lambda mode: "-".join(mode.values()))


def by_length(question, passages):
    return [len(passage) for passage in passages]


def every_combination(**options):
    for count in range(len(options) + 1):
        yield from map(dict, itertools.combinations(options.items(), count))


@each_mode
def test_options_combine_and_none_lets_in_a_filtered_row(library, mode):
    spec = {"tenant": {"$gte": 10}, "parity": 1}
    allowed_texts = {record.text for record in library.docs.records(spec)}

    def rerank(question, passages):
        assert allowed_texts.issuperset(passages)
        return by_length(question, passages)

    query = library.queries[:3] if mode["mode"] == "maxsim" else library.queries[0]
    for options in every_combination(
        mmr=0.5, group_by="region", window=2, rerank=rerank, min_score=0.0, fetch_k=30
    ):
        hits = library.docs.search(query, 6, spec, text="w5 w40 w700", **mode, **options)
        assert len({hit.id for hit in hits}) == len(hits) == 6
        for record in (*hits, *(record for hit in hits for record in hit.window)):
            assert record.metadata["tenant"] >= 10 and record.metadata["parity"] == 1
        if "group_by" in options:
            assert len({hit.metadata["region"] for hit in hits}) == 6
        if "window" in options:
            assert all(hit.id in {record.id for record in hit.window} for hit in hits)
            assert any(len(hit.window) > 1 for hit in hits)
        if "mmr" not in options:
            assert all(a.score >= b.score for a, b in itertools.pairwise(hits))


@each_mode
def test_an_empty_store_or_an_unmatched_filter_gives_no_hits(mode):
    emptied, full = holding(texts=["word"]), holding(texts=["word"])
    emptied.delete(["0"])
    for options in every_combination(mmr=0.5, group_by="a", window=1, rerank=by_length):
        for docs, spec in ((Collection(), None), (emptied, None), (full, {"a": 1})):
            assert docs.search([1, 0], filter=spec, text="word", **mode, **options) == []


@each_mode
def test_k_has_no_cap(mode):
    docs = holding(texts=["word"] * 3)
    for options in every_combination(mmr=0.5, group_by="a", fetch_k=10**30):
        assert len(docs.search([1, 0], 10**20, text="word", **mode, **options)) == 3


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])
@pytest.mark.parametrize("options", [{}, {"mode": "maxsim"}, {"group_by": "a"}, {"mmr": 1}])
def test_identical_orthogonal_and_opposite_vectors_score_truly(metric, options):
    vectors, query = [[-2, 0], [0, 0.5], [3, 0]], [3, 0]
    hits = holding(vectors=vectors, metric=metric).search(query, **options)
    assert rows_of(hits) == [2, 1, 0]
    assert [hit.score for hit in hits] == pytest.approx(exact_scores(vectors, query, metric)[::-1])


@each_mode
def test_rankings_of_shards_merge_into_the_wholes(mode):
    rng, vectors = np.random.default_rng(0), topical(600, 32)
    texts = [" ".join(f"w{w}" for w in rng.integers(20, size=n + 1)) for n in range(600)]
    metadatas = [
        {"shelf": n // 3 % 40 * 3 + n % 3 * (mode["mode"] == "maxsim")} for n in range(600)
    ]
    columns = [str(n) for n in range(600)], vectors, texts, metadatas
    whole, shards = Collection(), [Collection() for _ in range(3)]
    whole.upsert(*columns)
    for number, shard in enumerate(shards):
        shard.upsert(*(column[number::3] for column in columns))
    query, keys = topical(2, 32, seed=1), question_keys("w3 w7")
    query = query if mode["mode"] == "maxsim" else query[0]
    counted = [shard._backend._read(Searcher.word_statistics, keys) for shard in shards]
    known = Statistics(*map(sum, zip(*counted, strict=True)))
    for options in every_combination(mmr=0.5, group_by="shelf", rerank=by_length, offset=35):
        request = with_options(query, 5, None, 1.0, "cosine", {"text": "w3 w7"} | mode | options)
        parts = [shard._backend._read(Searcher.rankings, request, known) for shard in shards]
        found = pipeline.finish(request, Rankings.merged(parts, request))
        assert found == whole.search(query, 5, None, 1.0, text="w3 w7", **mode, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must"),
        ({"top_k": 3}, "Unknown search option 'top_k'"),
        ({"mode": "sparse"}, "mode"),
        ({"mode": "keyword"}, "needs the question"),
        ({"vector": None}, "needs a query vector"),
        ({"text": b"word"}, "text must be a string"),
        ({"text": "a", "fusion": "max"}, "fusion"),
        ({"alpha": 1.5}, "alpha must be from 0 to 1"),
        ({"mmr": True}, "mmr must be from 0 to 1"),
        ({"min_score": float("nan")}, "min_score must be a number"),
        ({"window": -1}, "window"),
        ({"fetch_k": 2.5}, "fetch_k"),
        ({"group_by": ["a", 1]}, "must be a string"),
        ({"group_by": []}, "at least one key"),
        ({"offset": -1}, "offset must"),
        ({"group_by": "$sauce"}, "Cannot group by"),
        ({"rerank": by_length}, "needs the question"),
        ({"text": "a", "rerank": "a-model"}, "rerank must be a function"),
    ],
)
def test_a_malformed_option_is_refused_even_by_an_empty_store(options, message):
    with pytest.raises(InputError, match=message):
        Collection().search(**{"vector": [1, 0]} | options)


@pytest.mark.parametrize("recall", [0.9, 1.0], ids=["short searches", "long ones, on threads"])
def test_search_many_gives_the_hits_of_single_searches(library, recall):
    queries, search = library.queries[:70], library.docs.search
    assert library.docs.search_many(queries, 5, recall=recall) == [
        search(query, 5, recall=recall) for query in queries
    ]


@pytest.mark.parametrize("spec", [None, {"tenant": 3}, {"tenant": -1}])
def test_search_ids_gives_the_ids_and_scores_of_the_hits(library, spec):
    for query in library.queries[:10]:
        hits = library.docs.search(query, 7, spec)
        assert library.docs.search_ids(query, 7, spec) == [(hit.id, hit.score) for hit in hits]


def test_a_filters_answer_is_kept_only_until_a_write_and_never_a_functions():
    wanted = {"a"}

    def chosen(record):
        return record.id in wanted

    with Collection() as docs:
        docs.upsert(["a", "b"], [[1, 0], [1, 1]], metadatas=[{"n": 1}, {"n": 2}])
        for spec in ({"n": 1}, chosen):
            assert [hit.id for hit in docs.search([1, 0], filter=spec)] == ["a"]
        wanted = {"b"}
        assert [hit.id for hit in docs.search([1, 0], filter=chosen)] == ["b"]
        docs.update_metadata(["a", "b"], [{"n": 2}, {"n": 1}])
        assert [hit.id for hit in docs.search([1, 0], filter={"n": 1})] == ["b"]

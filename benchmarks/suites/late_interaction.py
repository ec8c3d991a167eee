"""MaxSim over MiniLM's token vectors, beside brute force in NumPy. Both use one thread."""

import json
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import QUERIES, Bench, Table, recall, time_each
from hei_store import Collection
from hei_store.local_model import LocalModel

TOKENS, QUESTIONS = 300_000, 200
BLOCKS = 128, 512, 2048, 10**9  # documents that brute force takes at once; it keeps the fastest
Bags = list[np.ndarray]  # each text's unit token vectors


def _token_vectors(
    bench: Bench, name: str, texts: list[str], enough: Callable[[Bags], bool]
) -> Bags:
    """Embed texts until there are enough, and keep the result beside the other vectors."""
    cache = bench.vectors / f"{name}.npz"
    if not cache.exists():
        transformer, bags = LocalModel(runtime="torch").transformer, []
        for start in range(0, len(texts), 200):
            batch = transformer.encode(texts[start : start + 200], output_value="token_embeddings")
            bags += [bag.cpu().numpy() for bag in batch]
            if enough(bags):
                break
        np.savez(cache, vectors=np.vstack(bags), sizes=[len(bag) for bag in bags])
    with np.load(cache) as stored:
        vectors, sizes = stored["vectors"], stored["sizes"]
    return np.split(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), sizes.cumsum()[:-1])


def _brute_force(
    vectors: np.ndarray, edges: np.ndarray, block: int, query: np.ndarray
) -> np.ndarray:
    totals = []
    for first in range(0, len(edges) - 1, block):
        own = edges[first : first + block + 1]
        scores = query @ vectors[own[0] : own[-1]].T
        totals.append(np.maximum.reduceat(scores, own[:-1] - own[0], axis=1).sum(0))
    return np.argpartition(np.concatenate(totals), -10)[-10:]


def run(bench: Bench) -> Iterator[Table]:
    wanted = bench.rows(TOKENS)
    texts = json.loads((bench.vectors / "qqp.json").read_text())
    bags = _token_vectors(
        bench, f"qqp_tokens_{wanted}", texts[QUERIES:], lambda bags: sum(map(len, bags)) >= wanted
    )
    queries = _token_vectors(bench, "qqp_query_tokens", texts[:QUESTIONS], lambda _: False)
    vectors, sizes = np.vstack(bags), [len(bag) for bag in bags]
    edges = np.cumsum([0, *sizes])
    table = Table(
        f"MaxSim top 10: {len(vectors):,} token vectors in {len(bags):,} documents",
        ["Method", "Recall", "p50 / p95 / p99 ms", "Mean ms", "Times faster"],
    )
    with Collection(bench.scratch / "tokens.hei") as docs:
        sources = map(str, np.repeat(np.arange(len(bags)), sizes))
        docs.upsert(map(str, range(len(vectors))), vectors, sources=sources)
        with threadpool_limits(1):
            scans = [partial(_brute_force, vectors, edges, block) for block in BLOCKS]
            scan = min(scans, key=lambda scan: time_each(scan, queries[:10]).mean)
            brute = time_each(scan, queries, limit=120)
            table.add("NumPy brute force", 1.0, brute.percentiles, brute.mean, 1.0)
            for target in (0.95, 0.99, 1.0):
                search = partial(docs.search, recall=target, mode="maxsim")
                timing = time_each(search, queries, limit=20)
                found = ([hit.source for hit in hits] for hits in timing.results)
                table.add(
                    f"hei_store, recall={target}",
                    recall(found, brute.results),
                    timing.percentiles,
                    timing.mean,
                    brute.mean / timing.mean,
                )
    yield table

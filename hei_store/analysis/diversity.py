"""Activation diversity: how evenly rows use a view's features, and what that costs a search."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hei_store.analysis.subjects import Data, check_enough, sample_rows, subject_of
from hei_store.analysis.tables import table
from hei_store.collection import Collection
from hei_store.core.index import HEIIndex
from hei_store.core.learning import generation as generations
from hei_store.core.learning.generation import FittedView, Generation
from hei_store.core.learning.hyperedges import subsets
from hei_store.model.checks import Array, as_matrix, whole_number
from hei_store.model.config import HEIConfig, View

_POOL_QUERIES = 1000
_EVEN, _SKEWED = 0.95, 0.85  # normalised entropies; the paper's two models lie on either side
_ENOUGH_SELECTIONS = 8  # for each feature; with fewer, chance alone makes the use look uneven
_COLUMNS = "View", "Features", "Entropy", "Normalised", "Gini", "CV", "Unused"
_LIST_COLUMNS = "View", "Lists", "Mean size", "Median", "p99", "Longest", "Pool", "Predicted"
# What a verdict advises when features are used unevenly.
_HUBS = (
    "A few coordinates are strong in many rows, which makes the paper's views slow on this data;"
    " learned views remove the common part first."
)
_DRIFT = (
    "If the data has changed since they were learned, compact() learns them again. Otherwise look"
    " for many near-copies of a few rows."
)
_COPIES = "Expect slower searches; look for many near-copies of a few rows."


@dataclass(frozen=True)
class Diversity:
    """The figures of one view, or of several combined.

    The pool is the mean number of other rows that share a hyperedge with a row. Its prediction
    takes features to be independent, so a larger measured pool shows that they occur together.
    """

    name: str
    features: int
    entropy: float  # bits
    normalised_entropy: float  # 1 when every feature is selected equally often
    gini: float  # 0 in that case
    cv: float  # the coefficient of variation, also 0 in that case
    unused: int
    lists: int  # posting lists that are not empty
    mean_list: float
    median_list: float
    p99_list: float
    longest_list: int
    pool: float
    predicted_pool: float
    counts: tuple[int, ...] = field(repr=False)  # how many times each feature was selected


@dataclass(frozen=True)
class Diagnosis:
    """Printing it gives the tables and the verdict."""

    rows: int  # that were studied
    dimension: int
    views: tuple[Diversity, ...]
    combined: Diversity  # coordinate views add their counts; learned views keep their own atoms
    coordinates: Diversity | None  # the views of coordinates, or else the paper's two, combined
    learned: Diversity | None  # the learned views, or else the default one
    verdict: str

    def __str__(self) -> str:
        shown = [*self.views, self.combined, self.coordinates, self.learned]
        lines = {line.name: line for line in shown if line}.values()
        return "\n\n".join(
            [
                f"{self.rows:,} rows of {self.dimension:,} dimensions",
                table(_COLUMNS, map(_use_cells, lines)),
                table(_LIST_COLUMNS, map(_list_cells, lines)),
                textwrap.fill(self.verdict, 88),
            ]
        )


def _use_cells(view: Diversity) -> list[str]:
    ratios = (f"{ratio:.3f}" for ratio in (view.normalised_entropy, view.gini, view.cv))
    return [view.name, f"{view.features:,}", f"{view.entropy:.2f}", *ratios, f"{view.unused:,}"]


def _list_cells(view: Diversity) -> list[str]:
    sizes = view.median_list, view.p99_list, view.longest_list, view.pool, view.predicted_pool
    return [view.name, f"{view.lists:,}", f"{view.mean_list:,.1f}", *(f"{n:,.0f}" for n in sizes)]


class _Study(NamedTuple):
    """What one view does to the rows."""

    name: str
    is_learned: bool
    counts: Array  # (features,)
    list_sizes: Array
    reached: Array  # packed bits (queries, rows): which rows share a hyperedge with each query
    missed: Array  # (queries,): the predicted chance that a row shares none


def diagnose(
    data: Data, config: HEIConfig | None = None, *, sample: int = 200_000, compare: bool = True
) -> Diagnosis:
    """Study how the rows of a matrix, a `HEIIndex` or a `Collection` use the views of `config`.

    `config` defaults to the data's own, with the atoms that it has now, so that drift shows. At
    most `sample` rows are studied. With `compare`, raw coordinates and learned atoms are both
    studied even if `config` lacks one, which takes a few seconds more. Fewer than two rows is an
    `InputError`.
    """
    sample, held = whole_number("sample", sample, least=2), None
    if isinstance(data, HEIIndex | Collection):
        subject = subject_of(data)
        config, vectors, size = config or subject.config, subject.sample(sample)[1], subject.size
        if config == subject.config:
            held = (data.snapshot if isinstance(data, HEIIndex) else data.snapshot()).generation
    else:
        config = config or HEIConfig()
        matrix = as_matrix(data, config.metric)
        check_enough(size := len(matrix))
        vectors = matrix[sample_rows(size, sample)]
    rows, dimension = vectors.shape
    in_use = held is not None and bool(held.views)
    if held and in_use:
        own = _studies(held, held.encode(vectors).features)
    else:
        own = _learned_studies(config, config.views, vectors)
    coordinates = [study for study in own if not study.is_learned]
    learned = [study for study in own if study.is_learned]
    if compare and not learned:
        learned = _learned_studies(config, (View(),), vectors)
    if compare and not coordinates and dimension >= HEIConfig.paper().views[0].k:
        coordinates = _learned_studies(config, HEIConfig.paper().views, vectors)
    raw, atoms = (_combine(part, rows) if part else None for part in (coordinates, learned))
    views = tuple(_combine([study], rows) for study in own)
    findings = []
    if raw:
        findings.append(_judge("raw coordinates", raw, rows, _HUBS))
    if atoms:
        may_drift = in_use and any(study.is_learned for study in own)
        findings.append(_judge("learned atoms", atoms, rows, _DRIFT if may_drift else _COPIES))
    if not generations.atom_counts(config, size) and not in_use:
        findings.append(f"At {size:,} rows a scan is as fast as hyperedges, so searches scan.")
    return Diagnosis(rows, dimension, views, _combine(own, rows), raw, atoms, " ".join(findings))


def _learned_studies(config: HEIConfig, views: tuple[View, ...], vectors: Array) -> list[_Study]:
    config = replace(config, views=views, stage1="overlap")  # this stage 1 learns at any size
    rows, dimension = vectors.shape
    config.check_fits(dimension, rows)
    generation, codes = Generation.learn(config, vectors)
    return _studies(generation, codes.features)


def _studies(generation: Generation, features: Array) -> list[_Study]:
    kinds = [fitted.view.kind for fitted in generation.views]
    names = [f"{kind} {n}" if kinds.count(kind) > 1 else kind for n, kind in enumerate(kinds, 1)]
    return [_study(*named, features) for named in zip(names, generation.views, strict=True)]


def _study(name: str, fitted: FittedView, features: Array) -> _Study:
    view, selections = fitted.view, features[:, fitted.columns]
    counts = np.bincount(selections.ravel(), minlength=fitted.features)
    _, list_sizes = np.unique(fitted.keys(features), return_counts=True)
    queries = selections[sample_rows(len(selections), _POOL_QUERIES)]
    reached = _sharing(selections, counts, queries, view.r)
    missed = _chance_of_sharing_none(counts / counts.sum(), queries, view)
    return _Study(name, view.kind == "learned", counts, list_sizes, reached, missed)


def _sharing(selections: Array, counts: Array, queries: Array, r: int) -> Array:
    """For each query, which rows share a hyperedge with it: those that share `r` features."""
    rows, k = selections.shape
    users = np.split(selections.ravel().argsort(kind="stable") // k, counts.cumsum()[:-1])
    shared = (np.bincount(np.concatenate([users[f] for f in q]), minlength=rows) for q in queries)
    return np.array([np.packbits(count >= r) for count in shared])


def _chance_of_sharing_none(shares: Array, queries: Array, view: View) -> Array:
    """The paper's estimate, in which a posting list grows with the product of its features' use."""
    # After n rounds, sums[i] adds up the products of every n of the first i shares.
    sums = np.ones(len(shares) + 1)
    for _ in range(view.r):
        sums = np.append(0, np.cumsum(shares * sums[:-1]))
    parts = shares[queries[:, subsets(view.k, view.r)]].prod(2) / sums[-1]
    chances: Array = (1 - np.minimum(view.hyperedges * parts, 1)).prod(1)
    return chances


def _combine(studies: Sequence[_Study], rows: int) -> Diversity:
    coordinates = [study.counts for study in studies if not study.is_learned]
    atoms = [study.counts for study in studies if study.is_learned]
    counts = np.concatenate([np.sum(coordinates, 0), *atoms] if coordinates else atoms)
    shares, m = np.sort(counts) / counts.sum(), len(counts)
    used = shares[shares > 0]
    entropy = float(used @ np.log2(1 / used))
    sizes = np.concatenate([study.list_sizes for study in studies])
    reached = np.bitwise_or.reduce([study.reached for study in studies])
    return Diversity(
        name=" + ".join(study.name for study in studies),
        features=m,
        entropy=entropy,
        normalised_entropy=float(entropy / np.log2(m)) if m > 1 else 1.0,
        gini=float(shares @ (2 * np.arange(m) + 1 - m) / m),  # a formula for sorted shares
        cv=float(shares.std() / shares.mean()),
        unused=m - len(used),
        lists=len(sizes),
        mean_list=float(sizes.mean()),
        median_list=float(np.median(sizes)),
        p99_list=float(np.percentile(sizes, 99)),
        longest_list=int(sizes.max()),
        pool=float(np.bitwise_count(reached).sum() / len(reached) - 1),
        predicted_pool=float((rows - 1) * (1 - np.prod([s.missed for s in studies], 0)).mean()),
        counts=tuple(counts.tolist()),
    )


def _judge(what: str, view: Diversity, rows: int, advice: str) -> str:
    if sum(view.counts) < _ENOUGH_SELECTIONS * view.features:
        return f"There are too few rows to judge {view.features:,} {what}."
    entropy = view.normalised_entropy
    how = "evenly" if entropy >= _EVEN else "unevenly" if entropy >= _SKEWED else "very unevenly"
    sentence = (
        f"The {what} are used {how} (normalised entropy {entropy:.3f}), and a row shares a"
        f" hyperedge with {view.pool / (rows - 1):.1%} of the others."
    )
    return sentence if entropy >= _EVEN else f"{sentence} {advice}"

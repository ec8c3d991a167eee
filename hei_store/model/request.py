"""A search's options, checked once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isnan
from numbers import Real
from typing import Literal, TypedDict, get_args

from numpy.typing import ArrayLike

from hei_store.model.checks import Array, as_floats, as_matrix, as_query, one_of, whole_number
from hei_store.model.config import Metric
from hei_store.model.errors import InputError
from hei_store.model.filters import Attribute, Field, Filter, field_of

Mode = Literal["dense", "keyword", "hybrid", "maxsim"]
Fusion = Literal["weighted", "rrf"]
type Reranker = Callable[[str, list[str]], Sequence[float]]  # scores passages for a question
_FUSION_DEPTH = 50
_MODES, _FUSIONS = get_args(Mode), get_args(Fusion)


class Options(TypedDict, total=False):
    """What `Collection.search` takes by keyword. Any of them combine."""

    text: str | None
    """The question, for keyword search and for a reranker."""
    mode: Mode | None
    """By default "dense" for a vector, "keyword" for a text, and "hybrid" for both.

    "maxsim" takes a matrix of query vectors, and ranks the documents that "$source" or `group_by`
    defines by the sum of each vector's best match. A document's hit is its closest chunk.
    """
    fusion: Fusion
    """How hybrid search joins its two rankings: by scaled score (the default) or by rank."""
    alpha: float
    """The weight of the dense ranking in hybrid search; the keyword ranking has the rest."""
    mmr: float | None
    """Pick by maximal marginal relevance, with this weight on relevance against diversity."""
    min_score: float | None
    """Leave out hits that score less."""
    group_by: str | Field | None
    """Give only the best chunk for each value of this metadata key, or of "$source"."""
    window: int
    """Attach this many neighbouring chunks on each side of a hit."""
    rerank: Reranker | None
    """Score the best candidates again with this function, such as a cross-encoder."""
    fetch_k: int | None
    """How many candidates fusion, MMR and a reranker choose from; never fewer than `k`."""


@dataclass(slots=True)
class Request:
    """A search's arguments and `Options`. A malformed one is an `InputError`."""

    vector: Array | None
    k: int
    filter: Filter | None
    recall: float
    text: str | None = None
    mode: Mode | None = None
    fusion: Fusion = "weighted"
    alpha: float = 0.5
    mmr: float | None = None
    min_score: float | None = None
    group_by: str | Field | None = None
    window: int = 0
    rerank: Reranker | None = None
    fetch_k: int | None = None

    def __post_init__(self) -> None:
        self.k, self.window = whole_number("k", self.k), whole_number("window", self.window, 0)
        if self.fetch_k is not None:
            self.fetch_k = max(self.k, whole_number("fetch_k", self.fetch_k))
        if self.text is not None and not isinstance(self.text, str):
            raise InputError(f"text must be a string, not {type(self.text).__name__}.")
        if self.mode is None:
            self.mode = (
                "dense" if self.text is None else "keyword" if self.vector is None else "hybrid"
            )
        one_of("mode", self.mode, _MODES)
        one_of("fusion", self.fusion, _FUSIONS)
        if self.vector is None and self.mode != "keyword":
            raise InputError(f"A {self.mode} search needs a query vector.")
        if self.text is None and self.mode in ("keyword", "hybrid"):
            raise InputError(f"A {self.mode} search needs the question, as text=.")
        if self.text is None and self.rerank is not None:
            raise InputError("A reranked search needs the question, as text=.")
        if self.group_by is not None:
            _check_group_by(self.group_by)
        if self.rerank is not None and not callable(self.rerank):
            raise InputError("rerank must be a function of a question and a list of passages.")
        _check_share("alpha", self.alpha)
        if self.mmr is not None:
            _check_share("mmr", self.mmr)
        if self.min_score is not None and not (
            _is_real(self.min_score) and not isnan(self.min_score)
        ):
            raise InputError(f"min_score must be a number, not {self.min_score!r}.")

    @property
    def pool(self) -> int:
        """How many ranked rows the last steps choose `k` from."""
        if self.mmr is None and self.rerank is None:
            return self.k
        return self.fetch_k or max(20, 4 * self.k)

    @property
    def depth(self) -> int:
        """How many rows each ranking gives."""
        if self.mode != "hybrid":
            return self.pool
        return self.fetch_k or max(_FUSION_DEPTH, self.pool)

    @property
    def grouped_by(self) -> Field | None:
        if self.group_by is None:
            return Attribute.SOURCE if self.mode == "maxsim" else None
        return field_of(self.group_by)


def checked_query(vector: ArrayLike | None, metric: Metric, options: Options) -> Array | None:
    """One vector, or for MaxSim a matrix of them."""
    if vector is None or options.get("mode") != "maxsim":
        return None if vector is None else as_query(vector, metric, None)
    queries = as_floats(vector, "The query")
    if not queries.size:
        raise InputError("A maxsim search needs at least one query vector.")
    return as_matrix(queries[None] if queries.ndim == 1 else queries, metric)


def check_names(options: Options) -> None:
    for name in options.keys() - Options.__annotations__.keys():
        raise InputError(
            f"Unknown search option {name!r}. Use {', '.join(Options.__annotations__)}."
        )


def _check_group_by(key: str | Field) -> None:
    if isinstance(field_of(key), tuple) and isinstance(key, str) and key.startswith("$"):
        raise InputError(f'Cannot group by {key!r}. Use a metadata key, or "$source".')


def _is_real(value: object) -> bool:
    return type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))


def _check_share(name: str, value: float) -> None:
    if not (_is_real(value) and 0 <= value <= 1):
        raise InputError(f"{name} must be from 0 to 1, not {value!r}.")

"""A search's options, checked once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import isnan
from numbers import Real
from typing import Any, Literal, TypedDict, get_args

from numpy.typing import ArrayLike

from hei_store.model.checks import Array, as_floats, as_matrix, as_query, one_of, whole_number
from hei_store.model.config import Metric
from hei_store.model.errors import InputError
from hei_store.model.filters import Attribute, Field, Filter, named_field

Mode = Literal["dense", "keyword", "hybrid", "maxsim"]
Fusion = Literal["weighted", "rrf"]
type Reranker = Callable[[str, list[str]], Sequence[float]]  # scores passages for a question
_FUSION_DEPTH = 50
_MODES, _FUSIONS = get_args(Mode), get_args(Fusion)


class Options(TypedDict, total=False):
    """What `Collection.search` takes by keyword. Any of them combine."""

    offset: int
    """Skip this many hits. Pages that differ only in this never repeat or skip a hit."""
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
    group_by: str | Sequence[str] | None
    """Give only the best chunk for each value of a metadata key or "$source", or of several."""
    window: int
    """Attach this many neighbouring chunks on each side of a hit."""
    rerank: Reranker | None
    """Score the best candidates again with this function, such as a cross-encoder."""
    fetch_k: int | None
    """How many candidates fusion, MMR and a reranker choose from; never fewer than `k`."""


@dataclass(slots=True)
class Request:
    """A search's checked arguments and `Options`."""

    vector: Array | None
    k: int
    filter: Filter | None
    recall: float
    pool: int  # how many ranked rows the last steps choose `k` from
    depth: int  # how many rows each ranking gives
    offset: int = 0
    text: str | None = None
    mode: Mode = "dense"
    fusion: Fusion = "weighted"
    alpha: float = 0.5
    mmr: float | None = None
    min_score: float | None = None
    group_by: tuple[Field, ...] = ()
    window: int = 0
    rerank: Reranker | None = None
    fetch_k: int | None = None
    is_plain: bool = False  # whether the hits are simply the `k` rows nearest to the vector

    def in_round(self, number: int) -> Request:
        """The first round is the first page's search, and each next one is twice as deep."""
        return replace(self, pool=self.pool << number, depth=self.depth << number)


def with_options(
    vector: ArrayLike | None,
    k: int,
    tree: Filter | None,
    recall: float,
    metric: Metric,
    options: Any,
) -> Request:
    """Check a search's vector and `Options`. A malformed one is an `InputError`."""
    for name in options.keys() - Options.__annotations__.keys():
        raise InputError(
            f"Unknown search option {name!r}. Use {', '.join(Options.__annotations__)}."
        )
    request = Request(None, k, tree, recall, k, k, **options)
    if options.get("mode") is None:
        has_text = request.text is not None
        request.mode = "dense" if not has_text else "keyword" if vector is None else "hybrid"
    if vector is not None:
        request.vector = (_as_queries if request.mode == "maxsim" else as_query)(vector, metric)
    _check(request)
    request.window = whole_number("window", request.window, 0)
    request.offset = whole_number("offset", request.offset, 0)
    keys = options.get("group_by")
    if keys is not None or request.mode == "maxsim":
        request.group_by = _group_fields("$source" if keys is None else keys)
    else:
        request.group_by = ()
    if request.fetch_k is not None:
        request.fetch_k = max(k, whole_number("fetch_k", request.fetch_k))
    if chooses := request.mmr is not None or request.rerank is not None:
        request.pool = request.depth = request.fetch_k or max(20, 4 * k)
    elif request.mode == "keyword":  # which is exact, so one round serves any page
        request.pool = request.depth = request.offset + k
    if request.mode == "hybrid":
        request.depth = request.fetch_k or max(_FUSION_DEPTH, request.pool)
        if request.offset and not chooses:
            request.pool = request.depth
    return request


def only_says_dense(options: Options) -> bool:
    """Whether the options give that mode and at most an unused question, as the adapters' do."""
    is_dense = type(mode := options.get("mode")) is str and mode == "dense"
    return is_dense and len(options) == 1 + (type(options.get("text")) is str)


def _check(request: Request) -> None:
    text, mode, least = request.text, request.mode, request.min_score
    if text is not None and not isinstance(text, str):
        raise InputError(f"text must be a string, not {type(text).__name__}.")
    one_of("mode", mode, _MODES)
    one_of("fusion", request.fusion, _FUSIONS)
    if request.vector is None and mode != "keyword":
        raise InputError(f"A {mode} search needs a query vector.")
    if text is None and mode in ("keyword", "hybrid"):
        raise InputError(f"A {mode} search needs the question, as text=.")
    if text is None and request.rerank is not None:
        raise InputError("A reranked search needs the question, as text=.")
    if request.rerank is not None and not callable(request.rerank):
        raise InputError("rerank must be a function of a question and a list of passages.")
    _check_share("alpha", request.alpha)
    if request.mmr is not None:
        _check_share("mmr", request.mmr)
    if least is not None and not (_is_real(least) and not isnan(least)):
        raise InputError(f"min_score must be a number, not {least!r}.")


def _as_queries(vectors: ArrayLike, metric: Metric) -> Array:
    queries = as_floats(vectors, "The query")
    if not queries.size:
        raise InputError("A maxsim search needs at least one query vector.")
    return as_matrix(queries[None] if queries.ndim == 1 else queries, metric)


def _group_fields(keys: Any) -> tuple[Field, ...]:
    """A source comes with its owner, since two owners' documents may share a name."""
    keys = keys if isinstance(keys, list | tuple) else [keys]
    if not keys:
        raise InputError("group_by needs at least one key.")
    fields = tuple(dict.fromkeys(named_field("group by", key) for key in keys))
    return (*fields, Attribute.OWNER) if Attribute.SOURCE in fields else fields


def _is_real(value: object) -> bool:
    return type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))


def _check_share(name: str, value: float) -> None:
    if not (_is_real(value) and 0 <= value <= 1):
        raise InputError(f"{name} must be from 0 to 1, not {value!r}.")

"""What an index is made of: its metric, its views and its first stage."""

from dataclasses import asdict, dataclass
from math import comb
from typing import Any, Literal, Self, get_args

import Stemmer

from hei_store.model.checks import one_of, whole_number
from hei_store.model.errors import InputError

Metric = Literal["cosine", "dot", "euclidean"]
Kind = Literal["learned", "positive", "negative"]
Precision = Literal["float32", "float16"]
Stage1 = Literal["sketch", "overlap"]

LANGUAGES = (*Stemmer.algorithms(), "none")
DEFAULT_RECALL = 0.99
MAX_DIMENSION = 8192
MAX_ATOMS = 4096
MAX_HYPEREDGES = 4096  # for one row, over all views
MAX_POSTINGS = 2**32 - 64  # offsets into the posting lists have 32 bits
KEY_BITS = 44  # a key and a slot share 64 bits while postings are sorted
_MAX_K: dict[Kind, int] = {"learned": 16, "positive": 256, "negative": 256}


@dataclass(frozen=True)
class View:
    """A rule that selects a vector's `k` strongest features; each `r` of them form a hyperedge.

    The features of a "positive" or "negative" view are the largest or most negative coordinates.
    Those of a "learned" view are atoms fitted to the data. `atoms` fixes how many, as a power of
    two from 64 to 4,096; by default their number grows with the collection.
    """

    kind: Kind = "learned"
    k: int = 6
    r: int = 2
    atoms: int | None = None

    def __post_init__(self) -> None:
        one_of("A view's kind", self.kind, get_args(Kind))
        object.__setattr__(self, "r", whole_number("r", self.r))
        object.__setattr__(self, "k", whole_number("k", self.k, least=self.r))
        if self.k > _MAX_K[self.kind]:
            raise InputError(f"A {self.kind} view takes k up to {_MAX_K[self.kind]}, not {self.k}.")
        if self.atoms is not None:
            if self.kind != "learned":
                raise InputError(f"A {self.kind} view has no atoms.")
            one_of("atoms", self.atoms, tuple(2**n for n in range(6, MAX_ATOMS.bit_length())))
            object.__setattr__(self, "atoms", int(self.atoms))

    @property
    def hyperedges(self) -> int:
        """How many hyperedges each row has in this view."""
        return comb(self.k, self.r)


@dataclass(frozen=True)
class HEIConfig:
    """The shape of an index. The default suits any embedding model and needs no tuning.

    With `stage1="sketch"`, a query probes the most promising pairs of the first view, which must
    be learned with `r=2`, until the calibrated recall is met; further views add the query's own
    hyperedges. With `"overlap"`, the paper's rule, a query probes only its own hyperedges, and the
    `rerank` candidates with the best overlap score are ranked exactly.
    """

    metric: Metric = "cosine"
    views: tuple[View, ...] = (View(),)
    stage1: Stage1 = "sketch"
    rerank: int = 200
    precision: Precision = "float32"  # to which vectors are rounded before they are stored
    language: str = "english"  # whose stemmer keyword search uses, or "none"

    def __post_init__(self) -> None:
        one_of("precision", self.precision, get_args(Precision))
        one_of("language", self.language, LANGUAGES)
        one_of("metric", self.metric, get_args(Metric))
        one_of("stage1", self.stage1, get_args(Stage1))
        object.__setattr__(self, "rerank", whole_number("rerank", self.rerank))
        object.__setattr__(self, "views", tuple(self.views))
        if not self.views or not all(isinstance(view, View) for view in self.views):
            raise InputError(f"views must be one or more View objects, not {self.views!r}.")
        if self.stage1 == "sketch" and (self.views[0].kind, self.views[0].r) != ("learned", 2):
            raise InputError(
                'The sketch stage needs a learned first view with r=2. Pass stage1="overlap".'
            )
        if self.hyperedges > MAX_HYPEREDGES:
            raise InputError(
                f"These views give each row {self.hyperedges:,} hyperedges; the limit is"
                f" {MAX_HYPEREDGES:,}. Lower k or r."
            )

    @classmethod
    def paper(
        cls,
        views: Literal["positive", "negative", "both"] = "both",
        *,
        k: int = 10,
        r: int = 3,
        rerank: int = 200,
        metric: Metric = "cosine",
    ) -> Self:
        """The index exactly as the paper defines it, for studying the method.

        It needs no training and never falls back to a scan, so **a search can return fewer than
        `k` hits**, and it ignores any recall target except 1.0, which asks for an exact scan.
        """
        one_of("views", views, ("positive", "negative", "both"))
        kinds: tuple[Kind, ...] = ("positive", "negative") if views == "both" else (views,)
        return cls(metric, tuple(View(kind, k, r) for kind in kinds), "overlap", rerank)

    @property
    def hyperedges(self) -> int:
        """How many postings each row has."""
        return sum(view.hyperedges for view in self.views)

    def check_fits(self, dimension: int, rows: int) -> None:
        """Raise an `InputError` unless this many vectors of this dimension can be indexed."""
        if not 1 <= dimension <= MAX_DIMENSION:
            raise InputError(f"Vectors need 1 to {MAX_DIMENSION:,} dimensions, not {dimension:,}.")
        keys = 0
        for view in self.views:
            features = (view.atoms or MAX_ATOMS) if view.kind == "learned" else dimension
            if view.k > features:
                raise InputError(f"A view cannot select k={view.k} of {features} coordinates.")
            keys += comb(features, view.r)
        if keys > 2**KEY_BITS:
            raise InputError(
                f"These views have {keys:.1e} possible hyperedges at {dimension} dimensions;"
                f" the limit is {2**KEY_BITS:.1e}. Lower r."
            )
        if rows * self.hyperedges > MAX_POSTINGS:
            raise InputError(
                f"At {self.hyperedges} hyperedges a row, an index holds at most"
                f" {MAX_POSTINGS // self.hyperedges:,} rows, not {rows:,}."
            )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "views": tuple(View(**view) for view in fields["views"])})

"""Rows that probes are poor at finding, and the two posting lists that gather them.

A *stray* can be a hit with little promise. It is *unlike* if it came after the atoms were learned
and fits them far worse than earlier rows; a search reads those if it has reason to doubt its hits.
It is *overlong* if the dot product ranks it high without its being close; every search reads those.

A stray gives up its weakest pair for its list's key, which is also an ordinary pair's. So it has as
many postings as any row, and nothing else need be stored.
"""

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.learning import atoms, hyperedges
from hei_store.core.learning.atoms import Atoms
from hei_store.core.learning.codes import NORM, Codes, Frame
from hei_store.core.vectors import DOT
from hei_store.model.config import View

UNLIKE, OVERLONG = 0, 1  # the lists' keys; files depend on them
FEWEST = 48  # a shorter list of unlike rows holds no new subject, and is not read
SAMPLE = 1024  # of the earlier rows, for `least_fit`
_LONG = 1.8  # times the typical norm
_RARE, _FAR_WORSE = 0.05, 0.85
_BLOCK, _ONE_IN = 2048, 8
_PAIR = View(k=2)


def _fits(learned: Atoms, codes: Codes) -> Array:
    """Each row's cosine to its strongest atom."""
    strongest = atoms.select(learned, codes, 1)[1][:, 0]
    return strongest / np.maximum(codes.terms[:, NORM], 1e-30)


def least_fit(learned: Atoms, earlier: Codes) -> float:
    """The fit under which a row is unlike these."""
    return _FAR_WORSE * float(np.quantile(_fits(learned, earlier), _RARE))


def unlike(learned: Atoms, codes: Codes, least: float) -> Array:
    """Mark the rows that fit worse than `least`, where they are not rare.

    Any collection has a few such rows, which calibration allows for. Listing those would slow every
    doubtful search, so only a block that has many is taken for a new subject.
    """
    marks = np.zeros(len(codes.terms), bool)
    for start in range(0, len(marks), _BLOCK):
        block = slice(start, start + _BLOCK)
        sample = np.arange(len(marks[block]), step=_ONE_IN) + start
        if np.count_nonzero(_fits(learned, codes.part(sample)) < least) * _ONE_IN > _RARE * _BLOCK:
            marks[block] = _fits(learned, codes.part(block)) < least
    return marks


def overlong(frame: Frame, codes: Codes) -> Array:
    """Mark the rows whose length alone can make them hits."""
    return codes.terms[:, NORM] > (_LONG * frame.radius if frame.metric == DOT else np.inf)


def refiled(keys: Array, learned: Atoms, codes: Codes, picks: int, lists: Array) -> Array:
    """These strays' `keys` (rows, hyperedges), with `lists` for the pairs of their last picks."""
    last = np.sort(atoms.select(learned, codes, picks)[0][:, -2:])
    weakest = hyperedges.keys_of(last, _PAIR, len(learned.gram), 0)
    key = lists.astype(np.uint64)[:, None]
    return np.where((keys == weakest) & (keys != key).all(1, keepdims=True), key, keys)

"""A client's copy of the shards' word statistics, which spares a keyword search a round trip.

The copy is only a guess. Each shard answers a search with its true statistics too, and if those add
up to anything else, the search is made again with them.
"""

from collections.abc import Callable, Iterable

import numpy as np

from hei_store.core.searching.bm25 import Statistics
from hei_store.model.checks import Array

type Counted = tuple[Array, Statistics]  # the keys of all words, ascending, and their statistics

# A copy is made once the totals have stood still for enough searches to pay for it.
PATIENCE, _WORDS_A_SEARCH = 16, 50_000
_MOST_WORDS = 2**26  # in all texts; counting more would hold up one search for too long


def joint(parts: Iterable[Statistics]) -> Statistics:
    return Statistics(*map(sum, zip(*parts, strict=True)))  # type: ignore[arg-type]


class Vocabulary:
    """Threads share it without a lock, since a race costs at most a wrong guess."""

    def __init__(self) -> None:
        self._copy: Counted | None = None
        self._totals, self._searches = (0, 0), 0

    def guess(self, keys: Array, count_all: Callable[[], list[Counted]]) -> Statistics | None:
        """The statistics of these words when the copy was made, if there is one."""
        copy, words = self._copy, self._totals[1]
        is_due = 0 < words < _MOST_WORDS and self._searches >= PATIENCE + words // _WORDS_A_SEARCH
        if copy is None and is_due:
            self._searches = 0
            parts = count_all()
            every = np.unique(np.concatenate([known for known, _ in parts]))
            self._copy = copy = every, joint(_of(every, part) for part in parts)
        return None if copy is None else _of(keys, copy)

    def confirm(self, guess: Statistics | None, truth: Statistics) -> bool:
        """Note one search's true statistics, and return whether the guess was right."""
        self._searches = self._searches + 1 if truth[:2] == self._totals else 0
        self._totals = truth.rows, truth.words
        if guess is None:
            return False
        if not (is_right := guess[:2] == truth[:2] and np.array_equal(guess[2], truth[2])):
            self._copy, self._searches = None, 0
        return is_right


def _of(keys: Array, counted: Counted) -> Statistics:
    known, (rows, words, holders) = counted
    if not len(known):
        return Statistics(rows, words, np.zeros(len(keys), np.uint64))
    at = known.searchsorted(keys)
    is_known = known.take(at, mode="clip") == keys
    return Statistics(rows, words, holders.take(at, mode="clip") * is_known)

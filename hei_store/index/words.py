"""The keyword index: a posting list for each word's key."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np

from hei_store.core import postings, splitting
from hei_store.core.arrays import runs
from hei_store.core.bitmaps import members
from hei_store.core.postings import Postings
from hei_store.core.searching.bm25 import Words
from hei_store.index import wording
from hei_store.model.checks import Array

_AT_ONCE = 2**23  # characters; splitting them takes several times as many bytes


def invert(texts: Sequence[str | None], slots: Array, language: str) -> Postings:
    """Posting lists for the texts of ascending slots, with a posting for each use of a word."""
    if len(texts) > 1 and (
        slots[-1] - slots[0] >= postings.BATCH or sum(map(len, filter(None, texts))) > _AT_ONCE
    ):
        half = len(texts) // 2
        parts = slice(half), slice(half, None)
        return postings.merge(*(invert(texts[part], slots[part], language) for part in parts))
    if not any(encoded := [text.encode() if text else b"" for text in texts]):
        return postings.NO_POSTINGS
    # A kernel finds the distinct pieces, so that only those are turned into words and keys.
    spaced = b" ".join([*encoded, b""]).translate(wording.SPACING).replace(b". ", b"  ")
    distinct, numbers, starts = splitting.numbered(spaced)
    ends = np.fromiter(map(len, encoded), np.uint32, len(texts)).cumsum() + np.arange(len(texts))
    rows = np.repeat(slots - slots[0], np.diff(starts.searchsorted(ends), prepend=0))
    each = list(map(wording.keys_in, distinct, repeat(language)))
    keys, ranks = np.unique(np.frombuffer(b"".join(each), "<u8"), return_inverse=True)
    sizes = np.fromiter(map(len, each), np.int64, len(each)) // 8
    stops, sizes = sizes.cumsum()[numbers], sizes[numbers]
    uses = ranks.astype(np.uint64)[runs(stops - sizes, stops)]
    by_rank = postings.invert(uses, np.repeat(rows, sizes), int(slots[0]))
    return by_rank._replace(keys=keys)


def part_of(lists: Postings, start: int, stop: int) -> Words:
    """The keyword index of a range of slots, from its posting lists."""
    lengths, slots = np.zeros(stop - start, np.uint32), lists.slots[: lists.offsets[-1]]
    for first in range(0, len(slots), _AT_ONCE):
        some = slots[first : first + _AT_ONCE] - np.uint32(start)
        lengths += np.bincount(some, minlength=stop - start).astype(np.uint32)
    return Words(lists, start, lengths)


def extended(parts: Sequence[Words], last: Words) -> list[Words]:
    """Add the next slots. Parts of like size are merged, so there are few."""
    kept = list(parts)
    while kept and len(kept[-1].postings.slots) < 4 * len(last.postings.slots):
        lists, start, lengths = kept.pop()
        last = Words(postings.merge(lists, last.postings), start, np.append(lengths, last.lengths))
    return [*kept, last]


def length_of(parts: Sequence[Words], bitmap: Array) -> int:
    """How many words the slots of a bitmap have."""
    slots = members(bitmap)
    shares = np.split(slots, slots.searchsorted([part.start for part in parts]))[1:]
    return sum(int(p.lengths[own - p.start].sum()) for p, own in zip(parts, shares, strict=True))

"""The keyword index: text to words, and words to posting lists.

What `words_of` and `keys_of` do is part of the file format, so they stem by Porter's frozen rules.
Every word is indexed: which ones a question leaves out is free to change.
"""

__lazy_modules__ = ["snowballstemmer"]  # without PyStemmer, it imports every language

import hashlib
import re
import threading
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import snowballstemmer

from hei_store.core import postings, splitting
from hei_store.core.bitmaps import members
from hei_store.core.postings import Postings
from hei_store.core.searching.bm25 import Words
from hei_store.model.checks import Array

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul put no space, or too few, between words.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17d3\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff"
    "\uac00-\ud7a3\U00020000-\U0003ffff"
)
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # their vowel signs are not letters to `\w`
_WORD = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[{_INDIC}])+)")
# Accents, Hebrew and Arabic vowel points, soft hyphens, joiners and variation selectors.
_IGNORED = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u0655\u00ad\u200c\u200d\ufe00-\ufe0f]"
)
_UNACCENTED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})  # noqa: RUF001
_ASCII = bytes(c if bytes([c]).isalnum() else ord(" ") for c in range(256))
_JOINT = re.compile("[-./:_\u2010-\u2013]")
_BY_DIGIT = re.compile(rf"{_JOINT.pattern}(?:[0-9]|(?<=[0-9].)[a-z])")
_COMPOUND = re.compile(rf"(?<![a-z0-9])[a-z0-9]+(?:{_JOINT.pattern}[a-z0-9]+)+")
_CAPITALS = re.compile(r"\b[A-Z]{2,}\b|(?<=\w )A\b")
_AT_ONCE = 2**23  # characters; splitting them takes several times as many bytes
_COMMON = frozenset(
    """a about after all also am an and any are as at be because been before being between both but
    by can could d did do does doing during each for from had has have having he her here hers him
    his how i if in into is it its just ll m me my no nor not of on or other our ours re s shall she
    should so some such t than that the their theirs them then there these they this those through
    to too until us ve very was we were what when where which while who whom whose why will with
    would you your yours""".split()  # noqa: SIM905
)


def _spaced(text: str) -> bytes:
    """The words of `words_of`, with at least one space between each two."""
    if text.isascii():
        spaced = (folded := text.lower()).encode().translate(_ASCII)
    else:
        folded = unicodedata.normalize("NFKD", text.replace("™", " ")).casefold()
        folded, words = _IGNORED.sub("", folded).translate(_UNACCENTED), []
        for run, word in _WORD.findall(unicodedata.normalize("NFC", folded)):
            words += [*run, *map(str.__add__, run, run[1:], strict=False)] if run else [word]
        spaced = " ".join(words).encode()
    if _BY_DIGIT.search(folded):  # most texts have no code, and this is the quicker search
        codes = filter(_BY_DIGIT.search, _COMPOUND.findall(folded))
        spaced += _JOINT.sub("", " ".join(["", *codes])).encode()
    return spaced


def words_of(text: str) -> list[str]:
    """Words without case or accents. Unspaced scripts give each character and each pair.

    A code with a digit in it, such as XJ-44/B or 10.0.1.7, gives its parts and then all as one.
    """
    return _spaced(text).decode().split()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stemmer: Any = None  # a stemmer serves one thread


_thread = _Thread()


@lru_cache(2**16)  # without PyStemmer, a stem takes 25 times as long
def _key_of(word: str) -> bytes:
    if len(word) > 2 and "a" <= word[-1] <= "z":  # no rule applies to any other ending
        if _thread.stemmer is None:
            _thread.stemmer = snowballstemmer.stemmer("porter")
            _thread.stemmer.maxCacheSize = 0  # PyStemmer's cache is slower than its stemming
        word = _thread.stemmer.stemWord(word)
    return hashlib.blake2b(word.encode(), digest_size=8).digest()


def keys_of(words: Iterable[str]) -> Array:
    """A 64-bit key for each word, the same for its English forms."""
    return np.frombuffer(bytearray().join(map(_key_of, words)), "<u8")


def question_keys(question: str) -> Array:
    """The distinct keys to search for, in ascending order.

    Common English words are left out, unless they are all there is or are written in capitals, as
    in "WHO" and "vitamin A". That ranks better, and spares walking the longest lists.
    """
    words = words_of(question)
    common = _COMMON.difference(map(str.lower, _CAPITALS.findall(question)))
    return np.unique(keys_of([word for word in words if word not in common] or words))


def invert(texts: Sequence[str | None], slots: Array) -> Postings:
    """Posting lists for the texts of ascending slots, with a posting for each use of a word."""
    if len(texts) > 1 and (
        slots[-1] - slots[0] >= postings.BATCH or sum(map(len, filter(None, texts))) > _AT_ONCE
    ):
        half = len(texts) // 2
        return postings.merge(
            invert(texts[:half], slots[:half]), invert(texts[half:], slots[half:])
        )
    if not any(spaced := [_spaced(text) if text else b"" for text in texts]):
        return postings.NO_POSTINGS
    distinct, numbers, starts = splitting.numbered(b" ".join([*spaced, b""]))
    ends = np.fromiter(map(len, spaced), np.uint32, len(spaced)).cumsum() + np.arange(len(spaced))
    rows = np.repeat(slots - slots[0], np.diff(starts.searchsorted(ends), prepend=0))
    keys, ranks = np.unique(keys_of(map(bytes.decode, distinct)), return_inverse=True)
    by_rank = postings.invert(ranks.astype(np.uint64)[numbers], rows, int(slots[0]))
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

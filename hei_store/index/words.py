"""The keyword index: text to words, and words to posting lists.

What `words_of` and `keys_of` do is part of the file format, so they stem by Porter's frozen rules.
Every word is indexed: which ones a question leaves out is free to change.
"""

__lazy_modules__ = ["snowballstemmer"]  # without PyStemmer, it imports every language

import hashlib
import re
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import snowballstemmer

from hei_store.core import postings
from hei_store.core.postings import Postings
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
_VOCABULARY = 2**17  # distinct words that are held as strings at once
_COMMON = frozenset(
    """a about after all also am an and any are as at be because been before being between both but
    by can could d did do does doing during each for from had has have having he her here hers him
    his how i if in into is it its just ll m me my no nor not of on or other our ours re s shall she
    should so some such t than that the their theirs them then there these they this those through
    to too until us ve very was we were what when where which while who whom whose why will with
    would you your yours""".split()  # noqa: SIM905
)


def words_of(text: str) -> list[str]:
    """Words without case or accents. Unspaced scripts give each character and each pair.

    A code with a digit in it, such as XJ-44/B or 10.0.1.7, gives its parts and then all as one.
    """
    if text.isascii():
        folded = text.lower()
        words = folded.encode().translate(_ASCII).decode().split()  # bytes translate far faster
    else:
        folded = unicodedata.normalize("NFKD", text.replace("™", " ")).casefold()
        folded, words = _IGNORED.sub("", folded).translate(_UNACCENTED), []
        for run, word in _WORD.findall(unicodedata.normalize("NFC", folded)):
            words += [*run, *map(str.__add__, run, run[1:], strict=False)] if run else [word]
    if _BY_DIGIT.search(folded):  # most texts have no code, and this is the quicker search
        words += [
            _JOINT.sub("", code) for code in _COMPOUND.findall(folded) if _BY_DIGIT.search(code)
        ]
    return words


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


def keys_of(words: list[str]) -> Array:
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


class Inverter:
    """Posting lists for pages of texts, with a posting for each occurrence of a word."""

    def __init__(self) -> None:
        self._numbers = defaultdict[str, int](count().__next__)  # so each word is stemmed once
        self._pages: list[tuple[Array, Array, list[int]]] = []
        self._parts: list[Postings] = []

    def add(self, texts: Sequence[str | None], slots: Array) -> None:
        """The slots ascend, from page to page too."""
        if len(slots) and slots[-1] - slots[0] >= postings.BATCH:
            half = len(slots) // 2
            self.add(texts[:half], slots[:half])
            self.add(texts[half:], slots[half:])
            return
        words, lengths = list[str](), []
        for text in texts:
            words += (found := words_of(text) if text else [])
            lengths.append(len(found))
        if words:
            numbers = np.fromiter(map(self._numbers.__getitem__, words), np.uint32, len(words))
            self._pages.append((numbers, slots, lengths))
        if len(self._numbers) > _VOCABULARY:
            self._flush()

    def _flush(self) -> None:
        keys, ranks = np.unique(keys_of(list(self._numbers)), return_inverse=True)
        ranks = ranks.astype(np.uint64)
        by_rank = postings.merge(
            *(
                postings.invert(ranks[numbers], np.repeat(slots - slots[0], lengths), int(slots[0]))
                for numbers, slots, lengths in self._pages
            )
        )
        self._parts.append(by_rank._replace(keys=keys))
        self._numbers, self._pages = defaultdict(count().__next__), []

    def postings(self) -> Postings:
        self._flush()
        return postings.merge(*self._parts)


class Words(NamedTuple):
    """The keyword index of the first `len(lengths)` slots."""

    parts: tuple[Postings, ...] = ()
    lengths: Array = np.zeros(0, np.uint32)

    def extended(self, later: Postings, size: int) -> Words:
        """Add the postings of the next slots, up to `size`."""
        known, parts = len(self.lengths), [*self.parts, later]
        added = np.bincount(
            later.slots[: later.offsets[-1]] - np.uint32(known), minlength=size - known
        )
        while len(parts) > 1 and len(parts[-2].slots) < 4 * len(parts[-1].slots):
            parts[-2:] = [postings.merge(*parts[-2:])]
        return Words(tuple(parts), np.concatenate([self.lengths, added.astype(np.uint32)]))

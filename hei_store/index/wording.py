"""Text to words, and words to the 64-bit keys of the keyword index.

What `words_of` and `keys_of` give is part of the file format. Every word is indexed: which ones a
question leaves out, and how it weighs the others, is free to change.
"""

import hashlib
import re
import threading
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
from Stemmer import Stemmer

from hei_store.model.checks import Array

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul put no space, or too few, between words.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17d3\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff"
    "\uac00-\ud7a3\U00020000-\U0003ffff"
)
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # their vowel signs are not letters to `\w`
# Accents, Hebrew and Arabic vowel points, soft hyphens, joiners and variation selectors.
_IGNORED = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u0655\u00ad\u200c\u200d\ufe00-\ufe0f]"
)
_UNACCENTED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})  # noqa: RUF001

# A term is parts with joints between them, such as os.path or Wi-Fi. A part may end as C# does.
_PART = rf"(?:[^\W_{_UNSPACED}]|[{_INDIC}])++(?:(?<=[A-Za-z])(?:#|\+\+)(?![a-z]))?"
_JOINT = re.compile("::|__|[-./:_\u2010-\u2013]")
_TERM = re.compile(rf"([{_UNSPACED}]+)|({_PART}(?:(?:{_JOINT.pattern}){_PART})*+)")
_SEAMS = (  # the loosest first
    re.compile("[./:]+"),
    re.compile("[-_\u2010-\u2013]+"),
    re.compile(r"(?<=\w[a-z])(?=[A-Z][A-Za-z])|(?<=\w)(?=[A-Z][a-z]{2})"),  # but not mRNA or URLs
)
# UTF-8 can be cut at the bytes that this table turns into spaces, without changing its words.
SPACING = bytes(c if c > 127 or chr(c).isalnum() or c in b"-./:_#+" else 32 for c in range(256))
_IDENTIFIER = re.compile(r"_|::|[a-z]{2}\.[a-z]{2}|^[a-z]{2,}[A-Z][a-z]|(?:[A-Z][a-z]+){3}")
_CAPITALS = re.compile(r"\b[A-Z]{2,}\b|(?<=\w )A\b")
_COMMON = frozenset(
    """a about after all also am an and any are as at be because been before being between both but
    by can could d did do does doing during each for from had has have having he her here hers him
    his how i if in into is it its just ll m me my no nor not of on or other our ours re s shall she
    should so some such t than that the their theirs them then there these they this those through
    to too until us ve very was we were what when where which while who whom whose why will with
    would you your yours""".split()  # noqa: SIM905
)


def _terms_of(text: str) -> Iterator[tuple[str, list[str]]]:
    """Each term with its words. A run of an unspaced script is no term, and gives each character
    and each pair."""
    if not text.isascii():
        text = _IGNORED.sub("", unicodedata.normalize("NFKC", text.replace("™", " ")))
    for run, term in _TERM.findall(text):
        if run:
            yield "", [*run, *map(str.__add__, run, run[1:], strict=False)]
        else:
            yield term, _forms_of(term, 0)


def _forms_of(term: str, level: int) -> list[str]:
    """The parts between each kind of seam, then each two neighbours as one, and last the whole."""
    if term.isalnum() and term[1:].islower():
        return [term.casefold()]
    if level == len(_SEAMS):
        bare = (word := term.casefold()).rstrip("#+")
        return [bare, word] if 1 < len(bare) < len(word) else [word]
    parts = _SEAMS[level].split(term)
    forms = [form for part in parts for form in _forms_of(part, level + 1)]
    pairs = map(str.__add__, parts, parts[1:], strict=False) if len(parts) > 2 else ()
    joined = [*pairs, term] if len(parts) > 1 else []
    return forms + [_JOINT.sub("", whole).casefold() for whole in joined]


def words_of(text: str) -> list[str]:
    """Words without case. getUserName or XJ-44 gives its parts, and then all of them as one."""
    return [word for _, words in _terms_of(text) for word in words]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stemmers: dict[str, Stemmer] = {}  # a stemmer serves one thread


_thread = _Thread()


def _stem(word: str, language: str) -> str:
    if len(word) <= 2 or language == "none":
        return word
    if (stemmer := _thread.stemmers.get(language)) is None:
        # Porter's rules are frozen, unlike Snowball's later ones. The 0 turns off a slow cache.
        rules = "porter" if language == "english" else language
        stemmer = _thread.stemmers[language] = Stemmer(rules, 0)
    return str(stemmer.stemWord(word))


def _unaccented(word: str) -> str:
    if word.isascii():
        return word
    bare = _IGNORED.sub("", unicodedata.normalize("NFKD", word)).translate(_UNACCENTED)
    return unicodedata.normalize("NFC", bare)


@lru_cache(2**16)
def _keys_of(word: str, language: str) -> bytes:
    """Most stemmers need the accents, which people often leave out. So a word may have two keys."""
    spellings = [_unaccented(word)] if language == "english" else [_unaccented(word), word]
    stems = dict.fromkeys(_unaccented(_stem(spelling, language)) for spelling in spellings)
    return b"".join(hashlib.blake2b(stem.encode(), digest_size=8).digest() for stem in stems)


def keys_of(words: Iterable[str], language: str = "english") -> bytes:
    """Eight bytes for each key of each word. The forms of a word in this language share a key."""
    return b"".join([_keys_of(word, language) for word in words])


def keys_in(piece: bytes, language: str) -> bytes:
    """The keys of a piece of text that has been cut by `SPACING`."""
    if piece.isalnum() and piece[1:].islower():
        return _keys_of(piece.lower().decode(), language)
    return (_remembered_keys_in if len(piece) < 48 else _keys_in)(piece, language)


def _keys_in(piece: bytes, language: str) -> bytes:
    return keys_of(words_of(piece.decode()), language)


_remembered_keys_in = lru_cache(2**16)(_keys_in)


def question_keys(question: str, language: str = "english") -> Array:
    """The keys to search for, in ascending order. One that recurs weighs more.

    Common English words are left out, unless they are all there is or are written in capitals, as
    in "WHO" and "vitamin A". That ranks better, and spares walking the longest lists. A whole
    identifier counts for several times its parts, to rank it above a text with just those.
    """
    pieces = question.encode(errors="replace").translate(SPACING).split()
    words, joined = [], dict[str, tuple[str, int]]()
    for piece in pieces:
        if piece.isalnum() and piece[1:].islower():
            words.append(piece.lower().decode())  # most are so plain, and this is far quicker
            continue
        for term, own in _terms_of(piece.decode()):
            # In a sentence, a name such as JavaScript must not count three times.
            is_name = len(pieces) > 1 and term.isalnum() and not _IDENTIFIER.search(term)
            words += own[-1:] if is_name else own
            if term and own[1:] and not is_name:
                joined[own[-1]] = term, len(own)
    if language == "english":
        common = _COMMON.difference(map(str.lower, _CAPITALS.findall(question)))
        rare = [word for word in words if word not in common]
        words = rare if set(rare).difference(joined) else words
    keys = [*{*memoryview(keys_of(words, language)).cast("Q")}]
    for word, (term, count) in joined.items():
        if len(pieces) == 1 or _IDENTIFIER.search(term):
            keys += [*memoryview(_keys_of(word, language)).cast("Q")] * min(2 * count, 16)
    return np.array(sorted(keys), np.uint64)

"""Files hold the keys of stems, so every Python must stem alike, with or without PyStemmer."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from snowballstemmer.porter_stemmer import PorterStemmer

from hei_store.index.words import keys_of

ROOTS = "", "a", "y", "sky", "hop", "hopp", "trekk", "fall", "agre", "relat", "gener", "x4", "мир"
ENDINGS = """s ies sses eed ed ing y ational tional enci anci izer abli alli entli eli ousli ization
    ation ator alism iveness fulness ousness aliti iviti biliti icate ative alize iciti ical ful
    ness al ance ence er ic able ible ant ement ment ent ion ou ism ate iti ous ive ize e l 7 я"""
WORDS = ["".join(parts) for parts in product(ROOTS, ["", *ENDINGS.split()], ENDINGS.split())]


def test_keys_are_those_that_format_1_stored_in_whichever_thread():
    with ThreadPoolExecutor(4) as pool:
        keys = pool.map(keys_of, [WORDS[at : at + 5000] for at in range(0, len(WORDS), 5000)])
    assert hashlib.sha256(b"".join(keys)).hexdigest()[:16] == "3107c5b211ed1413"


def test_keys_are_those_of_the_pure_python_stemmer():
    words = [word for word in WORDS[::7] if len(word) > 2]
    stems = PorterStemmer().stemWords(words)
    digests = (hashlib.blake2b(stem.encode(), digest_size=8).digest() for stem in stems)
    assert keys_of(words).tobytes() == b"".join(digests)

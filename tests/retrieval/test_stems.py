"""Files hold the keys of stems, so no release of the stemmers may change them unnoticed."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from hei_store.index.wording import keys_of
from hei_store.model.config import LANGUAGES

ROOTS = "", "a", "y", "sky", "hop", "hopp", "trekk", "fall", "agre", "relat", "gener", "x4", "мир"
ENDINGS = """s ies sses eed ed ing y ational tional enci anci izer abli alli entli eli ousli ization
    ation ator alism iveness fulness ousness aliti iviti biliti icate ative alize iciti ical ful
    ness al ance ence er ic able ible ant ement ment ent ion ou ism ate iti ous ive ize e l 7 я"""
WORDS = ["".join(parts) for parts in product(ROOTS, ["", *ENDINGS.split()], ENDINGS.split())]


def test_keys_are_those_that_format_1_stored_in_whichever_thread():
    with ThreadPoolExecutor(4) as pool:
        keys = pool.map(keys_of, [WORDS[at : at + 5000] for at in range(0, len(WORDS), 5000)])
    assert hashlib.sha256(b"".join(keys)).hexdigest()[:16] == "3107c5b211ed1413"


def test_every_language_keeps_its_keys():
    words = [
        *WORDS[::37],
        "häusern",
        "sécurités",
        "canciones",
        "пакетов",
        "kitaplar\u0131",
        "gemeenten",
    ]
    keys = b"".join(keys_of(words, language) for language in LANGUAGES)
    assert hashlib.sha256(keys).hexdigest()[:16] == "3b0384dd54a4cfe4"

from collections import Counter
from math import log

import numpy as np
import pytest

from hei_store import Collection, InputError, MismatchError
from hei_store.core import splitting
from hei_store.index import wording, words
from tests.retrieval.small import holding, rows_of


def finds(question, *texts, **options):
    with holding(texts=texts, **options) as docs:
        return rows_of(docs.search(text=question))


def plain_bm25(texts, question):
    counts = {key: Counter(text.split()) for key, text in texts.items()}
    mean_length = sum(count.total() for count in counts.values()) / len(counts)
    scores = Counter()
    for word in set(question.split()):
        holders = {key: count for key, count in counts.items() if word in count}
        rarity = log(1 + (len(counts) - len(holders) + 0.5) / (len(holders) + 0.5))
        for key, count in holders.items():
            length = 0.25 + 0.75 * count.total() / mean_length
            scores[key] += rarity * count[word] * 2.2 / (count[word] + 1.2 * length)
    return dict(scores)


def test_scores_are_bm25_of_the_live_rows_through_writes_and_reopening(path):
    rng, texts, docs = np.random.default_rng(0), {}, Collection(path)

    def sentence(length):
        return " ".join(f"w{word}" for word in rng.zipf(1.4, length) % 300)

    def check():
        for question in map(sentence, (1, 3, 8)):
            found = {hit.id: hit.score for hit in docs.search(text=question, k=10_000)}
            assert found == pytest.approx(plain_bm25(texts, question), rel=1e-4)
            best = [hit.id for hit in docs.search(text=question, k=7)]
            assert best == list(found)[:7]

    for size in (5, 3000, 1, 40, 1500):
        batch = {str(key): sentence(rng.integers(20)) for key in rng.integers(4000, size=size)}
        docs.upsert(list(batch), rng.random((len(batch), 2)), batch.values())
        texts |= batch
        docs.delete(gone := list(texts)[::11])
        for key in gone:
            del texts[key]
        check()
    docs.close()
    with Collection(path) as docs:
        check()
        docs.compact()
        check()


@pytest.mark.parametrize(
    ("question", "text"),
    [
        ("RUNNING", "She runs daily."),
        ("policy", "Our policies"),
        ("cafe creme", "Café Crème"),
        ("résumé", "Send a resume"),
        ("cafe\u0301", "caf\u00e9"),
        ("strasse", "Hauptbahnhof, Straße 4"),
        ("lodz", "Łódź"),
        ("istanbul", "İSTANBUL"),
        ("москва", "Москва".upper()),
        ("οδος", "Οδός"),
        ("final", "the \ufb01nal draft"),
        ("hyphen", "hy\u00adphen"),
        ("acme", "Acme™ glue"),
        ("gpu", "\uff27\uff30\uff35を使う"),
        ("retries", "max_retries = 3"),
        ("كتب", "كَتَبَ"),
        ("हिन्दी", "यह हिन्दी है"),
        ("数据库", "这是一个向量数据库系统"),
        ("猫", "我的猫很可爱"),
        ("東京", "私は東京に住んでいます"),
        ("データ", "ﾃﾞｰﾀベース"),
        ("서울", "나는 서울에 산다"),
        ("ภาษา", "ฉันเรียนภาษาไทย"),
    ],
)
def test_case_accents_word_forms_and_unspaced_scripts_are_found(question, text):
    assert finds(question, "Nothing to see.", text, "別の文", None) == [1]


def test_characters_in_order_outrank_the_same_ones_scattered():
    assert finds("東京", "京都の東", "東京の空")[0] == 1


@pytest.mark.parametrize(
    "question",
    ['"valve', "valve*", "NEAR(valve, 2)", "text: valve", "-valve", "valve'; --", "valve\0\ud800"],
)
def test_a_question_is_only_words(question):
    assert finds(question, "a pump", "a valve") == [1]


def test_search_operators_are_words_too():
    assert sorted(finds("pump AND NOT valve", "a pump", "a valve", "a hose")) == [0, 1]


@pytest.mark.parametrize("question", ["", " ", "?!", "zyzzyva", "what is the zyzzyva?"])
def test_a_question_with_no_known_word_finds_nothing(question):
    assert finds(question, "What is the time?", "", None) == []


def test_common_words_count_when_they_are_all_there_is_or_in_capitals():
    assert finds("to be or not to be", "Hamlet", "To be, or not to be") == [1]
    assert finds("WHO advice", "CDC advice", "WHO advice")[0] == 1
    assert finds("vitamin A", "vitamin C", "vitamin A")[0] == 1


def test_a_code_is_found_whole_by_its_parts_or_without_its_hyphens():
    texts = "order XJ-44-71 now", "order XJ-71-44 now", "order XJ\u201171\u201145 now"
    assert finds("xj-71-44?", *texts)[0] == 1
    assert finds("XJ7144", *texts) == [1]
    assert finds("XJ-71-45", *texts)[0] == 2
    assert finds("45", *texts) == [2]


@pytest.mark.parametrize("vector", [None, [1, 0]], ids=["keyword", "hybrid"])
def test_a_rare_part_number_is_found_under_a_filter(vector):
    texts = [f"How to replace part number AB-{n} of the pump" for n in range(2000)]
    docs = holding(texts=texts, metadatas=[{"odd": n % 2} for n in range(2000)])
    question = "How do I replace part AB-1999?"
    assert 1999 in rows_of(docs.search(vector, 2, text=question))
    assert 1999 in rows_of(docs.search(vector, 2, {"odd": 1}, text=question))
    assert 1999 not in rows_of(docs.search(vector, 100, {"odd": 0}, text=question))


def test_scores_are_bm25_across_many_blocks_of_slots():
    rng = np.random.default_rng(1)
    texts = [
        " ".join(f"w{w}" for w in rng.zipf(1.3, n) % 900) for n in rng.integers(8, size=20_000)
    ]
    with holding(texts=texts) as docs:
        docs.search(text="w1")
        docs.delete([str(row) for row in range(8000, 9000)])
        live = {str(row): text for row, text in enumerate(texts) if not 8000 <= row < 9000}
        for question in ("w1 w2 w700", "w899", "w450 w451"):
            found = {hit.id: hit.score for hit in docs.search(text=question, k=20_000)}
            assert found == pytest.approx(plain_bm25(live, question), rel=1e-4)
            assert [hit.id for hit in docs.search(text=question, k=9)] == list(found)[:9]


@pytest.mark.parametrize("seed", range(20))
def test_numbering_words_agrees_with_splitting_them(seed):
    rng = np.random.default_rng(seed)
    text = bytes(rng.choice(list(b"ab \xc3"), rng.integers(10 ** (seed % 5))).tolist()) + b" "
    distinct, numbers, starts = splitting.numbered(text)
    assert distinct == list(dict.fromkeys(text.split()))
    assert [distinct[number] for number in numbers] == text.split()
    assert [text[start:].split(maxsplit=1)[0] for start in starts] == text.split()


def test_the_stored_keys_never_change():
    """Files hold these. If this fails, the format needs a new version."""
    found = wording.words_of("Ponies' café: XJ-4 東京 a.getHTTPName C#")
    assert found[:8] == ["ponies", "café", "xj", "4", "xj4", "東", "京", "東京"]
    assert found[8:] == [
        "a",
        "get",
        "http",
        "name",
        "gethttp",
        "httpname",
        "gethttpname",
        "agethttpname",
        "c#",
    ]
    assert wording.keys_of(found[:2]).hex() == "fa6ce84cb8979e575833882cf5df1544"


@pytest.mark.parametrize("language", ["english", "french"])
def test_a_text_is_indexed_under_the_keys_of_its_words(language):
    rng = np.random.default_rng(0)
    bits = [*"aB7-_./:#+ ,'\n\0é東\u0301\u2013\u00ad\uff0e™", "Get", "user", "++", ". ", "été"]
    texts = ["".join(bits[i] for i in rng.integers(len(bits), size=n % 20)) for n in range(2000)]
    keys, offsets, slots = words.invert(texts, np.arange(len(texts)), language)
    indexed = Counter(zip(np.repeat(keys, np.diff(offsets)).tolist(), slots.tolist(), strict=False))
    each = (wording.keys_of(wording.words_of(text), language) for text in texts)
    assert indexed == Counter(
        (key, slot) for slot, own in enumerate(each) for key in np.frombuffer(own, "<u8").tolist()
    )


SPELLINGS = "loadUserFile LoadUserFile load_user_file LOAD_USER_FILE load-user-file".split()  # noqa: SIM905


@pytest.mark.parametrize("question", [*SPELLINGS, "loaduserfile", "user file"])
def test_an_identifier_is_found_in_any_casing(question):
    texts = [f"Call self.{name}() first." for name in SPELLINGS]
    assert sorted(finds(question, *texts, "Unrelated.")) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("wifi", "Wi-Fi"),
        ("WiFi", "wi\u2011fi"),
        ("coworkers", "co-worker"),
        ("nodejs", "Node.js"),
        ("http server", "HTTPServer"),
        ("url", "URLs"),
        ("mcdonnell", "McDonnell-Douglas"),
        ("base64_encode", "base64Encode"),
        ("notepad", "Notepad++"),
        ("c++", "C++17"),
        ("c#", "C#Developer"),
        ("to do", "to-do"),
    ],
)
def test_two_spellings_find_each_other(one, other):
    assert finds(one, "Unrelated.", other) == finds(other, "Unrelated.", one) == [1]


@pytest.mark.parametrize(
    ("question", "scattered", "exact"),
    [
        ("os.path", "the path of the OS", "call os.path.join(a, b)"),
        ("max_size", "the size is at its max", "self.pool_max_size = 3"),
        ("JavaScript", "Java script to run", "We use javascript"),
        ("learn JavaScript", "Java script, Java script", "learn javascript"),
        ("wifi", "Unrelated.", "Wi-Fi-enabled"),
    ],
)
def test_a_name_is_found_whole_even_inside_a_longer_one(question, scattered, exact):
    assert finds(question, scattered, exact, *["Nothing to see."] * 5)[0] == 1


def test_c_sharp_c_plus_plus_and_c_are_three_words():
    texts = "Written in C.", "Written in C#.", "Written in C++, mostly.", "See C/C++ or page#c"
    assert sorted(finds("c", *texts)) == [0, 3]
    assert finds("C#?", *texts) == [1]
    assert sorted(finds("C++", *texts)) == [2, 3]


@pytest.mark.parametrize("name", ["pool_size_limit", "poolSizeLimit", "pool.size.limit"])
def test_an_identifier_in_a_long_text_outranks_its_parts_in_a_short_one(name):
    filler = " ".join(f"w{n}" for n in range(40))
    texts = "pool size limit, pool size limit", f"{filler * 4} {name}", *[filler] * 200
    assert finds(name, *texts) == [1, 0]


@pytest.mark.parametrize(
    ("language", "question", "text"),
    [
        ("russian", "новая книга", "Новый"),
        ("german", "Haus", "Die Häuser"),
        ("german", "die", "Die Häuser"),
        ("french", "sécurités", "la sécurité"),
        ("french", "securite", "la sécurité"),
        ("french", "sécurité", "la securite"),
        ("spanish", "canción", "Las canciones"),
        ("turkish", "kitap", "Kitaplar\u0131"),
    ],
)
def test_a_collection_stems_in_its_language(language, question, text):
    assert finds(question + " zyzzyva", "Unrelated.", text, language=language) == [1]


def test_the_language_is_fixed_at_creation(path):
    holding(texts=["chevaux"] * 300, path=path, language="french").close()
    with Collection(path) as docs:
        docs.upsert(["new"], [[1, 0]], ["cheval"])
        assert len(docs.search(text="cheval", k=1000)) == 301
    with pytest.raises(MismatchError, match="french as its language, not german"):
        Collection(path, language="german")
    with pytest.raises(InputError, match=r"language must be .*'russian'"):
        Collection(language="klingon")
    assert finds("run", "runs", "run", language="none") == [1]

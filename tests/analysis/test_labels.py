import csv
import gzip
import io

import pytest

from hei_store import InputError, NotFoundError
from hei_store.analysis import read_beir, read_pairs

PAIRS = 'one\ttwo\tsame\n"Hi," he said\tHello\t1\nHello\tCafé?\t0\nCafé?\tCoffee?\t1\n'
QQP_HEADER = "question1\tquestion2\tis_duplicate"
MATCHES = [('"Hi," he said', "Hello"), ("Café?", "Coffee?")]
BEIR = {
    "corpus.jsonl": '{"_id": 1, "title": "Tides", "text": "The moon."}\n'
    '{"_id": "b", "text": "Why?"}\n\n',
    "queries.jsonl": '{"_id": "1", "text": "What pulls?"}\n{"_id": "b", "text": "Why?"}\n'
    '{"_id": "ungraded", "text": "No."}\n',
    "qrels/test.tsv": "query-id\tcorpus-id\tscore\n1\t1\t2\n1\tb\t0\nb\t1\t1\nb\tabsent\t1\n",
}


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    content = text if isinstance(text, bytes) else text.encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def saved(text, order=(0, 1, 2), **options):
    file, rows = io.StringIO(), (line.split("\t") for line in text.splitlines())
    csv.writer(file, csv.excel_tab, **options).writerows([row[n] for n in order] for row in rows)
    return file.getvalue()


def beir(folder, files):
    for name, text in files.items():
        write(folder / name, text)
    return folder


def matches(labels):
    texts = labels.documents
    return [(texts[labels.own[q]], texts[labels.relevant(q)[0]]) for q in labels.queries]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pairs.tsv", PAIRS),
        ("pairs.tsv.gz", PAIRS),
        ("windows.txt", "\ufeff" + PAIRS.replace("\n", "\r\n") + "\t\t\r\n\r\n"),
        ("spare.tsv", PAIRS.replace("\n", "\t\n")),
        ("numbered.tsv", "".join(f"n{n}\t{line}\n" for n, line in enumerate(PAIRS.splitlines()))),
        ("words.tsv", PAIRS.replace("\t1", "\tTRUE").replace("\t0", "\tFalse")),
        ("pandas.tsv", PAIRS.replace('"Hi," he said', '"""Hi,"" he said"')),
        ("quoted.tsv", saved(PAIRS, quoting=csv.QUOTE_ALL)),
        ("moved.tsv", saved(PAIRS.replace("one\ttwo\tsame", QQP_HEADER), order=(2, 1, 0))),
        ("pairs.csv", PAIRS.replace("\t", ",").replace('"Hi," he said', '"""Hi,"" he said"')),
    ],
)
def test_pairs_are_read_however_they_were_saved(tmp_path, name, text):
    labels = read_pairs(write(tmp_path / name, text))
    assert matches(labels) == MATCHES
    assert list(labels.documents.values()) == ['"Hi," he said', "Hello", "Café?", "Coffee?"]
    assert list(labels.queries.values()) == [first for first, _ in MATCHES]


def test_verbatim_keeps_every_quotation_mark(tmp_path):
    path = write(tmp_path / "pairs.tsv", 'a\tb\tsame\n"Say ""hi"""\t"Hi"\t1\n')
    assert matches(read_pairs(path)) == [('Say "hi"', '"Hi"')]
    assert matches(read_pairs(path, verbatim=True)) == [('"Say ""hi"""', '"Hi"')]


def test_threshold_split_and_columns_choose_queries_but_never_documents(tmp_path):
    text = "Score\tA\tB\tsplit\n4.0\ta\tb\tDev\n3.9\tc\td\tdev\n5\te\tf\ttrain\n"
    path = write(tmp_path / "scored.tsv", text)
    labels = read_pairs(path, columns=["B", "A", "Score"], threshold=4, split="dev")
    assert matches(labels) == [("b", "a")] and len(labels.documents) == 6


def test_a_limit_spreads_queries_over_the_file(tmp_path):
    text = "a\tb\tsame\n" + "".join(f"a{n}\tb{n}\t1\n" for n in range(10))
    labels = read_pairs(write(tmp_path / "pairs.tsv", text), limit=3)
    assert list(labels.queries.values()) == ["a0", "a3", "a6"]


def test_a_text_paired_with_itself_or_with_nothing_is_no_query(tmp_path):
    labels = read_pairs(write(tmp_path / "pairs.tsv", PAIRS + "Same\tSame\t1\nAlone\t\t1\n"))
    assert matches(labels) == MATCHES and len(labels.documents) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must begin with a header"),
        (PAIRS.split("\n", 1)[1], "must begin with a header"),
        (PAIRS.replace("\t", " "), "must begin with a header"),
        (PAIRS + "a\tb\n", "line 5: expected 3 cells"),
        (PAIRS + "a\tb\t1\t1\n", "line 5: expected 3 cells"),
        (PAIRS + "a\tb\t4,5\n", "line 5: the label '4,5' is not a number"),
        (PAIRS + "a\tb\tnan\n", "line 5: the label 'nan' is not a number"),
        (PAIRS + "a\tb\t4.5\n", "Give a threshold"),
        (PAIRS.replace("\t1", "\t0"), "no matching pair"),
        (PAIRS.encode("cp1252"), "Save it as UTF-8"),
        (PAIRS.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_malformed_table_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_pairs(write(tmp_path / "pairs.tsv", text))


def test_a_cut_off_or_missing_file_is_named(tmp_path):
    path = write(tmp_path / "pairs.tsv.gz", PAIRS)
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match="Cannot read"):
        read_pairs(path)
    with pytest.raises(NotFoundError, match=r"other\.tsv"):
        read_pairs(tmp_path / "other.tsv")
    with pytest.raises(NotFoundError, match=r"qrels/dev\.tsv"):
        read_beir(beir(tmp_path, BEIR), "dev")


@pytest.mark.parametrize("rename", [str, lambda name: name.replace("/test", "") + ".gz"])
def test_a_beir_folder_is_read_in_either_layout(tmp_path, rename):
    labels = read_beir(beir(tmp_path, {rename(name): text for name, text in BEIR.items()}))
    assert labels.documents == {"1": "Tides The moon.", "b": "Why?"}
    assert labels.queries == {"1": "What pulls?", "b": "Why?"}
    assert labels.grades == {"1": {"1": 2, "b": 0}, "b": {"1": 1, "absent": 1}}
    assert labels.own == {"b": "b"}  # a shared id alone is a coincidence


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("qrels/test.tsv", "1\tb\t2\n", "among them query-id, corpus-id, score"),
        ("qrels/test.tsv", BEIR["qrels/test.tsv"] + "9\t1\t1\n", "line 6: .* no query '9'"),
        ("qrels/test.tsv", BEIR["qrels/test.tsv"] + "1\t1\t0.5\n", "line 6: .* whole number"),
        ("corpus.jsonl", '{"_id": "z", "text": ""}', "grades no document"),
        ("corpus.jsonl", BEIR["corpus.jsonl"] + '{"_id": "1", "text": ""}', "another text has"),
        ("corpus.jsonl", '{"id": "1", "text": ""}', 'line 1: expected an "_id"'),
        ("queries.jsonl", '{"_id": "1",\n', "line 1 is not one JSON object"),
    ],
)
def test_a_malformed_beir_folder_is_refused_with_the_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_beir(beir(tmp_path, BEIR | {name: text}))


def test_scifact_has_its_published_size(shared_data):
    labels = read_beir(shared_data / "scifact")
    assert (len(labels.documents), len(labels.queries), labels.own) == (5183, 300, {})


@pytest.mark.parametrize("name", ["pairs.csv", "pairs.tsv", "pairs.txt"])
@pytest.mark.parametrize(
    "text",
    [
        'one,two,score\n"Hi, you",a;b,4.5\nx,y,1\n',
        'one;two;score\r\nHi, you;"a;b";4,5\r\nx;y;1\r\n',
        'sep=;\n"one";"two";"score"\nHi, you;"a;b";4,5\nx;y;1\n',
        "Our pairs\t\t\n\none\ttwo\tscore\nHi, you\ta;b\t4.5\nx\ty\t1\n",
    ],
)
def test_a_table_reads_the_same_with_any_separator_and_under_a_title(tmp_path, name, text):
    (tmp_path / name).write_text(text, newline="")
    labels = read_pairs(tmp_path / name, threshold=4.4)
    assert list(labels.documents.values()) == ["Hi, you", "a;b", "x", "y"]
    assert list(labels.queries.values()) == ["Hi, you"]

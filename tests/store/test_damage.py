import sqlite3
from contextlib import closing

import numpy as np
import pytest

from hei_store import Collection, StorageError
from hei_store.storage import blobs, pages
from tests.store.stress import fill, ids_of

TABLES = "generations", "codes", "postings", "words", "calibrations"
LARGEST = "WHERE rowid = (SELECT rowid FROM {0} ORDER BY size DESC)"
DAMAGE = [
    *(f"UPDATE {t} SET data = randomblob(length(data)) {LARGEST.format(t)}" for t in TABLES),
    *(f"DELETE FROM {table}" for table in TABLES),
    "UPDATE codes SET data = substr(data, 9)",
    "UPDATE codes SET data = NULL",
    "UPDATE codes SET size = 1e15",
    "UPDATE codes SET start = 'x' || start",
    "UPDATE postings SET stop = stop + 1",
    "UPDATE collections SET sealed = sealed + 1000",
    "UPDATE collections SET live = 0",
    "UPDATE segments SET stop = stop + 1 WHERE start = 0",
    "DELETE FROM segments WHERE start > 0",
    "DELETE FROM columns",
    "DELETE FROM places WHERE kind = 'codes' AND start > 0",
    "UPDATE places SET parcel = parcel + 1 WHERE kind = 'words'",
    "UPDATE columns SET data = randomblob(length(data)) WHERE name LIKE '% slots'",
    "INSERT INTO tombstones VALUES (1, 1, (1 << 40) + 7)",
]


def execute(path, statement):
    with closing(sqlite3.connect(path)) as sql, sql:
        return sql.execute(statement).fetchall()


def answers(docs, vectors):
    options = {"filter": {"n": {"$ne": 8}}, "recall": 1.0}
    return [docs.search(vectors[n], text=f"word{n}", **options) for n in (7, 410, 434)]


@pytest.fixture
def expected(indexed, path):
    with Collection(path) as docs:
        return answers(docs, indexed)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_index_is_found_and_rebuilt_by_a_search(indexed, expected, path, damage, caplog):
    execute(path, damage)
    with Collection(path, read_only=True) as reader:
        assert not reader.check().ok
        assert answers(reader, indexed) == expected
    with Collection(path) as docs:
        assert answers(docs, indexed) == expected
        assert (docs.count(), docs.check().problems) == (len(indexed), ())
    assert "Rebuilding the index" in caplog.text


def test_check_repairs_only_when_asked(indexed, path):
    execute(path, "DELETE FROM postings")
    with Collection(path) as docs:
        (problem,) = docs.check().problems
        assert "postings" in problem
        report = docs.check(repair=True)
        assert (report.ok, report.repaired, docs.check().ok) == (True, (problem,), True)


def test_a_writer_that_meets_damage_mends_it(indexed, path):
    execute(path, "DELETE FROM words")
    with Collection(path) as docs:
        fill(docs, 30, start=500)
        assert (docs.count(), docs.check().problems) == (len(indexed) + 30, ())


@pytest.mark.parametrize(
    ("table", "name", "dtype"),
    [
        ("postings", "slots", np.uint32),
        ("postings", "offsets", np.uint32),
        ("words", "slots", np.uint32),
        ("codes", "features", np.uint16),
    ],
)
def test_numbers_out_of_range_reach_no_kernel_despite_a_good_checksum(
    indexed, expected, path, table, name, dtype
):
    with closing(sqlite3.connect(path)) as sql, sql:
        (parcel,) = sql.execute(f"SELECT collection FROM {table} WHERE start = 0").fetchone()
        place = blobs.Place(table, parcel, 0, 400)
        array = blobs.read(sql, place, name, dtype)
        array[1] = np.iinfo(dtype).max
        sql.execute(f"DELETE FROM {table} WHERE start = 0 AND name = ?", (name,))
        blobs.insert(sql, blobs.pieces(place, {name: array}))
    with Collection(path) as docs:
        assert not docs.check().ok
        assert answers(docs, indexed) == expected


def test_a_lost_page_of_the_index_is_reported_and_searches_go_on(indexed, expected, path):
    ((blob,),) = execute(path, f"SELECT data FROM codes {LARGEST.format('codes')}")
    content, middle = bytearray(path.read_bytes()), blob[len(blob) // 2 :][:64]
    start = content.index(middle) // pages.USUAL * pages.USUAL
    content[start : start + pages.USUAL] = bytes(pages.USUAL)
    path.write_bytes(content)
    with Collection(path) as docs:
        assert not docs.check().ok
        assert answers(docs, indexed) == expected
        assert len(list(docs.records())) == len(indexed)


def test_a_truncated_file_is_an_error_that_names_it(indexed, path):
    path.write_bytes(path.read_bytes()[: 20 * pages.USUAL])
    with pytest.raises(StorageError, match=r"docs\.hei.*backup"), Collection(path) as docs:
        docs.search(indexed[0])


@pytest.mark.parametrize("damage", ["vector = x'00'", "metadata = '{'", "metadata = '5'"])
def test_a_damaged_record_is_named_and_can_be_deleted(indexed, path, damage):
    execute(path, f"UPDATE records SET {damage} WHERE id = '7'")
    with Collection(path) as docs:
        with pytest.raises(StorageError, match="check"):
            docs.get(["7"])
        (problem,) = docs.check(repair=True).problems
        assert "Record '7'" in problem
        docs.delete(["7"])
        assert docs.check().ok
        assert "7" not in ids_of(docs.search(indexed[7]))


@pytest.mark.parametrize(
    "damage",
    [
        "text = 'text word8'",
        "text = CAST(x'ff' AS TEXT)",
        "text = NULL",
        "metadata = '{\"n\":8}'",
        "vector = (SELECT vector FROM records WHERE id = '8')",
        "source = 'elsewhere'",
        "position = 3",
        "owner = 'someone'",
        "payload = 'x'",
    ],
)
def test_a_record_that_was_altered_in_any_part_is_named(indexed, path, damage):
    execute(path, f"UPDATE records SET {damage} WHERE id = '7'")
    with Collection(path) as docs:
        (problem,) = docs.check(repair=True).problems
        assert "Record '7' does not match its checksum" in problem
        docs.upsert(["7"], [indexed[7]])
        assert docs.check().ok


def test_a_checksum_follows_updates_and_moves_but_forgives_no_damage(docs, path):
    for numbers in ([0, 4], [2], [1, 3]):  # each later chunk makes room among the earlier ones
        pages = [{"page": n} for n in numbers]
        docs.upsert(
            map(str, numbers),
            np.ones((len(numbers), 2)),
            ["a\0é"] * len(numbers),
            pages,
            ["s"] * len(numbers),
        )
    docs.update_metadata(["2", "4"], [{"seen": True}] * 2)
    assert [record.position for record in docs.get(list("01234"))] == [0, 1, 2, 3, 4]
    assert docs.check().ok
    execute(path, """UPDATE records SET metadata = '{"page":9}' WHERE id = '2'""")
    docs.update_metadata(["2"], [{"seen": False}])
    assert ["'2'" in problem for problem in docs.check().problems] == [True]

import json
import re
from contextlib import suppress
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hei_store import Collection, HEIConfig, InputError, MismatchError, NotFoundError, Record
from hei_store.ingest import sync
from hei_store.model.batches import check_records
from hei_store.transfer import export_file, import_file
from tests.ingest.parts import Counting, chunks, texts_by_source

FORMATS = pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
METADATA = {
    "nested": {"list": [1, "two", None, (3.0, True)], "$hei": "not a tag"},
    "huge": 10**700,
    "nan": float("nan"),
    "when": [date(2020, 1, 2), datetime(2020, 1, 2, 3, tzinfo=UTC)],
    "numpy": np.float32(0.1),
    "id": "\ud800",
}


def everything(collection):
    records = list(collection.records())
    return (
        check_records(records),
        [record.vector.tobytes() for record in records],
        (collection.config, collection.fingerprint().dumps()),
        {name: collection.entries(name).find() for name in collection.namespaces()},
    )


@FORMATS
def test_a_round_trip_loses_nothing(path, tmp_path, suffix):
    model, file = Counting(), tmp_path / f"out{suffix}"
    awkward = np.array([1e-45, -0.0, 1 / 3, 1e14, 0, 1, 2, 3], np.float32)
    with Collection(None, "notes", metric="dot") as old:
        sync(old, chunks(a=["one", "two"]), model.embedder, name="s")
        old.put([Record('é\n"', awkward, "=1\r\n\0\u2028😀", METADATA, "", -5, "{}", "me")])
        old.put([Record("bare", awkward), Record("", awkward, "", {"source": "not its source"})])
        assert export_file(old, file) == 5
        assert import_file(file, path).rows == 5
        with Collection(path, "notes", create=False) as new:
            assert everything(new) == everything(old)
            assert sync(new, chunks(a=["one", "two"]), model.embedder, name="s").unchanged == ["a"]
    assert import_file(file, path).replaced == 5
    with pytest.raises(MismatchError):
        Collection(path, "notes", embedder=Counting(seed=1).embedder).check_model()


@FORMATS
def test_calibration_queries_travel_but_do_not_replace_a_collections_own(path, tmp_path, suffix):
    file = tmp_path / f"out{suffix}"
    queries = np.random.default_rng(0).standard_normal((40, 2), np.float32)
    with Collection() as old:
        old.upsert(["a", "b"], np.eye(2))
        old.calibrate(queries)
        export_file(old, file)
    import_file(file, path)
    with Collection(path) as new:
        assert np.array_equal(new.calibration_queries(), queries)
        new.calibrate(-queries)
        import_file(file, path)
        assert np.array_equal(new.calibration_queries(), -queries)


def test_a_flipped_bit_in_a_parquet_footer_is_refused_or_harmless(tmp_path):
    file, store = tmp_path / "out.parquet", tmp_path / "new.hei"
    with Collection(None, "notes") as old:
        sync(old, chunks(a=["one", "two"]), Counting().embedder, name="s")
        export_file(old, file)
        data = file.read_bytes()
        for word in (b"metadata", b"owner", b"text", b"notes", b"hei_store", b"counting"):
            for match in re.finditer(word, data):
                at = match.end() - 1
                file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
                with suppress(InputError):
                    import_file(file, store)
                    with Collection(store, "notes", create=False) as new:
                        assert everything(new) == everything(old)
                    store.unlink()
                assert not store.exists()


def test_an_export_does_not_replace_a_file_that_appears_meanwhile(tmp_path):
    file = tmp_path / "out.jsonl"
    with Collection() as docs:
        docs.upsert(["a"], [[1.0]])
        with pytest.raises(InputError, match="already exists"):
            export_file(docs, file, on_progress=lambda *_: file.write_text("theirs"))
    assert file.read_text() == "theirs"


@FORMATS
def test_an_empty_collection_keeps_its_settings(path, tmp_path, suffix):
    with Collection(config=HEIConfig.paper()) as old:
        export_file(old, tmp_path / f"out{suffix}")
    import_file(tmp_path / f"out{suffix}", path)
    with Collection(path, create=False) as new:
        assert new.config == HEIConfig.paper()


def test_an_export_sees_one_commit_and_never_overwrites(path, tmp_path):
    model, file = Counting(), tmp_path / "out.jsonl"
    wanted = {"a": [str(n) for n in range(1500)]}
    with Collection(path) as docs, Collection(path) as writer:
        sync(docs, chunks(**wanted), model.embedder, name="s")
        export_file(docs, file, on_progress=lambda *_: writer.clear())
        with pytest.raises(InputError, match="already exists"):
            export_file(docs, file)
        import_file(file, path)
        assert texts_by_source(docs) == wanted


@FORMATS
def test_a_file_cut_short_is_refused(path, tmp_path, suffix):
    file = tmp_path / f"out{suffix}"
    with Collection() as old:
        old.upsert(["a", "b"], np.eye(2))
        export_file(old, file)
    data = file.read_bytes()
    file.write_bytes(data[: data.rindex(b'{"id"')] if suffix == ".jsonl" else data[:-20])
    with pytest.raises(InputError, match=r"cut short|damaged"):
        import_file(file, path)
    assert not path.exists()


@pytest.mark.parametrize("form", ["parquet", "utf-8", "utf-8-sig", "utf-16"])
def test_another_tools_file_keeps_its_extra_columns(path, tmp_path, form):
    row = {"id": 7, "embedding": [1, 2], "document": "é", "metadata": {"source": "a"}, "year": 1999}
    file = tmp_path / ("in.parquet" if form == "parquet" else "IN.JSONL")
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist([row]), file)
    else:
        file.write_bytes(f"\r\n{json.dumps(row, ensure_ascii=False)}\r\n\r\n".encode(form))
    import_file(file, path)
    with Collection(path) as docs:
        (record,) = docs.records()
    assert record == Record("7", None, "é", {"source": "a", "year": 1999}, "a", 0)
    assert record.vector.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"id": "b", "vector": [1, 2', "Line 2 is not one JSON object"),
        (b'{"id": "b"}', "Line 2: It has no 'vector' or 'embedding'"),
        (b'{"id": "b", "vector": "1,2"}', "list of numbers"),
        (b'{"id": "b", "vector": [1, NaN]}', "Record 2, 'b': Its vector holds a NaN"),
        (b'{"id": "b", "vector": [1]}', "has 1 dimensions"),
        (b'{"id": "a", "vector": [1, 2]}', "same id"),
        (b'{"id": "b", "vector": [1, 2], "metadata": "[1]"}', "not a JSON object"),
        (b'{"id": "b", "vector": [1, 2], "text": "caf\xe9"}', "Line 2 is not valid UTF-8"),
        (b"[1]", "must be an object"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_written(path, tmp_path, line, message):
    (tmp_path / "in.jsonl").write_bytes(b'{"id": "a", "vector": [1, 2]}\n' + line)
    with pytest.raises(InputError, match=message):
        import_file(tmp_path / "in.jsonl", path)
    assert not path.exists()


def test_a_model_is_recorded_only_if_it_made_the_vectors(path, tmp_path):
    model, file = Counting(), tmp_path / "in.jsonl"
    with pytest.raises(NotFoundError):
        import_file(file, path)
    file.write_text(json.dumps({"id": "a", "text": "x", "vector": model.vector("x").tolist()}))
    with pytest.raises(MismatchError, match="does not give the stored vector"):
        import_file(file, path, embedder=Counting(seed=1).embedder)
    import_file(file, path, embedder=model.embedder)
    with Collection(path) as docs:
        assert docs.info().model == "counting-0"

import json
import lzma
from pathlib import Path

import chromadb
import numpy as np
import pytest
from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode
from llama_index.core.vector_stores.utils import node_to_metadata_dict

from hei_store import Collection, InputError, NotFoundError, StorageError, list_collections
from hei_store.adapters.llama_index import node_of
from hei_store.transfer import import_chroma

ROWS = 2500  # past a page of the import, and past the size at which Chroma writes its index
VECTORS = np.random.default_rng(0).standard_normal((ROWS, 8)).astype(np.float32)
NODE = TextNode(
    text="A node",
    metadata={"doc_id": "the user's own", "year": 1999},
    relationships={NodeRelationship.SOURCE: RelatedNodeInfo(node_id="guide")},
)


def metadata_of(n):
    return {"source": f"{n % 7}.md", "n": n, "whole": 2.0, "even": n % 2 == 0, "tags": ["é", "b"]}


@pytest.fixture(scope="module")
def chroma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chroma")
    with chromadb.PersistentClient(folder, chromadb.Settings(anonymized_telemetry=False)) as client:

        def create(name, **metadata):
            return client.create_collection(name, metadata=metadata, embedding_function=None)

        rows, every = create("langchain", team="docs"), range(ROWS)
        texts = [f"text é {n}" for n in every]
        rows.add(list(map(str, every)), VECTORS, list(map(metadata_of, every)), texts)
        rows.delete(["3"])
        create("bare", **{"hnsw:space": "ip"}).add(["a"], VECTORS[:1], uris=["a.png"])
        packed = node_to_metadata_dict(NODE, remove_text=True)
        create("nodes", **{"hnsw:space": "cosine"}).add(NODE.id_, VECTORS[:1], packed, NODE.text)
    return folder


def test_every_id_text_value_and_vector_arrives_and_the_folder_is_untouched(chroma, path):
    def files():
        return {file: file.read_bytes() for file in chroma.rglob("*") if file.is_file()}

    before = files()
    import_chroma(chroma, path)
    assert files() == before
    metrics = {info.name: info.config.metric for info in list_collections(path)}
    assert metrics == {"langchain": "euclidean", "bare": "dot", "nodes": "cosine"}
    with Collection(path, "langchain") as docs:
        records = {int(record.id): record for record in docs.records()}
        assert docs.entries("chroma").get(["team"])["team"].value == '"docs"'
    assert records.keys() == set(range(ROWS)) - {3}
    for n, record in records.items():
        assert (record.text, record.source) == (f"text é {n}", f"{n % 7}.md")
        assert np.array_equal(record.vector, VECTORS[n])
        as_stored, as_given = (
            json.dumps(m, sort_keys=True) for m in (record.metadata, metadata_of(n))
        )
        assert as_stored == as_given
    with Collection(path, "bare") as bare:
        assert [(r.text, r.metadata) for r in bare.records()] == [(None, {"chroma:uri": "a.png"})]


def test_llama_index_nodes_come_back_as_they_were(chroma, path):
    import_chroma(chroma, path, "default", only="nodes")
    with Collection(path, create=False) as docs:
        (record,) = docs.records()
    node = node_of(record)
    assert (node.id_, node.text, node.metadata) == (NODE.id_, NODE.text, NODE.metadata)
    assert node.ref_doc_id == "guide"


def test_a_wrong_folder_or_name_is_explained_and_creates_nothing(chroma, path, tmp_path):
    with pytest.raises(NotFoundError, match="not a Chroma folder"):
        import_chroma(tmp_path, path)
    (tmp_path / "chroma-collections.parquet").touch()
    with pytest.raises(InputError, match="chroma-migrate"):
        import_chroma(tmp_path, path)
    (tmp_path / "chroma.sqlite3").write_text("not a database, but long enough to be read as one")
    with pytest.raises(StorageError, match="Chroma cannot open"):
        import_chroma(tmp_path, path)
    with pytest.raises(NotFoundError, match="'bare', 'langchain', 'nodes'"):
        import_chroma(chroma, path, only="typo")
    with pytest.raises(InputError, match="Choose which"):
        import_chroma(chroma, path, "one name")
    assert not path.exists()


@pytest.mark.parametrize("release", ["0.4.0", "0.4.24", "0.5.23", "1.0.0"])
def test_an_older_folder_keeps_the_metric_that_it_was_searched_by(release, path, tmp_path):
    packed = Path(__file__).with_name("chroma") / f"{release}.sqlite3.xz"
    (folder := tmp_path / "chroma").mkdir()
    (folder / "chroma.sqlite3").write_bytes(database := lzma.decompress(packed.read_bytes()))
    import_chroma(folder, path)
    assert [file.read_bytes() for file in folder.iterdir()] == [database]
    best = {}
    for info in list_collections(path):
        with Collection(path, info.name) as docs:
            best[info.name] = docs.search([1, 0], k=1)[0].id  # named after the metric that picks it
    assert best == {
        "l2-plain": "euclidean",
        "cosine-plain": "cosine",
        "ip-plain": "dot",
        "ip-relabelled": "dot",
        "default": "euclidean",
    }


def test_every_tenant_and_database_arrives_under_a_name_of_its_own(path, tmp_path):
    folder, settings = tmp_path / "chroma", chromadb.Settings(anonymized_telemetry=False)
    places = {
        "docs": (chromadb.DEFAULT_TENANT, chromadb.DEFAULT_DATABASE, "l2"),
        "archive/docs": (chromadb.DEFAULT_TENANT, "archive", "cosine"),
        "acme/archive/docs": ("acme", "archive", "ip"),
    }
    with chromadb.PersistentClient(folder, settings) as first:
        admin = chromadb.AdminClient(first.get_settings())
        admin.create_tenant("acme")
        admin.create_database("archive")
        admin.create_database("archive", "acme")
        for key, (tenant, database, space) in places.items():
            with chromadb.PersistentClient(folder, settings, tenant, database) as client:
                rows = client.create_collection("docs", configuration={"hnsw": {"space": space}})
                rows.add([key], VECTORS[:1])
    import_chroma(folder, path)
    metrics = {info.name: info.config.metric for info in list_collections(path)}
    assert metrics == {"docs": "euclidean", "archive/docs": "cosine", "acme/archive/docs": "dot"}
    for key in places:
        with Collection(path, key) as docs:
            assert [record.id for record in docs.records()] == [key]

import json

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
    (tmp_path / "chroma.sqlite3").write_text("not a database, but long enough to be read as one")
    with pytest.raises(StorageError, match="Chroma cannot open"):
        import_chroma(tmp_path, path)
    with pytest.raises(NotFoundError, match="'bare', 'langchain', 'nodes'"):
        import_chroma(chroma, path, only="typo")
    with pytest.raises(InputError, match="Choose which"):
        import_chroma(chroma, path, "one name")
    assert not path.exists()

"""Writes the fixture for the release of Chroma that is installed. Run it with that release."""

import lzma
import tempfile
from pathlib import Path

import chromadb

with tempfile.TemporaryDirectory() as folder:
    client = chromadb.PersistentClient(folder, chromadb.Settings(anonymized_telemetry=False))
    for name in ("l2-plain", "cosine-plain", "ip-plain", "ip-relabelled", "default"):
        metadata = None if name == "default" else {"hnsw:space": name.split("-")[0]}
        rows = client.create_collection(name, metadata=metadata)
        vectors = [[1.0, 0.5], [3.0, 0.0], [9.0, 9.0]]
        rows.add(["euclidean", "cosine", "dot"], vectors, documents=["near", "aligned", "long"])
    # Neither changes the metric by which Chroma searches.
    client.get_collection("ip-relabelled").modify(metadata={"team": "docs"})
    client.get_or_create_collection("default", metadata={"hnsw:space": "cosine"})
    # So few vectors are all still in the database's log.
    database = Path(folder, "chroma.sqlite3").read_bytes()
Path(__file__).with_name(f"{chromadb.__version__}.sqlite3.xz").write_bytes(lzma.compress(database))

"""Moving records: to and from files, from Chroma and FAISS, and to another model."""

from hei_store.transfer.chroma import import_chroma
from hei_store.transfer.faiss import from_faiss
from hei_store.transfer.files import export_file, import_file
from hei_store.transfer.loading import ImportReport
from hei_store.transfer.reembedding import ReembedReport, reembed

__all__ = [
    "ImportReport",
    "ReembedReport",
    "export_file",
    "from_faiss",
    "import_chroma",
    "import_file",
    "reembed",
]

import pytest

from hei_store.adapters.llama_index import HEIVectorStore, HEIVectorStoreIndex
from tests.llama_index_adapter.parts import Lines, Words, library


@pytest.fixture
def model():
    return Words()


@pytest.fixture
def store():
    with HEIVectorStore() as store:
        yield store


@pytest.fixture
def reopen(path, model):
    """Closes the index that it gave last, as a restart would, and opens the file again."""
    opened = []

    def open_again(**options):
        if opened:
            opened.pop().close()
        opened.append(
            HEIVectorStoreIndex(path=path, embed_model=model, transformations=[Lines()], **options)
        )
        opened[0].vector_store.client.check_model()
        model.seen.clear()
        return opened[0]

    yield open_again
    for index in opened:
        index.close()


@pytest.fixture
def index(path, model, reopen):
    """The library, written to a file and reopened."""
    HEIVectorStoreIndex.from_documents(
        library(), path=path, embed_model=model, transformations=[Lines()]
    ).close()
    return reopen()

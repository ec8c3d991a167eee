import pytest

from hei_store import HEIVectorStore
from tests.langchain.models import Model


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def store(model):
    with HEIVectorStore(model) as store:
        yield store


@pytest.fixture
def tenants(store):
    """Twelve documents. Even ids are tenant a's, odd ids tenant b's, and `n` is the id."""
    metadatas = [{"tenant": "ab"[n % 2], "n": n} for n in range(12)]
    store.add_texts([f"note {n}" for n in range(12)], metadatas, ids=range(12))
    return store

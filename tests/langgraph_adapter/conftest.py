import time

import pytest

from hei_store.adapters.langgraph import HEIStore
from tests.langchain.models import Model


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def index(model):
    return {"embed": model, "dims": 8, "fields": ["text"]}


@pytest.fixture
def store(path, index):
    with HEIStore(path, index=index) as store:
        yield store


@pytest.fixture
def wait(monkeypatch):
    """Moves the time of day on by so many minutes."""
    real, ahead = time.time_ns, []
    monkeypatch.setattr(time, "time_ns", lambda: real() + int(sum(ahead) * 60e9))
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)
    return ahead.append

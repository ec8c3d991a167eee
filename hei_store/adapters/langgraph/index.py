"""A store's `index` argument: which fields are embedded, and by which model."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any

from langgraph.store.base import IndexConfig, ensure_embeddings

from hei_store.adapters.langchain.embeddings import embedder_of
from hei_store.adapters.langgraph.writing import checked_fields
from hei_store.collection import Collection
from hei_store.embedding.embedder import Embedder
from hei_store.model.checks import whole_number
from hei_store.model.errors import InputError

_loop = ContextVar[asyncio.AbstractEventLoop]("loop")  # on which an async function is awaited


def checked_settings(what: str, given: Any, known: type) -> dict[str, Any]:
    """A misspelt key would otherwise be ignored."""
    if not isinstance(given, Mapping):
        raise InputError(f"{what} must be a dict, not {given!r}.")
    for key in given.keys() - known.__annotations__.keys():
        raise InputError(f"{what} has no key {key!r}. Use {', '.join(known.__annotations__)}.")
    return dict(given)


class Index:
    """`embed` may be anything that LangGraph takes: a model, its name, or a function of texts."""

    def __init__(self, config: IndexConfig) -> None:
        given = checked_settings("index", config, IndexConfig)
        embed, dims = given.get("embed"), given.get("dims")
        if not (isinstance(embed, str) or callable(embed) or hasattr(embed, "embed_query")):
            raise InputError(
                f'index["embed"] must be a LangChain Embeddings or a function, not {embed!r}.'
            )
        model: Any = embed if hasattr(embed, "embed_query") else ensure_embeddings(embed)
        self.embeddings = model
        self.dimension = None if dims is None else whole_number('index["dims"]', dims)
        self.fields = checked_fields('index["fields"]', given.get("fields") or ["$"])
        self._awaits = hasattr(self.embeddings, "afunc")  # if so, it has no blocking form
        self.embedder = embedder_of(self.embeddings)
        if self._awaits:
            self.embedder = Embedder(self.embedder.name, self._passages, self._query)
        self._check: asyncio.Future[None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_check": None}

    async def check_async_function(self, collection: Collection) -> None:
        """The model check blocks, so it waits on a thread while this loop runs the function.

        That thread is not the loop's own, of which the function may need every one.
        """
        if not self._awaits or "fingerprint" in vars(self.embedder):
            return
        loop = asyncio.get_running_loop()

        def check() -> None:
            _loop.set(loop)
            collection.check_model()
            _ = self.embedder.fingerprint

        if self._check is None or self._check.done() or self._check.get_loop() is not loop:
            pool = ThreadPoolExecutor(1)
            self._check = loop.run_in_executor(pool, copy_context().run, check)
            pool.shutdown(wait=False)
        await asyncio.shield(self._check)

    def _passages(self, texts: list[str]) -> Any:
        async def call() -> Any:
            return await self.embeddings.aembed_documents(texts)

        if (loop := _loop.get(None)) is None:
            raise InputError('index["embed"] is an async function. Use aput and asearch.')
        return asyncio.run_coroutine_threadsafe(call(), loop).result()

    def _query(self, text: str) -> Any:
        return self._passages([text])[0]

"""`hei mcp`."""

from functools import cache
from typing import Annotated, Literal

from typer import Option

from hei_store.cli import options
from hei_store.cli.choosing import REMEMBERED, ModelChoice
from hei_store.cli.opening import existing, model_for
from hei_store.embedding.local import LocalModel


def mcp(
    store: options.Store = options.STORE,
    name: options.Name = None,
    mode: Annotated[
        Literal["dense", "keyword", "hybrid"] | None,
        Option(help="For a search that names none. By default hybrid, or keyword with no model."),
    ] = None,
    filter: options.Filter = None,
    choice: ModelChoice = REMEMBERED,
) -> None:
    """Serve a store to an assistant, read-only, by the Model Context Protocol over stdio."""
    from hei_store.adapters.mcp import Tools

    with existing(store, name, read_only=True) as collection:

        @cache  # and not called before a search needs it, as clients allow little time to start
        def checked_model() -> LocalModel:
            chosen = model_for(collection, choice)
            collection.use_model(chosen.embedder)
            return chosen

        info = collection.info()
        usual = mode or ("hybrid" if choice.model or info.model or not info.count else "keyword")
        scope = options.parsed_filter(filter)
        tools = Tools(collection, lambda text: checked_model().embed_query(text), usual, scope)
        tools.server().run("stdio")

"""hei_store for LangGraph."""

from hei_store.model.errors import needs_extra

with needs_extra("langgraph"):
    from hei_store.adapters.langgraph.store import HEIStore

__all__ = ["HEIStore"]

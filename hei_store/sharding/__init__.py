"""One collection in many store files, each owned by a Ray actor on the node that has it."""

from hei_store.model.errors import needs_extra

with needs_extra("ray"):
    import ray  # noqa: F401

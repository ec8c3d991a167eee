"""`Collection`: the front door. Both adapters and the command line call only this."""

from hei_store.collection.care import Care
from hei_store.collection.reading import Reading
from hei_store.collection.writing import Writing


class Collection(Writing, Reading, Care):
    """Named records in a store file, searchable by vector, keyword and filter.

    Any number of threads and processes may use one file. Each write is all or nothing, and on disk
    when it returns; each read sees the latest commit. Without a path the store is in memory.

    `metric` and `config` shape a new collection, and must match an existing one. Given an
    `embedder`, the collection records that model and refuses any other. With `read_only=True` or
    `create=False`, a missing file or collection is a `NotFoundError`.
    """

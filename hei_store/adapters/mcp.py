"""A collection as read-only tools of the Model Context Protocol."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, wraps
from typing import Annotated, Any, Literal

from numpy.typing import ArrayLike

from hei_store.collection import Collection
from hei_store.model import filters, owners
from hei_store.model.errors import HEIError, NotFoundError, needs_extra
from hei_store.model.filters import And, Filter, FilterLike
from hei_store.model.plain import jsonable, mended
from hei_store.model.records import Record

with needs_extra("mcp"):
    from mcp.server import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import ToolAnnotations
    from pydantic import Field

Answer = dict[str, Any]
Mode = Literal["dense", "keyword", "hybrid"]
Offset = Annotated[int, Field(ge=0, description="How many to skip, to get a later page.")]
Limit = Annotated[int, Field(ge=1, le=200, description="How many to give at most.")]
_EXAMPLES, _LONGEST_EXAMPLE = 8, 80
_READS_ONLY = ToolAnnotations(read_only_hint=True, idempotent_hint=True, open_world_hint=False)


class Tools:
    """Each public method is a tool, and its docstring is what a model reads of it.

    No tool sees a record that fails `scope`.
    """

    def __init__(
        self,
        collection: Collection,
        embed: Callable[[str], ArrayLike],
        mode: Mode,
        scope: FilterLike = None,
    ) -> None:
        self._collection, self._embed, self._mode = collection, embed, mode
        self._scope = filters.parse(scope) or And(())
        self._keys_at = lru_cache(1)(lambda version: _keys_of(collection.records(self._scope)))

    def server(self) -> MCPServer:
        server = _Server("hei_store", log_level="WARNING")
        for tool in self.search, self.read_source, self.list_sources, self.list_filter_keys:
            server.add_tool(_answering(tool), annotations=_READS_ONLY)
        return server

    def _within(self, spec: FilterLike) -> Filter:
        return And((self._scope, filters.parse(spec) or And(())))

    def search(
        self,
        query: Annotated[str, Field(min_length=1, description="A question, or words to find.")],
        k: Limit = 5,
        filter: dict[str, Any] | None = None,
        offset: Offset = 0,
        mode: Mode | None = None,
    ) -> Answer:
        """Find the passages that best answer a query, best first.

        `filter` tests metadata, as in {"team": "red", "year": {"$gte": 2020}}. It has $eq, $ne,
        $gt, $gte, $lt, $lte, $in, $nin, $exists, $contains, $substring, $and, $or and $not. The key
        "$source" is a passage's document, and list_filter_keys gives the others. `mode` chooses
        search by meaning (dense), by words (keyword) or by both (hybrid).
        """
        tree, mode = self._within(filter), mode or self._mode
        vector = None if mode == "keyword" else self._embed(mended(query))
        hits = self._collection.search(vector, k, tree, text=query, mode=mode, offset=offset)
        return {"hits": [hit.to_dict() for hit in hits]}

    def read_source(self, source: str, offset: Offset = 0, limit: Limit = 20) -> Answer:
        """Read a document's passages in order. `source` is as search and list_sources give it."""
        tree = self._within({"$source": source})
        if not (found := self._collection.at_one_commit(lambda: [*self._collection.records(tree)])):
            raise NotFoundError(f"There is no source {source!r}. list_sources gives them all.")
        found.sort(key=lambda record: (owners.first(record.owner), record.position or 0))
        page = found[offset : offset + limit]
        return {"total": len(found), "passages": [record.to_dict() for record in page]}

    def list_sources(self, containing: str = "", offset: Offset = 0, limit: Limit = 100) -> Answer:
        """List the documents by name, with how many passages each has."""
        counts = sorted(self._collection.facets("$source", self._scope).items())
        found = [pair for pair in counts if containing.casefold() in pair[0].casefold()]
        return {"total": len(found), "sources": dict(found[offset : offset + limit])}

    def list_filter_keys(self, offset: Offset = 0, limit: Limit = 100) -> Answer:
        """List the metadata keys that a filter can test, with their counts and some values."""
        keys = self._keys_at(self._collection.info().version)
        return {"total": len(keys), "keys": dict(keys[offset : offset + limit])}


class _Server(MCPServer):
    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        """The SDK would ignore a misspelt argument, and so answer without its filter."""
        for tool in await self.list_tools():
            known = tool.input_schema["properties"]
            if tool.name == name and (unknown := sorted(arguments.keys() - known)):
                raise ToolError(f"{name} has no argument {unknown[0]!r}. Use {', '.join(known)}.")
        return await super().call_tool(name, arguments, context)


def _answering(tool: Callable[..., Answer]) -> Callable[..., Answer]:
    """The SDK hides the text of any error but its own, and cannot send a lone surrogate."""

    @wraps(tool)
    def answer(**arguments: Any) -> Answer:
        try:
            return dict(json.loads(mended(json.dumps(tool(**arguments), ensure_ascii=False))))
        except HEIError as error:
            raise ToolError(mended(str(error))) from error

    return answer


def _keys_of(records: Iterable[Record]) -> list[tuple[str, Answer]]:
    """The commonest keys first. The index has only their hashes, so this reads every record."""
    counts, examples = Counter[str](), defaultdict[str, list[Any]](list)
    for record in records:
        for key, value in _flattened(record.metadata):
            counts[key] += 1
            is_wanted = len(examples[key]) < _EXAMPLES and len(str(value)) <= _LONGEST_EXAMPLE
            if is_wanted and (example := jsonable(value)) not in examples[key]:
                examples[key].append(example)
    return [(key, {"records": n, "examples": examples[key]}) for key, n in counts.most_common()]


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value

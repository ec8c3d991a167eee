"""`hei mcp` as a real process, driven by the SDK's own client."""

import os
import sys
from datetime import date

import pytest
from mcp import Client, StdioServerParameters

from hei_store import Collection, Record

TEXTS = {
    "b2": ("birds.md", "They come back in April.", {"team": "red", "by": {"name": "\ud800"}}),
    "b1": ("birds.md", "Swallows fly south when it turns cold.", {"team": "red"}),
    "y": ("bread.md", "Yeast makes the dough rise.", {"team": "red", "due": date(2024, 5, 1)}),
    "s": ("secret.md", "Storks migrate to Africa.", {"team": "blue", "salary": 9}),
}


@pytest.fixture
def store(path, minilm):
    vectors = minilm.embed_passages([text for _, text, _ in TEXTS.values()])
    with Collection(path, embedder=minilm.embedder) as docs:
        docs.put(
            Record(key, vector, text, values, source, position=int(key == "b2"))
            for (key, (source, text, values)), vector in zip(TEXTS.items(), vectors, strict=True)
        )
    return path


def serving(path, *options):
    arguments = ["-m", "hei_store.cli", "mcp", "--store", str(path), *options]
    return Client(StdioServerParameters(command=sys.executable, args=arguments, env={**os.environ}))


async def ask(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    return result.content[0].text if result.is_error else result.structured_content


async def found(client, query, **arguments):
    return [hit["id"] for hit in (await ask(client, "search", query=query, **arguments))["hits"]]


async def test_an_assistant_searches_and_reads_within_the_filter_and_changes_nothing(store):
    before = store.read_bytes()
    async with serving(store, "--filter", '{"team": "red"}') as client:
        tools = (await client.list_tools()).tools
        assert len(tools) == 4 and all(tool.annotations.read_only_hint for tool in tools)
        assert await found(client, "Where do birds migrate?", k=1) == ["b1"]
        assert await found(client, "Where do birds migrate?", k=5, offset=1) == ["b2", "y"]
        assert await found(client, "birds", filter={"$source": "bread.md"}) == ["y"]
        assert await found(client, "storks", filter={"team": "blue"}) == []
        assert await found(client, "dough", mode="keyword") == ["y"]
        read = await ask(client, "read_source", source="birds.md")
        assert [passage["id"] for passage in read["passages"]] == ["b1", "b2"]
        assert "no source 'secret.md'" in await ask(client, "read_source", source="secret.md")
        assert (await ask(client, "list_sources"))["sources"] == {"birds.md": 2, "bread.md": 1}
        assert (await ask(client, "list_sources", containing="BRE"))["total"] == 1
        assert (await ask(client, "list_filter_keys"))["keys"] == {
            "team": {"records": 3, "examples": ["red"]},
            "by.name": {"records": 1, "examples": ["\ufffd"]},
            "due": {"records": 1, "examples": ["2024-05-01"]},
        }
        assert "Unknown filter operator" in await ask(client, "search", query="a", filter={"$x": 1})
        assert "200" in await ask(client, "search", query="a", k=10**6)
        assert "filters" in await ask(client, "search", query="a", filters={"team": "blue"})
    assert store.read_bytes() == before


async def test_a_store_with_no_model_is_searched_by_keyword_as_it_changes(path):
    with Collection(path) as docs:
        docs.upsert(["a"], [[1, 0]], ["A pump"])
        async with serving(path) as client:
            assert (await ask(client, "list_filter_keys"))["keys"] == {}
            docs.upsert(["b"], [[0, 1]], ["A valve"], [{"new": True}])
            assert await found(client, "valves") == ["b"]
            assert list((await ask(client, "list_filter_keys"))["keys"]) == ["new"]
            assert "--model" in await ask(client, "search", query="valves", mode="dense")

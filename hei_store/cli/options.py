"""The options that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from hei_store.model.errors import InputError

STORE = Path("store.hei")

Store = Annotated[Path, Option("--store", "-s", envvar="HEI_STORE", help="The store file.")]
Name = Annotated[
    str | None,
    Option("--collection", "-c", help="The collection. By default the only one, or 'default'."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
DryRun = Annotated[bool, Option("--dry-run", help="Report what would change, and change nothing.")]
Count = Annotated[int, Option("-k", min=1, help="How many hits.")]
Recall = Annotated[
    float | None,
    Option(help="The share of the true best hits to find: 0.99 by default; 1 is exact."),
]
Filter = Annotated[
    str | None, Option("--filter", "-f", help='A filter as JSON, such as {"page": {"$lte": 3}}.')
]


def parsed_filter(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    example = """Write it like --filter '{"page": {"$lte": 3}}'."""
    try:
        spec = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The filter is not valid JSON: {error}. {example}") from None
    if not isinstance(spec, dict):
        raise InputError(f"The filter must be a JSON object. {example}")
    return spec

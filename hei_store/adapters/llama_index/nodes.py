"""LlamaIndex's nodes as records, and back.

A record holds a node's id, text, metadata and source document. Whatever else differs from a plain
`TextNode` goes in its payload as JSON, so nothing is stored twice and none of it is searched.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from llama_index.core.schema import (
    BaseNode,
    Document,
    ImageDocument,
    ImageNode,
    IndexNode,
    Node,
    NodeRelationship,
    RelatedNodeInfo,
    TextNode,
)

from hei_store.embedding.vectors import NO_VECTOR, floats_of
from hei_store.model import metadata
from hei_store.model.checks import listed
from hei_store.model.errors import InputError
from hei_store.model.records import Record

_KINDS: dict[str, type[BaseNode]] = {  # subclasses first
    kind.__name__: kind for kind in (ImageDocument, Document, Node, IndexNode, ImageNode, TextNode)
}
_KEPT_APART = {"id_", "embedding", "metadata", "text", "relationships"}
_DEFAULTS = {name: value for name, value in vars(TextNode()).items() if name not in _KEPT_APART}
_MEDIA = "text_resource", "image_resource", "audio_resource", "video_resource"
_SOURCE = NodeRelationship.SOURCE.value
_STAMP = "document_hash"
_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode = json.JSONDecoder().raw_decode


def records_of(nodes: Iterable[BaseNode]) -> list[Record]:
    """One record for each node, in order. Its source is the node's `ref_doc_id`.

    A node without an embedding gives a record whose vector is empty, for the caller to set. The
    text to embed for it is `node.get_content(MetadataMode.EMBED)`.
    """
    records = []
    for row, node in enumerate(listed("nodes", nodes)):
        if not isinstance(node, BaseNode):
            raise InputError(f"Row {row} is a {type(node).__name__}, not a node.")
        try:
            records.append(_record_of(node))
        except ValueError as error:
            raise InputError(f"Row {row}: {error}") from error
    return records


def _record_of(node: BaseNode) -> Record:
    if type(node) is TextNode:  # nearly every node, and pydantic's dump would double a load's time
        text, values = node.text, vars(node)
        fields = {name: values[name] for name, usual in _DEFAULTS.items() if values[name] != usual}
    else:
        text, fields = _dump(node)
    if node.relationships:
        fields["relationships"] = {
            kind.value: [_dump_link(link, node) for link in links]
            if isinstance(links, list)
            else _dump_link(links, node)
            for kind, links in node.relationships.items()
        }
    vector = NO_VECTOR if node.embedding is None else floats_of(node.embedding, "The embedding")
    # Even an empty payload marks a row whose metadata was embedded with its text.
    payload = _encode(fields) if fields or node.metadata else None
    return Record(node.id_, vector, text, node.metadata, node.ref_doc_id, payload=payload)


def _dump(node: BaseNode) -> tuple[str, dict[str, Any]]:
    kind = next((name for name, known in _KINDS.items() if isinstance(node, known)), None)
    if kind is None:
        raise InputError(f"A {type(node).__name__} is neither a TextNode nor a Node.")
    fields = node.model_dump(mode="json", exclude=_KEPT_APART | {"obj"}, exclude_defaults=True)
    fields["class_name"] = kind
    if isinstance(node, TextNode):
        return node.text, fields
    for name in _MEDIA:
        resource = getattr(node, name)
        if resource is not None and resource.data is not None:  # which pydantic leaves out
            fields.setdefault(name, {})["data"] = resource.data.decode()
    return fields.get("text_resource", {}).pop("text", None), fields


def _dump_link(link: RelatedNodeInfo, node: BaseNode) -> dict[str, Any]:
    """A link to another node. Splitters give it the node's own metadata, which is left out."""
    fields = {"node_id": link.node_id, "node_type": link.node_type, "hash": link.hash}
    with suppress(ValueError, TypeError):  # arrays and pandas' NA cannot say if they are equal
        if link.metadata == node.metadata:
            return fields
    return fields | {"metadata": metadata.dumps(link.metadata)}


def node_of(record: Record, embedding: bool = False) -> BaseNode:
    """The node that a record was made from, with its `embedding` only if that is asked for.

    A record that another framework wrote becomes a `TextNode`, and a node of your own class comes
    back as the LlamaIndex class that it extends.
    """
    fields = _payload_of(record)
    fields.pop(_STAMP, None)
    links = {
        kind: [_load_link(link, record) for link in links]
        if isinstance(links, list)
        else _load_link(links, record)
        for kind, links in fields.get("relationships", {}).items()
    }
    if record.source is not None and (
        _SOURCE not in links or links[_SOURCE].node_id != record.source  # type: ignore[union-attr]
    ):
        links[_SOURCE] = RelatedNodeInfo(node_id=record.source)
    fields.update(id_=record.id, metadata=record.metadata, relationships=links)
    if embedding:
        fields["embedding"] = record.vector.tolist()
    if "class_name" not in fields:
        return TextNode(text=record.text or "", **fields)
    kind = _KINDS[fields["class_name"]]
    if issubclass(kind, TextNode):
        fields["text"] = record.text or ""
    elif record.text is not None:
        fields.setdefault("text_resource", {})["text"] = record.text
    return kind.from_dict(fields)


def _load_link(fields: dict[str, Any], record: Record) -> RelatedNodeInfo:
    own = fields.get("metadata")
    fields["metadata"] = record.metadata if own is None else metadata.loads(own)
    return RelatedNodeInfo(**fields)


def _payload_of(record: Record) -> dict[str, Any]:
    return _decode(record.payload)[0] if record.payload else {}


def document_of(record: Record) -> str:
    """The id of the document that a record is from. An unsplit node is its own document."""
    return record.id if record.source is None else record.source


def stamp(records: Iterable[Record], hashes: Mapping[str, str]) -> dict[str, str]:
    """Note each document's hash on its chunks, and return the hashes of those that have none.

    The hash is then written and deleted with the chunks, so it cannot disagree with them.
    """
    chunkless = dict(hashes)
    for record in records:
        if (document := document_of(record)) in hashes:
            record.payload = _encode(_payload_of(record) | {_STAMP: hashes[document]})
            chunkless.pop(document, None)
    return chunkless


def stamp_of(record: Record) -> str | None:
    return _payload_of(record).get(_STAMP)

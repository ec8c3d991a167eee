import json
from datetime import date

import pytest
from llama_index.core.node_parser import HierarchicalNodeParser, SentenceSplitter
from llama_index.core.schema import (
    Document,
    ImageDocument,
    ImageNode,
    IndexNode,
    MediaResource,
    Node,
    NodeRelationship,
    RelatedNodeInfo,
    TextNode,
)

from hei_store import InputError
from hei_store.adapters.llama_index import node_of, records_of
from tests.llama_index_adapter.parts import near, node

PROSE = " ".join(f"Sentence number {n} says very little." for n in range(60))
LINK = RelatedNodeInfo(node_id="other", metadata={"on": date(2020, 1, 2)}, hash="h")
KINDS = [
    TextNode(),
    TextNode(text="é\0😀", metadata={"on": date(2024, 2, 29), "deep": {"a": [1, None, (2,)]}}),
    TextNode(
        text="styled",
        mimetype="text/markdown",
        start_char_idx=0,
        metadata_separator="; ",
        metadata_template="{key}={value}",
        text_template="{content} {metadata_str}",
        excluded_llm_metadata_keys=["secret"],
        relationships={NodeRelationship.SOURCE: LINK, NodeRelationship.CHILD: [LINK, LINK]},
    ),
    ImageNode(text="a cat", image="aGVsbG8=", image_mimetype="image/png", text_embedding=[0.5]),
    IndexNode(text="summary", index_id="target"),
    IndexNode(text="summary", index_id="target", obj=TextNode(text="inner")),
    Document(text="whole", metadata={"a": 1}),
    Document(),
    ImageDocument(text="caption", image="aGVsbG8=", image_mimetype="image/png"),
    Node(
        text_resource=MediaResource(text="speech", mimetype="text/plain"),
        audio_resource=MediaResource(data=b"\x00\xff"),
        video_resource=MediaResource(path="clip.mp4"),
    ),
]


def round_trip(store, nodes):
    store.add([each.model_copy(update={"embedding": [1.0, 0.0]}) for each in nodes])
    return store.get_nodes([each.node_id for each in nodes])


@pytest.mark.parametrize("original", KINDS, ids=lambda each: type(each).__name__)
def test_every_kind_of_node_comes_back_as_it_went_in(store, original):
    (found,) = round_trip(store, [original])
    assert type(found) is type(original)
    assert vars(found) == vars(original)
    assert vars(store.query(near()).nodes[0]) == vars(original)


@pytest.mark.parametrize(
    "parser",
    [
        SentenceSplitter(chunk_size=64, chunk_overlap=8),
        HierarchicalNodeParser.from_defaults(chunk_sizes=[256, 64]),
    ],
    ids=["sentences", "hierarchy"],
)
def test_split_documents_keep_their_links_and_hashes(store, parser):
    nodes = parser([Document(text=PROSE, metadata={"title": "Little"})])
    found = round_trip(store, nodes)
    assert [each.to_dict() for each in found] == [each.to_dict() for each in nodes]
    assert [each.hash for each in found] == [each.hash for each in nodes]


def test_text_and_metadata_are_stored_once():
    document = Document(id_="doc", text=PROSE, metadata={"title": "Trivia"})
    for record in records_of(
        [document, *SentenceSplitter(chunk_size=64, chunk_overlap=8)([document])]
    ):
        assert "Sentence" in record.text and record.metadata == {"title": "Trivia"}
        assert "Sentence" not in record.payload and "Trivia" not in record.payload
        assert json.loads(record.payload)
    assert records_of([TextNode(text="plain")])[0].payload is None


def test_the_users_own_doc_id_is_not_overwritten(store):
    mine = {"doc_id": "mine", "document_id": 7, "ref_doc_id": "too", "_node_content": "x"}
    store.add([node("a", source="doc", **mine)])
    (found,) = store.get_nodes()
    assert (found.metadata, found.ref_doc_id) == (mine, "doc")


def test_node_json_is_never_searched(store):
    store.add([ImageNode(text="cat", image_url="zebra", embedding=[1.0, 0.0])])
    assert store.query(near(query_str="cat", mode="text_search")).ids
    assert store.query(near(query_str="zebra ImageNode", mode="text_search")).ids == []


def test_a_node_of_your_own_class_comes_back_as_its_base(store):
    class Page(TextNode):
        pass

    (found,) = round_trip(store, [Page(text="one", start_char_idx=3)])
    assert (type(found), found.text, found.start_char_idx) == (TextNode, "one", 3)


def test_a_records_source_wins_over_its_payload():
    (record,) = records_of([node("a", source="old")])
    record.source = "new"
    assert node_of(record).ref_doc_id == "new"


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ("text", "Row 1 is a str"),
        (TextNode(text="bare"), "Row 1 has no embedding"),
        (node("b", [float("nan"), 0]), "Row 1"),
        (node("b", [1, 2, 3]), "Row 1 has 3 dimensions"),
        (node("b", tags=object()), "Row 1.*'tags'"),
        (IndexNode(index_id="x", obj=object(), embedding=[1, 0]), "Row 1.*not serializable"),
    ],
)
def test_a_bad_node_is_named_and_nothing_is_added(store, bad, words):
    with pytest.raises(InputError, match=words):
        store.add([node("a"), bad])
    assert store.get_nodes() == []

"""Source code, whose definitions tree-sitter finds."""

import re
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING

from hei_store.ingest.readers.decoding import decoded
from hei_store.ingest.readers.document import (
    Document,
    Span,
    check_characters,
    line_starts,
    own_lines,
)
from hei_store.model.errors import needs_extra

if TYPE_CHECKING:
    from tree_sitter import Node

# Each grammar is a package and a function in it. One pack of them all would download on use.
GRAMMARS = {
    suffix: grammar
    for grammar, suffixes in {
        "bash.language": ".sh .bash",
        "c.language": ".c",
        "c_sharp.language": ".cs",
        "cpp.language": ".cc .cpp .cxx .h .hh .hpp",
        "go.language": ".go",
        "java.language": ".java",
        "javascript.language": ".cjs .js .jsx .mjs",
        "php.language_php": ".php",
        "python.language": ".py .pyi",
        "ruby.language": ".rb",
        "rust.language": ".rs",
        "typescript.language_tsx": ".tsx",
        "typescript.language_typescript": ".cts .mts .ts",
        None: ".dart .ex .exs .hs .jl .kt .lua .pl .r .scala .swift .zig",
    }.items()
    for suffix in suffixes.split()
}
_FUNCTION = re.compile(
    r"((generator_)?function|(singleton_)?method|constructor)(_definition|_declaration|_item)?"
)
_CONTAINER = re.compile(
    r"((abstract_)?class|struct|enum|interface|trait|impl|record|namespace|mod|(internal_)?module)"
    r"(_definition|_declaration|_item|_specifier)?"
)
_WRAPPERS = frozenset({
    "decorated_definition", "export_statement", "lexical_declaration", "template_declaration",
    "type_declaration", "variable_declaration",
})  # fmt: skip
_SECRET = re.compile(
    r"""-----BEGIN\ [A-Z\ ]*PRIVATE\ KEY(?:\ BLOCK)?-----
        (?= .{0,200}? [A-Za-z0-9+/]{40} ) .{,9999}? (?=-----END)
    | \b (?: (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{35} | (?:gh[pousr]|hf|[sr]k_live)_\w{24,}
        | (?:github_pat_|glpat-|xox[abps]-|sk-(?=[\w-]*\d))[\w-]{20,} )""",
    re.VERBOSE | re.DOTALL,
)
_PAYLOAD = re.compile(r"(?<=;base64,)[A-Za-z0-9+/=]{64,}")
_MINIFIED = 1000  # characters in a line


def without_keys(text: str) -> tuple[str, list[str]]:
    """The text, on the same lines, without keys, tokens and inline files; and any warning."""
    text, count = _SECRET.subn(lambda match: "[secret]" + "\n" * match[0].count("\n"), text)
    warning = f"{count:,} of its strings looked like keys or tokens, and were left out."
    return _PAYLOAD.sub("", text), [warning] * bool(count)


def read_code(grammar: str | None, data: bytes, legacy: str | None) -> Document:
    text = decoded(data, legacy)
    check_characters(len(text))
    text, warnings = without_keys(text)
    lines = text.split("\n")
    if sum(len(line) for line in lines if len(line) > _MINIFIED) > 0.8 * len(text):
        return Document("", warnings=["It looks minified, so it was left out."])
    starts, cuts, spans = line_starts(text), [], [Span(0, 0, len(text), "")]
    for name, outer, body in _definitions(grammar, text) if grammar else ():
        first = outer
        while (above := first.prev_named_sibling) and _is_remark_on(above, first):
            first = above
        row, column = body.start_point
        opened = starts[row] + len(lines[row].encode()[:column].decode(errors="ignore"))
        signature = lines[name.start_point.row].rstrip()[:200]
        title = " ".join((name.text or b"").decode().split())
        start, stop = starts[first.start_point.row], starts[outer.end_point.row + 1]
        spans.append(Span(start, opened, stop, signature, title))
        if after := outer.next_named_sibling:
            cuts.append(max(stop, starts[after.start_point.row]))
    return Document(text, spans, cuts, lines=own_lines(text), warnings=warnings)


def _definitions(grammar: str, text: str) -> Iterator[tuple[Node, Node, Node]]:
    """The name, the whole and the body of each definition that is not inside a function."""
    package, _, function = grammar.partition(".")
    with needs_extra("index"):
        from tree_sitter import Language, Parser

        language = Language(getattr(import_module(f"tree_sitter_{package}"), function)())
    pending = [Parser(language).parse(text.encode()).root_node]
    while pending:
        outer = node = pending.pop()
        value = node.child_by_field_name("value") if node.type == "variable_declarator" else None
        is_function = _FUNCTION.fullmatch(node.type) or (value and "function" in value.type)
        name, body = _name_of(node), (value or node).child_by_field_name("body")
        if node.type == "type_spec":  # Go's
            body, is_function = node.child_by_field_name("type"), True
        if name and body and (is_function or _CONTAINER.fullmatch(node.type)):
            while outer.parent and outer.parent.type in _WRAPPERS:
                outer = outer.parent
            yield name, outer, body
        if not is_function:
            pending += reversed(node.named_children)


def _name_of(node: Node) -> Node | None:
    name = node.child_by_field_name("name")
    while inner := node.child_by_field_name("declarator"):  # C nests a name in its type
        name = node = inner
    return name or node.child_by_field_name("type")  # which names one of Rust's impl blocks


def _is_remark_on(above: Node, node: Node) -> bool:
    """Whether it is a comment or an attribute that has the line before the node to itself."""
    before = above.prev_sibling
    return (
        above.type.endswith(("comment", "attribute_item", "decorator"))
        and above.end_point.row + bool(above.end_point.column) >= node.start_point.row
        and not (before and before.end_point > (above.start_point.row, 0))
    )

"""HTML. Lexbor parses it as a browser would, and html-to-markdown converts what a reader sees."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hei_store.ingest.engine import UnreadableError
from hei_store.ingest.readers.decoding import decoded, standard_name
from hei_store.ingest.readers.document import WORD, Document, shifted
from hei_store.ingest.readers.outline import converted
from hei_store.model.errors import needs_extra

if TYPE_CHECKING:
    from selectolax.lexbor import LexborNode

_UNSEEN = """script, style, template, noscript, title, svg, iframe, video, audio, canvas, datalist,
    dialog:not([open]), [hidden]:not([hidden=until-found], [role=tabpanel]),
    .hidden:not([class*=':'], [role=tabpanel]), [class=d-none],
    .sr-only, .visually-hidden, .katex-html, a.headerlink"""
_INVISIBLE = re.compile(r"(^|;)\s*(display\s*:\s*none|visibility\s*:\s*hidden)", re.IGNORECASE)
_CONTENT = "main, [role=main], article"
# Lexbor takes ":is(a, b) c" for ":is(a, b) > c", so each ancestor is spelled out.
_IN_MAIN = "main *, [role=main] *"
_FURNITURE = f"""nav, [role=navigation], [role=search], [role=contentinfo], [role=dialog],
    .navheader, .navfooter, .navbar, .breadcrumb, .breadcrumbs, .skip-link,
    :is(div, section):is([id*=cookie-banner], [class*=cookie-banner], [class*=cookie-consent]),
    :is(footer, .footer, #footer, .site-footer, #site-footer, .page-footer):not(
        {_IN_MAIN}, article *, blockquote *, table *)"""
# These are navigation if they are mostly links.
_SUSPECTS = f"""aside, [role=banner], [role=complementary],
    :is(div, ul, table):is(.sidebar, #sidebar, .menu, #menu, .nav, #nav, .toc, #toc, #header),
    header:not({_IN_MAIN}, article *), header:not({_IN_MAIN}, article *) > :is(a, ul)"""
_ASIDE_TITLES = """:is(aside, div:is(.caution, .important, .note, .tip, .warning))
    > :is(h3, h4, h5, h6)"""
# Old pages leave thousands of these open, and the converter follows only so many levels.
_WRAPPERS = "div, center, a, font, span, b, i, u, em, strong, big, small"
_FIELDS = """input[value]:not([type=hidden i], [type=password i], [type=submit i], [type=reset i],
    [type=button i], [type=image i], [type=file i], [type=checkbox i], [type=radio i])"""
# XHTML may close these in their opening tag, after which an HTML parser would swallow the page.
_SELF_CLOSED = re.compile(
    r"<(script|title|style|textarea|iframe|noscript|video|audio|canvas|div|span)\b[^<>]*/>",
    re.IGNORECASE,
)
_PLACEHOLDER = 30  # characters, enough for "Loading, please wait..."


def read_html(data: bytes, legacy: str | None) -> Document:
    with needs_extra("index"):
        from bs4.dammit import EncodingDetector

    declared = standard_name(EncodingDetector.find_declared_encoding(data, is_html=True))
    # A declaration that could be read as ASCII is not in UTF-16, whatever it says.
    if declared is not None and not declared.startswith("utf-"):
        legacy = declared
    return html_document(decoded(data, legacy))


def html_document(markup: str, *, whole: bool = True) -> Document:
    """The visible text. A `whole` page also loses the navigation around its content."""
    with needs_extra("index"):
        from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
        from selectolax.lexbor import LexborHTMLParser

    page = LexborHTMLParser(_SELF_CLOSED.sub(r"<\1></\1>", markup), scripting=True)
    named = page.css_first("title:not(svg *)")
    title = " ".join(named.text().split()) if named else ""
    if (body := page.body) is None:
        raise UnreadableError("It only arranges other pages in frames.")
    scripted = page.css_first("script") is not None
    for node in _inner_first(body, _UNSEEN):
        node.decompose()
    for node in _inner_first(body, "[style]:not([role=tabpanel])"):
        if _INVISIBLE.search(node.attributes["style"] or ""):
            node.decompose()
    if whole:
        _drop_navigation(body)
    _unwrap_layout(body)
    _spell_out(body)
    options = ConversionOptions(
        preprocessing=PreprocessingOptions(enabled=False),
        hidden_content="Reachable",
        compact_tables=True,
        extract_metadata=False,
    )
    result = convert(body.html or "", options)
    document = converted(result.content or "", title)
    document.metadata = {"title": title} if title else {}
    document.warnings = [warning.message for warning in result.warnings]
    if whole and scripted and WORD.search(document.text) and len(document.text) < _PLACEHOLDER:
        document.warnings.append(
            "It gave almost no text. If a script fills the page, save it from a browser."
        )
    return document


def _inner_first(body: LexborNode, selectors: str) -> Iterator[LexborNode]:
    """Each match inside the body, once, in an order in which they can be removed."""
    found = {node.mem_id: node for node in body.css(selectors)}
    found.pop(body.mem_id, None)
    return reversed(found.values())


def _size(node: LexborNode) -> int:
    return sum(map(len, node.text().split()))


def _linked(node: LexborNode, links: str = "a[href]") -> float:
    """The share of a node's text that is in links."""
    return sum(map(_size, node.css(links))) / (_size(node) or 1)


def _drop_navigation(body: LexborNode) -> None:
    """Nothing goes that has swallowed the page by being left open."""
    outside = f", :is(div, p, ul):not({_IN_MAIN})"
    has_main = body.css_first("main, [role=main]") is not None
    for node in _inner_first(body, _SUSPECTS + outside * has_main):
        if _linked(node) > 0.6 and not node.css_first(_CONTENT):
            node.decompose()
    total = _size(body)
    for node in _inner_first(body, _FURNITURE):
        is_page = (
            node.css_first("h1, h2, nav p") and _size(node) > total / 2 and _linked(node) < 0.5
        )
        if not is_page and not node.css_first(_CONTENT):
            node.decompose()
    within_site = "a[href]:not([href*='//'])"
    for node in _inner_first(body, ":is(ul, ol):not(li *)"):  # tables of contents, and indexes
        if len(node.css(within_site)) >= 3 and _linked(node, within_site) > 0.9:
            node.decompose()
    for node in _inner_first(body, "a[href^='#']:is(h1 *, h2 *, h3 *, h4 *, h5 *, h6 *)"):
        if not WORD.search(node.text()):  # the sign that links to a heading
            node.decompose()


def _unwrap_layout(body: LexborNode) -> None:
    """A table that only arranges a page would put its headings and its tables on one line."""
    for table in _inner_first(body, "table"):
        rows = [row for group in table.iter() for row in group.iter() if row.tag == "tr"]
        cells = [cell for row in rows for cell in row.iter()]
        has_header = any(cell.tag == "th" for cell in cells)
        if not has_header and any(cell.css_first("h1, h2, th") for cell in cells):
            for cell in cells:
                cell.insert_after(body.parser.create_node("p"))
            for node in [*cells, *rows, *table.iter(), table]:
                node.unwrap(delete_empty=True)


def _spell_out(body: LexborNode) -> None:
    """Turn into text what the converter would drop, or would join to its neighbours."""
    for node in body.css("img"):
        node.replace_with(f" {node.attributes.get('alt') or ''} ")
    for node in body.css(_ASIDE_TITLES):  # or the text after a tip would lie under "Tip"
        node.replace_with(f"{node.text().strip()} ")
    for node in body.css(_FIELDS):
        node.replace_with(f" {node.attributes['value'] or ''} ")
    for node in body.css("input:is([type=checkbox i], [type=radio i])"):
        node.replace_with("☑ " if "checked" in node.attributes else "☐ ")
    for node in _inner_first(body, "select"):
        chosen = node.css("option[selected]") or node.css("option")[:1]
        node.replace_with(f" {', '.join(option.text().strip() for option in chosen)} ")
    for node in _inner_first(body, "sup, sub"):
        node.replace_with(shifted(node.text(), up=node.tag == "sup"))
    for node in body.css("div, center"):
        node.insert_before(body.parser.create_node("p"))
        node.insert_after(body.parser.create_node("p"))
    for node in body.css(_WRAPPERS):
        node.unwrap(delete_empty=True)

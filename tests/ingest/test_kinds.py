"""What each reader gives is what a reader of that file would see."""

import datetime
import zipfile

import docx
import openpyxl
import pptx
import pytest

from hei_store.ingest.engine import UnreadableError
from hei_store.ingest.readers.document import MAX_BYTES, MAX_CHARACTERS
from hei_store.ingest.readers.kinds import read
from tests.ingest.documents import book, notebook, pdf, saved, zipped

STORY = "<h1>Tides</h1><p>The moon pulls the sea.</p>"
MENU = "<ul><li><a href=a.html>Shop</a><li><a href=b.html>Jobs</a><li><a href=c.html>Help</a></ul>"
PICTURE = "data:image/png;base64," + "QUJD" * 50


def text_of(suffix, content):
    return read(suffix, content.encode() if isinstance(content, str) else content).text.strip()


def titles(document):
    return [span.title for span in document.spans if span.title]


@pytest.mark.parametrize(
    "page",
    [
        f"<nav><div>{MENU}</nav>{STORY}",
        f"<nav>{MENU}<main>{STORY}</main>",
        f"<nav>{STORY}",
        f"<div><a href=a>Shop</a> <a href=b>Jobs</a></div><div><main>{STORY}</main></div>",
        f"<header><a href=/>Acme</a>{MENU}</header>{STORY}<footer>Copyright Acme</footer>",
        f"<div role=navigation><h3>Menu</h3>{MENU}</div>{STORY}<div class=footer>Acme</div>",
        f"<div class=sidebar><a href=x>Archive</a></div>{STORY}{MENU}",
        f"<div class='has sidebar'>{STORY}</div>",
        f"{STORY}<p hidden>No</p><p style='DISPLAY : none'>No</p><b style='display:none'>No</b>",
        f"{STORY}<span style='visibility: hidden'>No</span><dialog>No</dialog>",
        f"{STORY}<img src='{PICTURE}'><svg><text>No</text></svg><noscript>No</noscript>",
        f"<head><script src='a.js'/><title/></head>{STORY}",
        STORY.replace("</h1>", "<span><a href='#tides'>¶</a></span></h1>"),
        f"{STORY}<p class='modal hidden'>No</p><div class=site-footer>Acme</div>",
        f"<table><tr><td>{STORY}</table>",
        f"<div hidden='hidden'/><video src='a.mp4'/>{STORY}",
        f"<form><input type=hidden value=No><input type=password value=No>{STORY}</form>",
    ],
)
def test_a_page_gives_only_its_content(page):
    assert text_of(".html", page) == "# Tides\n\nThe moon pulls the sea."


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("3<sup>k-1</sup>, CO<sub>2</sub>, 4<sup>th</sup>", "3^(k-1), CO_(2), 4th"),
        ("<p>Port <input value=Leith><select><option>A<option selected>B</select>", "Port Leith B"),
        ("<p><input type=checkbox checked>Paid <input type=checkbox>Sent", "☑ Paid ☐ Sent"),
        ("<article><div><p>Text<footer>By Ann</footer></div></article>", "Text\n\nBy Ann"),
        ("<nav><p>It is never closed.", "It is never closed."),
        ("<div role=main><section><div><p><a href=x>All links</a></div>", "All links"),
        ("<p class='hidden md:block'>On a wide screen", "On a wide screen"),
        (
            "<table><tr><td>Left<td>Right<table><tr><th>A<th>B<tr><td>1<td>2</table></table>",
            "Left\n\nRight\n\n| A | B |\n|-|-|\n| 1 | 2 |",
        ),
        ("<aside>Take care.</aside><p>Text", "Take care.\n\nText"),
        ("<div role=tabpanel hidden>On Windows</div>", "On Windows"),
        ("<p>List&lt;T&gt; a[0](b) <code>x\\.y</code> C:\\d", "List<T> a[0](b) `x\\.y` C:\\d"),
        (
            "<table><tr><th>A<th>B<tr><td rowspan=2>1<td>2<tr><td>3</table>",
            "| A | B |\n|-|-|\n| 1 | 2 |\n|  | 3 |",
        ),
    ],
)
def test_a_page_keeps_its_meaning(page, text):
    assert text_of(".html", page) == text


@pytest.mark.parametrize("tag", ["font", "b", "div"])
def test_tags_that_are_never_closed_lose_and_join_nothing(tag):
    text = text_of(".html", "".join(f"<{tag}>w{n}<br>" for n in range(1500)))
    assert text.split() == [f"w{n}" for n in range(1500)]


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".html", b"<title>App</title><noscript>Turn on scripts</noscript><div id=app></div>"),
        (".md", b"---\ntitle: Stub\n---\n"),
        (".txt", b" \n"),
        (".csv", b""),
        (".docx", saved(docx.Document())),
        (".ipynb", notebook()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_with_no_text_has_a_warning(suffix, content):
    document = read(suffix, content)
    assert not document.text and "It gave no text." in document.warnings[0]


@pytest.mark.parametrize(
    "front",
    [
        "---\ntitle: Tides\nday: 2020-02-03\ntags: [sea]\n---\n",
        "\ufeff--- \r\ntitle: Tides\r\nday: 2020-02-03\r\ntags: [sea]\r\n...\r\n",
        "+++\ntitle = 'Tides'\nday = 2020-02-03\ntags = ['sea']\n+++\n",
    ],
)
def test_front_matter_is_metadata(front):
    document = read(".md", f"{front}High at noon.".encode())
    assert document.metadata == {
        "title": "Tides",
        "day": datetime.date(2020, 2, 3),
        "tags": ["sea"],
    }
    assert (document.text.strip(), titles(document)) == ("High at noon.", ["Tides"])
    assert document.lines[-1] == 6


@pytest.mark.parametrize(
    "front", ["title: Tides: why", "a: &Tides [1]\nb: *Tides", "Tides: {1: 2}", "Tides: 2020-13-45"]
)
def test_front_matter_that_cannot_be_stored_stays_text_with_a_warning(front):
    document = read(".md", f"---\n{front}\n---\nHigh at noon.".encode())
    assert document.text.split() == f"{front} High at noon.".split()
    assert "front matter" in document.warnings[0] and not titles(document)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (f"A ![chart]({PICTURE} 'x') B", "A chart B"),
        (f"A ![chart [1]]({PICTURE}) [file]({PICTURE})", "A chart [1] file"),
        ("A ![chart](data:image/svg+xml,<g transform='scale(2)'/>) B", "A chart B"),
        (f"A <IMG SRC='{PICTURE}'>B ![](b.png)\n\n[//]: # (no)", "A B"),
        (f"A <a href='{PICTURE}'>B</a>", "A <a href='data:image/png;base64,'>B</a>"),
        ("---\n---\nA", "A"),
        ('(top)=\n# A\n\n<a name="b"></a>\n\n[c]: https://a.example "C"', "# A"),
        ("[^1]: https://a.example", "[^1]: https://a.example"),
        ("<style> holds CSS.\n\n# Next", "<style> holds CSS.\n\n# Next"),
        ("<table>\n\n<tr><td>1</td><td>2</td></tr>\n\n</table>", "| 1 | 2 |\n|-|-|"),
        (f"A\n\n[image1]: <{PICTURE}>", "A"),
        (f"A <img alt='' src='{PICTURE}'>B", "A B"),
        ("A <!-- no -->B <span hidden>no</span>\n\n<!--\n# no\n\nno\n-->", "A B"),
        ("<div style='display:none'>no</div>\n\n<p align=center>A</p>", "A"),
        ("`<!-- A -->`\n\n```\n<!-- B -->\n```", "`<!-- A -->`\n\n```\n<!-- B -->\n```"),
        ("---\nA rule above\n\n---\nand below", "---\nA rule above\n\n---\nand below"),
    ],
)
def test_markdown_gives_what_its_page_would_show(source, text):
    assert text_of(".md", source) == text


def test_a_pdf_gives_what_was_typed_onto_it():
    notes = [
        "/Subtype /Widget /FT /Tx /T (f1) /TU (Port) /V (Leith)",
        "/Subtype /Widget /FT /Tx /T (empty)",
        "/Subtype /Widget /FT /Tx /T (hidden) /V (no) /F 2",
        "/Subtype /Widget /FT /Tx /T (pin) /V (no) /Ff 8192",
        "/Subtype /Widget /FT /Btn /T (Paid) /V /Yes /AS /Yes /AP << /N << /Yes null >> >>",
        "/Subtype /Widget /FT /Btn /T (Sent) /V /Off /AS /Off",
        "/Subtype /FreeText /Contents (Signed at sea)",
    ]
    text = text_of(".pdf", pdf(["Permit"], notes=notes))
    assert text == "Permit\nPort: Leith\nPaid: Yes\nSigned at sea"


def test_a_pdf_names_its_pages_that_gave_no_text():
    document = read(".pdf", pdf(["Typed"], ["SCAN"], ["SCAN", "3"], ["Typed"], []))
    assert document.warnings == ["Pages 2-3, 5 of 5 gave no text. A scan needs OCR first."]


def test_a_word_file_keeps_its_headings_tables_and_powers_and_not_its_hidden_text():
    file = docx.Document()
    file.add_heading("Tides", 1)
    line = file.add_paragraph("About 10")
    line.add_run("3").font.superscript = True
    line.add_run(" draft").font.hidden = True
    line.add_run(" m [a*b]")
    for number, cell in enumerate(file.add_table(2, 2)._cells):
        cell.text = str(number)
    assert text_of(".docx", saved(file)) == (
        "# Tides\n\nAbout 10^3 m [a*b]\n\n| 0 | 1 |\n|-|-|\n| 2 | 3 |"
    )


def test_a_power_that_word_divided_among_runs_is_one_power():
    file = docx.Document()
    line = file.add_paragraph()
    for text in "2", "1", "0", " and 3", "4":
        line.add_run(text).font.superscript = text in "104"
    assert text_of(".docx", saved(file)) == "2^10 and 3^4"


@pytest.mark.parametrize(
    ("chapter", "text"),
    [
        ("<p>A&mdash;B &amp; 2<sup>3</sup> &lt; 9</p>", "A—B & 2^3 < 9"),
        ("<p>A</p><p hidden='hidden'>no</p>", "A"),
        ("<nav>no</nav><p>A</p>", "A"),
    ],
)
def test_a_chapter_gives_what_its_page_would_show(chapter, text):
    assert text_of(".epub", book(chapter)) == text


def test_a_page_with_only_a_placeholder_has_a_warning():
    page = b"<div id=app>Loading...</div>"
    assert not read(".html", page).warnings
    assert "almost no text" in read(".html", page + b"<script src=a.js></script>").warnings[0]


def test_a_notebook_gives_what_it_displayed_and_not_the_name_of_the_object():
    outputs = [
        {"data": {"text/markdown": ["High"], "text/plain": "<IPython.core.display.Markdown>"}},
        {"data": {"text/html": ["<b>Low</b>"], "text/plain": "<IPython.core.display.HTML>"}},
    ]
    data = notebook({"cell_type": "code", "source": "", "outputs": outputs})
    assert text_of(".ipynb", data) == "High\n\nLow"


def test_code_loses_a_pgp_key():
    marker = "-----{} PGP PRIVATE KEY BLOCK-----"
    key = "\n".join([marker.format("BEGIN"), "", "QUJD" * 16, marker.format("END")])
    assert "QUJD" not in text_of(".py", f"a = '''{key}'''")


def test_a_header_of_two_rows_is_repeated_whole():
    page = b"<table><tr><th rowspan=2>Port<th colspan=2>Tide<tr><th>Low<th>High<tr><td>a<td>1<td>2"
    (table,) = read(".html", page).spans
    assert table.lead == "| Port | Tide | |\n|-|-|-|\n| | Low | High |"


def test_a_title_may_follow_one_blank_line():
    assert titles(read(".rst", b"\nTides\n=====\n\nHigh.")) == ["Tides"]


def test_a_pdf_gives_every_choice_as_its_list_shows_it():
    notes = [
        "/Subtype /Widget /FT /Ch /Ff 131072 /T (Port) /V (7) /Opt [[(6) (Oban)] [(7) (Leith)]]",
        "/Subtype /Widget /FT /Ch /Ff 2097152 /T (Days) /V [(Mo) (We)] /Opt [(Mo) (Tu) (We)]",
    ]
    assert text_of(".pdf", pdf(["Form"], notes=notes)) == "Form\nPort: Leith\nDays: Mo, We"


def test_slides_give_their_titles_text_and_notes():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[1])
    slide.shapes.title.text, slide.placeholders[1].text = "Tides", "Twice a day"
    slide.notes_slide.notes_text_frame.text = "Speak up"
    assert text_of(".pptx", saved(deck)) == "## Tides\n\n- Twice a day\n\n> Speak up"


def test_a_sheet_has_its_real_header_and_not_its_hidden_rows():
    file = openpyxl.Workbook()
    for row in ["Tides"], [], ["Port", "Day"], ["Leith", datetime.date(2020, 2, 3)], ["no", 1]:
        file.active.append(row)
    file.active.row_dimensions[5].hidden = True
    assert text_of(".xlsx", saved(file)) == "Tides\n\n| Port | Day |\n|-|-|\n| Leith | 2020-02-03 |"


@pytest.mark.parametrize(
    "data",
    [
        b'Port,Note\nLeith,"calm, 007"\n',
        b"Port;Note\r\nLeith;calm, 007\r\n;\r\n",
        b"sep=;\nPort;Note\nLeith;calm, 007",
        "Port\tNote\nLeith\tcalm, 007\n".encode("utf-16"),
    ],
)
def test_a_csv_file_reads_the_same_however_it_was_saved(data):
    assert text_of(".csv", data) == "| Port | Note |\n|-|-|\n| Leith | calm, 007 |"


def test_a_book_is_read_in_order_without_its_markup():
    first = '<h1>One</h1><p>2<sup>n</sup><b hidden="">no</b> <a href="http://a.example">sea</a></p>'
    assert text_of(".epub", book(first, "<p>Two</p>")) == "# One\n\n2^(n) sea\n\nTwo"


def test_a_notebook_gives_its_cells_and_what_they_printed():
    outputs = [
        {"text": ["10%\r100%\n", "\x1b[1mdone\x1b[0m\n"]},
        {"data": {"image/png": "QUJD", "text/plain": "<Figure>"}},
    ]
    data = notebook(
        {"cell_type": "markdown", "source": ["# Tides\n", f"![]({PICTURE})"]},
        {"cell_type": "code", "source": "# no heading\nrun()", "outputs": outputs},
    )
    document = read(".ipynb", data)
    assert document.text.endswith("```python\n# no heading\nrun()\n```\n\n```\n100%\ndone\n```")
    assert titles(document) == ["Tides"] and "QUJD" not in document.text


@pytest.mark.parametrize(
    ("suffix", "source"),
    [
        (".py", "class Tide:\n  @cached\n  def rise(self):\n    def inner(): pass\n"),
        (".js", "export class Tide {}\nconst rise = () => {\n  go()\n}"),
        (".ts", "interface Tide { a: 1 }\nexport function rise(): void {}"),
        (".tsx", "class Tide {\n  rise() { return <b/> }\n}"),
        (".go", "package a\ntype Tide struct {}\nfunc (t Tide) rise() {}"),
        (".rs", "impl Tide {\n  #[inline]\n  fn rise() {}\n}"),
        (".java", "class Tide {\n  void rise() {}\n}"),
        (".cs", "class Tide {\n  void rise() {}\n}"),
        (".c", "struct Tide { int a; };\nchar *rise(void) {}"),
        (".cpp", "class Tide {\n  int rise() { return 1; }\n};"),
        (".rb", "class Tide\n  def rise\n    1\n  end\nend"),
        (".php", "<?php\nclass Tide {\n  function rise() {}\n}"),
        (".sh", "Tide() { :; }\nfunction rise { :; }"),
    ],
)
def test_code_has_its_definitions(suffix, source):
    document = read(suffix, source.encode())
    assert (document.text, titles(document)) == (source, ["Tide", "rise"])


def test_code_loses_its_keys_but_not_its_lines():
    marker = "-----{} PRIVATE KEY-----"
    key = "\n".join([marker.format("BEGIN"), "QUJD" * 16, marker.format("END")])
    check = f"assert a.startswith('{marker.format('BEGIN')}')"
    document = read(".py", f"a = '''{key}'''\nb = 'ghp_{'x1' * 18}'\n{check}".encode())
    assert "QUJD" not in document.text and "2 of its strings" in document.warnings[0]
    assert document.text.split("\n")[3:] == ["b = '[secret]'", check]


def test_minified_code_is_left_out():
    document = read(".js", b"/* Licence */\n" + b"var a=1;" * 500)
    assert not document.text and "minified" in document.warnings[0]


@pytest.mark.parametrize(
    ("suffix", "data", "cause"),
    [
        (".docx", b"PK\x03\x04 cut short", "not a zip file"),
        (".xlsx", b"plain text", "not the kind of file"),
        (".ipynb", b"<<<<<<< HEAD", "not a notebook"),
        (".ipynb", b'{"worksheets": []}', "not a notebook"),
        (".csv", b"caf\xe9,b", "--encoding"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(suffix, data, cause):
    with pytest.raises(UnreadableError, match=cause):
        read(suffix, data)


def test_too_much_text_is_refused_and_so_is_a_package_that_unpacks_to_too_much():
    with pytest.raises(UnreadableError, match="the limit is 20,000,000"):
        read(".md", b"a" * (MAX_CHARACTERS + 1))
    data = bytearray(zipped({"word/document.xml": "a"}))
    size = data.rindex(zipfile.stringCentralDir) + 24
    data[size : size + 4] = (MAX_BYTES + 1).to_bytes(4, "little")
    with pytest.raises(UnreadableError, match="unpacks to 100,000,001 bytes"):
        read(".docx", bytes(data))

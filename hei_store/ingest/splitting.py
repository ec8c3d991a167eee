"""Cutting a document into chunks that fit the model, where an edit elsewhere does not move them.

A chunk begins with its *lead*: the headings, table header or fence that it lies under. The lead is
stored as part of the text, so a vector always stands for exactly the text beside it.

Chunks are filled in turn, so one inserted word can shift every later cut. So the text is first
divided at its headings, and then into sections of a few chunks, at breaks chosen by the text beside
them and not by their distance from the start. An edit then changes only its own section's chunks.
"""

import re
import zlib
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from hei_store.embedding.local import LocalModel
from hei_store.ingest.readers.document import WORD, Document, Span
from hei_store.model.checks import whole_number
from hei_store.model.errors import InputError, needs_extra

RECIPE = 4  # raise it when the same file would give other chunks, so that folders are split again
USUAL_TOKENS = 512  # longer chunks blur what they are about, even if the model can read them
_SECTION_CHARACTERS_A_TOKEN = 12  # a section holds up to about three chunks of English
_CONTEXT = 32  # characters after a break that decide its rank
_ROW = re.compile(r"\r")  # see `_masked`
_BREAKS = [  # the strongest first
    re.compile(pattern)
    for pattern in (
        r"[\r\n]\n(?=\S)",  # before a paragraph
        r"[\r\n]\n+",
        r"\r\r+",
        _ROW,
        r"\n(?=[-*+] |\d+\. )",  # before an item of a list
        r"[.!?]\s+|\u3002",  # after a sentence
        r"\n",
        r"\s+",
        r"\w\b\W",
    )
]
_SPACE = re.compile(r"\s*")
_BLANK = re.compile(r"\s*\n|(?<=.)\s*|")  # what a chunk skips: all but its first line's indent


class Chunk(NamedTuple):
    offset: int  # of its body in the document's text
    content: int  # the same, but past any headings that the body begins with
    lead: str
    body: str
    headings: list[str]


def sections(text: str, longest: int) -> Iterator[tuple[int, int]]:
    """Consecutive ranges that cover the text: none over `longest`, unless it has no break."""
    pending = [(0, len(text))]
    while pending:
        start, stop = pending.pop()
        cut = _cut(text, start, stop, longest // 8) if stop - start > longest else None
        if cut is None:
            yield start, stop
        else:
            pending += [(cut, stop), (start, cut)]


def _cut(text: str, start: int, stop: int, margin: int) -> int | None:
    """Where to divide a range: at its strongest kind of break, the one whose text hashes lowest."""

    def rank(at: int) -> tuple[int, int]:
        return zlib.crc32(text[at : at + _CONTEXT].encode()), abs(2 * at - start - stop)

    for pattern in _BREAKS:
        ends = (match.end() for match in pattern.finditer(text, start + margin, stop - margin))
        breaks = [end for end in ends if end < stop - margin]  # or the margin cut the match short
        if breaks:
            return min(breaks, key=rank)
    return None


def _masked(document: Document) -> str:
    """The text as the search for breaks sees it, at the same offsets.

    Each span's opening is NULs up to its content, so it has no words and no chunk ends in it. Lines
    of code and rows of tables end in carriage returns, which rank above the ends of sentences.
    """
    text, mask = document.text, list(document.text)
    for start, _, stop, lead, title in document.spans:
        if title is None:
            lines = text[start:stop].replace("\n", "\r")
            if lead.startswith(("```", "~~~")):  # a closing fence stays with the last line
                lines = re.sub(r"\r[ \t>]*[`~]{3,} *\r?$", lambda m: _blot(m[0]), lines)
            mask[start:stop] = lines
    for start, body, *_ in document.spans:
        stop = _end(_SPACE, text, body) if body > start else start
        mask[start:stop] = "\0" * (stop - start)
    return "".join(mask)


def _blot(line: str) -> str:
    return "\0" * (len(line) - 1) + line[-1]


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    return match.end() if (match := pattern.match(text, start)) else start


def _parts(document: Document, mask: str, longest: int) -> Iterator[tuple[int, int]]:
    """Ranges that cover the text. One with no words of its own joins the next, or else the last."""
    titled = (span.start for span in document.spans if span.title is not None)
    fixed = sorted({0, *titled, *document.cuts, len(mask)})
    cuts = [0]
    for first, last in pairwise(fixed):
        for start, stop in sections(mask[first:last], longest):
            if WORD.search(mask, first + start, first + stop):
                cuts.append(first + stop)
    return pairwise([*(cuts[:-1] or [0]), len(mask)])


def _last_break(text: str, start: int, stop: int) -> int | None:
    """The last break of the strongest kind. Only the end of a row may be in the first third."""
    for pattern in _BREAKS:
        least = start + (0 if pattern is _ROW else (stop - start) // 3)
        ends = [m.end() for m in pattern.finditer(text, least, stop + 1) if m.start() < stop]
        if ends:
            return min(ends[-1], stop)
    return None


class Splitter:
    """Splits by a model's own tokenizer, which is loaded on first use.

    `tokens` limits a chunk as the model reads it, with its prompt and special tokens. By default it
    is the model's own limit, up to 512.
    """

    def __init__(self, model: LocalModel, tokens: int | None = None) -> None:
        self._model = model
        self._tokens = None if tokens is None else whole_number("chunk_tokens", tokens, least=16)
        self.settings = RECIPE, model.name, model.passage_prompt, tokens  # all that shapes chunks

    def check(self) -> None:
        """Load the model now, and raise if it cannot take chunks of this size."""
        _ = self._tools

    def split(self, document: Document) -> Iterator[Chunk]:
        """The chunks in order. Their bodies leave out only white space."""
        text, mask = document.text, _masked(document)
        longest = self._tools[0] * _SECTION_CHARACTERS_A_TOKEN
        coming = sorted(document.spans, key=lambda span: (span.start, -span.stop))[::-1]
        around: list[Span] = []
        for start, stop in _parts(document, mask, longest):
            while (start := _end(_BLANK, text, start)) < stop:
                reach = min(stop, start + longest)
                word = WORD.search(mask, start, reach)
                content = word.start() if word else start
                while coming and coming[-1].start <= content:
                    around.append(coming.pop())
                around = [span for span in around if span.stop > content]
                lead = self._lead([s for s in around if s.start < start or s.body <= start])
                end = self._limit(lead, text, start, reach)
                if end < stop:
                    least = content + 1 if content < end else start + 1
                    end = _last_break(mask, least, end) or _last_break(text, least, end) or end
                if body := text[start:end].rstrip():
                    titles = [span.title for span in around if span.title]
                    yield Chunk(start, min(content, end - 1), lead, body, titles)
                start = end

    def _lead(self, spans: list[Span]) -> str:
        """The spans' openings, in two thirds of a chunk at most. The outermost give way first."""
        capacity, most = self._tools[0], self._tools[0] * 2 // 3
        for first in range(len(spans)):
            lead = "\n".join(span.lead for span in spans[first:] if span.lead)
            lead = lead[: capacity * _SECTION_CHARACTERS_A_TOKEN]
            if len(lead.encode()) < most or len(starts := self._starts(lead)) <= most:
                break
        else:
            lead = lead[: starts[most]] if spans else ""
        return lead and lead + ("\n\n" if spans[-1].title and lead[0] == "#" else "\n")

    def _limit(self, lead: str, text: str, start: int, stop: int) -> int:
        """How far a chunk may reach. If it must be cut, a fair share is left for the next."""
        capacity, starts = self._tools[0], self._starts(lead + text[start:stop])
        if len(starts) <= capacity:
            return stop
        first_left_out = min(capacity, len(starts) - capacity // 5 - 1)
        return start + max(1, starts[first_left_out] - len(lead))

    def _starts(self, text: str) -> list[int]:
        """Where each token begins."""
        return [start for start, _ in self._tools[1].encode(text, add_special_tokens=False).offsets]

    @cached_property
    def _tools(self) -> tuple[int, Any]:
        with needs_extra("index"):
            from tokenizers import Tokenizer

        transformer = self._model.transformer
        limit = transformer.max_seq_length
        if self._tokens is not None and self._tokens > limit:
            raise InputError(
                f"{self._model.name} reads at most {limit} tokens, so it would miss the end of"
                f" chunks of {self._tokens}. Ask for fewer."
            )
        shared = getattr(transformer.tokenizer, "backend_tokenizer", transformer.tokenizer)
        tokenizer = Tokenizer.from_str(shared.to_str())  # a copy, that counts without truncating
        tokenizer.no_truncation()
        tokenizer.no_padding()
        prompts = [self._model.passage_prompt, *transformer.prompts.values()]
        overhead = max(len(tokenizer.encode(prompt or "")) for prompt in prompts)
        capacity = (self._tokens or min(limit, USUAL_TOKENS)) - overhead
        if capacity < 1:
            raise InputError(f"The model's prompt takes {overhead} tokens. Ask for larger chunks.")
        return capacity, tokenizer

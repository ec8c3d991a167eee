"""Cutting text into chunks that fit the model, at places that an edit elsewhere does not move.

A splitter fills each chunk in turn, so one inserted word can shift every later cut. So the text is
first divided into sections of a few chunks, at breaks chosen by the text beside them and not by
their distance from the start. An edit then changes only the chunks of its own section.
"""

import re
import zlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from hei_store.embedding.local import LocalModel
from hei_store.model.checks import whole_number
from hei_store.model.errors import InputError, needs_extra

RECIPE = 2  # raise it when the same file would give other chunks, so that folders are split again
USUAL_TOKENS = 512  # longer chunks blur what they are about, even if the model can read them
_SECTION_CHARACTERS_A_TOKEN = 12  # a section holds up to about three chunks of English
_CONTEXT = 32  # characters after a break that decide its rank
_BREAKS = [  # the strongest first
    re.compile(pattern)
    for pattern in (
        r"\n\n(?=#{1,6} |[^\n]+\n[-=~^*]{3,}\n)",  # before a heading
        r"\n\n(?=\S)",  # before a paragraph
        r"\n\n+",
        r"[.!?]\s+|\u3002",  # after a sentence
        r"\n",
        r"\s+",
        r"\w\b\W",
    )
]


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
        breaks = [match.end() for match in pattern.finditer(text, start + margin, stop - margin)]
        if breaks:
            return min(breaks, key=rank)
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

    def split(self, text: str, markdown: bool = False) -> Iterator[tuple[int, str]]:
        """Each chunk's offset in the text, and the chunk. Only white space is left out."""
        capacity, splitters = self._tools
        for start, stop in sections(text, capacity * _SECTION_CHARACTERS_A_TOKEN):
            for offset, chunk in splitters[markdown].chunk_indices(text[start:stop]):
                yield start + offset, chunk

    @cached_property
    def _tools(self) -> tuple[int, dict[bool, Any]]:
        with needs_extra("index"):
            from semantic_text_splitter import MarkdownSplitter, TextSplitter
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
        return capacity, {
            False: TextSplitter.from_huggingface_tokenizer(tokenizer, capacity),
            True: MarkdownSplitter.from_huggingface_tokenizer(tokenizer, capacity),
        }

"""A record's *passage*, the text that its vector stands for, and whether a model made it."""

from collections.abc import Iterable
from hashlib import sha256
from itertools import islice

from hei_store.core.vectors import unit
from hei_store.embedding.embedder import Embedder
from hei_store.model.errors import MismatchError, needs_extra
from hei_store.model.plain import mended
from hei_store.model.records import Record

KEY_BYTES = 16
_SAMPLE, _SAME = 8, 0.99  # records to try a model on, and the cosine that shows it made one


def own_text(record: Record) -> str | None:
    """A record's text, unless it has a payload: then only its adapter knows what was embedded."""
    return record.text and mended(record.text) if record.payload is None else None


def passage_of(record: Record) -> str | None:
    """What a model is given for a record. LlamaIndex puts some of a node's metadata before it."""
    if record.payload is None:
        return own_text(record)
    with needs_extra("llama-index"):
        from llama_index.core.schema import MetadataMode

        from hei_store.adapters.llama_index import node_of
    return mended(node_of(record).get_content(MetadataMode.EMBED))


def key_of(passage: str) -> bytes:
    return sha256(passage.encode(errors="surrogatepass")).digest()[:KEY_BYTES]


def check_made_by(embedder: Embedder, records: Iterable[Record]) -> None:
    """For vectors of unknown origin: raise unless the model reproduces one of the first few.

    Short texts go first: a long one may have been truncated then, and be refused now.
    """
    sample = islice((record for record in records if record.text), _SAMPLE)
    mismatch = None
    for record in sorted(sample, key=lambda record: len(record.text or "")):
        try:
            (ours,) = embedder.passages([passage_of(record) or ""])
        except Exception:
            if mismatch is None:
                raise
            break
        if len(ours) == len(record.vector) and unit(ours) @ unit(record.vector) >= _SAME:
            return
        mismatch = mismatch or record.id
    if mismatch is not None:
        raise MismatchError(
            f"{embedder.name} does not give the stored vector for the text of {mismatch!r}."
            " Use the model that made these vectors, or run hei reembed. If they stand for"
            " something other than their texts, open the store with check_model=False."
        )

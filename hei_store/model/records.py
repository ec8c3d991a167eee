"""What a collection holds and returns."""

from dataclasses import dataclass, field
from typing import Any

from hei_store.model.checks import Array
from hei_store.model.plain import jsonable


@dataclass(slots=True)
class Record:
    """One stored chunk."""

    id: str
    vector: Array = field(compare=False, repr=False)
    text: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    source: str | None = None  # the document that it came from
    position: int | None = None  # its order in that document; if None, its old place or the end
    payload: str | None = field(default=None, repr=False)  # an adapter's own data; never searched
    owner: str | None = field(default=None, repr=False)  # the sync that may remove it

    def to_dict(self) -> dict[str, Any]:
        """The id, text, metadata, source and position, in types that strict JSON has."""
        fields = {"id": self.id, "text": self.text, "metadata": jsonable(self.metadata)}
        return fields | {"source": self.source, "position": self.position}


@dataclass(slots=True)
class Hit(Record):
    """A record that a search found. A higher score is better."""

    score: float = 0.0
    window: tuple[Record, ...] = field(default=(), repr=False)  # itself and its neighbours

    @property
    def passage(self) -> str:
        """The text of the window in reading order, or the hit's own if none was asked for."""
        first, *rest = records = self.window or (self,)
        return "\n".join([first.text or "", *map(_continuing, records, rest, strict=False)])

    def to_dict(self) -> dict[str, Any]:
        """A record's fields, the score, and the window if one was asked for."""
        window = {"window": [record.to_dict() for record in self.window]} if self.window else {}
        return super().to_dict() | {"score": self.score} | window


def _continuing(before: Record, record: Record) -> str:
    """A record's text, less the headings that a folder's chunk repeats from the one before it."""
    lead, text = record.metadata.get("lead"), record.text or ""
    follows = before.position is not None and record.position == before.position + 1
    is_ours = (record.owner or "").startswith("folder:") and isinstance(lead, int)
    return text[lead:] if follows and is_ours else text

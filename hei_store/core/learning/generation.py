"""A generation: the frame and views that one run of learning fixes.

Codes and postings of different generations never mix.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import comb
from typing import NamedTuple, Self

import numpy as np

from hei_store.core import postings
from hei_store.core.arrays import Array, piled
from hei_store.core.learning import atoms, codes, hyperedges, strays, training
from hei_store.core.learning.atoms import NO_ATOMS, Atoms
from hei_store.core.learning.codes import Codes, Frame
from hei_store.core.machine import heap
from hei_store.core.machine.jit import kernel
from hei_store.core.postings import Postings
from hei_store.core.vectors import unit
from hei_store.model.config import HEIConfig, View
from hei_store.runtime.threads import in_chunks

TRAIN_AT = 8192  # below this many rows a scan is as fast as hyperedges
_MEAN_SAMPLE = 4096
_CHUNK = 2048  # rows that a thread encodes at a time
_SEED = 0x4E1


class FittedView(NamedTuple):
    view: View
    atoms: Atoms  # `NO_ATOMS` for a view of coordinates
    features: int  # how many there are to select from
    columns: slice  # its part of `Codes.features`
    first_key: int

    def keys(self, features: Array) -> Array:
        """The keys of the rows whose selections, over all views, are `features`."""
        selections = features[:, self.columns]
        return hyperedges.keys_of(selections, self.view, self.features, self.first_key)

    def record(self, features: Array, values: Array, out: Codes) -> None:
        """Keep each row's selection, in ascending order."""
        out.features[:, self.columns] = np.sort(features)
        if out.activations.size:
            order = features.argsort()
            out.activations[:, self.columns] = np.take_along_axis(np.abs(values), order, 1)


def atom_counts(config: HEIConfig, rows: int) -> tuple[int, ...]:
    """The atoms that each view gets at this size. Empty while scans serve better than views."""
    if config.stage1 == "sketch" and rows < TRAIN_AT:
        return ()
    return tuple(
        (view.atoms or atoms.atom_count(rows)) if view.kind == "learned" else 0
        for view in config.views
    )


def sample_of(rows: int) -> Array:
    """Which of this many rows to take the mean of, in ascending order."""
    return np.sort(np.random.default_rng(_SEED).choice(rows, min(rows, _MEAN_SAMPLE), False))


@kernel
def _strongest(vectors: Array, sign: float, best: Array, values: Array) -> None:
    for row in range(len(vectors)):
        scores, coordinates = values[row], best[row]
        heap.clear(scores, coordinates)
        for i in range(vectors.shape[1]):
            heap.offer(scores, coordinates, sign * vectors[row, i], i)


def select_coordinates(vectors: Array, view: View) -> tuple[Array, Array]:
    """Each row's `k` largest, or most negative, coordinates and their strengths, in any order."""
    shape = len(vectors), view.k
    best, values = np.empty(shape, np.int64), np.empty(shape, np.float32)
    _strongest(vectors, np.float32(1 if view.kind == "positive" else -1), best, values)  # type: ignore[arg-type]
    return best, values


@dataclass(frozen=True, eq=False)
class Generation:
    config: HEIConfig
    frame: Frame
    atoms: tuple[Atoms, ...]  # one for each view, or none while the index is untrained

    @classmethod
    def draft(cls, config: HEIConfig, sample: Array, rows: int) -> Self:
        """The frame, from the `sample_of` this many rows. Its codes lack only learned features."""
        frame = codes.fit_frame(sample, config.metric, np.random.default_rng(_SEED))
        return cls(config, frame, (NO_ATOMS,) * len(atom_counts(config, rows)))

    def trained(self, encoded: Codes) -> Generation:
        """Learn a draft's atoms from the codes that it gave, and complete those codes."""
        rng, rows = np.random.default_rng(_SEED + 1), len(encoded.terms)
        counts = atom_counts(self.config, max(rows, TRAIN_AT)) if self.atoms else ()
        learned = (training.learn(encoded, count, rng) if count else NO_ATOMS for count in counts)
        whole = replace(self, atoms=tuple(learned))
        in_chunks(rows if any(counts) else 0, _CHUNK, lambda at: whole._pick(encoded.part(at)))
        return whole

    @classmethod
    def learn(cls, config: HEIConfig, matrix: Array) -> tuple[Generation, Codes]:
        draft = cls.draft(config, matrix[sample_of(len(matrix))], len(matrix))
        encoded = draft.encode(matrix)
        return draft.trained(encoded), encoded

    @property
    def dimension(self) -> int:
        return len(self.frame.mean)

    @property
    def width(self) -> int:
        return len(self.frame.shuffle)

    @cached_property
    def views(self) -> tuple[FittedView, ...]:
        fitted, column, key = [], 0, 0
        for view, learned in zip(self.config.views, self.atoms, strict=False):
            features = len(learned.gram) or self.dimension
            fitted.append(FittedView(view, learned, features, slice(column, column + view.k), key))
            column, key = column + view.k, key + comb(features, view.r)
        return tuple(fitted)

    @cached_property
    def pair_atoms(self) -> Atoms:
        """The atoms whose pairs a query ranks, if the first stage works that way."""
        return self.atoms[0] if self.atoms and self.config.stage1 == "sketch" else NO_ATOMS

    def allocate(self, slots: int) -> Codes:
        selected = sum(fitted.view.k for fitted in self.views)
        return codes.allocate(slots, self.width, selected, self.config.stage1 == "overlap")

    def encode(self, vectors: Array, into: Codes | None = None) -> Codes:
        out = self.allocate(len(vectors)) if into is None else into
        in_chunks(len(vectors), _CHUNK, lambda rows: self._encode(vectors[rows], out.part(rows)))
        return out

    def _encode(self, vectors: Array, out: Codes) -> None:
        codes.encode(self.frame, vectors, out)
        if self.config.metric == "cosine" and any(f.view.kind != "learned" for f in self.views):
            vectors = unit(vectors)
        for fitted in self.views:
            if fitted.view.kind != "learned":
                fitted.record(*select_coordinates(vectors, fitted.view), out)
        self._pick(out)

    def _pick(self, out: Codes) -> None:
        for fitted in self.views:
            if len(fitted.atoms.gram):
                fitted.record(*atoms.select(fitted.atoms, out, fitted.view.k), out)

    def invert(
        self,
        encoded: Codes,
        first_slot: int,
        live: Array | None = None,
        unlike: Array | None = None,
    ) -> Postings:
        """The posting lists of the slots from `first_slot` on, or of those that `live` marks.

        Those that `unlike` marks are filed as strays, as are overlong ones.
        """
        features, picks = encoded.features, self.config.views[0].k
        overlong = strays.overlong(self.frame, encoded)
        stray = overlong | (False if unlike is None else unlike)
        stray &= bool(len(self.pair_atoms.gram)) and picks > 2  # a row must keep its first pair

        def invert_chunk(part: slice) -> Postings:
            rows = np.arange(part.stop - part.start) if live is None else np.flatnonzero(live[part])
            keys = np.hstack([fitted.keys(features[part][rows]) for fitted in self.views])
            if len(at := np.flatnonzero(stray[part][rows])):
                found = part.start + rows[at]
                lists = np.where(overlong[found], strays.OVERLONG, strays.UNLIKE)
                keys[at] = strays.refiled(
                    keys[at], self.pair_atoms, encoded.part(found), picks, lists
                )
            return postings.invert(keys, rows[:, None], first_slot + part.start)

        def invert_chunks(first: int) -> Postings:
            def shifted(part: slice) -> Postings:
                return invert_chunk(slice(first + part.start, first + part.stop))

            return postings.merge(*in_chunks(min(4 * size, count - first), size, shifted))

        size = min(postings.BATCH, 2**22 // self.config.hyperedges)
        count = len(features) if self.views else 0
        return piled(map(invert_chunks, range(0, count, 4 * size)), lambda of: postings.merge(*of))

"""The index's parts to and from the file. Kernels check no bounds, so loading checks them all."""

from bisect import bisect_left
from sqlite3 import Connection
from typing import Literal, NamedTuple

import numpy as np

from hei_store.core.arrays import LINE, Array, round_up
from hei_store.core.atoms import NO_ATOMS, Atoms
from hei_store.core.calibration import MISSES, Calibration
from hei_store.core.codes import Codes, Frame
from hei_store.core.generation import Generation
from hei_store.core.plan import KS
from hei_store.core.postings import Postings
from hei_store.core.simd import TILE_ATOMS
from hei_store.core.snapshot import Segment
from hei_store.core.vectors import METRIC_CODES
from hei_store.model.config import MAX_ATOMS
from hei_store.storage import blobs
from hei_store.storage.blobs import Place
from hei_store.storage.catalog import Header


class Layout(NamedTuple):
    """Which row each slot holds: the `base` rows, then every row number from `tail_row` on."""

    base: Array  # int64, ascending
    tail_row: int

    @classmethod
    def of(cls, base: Array, tail_row: int) -> Layout:
        """Rows that run without a gap up to `tail_row`, as a bulk load's do, need no list."""
        listed = bisect_left(
            range(len(base)), True, key=lambda i: base[i] + len(base) - i == tail_row
        )
        return cls(base[:listed].copy(), tail_row - len(base) + listed)

    def slots_before(self, row: int) -> int:
        return len(self.base) + row - self.tail_row

    def rows(self, slots: Array) -> Array:
        later = slots.astype(np.int64) + (self.tail_row - len(self.base))
        if not len(self.base):
            return later
        return np.where(slots < len(self.base), self.base.take(slots, mode="clip"), later)

    def slots(self, rows: Array) -> Array:
        """The slots of those of `rows` that have one."""
        later, earlier = rows[rows >= self.tail_row], rows[rows < self.tail_row]
        at = self.base.searchsorted(earlier if len(self.base) else earlier[:0])
        known = at[self.base.take(at, mode="clip") == earlier[: len(at)]]
        return np.concatenate([known, later + (len(self.base) - self.tail_row)])


def write_generation(sql: Connection, header: Header, generation: Generation, base: Array) -> None:
    frame = generation.frame
    arrays = {"mean": frame.mean, "signs": frame.signs, "shuffle": frame.shuffle, "rows": base}
    arrays["radius"] = np.array([frame.radius])
    arrays["atoms"] = np.array([len(atoms.gram) for atoms in generation.atoms], np.int64)
    for view, atoms in enumerate(generation.atoms):
        arrays |= {f"tiles {view}": atoms.tiles, f"gram {view}": atoms.gram}
    blobs.write(sql, Place("generations", header.id), arrays)


def read_generation(sql: Connection, header: Header) -> tuple[Generation, Layout]:
    place, config, dimension = (
        Place("generations", header.id),
        header.parsed_config(),
        header.dimension or 0,
    )
    width = round_up(dimension, LINE)
    frame = Frame(
        METRIC_CODES[config.metric],
        float(blobs.read(sql, place, "radius", np.float64, (1,))[0]),
        blobs.read(sql, place, "mean", np.float32, (dimension,)),
        blobs.read(sql, place, "signs", np.float32, (2, width)),
        blobs.read(sql, place, "shuffle", np.uint32, (width,)),
    )
    counts = blobs.read(sql, place, "atoms", np.int64).tolist()
    base = blobs.read(sql, place, "rows", np.int64, (header.base,))
    sizes = {"learned": [2**n for n in range(6, MAX_ATOMS.bit_length())]}
    if not (
        frame.shuffle.max() < width
        and (len(counts) == len(config.views) or (not counts and config.stage1 == "sketch"))
        and all(
            n in sizes.get(view.kind, [0]) for n, view in zip(counts, config.views, strict=False)
        )
        and (np.diff(base, prepend=header.first_row - 1, append=header.tail_row) > 0).all()
        and header.base <= header.split <= header.sealed <= header.slots
    ):
        raise place.damaged("does not fit its collection")
    atoms = tuple(
        Atoms(
            blobs.read(sql, place, f"tiles {view}", np.uint8, (n // TILE_ATOMS, width // 8, LINE)),
            blobs.read(sql, place, f"gram {view}", np.int8, (n, n)),
        )
        if n
        else NO_ATOMS
        for view, n in enumerate(counts)
    )
    return Generation(config, frame, atoms), Layout.of(base, header.tail_row)


def write_codes(sql: Connection, header: Header, start: int, codes: Codes) -> None:
    blobs.write(sql, Place("codes", header.id, start, start + len(codes.terms)), codes._asdict())


def read_codes(
    sql: Connection, header: Header, generation: Generation, start: int, into: Codes
) -> None:
    """Fill the slots from `start` up to the last sealed one."""
    for first, stop in blobs.ranges(sql, "codes", header.id):
        place = Place("codes", header.id, first, stop)
        if not (
            isinstance(first, int) and isinstance(stop, int) and 0 <= first <= stop <= header.sealed
        ):
            raise place.damaged("lies outside the index")
        if first <= start < stop:
            # Searches may be reading the slots before `start`, so those are never written again.
            block = (
                into.part(slice(first, stop))
                if first == start
                else generation.allocate(stop - first)
            )
            for name, array in block._asdict().items():
                blobs.read_into(sql, place, name, array)
            if any(block.features[:, v.columns].max() >= v.features for v in generation.views):
                raise place.damaged("names a feature that does not exist")
            if first < start:
                into.fill(slice(start, stop), block.part(slice(start - first, None)))
            start = stop
    if start < header.sealed:
        raise Place("codes", header.id, start, header.sealed).damaged("is missing")


def write_postings(
    sql: Connection,
    header: Header,
    table: Literal["postings", "words"],
    slots: tuple[int, int],
    postings: Postings,
) -> None:
    """Store a segment in place of any that begin where it does, or later."""
    blobs.delete(sql, table, header.id, slots[0])
    blobs.write(sql, Place(table, header.id, *slots), postings._asdict())


def read_postings(
    sql: Connection, header: Header, table: Literal["postings", "words"], slots: tuple[int, int]
) -> Postings:
    place = Place(table, header.id, *slots)
    postings = Postings(
        blobs.read(sql, place, "keys", np.uint64),
        blobs.read(sql, place, "offsets", np.uint32),
        blobs.read(sql, place, "slots", np.uint32),
    )
    longest = np.diff(postings.offsets).max(initial=0) if table == "postings" else 0
    if not postings.is_sound(place.stop) or longest > place.stop - place.start:
        raise place.damaged("has lists that lie outside the index")
    return postings


def read_segment(
    sql: Connection, header: Header, generation: Generation, slots: tuple[int, int]
) -> Segment:
    return Segment.of(generation, *slots, read_postings(sql, header, "postings", slots))


def write_calibration(
    sql: Connection, header: Header, calibration: Calibration | None, learned_fit: float
) -> None:
    """`learned_fit` is the fit when the generation was new, which drift is measured against."""
    curves, cosines = (calibration[0], calibration[1:]) if calibration else ((), ())
    arrays = {"curves": np.array(curves, float), "cosines": np.array([learned_fit, *cosines])}
    blobs.delete(sql, "calibrations", header.id)
    blobs.write(sql, Place("calibrations", header.id), arrays)


def read_calibration(sql: Connection, header: Header) -> tuple[Calibration | None, float]:
    place = Place("calibrations", header.id)
    learned_fit, *cosines = blobs.read(sql, place, "cosines", np.float64).tolist() or [0.0]
    if len(cosines) != 3:
        return None, learned_fit
    # The first row has the depths. Format 1 has a second, which nothing needs.
    curves = blobs.read(sql, place, "curves", np.float64, (-1, len(KS) * len(MISSES)))
    if not len(curves):
        raise place.damaged("has no depths")
    return Calibration(tuple(curves[0].tolist()), *cosines), learned_fit


def write_queries(sql: Connection, header: Header, queries: Array) -> None:
    blobs.delete(sql, "queries", header.id)
    blobs.write(sql, Place("queries", header.id), {"vectors": queries})


def read_queries(sql: Connection, header: Header) -> Array | None:
    """The user's own calibration queries, if they gave any."""
    if not blobs.ranges(sql, "queries", header.id):
        return None
    shape = -1, header.dimension or 0
    return blobs.read(sql, Place("queries", header.id), "vectors", np.float32, shape)

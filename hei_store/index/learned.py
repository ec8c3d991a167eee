"""What learning fixes, to and from the file. Kernels check no bounds, so reading checks them."""

import numpy as np

from hei_store.core.arrays import LINE, Array, round_up
from hei_store.core.learning.atoms import NO_ATOMS, Atoms
from hei_store.core.learning.codes import Frame
from hei_store.core.learning.generation import Generation
from hei_store.core.machine.simd import TILE_ATOMS
from hei_store.core.searching.calibration import MISSES, Calibration
from hei_store.core.searching.plan import KS
from hei_store.core.vectors import METRIC_CODES
from hei_store.index.slots import SlotMap
from hei_store.model.config import MAX_ATOMS
from hei_store.storage import blobs, places
from hei_store.storage.blobs import Place
from hei_store.storage.catalog import Header
from hei_store.storage.database import Transaction


def arrays_of(generation: Generation, base: Array) -> dict[str, Array]:
    """`base` has the numbers of the rows that it was learned on."""
    frame = generation.frame
    if len(base) and base[-1] - base[0] == len(base) - 1:  # a run without gaps needs only its first
        base = base[:1]
    arrays = {"mean": frame.mean, "signs": frame.signs, "shuffle": frame.shuffle, "rows": base}
    arrays["radius"] = np.array([frame.radius])
    arrays["atoms"] = np.array([len(atoms.gram) for atoms in generation.atoms], np.int64)
    for view, atoms in enumerate(generation.atoms):
        arrays |= {f"tiles {view}": atoms.tiles, f"gram {view}": atoms.gram}
    return arrays


def read_slot_map(tx: Transaction, header: Header) -> SlotMap:
    place = places.find(tx, header, "generations")
    base = blobs.read(tx, place, "rows", np.int64)
    unlisted = header.base - 1 if len(base) == 1 else 0
    steps = np.diff(base, prepend=header.first_row - 1, append=header.tail_row - unlisted)
    if len(base) + unlisted != header.base or (steps <= 0).any():
        raise place.damaged("does not fit its collection")
    if unlisted and steps[-1] == 1:  # the run goes on into the tail
        return SlotMap(base[:0], int(base[0]))
    return SlotMap.of(np.arange(header.base) + base[0] if unlisted else base, header.tail_row)


def read_generation(tx: Transaction, header: Header) -> Generation:
    place = places.find(tx, header, "generations")
    config, dimension = header.parsed_config(), header.dimension or 0
    width = round_up(dimension, LINE)
    frame = Frame(
        METRIC_CODES[config.metric],
        float(blobs.read(tx, place, "radius", np.float64, (1,))[0]),
        blobs.read(tx, place, "mean", np.float32, (dimension,)),
        blobs.read(tx, place, "signs", np.float32, (2, width)),
        blobs.read(tx, place, "shuffle", np.uint32, (width,)),
    )
    counts = blobs.read(tx, place, "atoms", np.int64).tolist()
    sizes = {"learned": [2**n for n in range(6, MAX_ATOMS.bit_length())]}
    if not (
        frame.shuffle.max() < width
        and (len(counts) == len(config.views) or (not counts and config.stage1 == "sketch"))
        and all(
            n in sizes.get(view.kind, [0]) for n, view in zip(counts, config.views, strict=False)
        )
    ):
        raise place.damaged("does not fit its collection")
    atoms = tuple(
        Atoms(
            blobs.read(tx, place, f"tiles {view}", np.uint8, (n // TILE_ATOMS, width // 8, LINE)),
            blobs.read(tx, place, f"gram {view}", np.int8, (n, n)),
        )
        if n
        else NO_ATOMS
        for view, n in enumerate(counts)
    )
    return Generation(config, frame, atoms)


def write_calibration(
    tx: Transaction, header: Header, calibration: Calibration | None, learned_fit: float
) -> None:
    """`learned_fit` is the fit when the generation was new, which drift is measured against."""
    curves, cosines = (calibration[0], calibration[1:]) if calibration else ((), ())
    arrays = {"curves": np.array(curves, float), "cosines": np.array([learned_fit, *cosines])}
    blobs.replace(tx, Place("calibrations", header.id), arrays)


def read_calibration(tx: Transaction, header: Header) -> tuple[Calibration | None, float]:
    place = Place("calibrations", header.id)
    learned_fit, *cosines = blobs.read(tx, place, "cosines", np.float64).tolist() or [0.0]
    if len(cosines) != 3:
        return None, learned_fit
    # The first row has the depths. Format 1 has a second, which nothing needs.
    curves = blobs.read(tx, place, "curves", np.float64, (-1, len(KS) * len(MISSES)))
    if not len(curves):
        raise place.damaged("has no depths")
    return Calibration(tuple(curves[0].tolist()), *cosines), learned_fit


def write_queries(tx: Transaction, header: Header, queries: Array | None) -> None:
    blobs.replace(tx, Place("queries", header.id), {} if queries is None else {"vectors": queries})


def read_queries(tx: Transaction, header: Header) -> Array | None:
    """The user's own calibration queries, if they gave any."""
    if not blobs.exists(tx, Place("queries", header.id)):
        return None
    shape = -1, header.dimension or 0
    return blobs.read(tx, Place("queries", header.id), "vectors", np.float32, shape)

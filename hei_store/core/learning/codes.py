"""The compact forms of a vector that a search reads in place of its floats.

A *frame* centres a vector on the corpus mean and rotates it, giving `y`. With the query taken to
`q` in the same frame, every metric ranks rows by `q . y + bias`, where `bias` depends on the row
alone. Two approximations of `y` are kept:

- the **int8 code**, with the norm of what rounding lost, which bounds its error in the worst case;
- the **sketch**, that code's sign bits, with RaBitQ's estimator and error (Gao and Long, 2024).
"""

from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import LINE, Array, aligned, round_up
from hei_store.core.machine.jit import boolean, f32, f64, i32, kernel, reduction, step
from hei_store.core.machine.simd import bit_plane, count_bits, hadamard
from hei_store.core.vectors import COSINE, DOT, EUCLIDEAN, METRIC_CODES, dot, unit
from hei_store.model.config import Metric

# Columns of `Codes.terms`.
SCALE, BIAS, RESIDUAL, NORM = range(4)
# The floats that end a sketch, counted back from its end.
SKETCH_SCALE, SKETCH_BIAS, SKETCH_SIGNS, SKETCH_ERROR = 4, 3, 2, 1
_ROUNDS = 2  # one spreads an outlier coordinate over its block of 64, the next over all blocks


class Frame(NamedTuple):
    metric: int
    radius: float  # the typical norm, to which a dot-product query is scaled
    mean: Array  # float32 (dimension,)
    signs: Array  # float32 (rounds, width), each 1 or -1; width is the dimension padded to 64
    shuffle: Array  # uint32 (width,), a permutation applied between rounds


class Codes(NamedTuple):
    """What memory holds for each slot."""

    sketches: Array  # float32 (slots, 16 * lines): sign bits, padding, then four floats
    int8: Array  # (slots, width)
    terms: Array  # float32 (slots, 4)
    features: Array  # uint16 (slots, selected): each view's selection in turn
    activations: Array  # float32 (slots, selected) for the overlap score, else (slots, 0)

    def part(self, slots: slice | Array) -> Codes:
        return Codes(*(array[slots] for array in self))

    def stored(self) -> dict[str, Array]:
        """All but the sketches, which `sketch` makes again faster than they could be read."""
        return {name: array for name, array in self._asdict().items() if name != "sketches"}

    def fill(self, slots: slice | Array, source: Codes) -> None:
        for ours, theirs in zip(self, source, strict=True):
            ours[slots] = theirs


def fit_frame(sample: Array, metric: Metric, rng: np.random.Generator) -> Frame:
    """Centre on the mean of `sample`, which may be empty."""
    if metric == "cosine":
        sample = unit(sample)
    count, width = max(len(sample), 1), round_up(sample.shape[1], LINE)
    mean = (sample.sum(0, dtype=np.float64) / count).astype(np.float32)
    radius = float(np.sqrt(np.einsum("ij,ij", sample, sample, dtype=np.float64) / count)) or 1.0
    signs = rng.choice(np.array([-1, 1], np.float32), (_ROUNDS, width))
    return Frame(
        METRIC_CODES[metric], radius, mean, signs, rng.permutation(width).astype(np.uint32)
    )


NO_FRAME = Frame(
    COSINE, 1.0, np.zeros(0, np.float32), np.zeros((0, 0), np.float32), np.zeros(0, np.uint32)
)


def sketch_lines(width: int) -> int:
    return round_up(width // 8 + 16, LINE) // LINE


def allocate(slots: int, width: int, selected: int, activations: bool) -> Codes:
    return Codes(
        aligned((slots, sketch_lines(width) * LINE // 4), np.float32),
        aligned((slots, width), np.int8),
        aligned((slots, 4), np.float32),
        aligned((slots, selected), np.uint16),
        aligned((slots, selected if activations else 0), np.float32),
    )


@step
def enter_frame(frame: Frame, vector: Array, is_query: bool, y: Array, spare: Array) -> float:
    """Write the centred, rotated vector to `y`. Return the centred vector times the mean."""
    gain, signs = 1.0, frame.signs
    if frame.metric == COSINE or (frame.metric == DOT and is_query):
        norm = dot(vector, vector) ** 0.5
        gain = (1.0 if frame.metric == COSINE else frame.radius) / norm if norm else 0.0
    for i in range(len(vector)):
        spare[i] = f64(vector[i]) * gain - f64(frame.mean[i])
    for i in range(len(vector), len(spare)):
        spare[i] = 0
    along_mean = dot(frame.mean, spare)
    _mix(spare, signs[0])
    for i in range(len(y)):
        y[i] = spare[frame.shuffle[i]]
    _mix(y, signs[1])
    return along_mean


@step
def _mix(values: Array, signs: Array) -> None:
    for i in range(len(values)):
        values[i] *= signs[i]
    for start in range(0, len(values), 64):
        hadamard(values, start)


@step
def peak(values: Array) -> float:
    """The largest magnitude, or a tiny one for zeros, so that it can divide."""
    bits, top = values.view(np.int32), i32(0)
    for i in range(len(bits)):  # magnitudes order as their bits do, and an integer max vectorises
        top = i32(max(top, i32(bits[i] & i32(0x7FFFFFFF))))
    return max(f32(i32(top).view(np.float32)), f32(1e-30))  # type: ignore[no-any-return]


@reduction
def _loss(y: Array, code: Array, scale: float) -> float:
    loss = 0.0
    for i in range(len(y)):
        gap = f64(y[i]) - f64(scale) * f64(code[i])
        loss += gap * gap
    return loss


@kernel
def _encode(frame: Frame, vectors: Array, codes: Codes, work: Array) -> None:
    y = work[0]
    for row in range(len(vectors)):
        code, terms = codes.int8[row], codes.terms[row]
        bias = enter_frame(frame, vectors[row], boolean(False), y, work[1])
        energy, scale = dot(y, y), peak(y) / f32(127)
        if frame.metric == EUCLIDEAN:
            bias = -energy / 2
        inverse = f32(1) / scale
        for i in range(len(y)):
            code[i] = np.rint(y[i] * inverse)
        terms[SCALE], terms[BIAS], terms[NORM] = scale, bias, energy**0.5
        terms[RESIDUAL] = _loss(y, code, scale) ** 0.5 + 1e-5 * energy**0.5  # rotating rounds too


@kernel
def sketch(codes: Codes) -> None:
    """Fill the sketches from the int8 codes and their terms."""
    width, end = codes.int8.shape[1], codes.sketches.shape[1]
    for row in range(len(codes.terms)):
        code, terms, out = codes.int8[row], codes.terms[row], codes.sketches[row]
        words, ones, magnitudes = out.view(np.uint64), 0, i32(0)
        for word in range(width // 64):
            words[word] = ~bit_plane(code, 64 * word, 7)
            ones += count_bits(words[word])
        for i in range(width):
            magnitudes = i32(magnitudes + abs(i32(code[i])))
        energy, spread = f64(terms[NORM]) ** 2, f64(terms[SCALE]) * magnitudes
        scale = energy / spread if spread else 0.0
        out[end - SKETCH_SCALE], out[end - SKETCH_BIAS] = scale, terms[BIAS]
        out[end - SKETCH_SIGNS] = 2 * ones - width
        # Where signs alone would lose almost nothing, the code's own rounding is the error.
        out[end - SKETCH_ERROR] = max(max(scale**2 - energy / width, 0.0) ** 0.5, terms[RESIDUAL])


def encode(frame: Frame, vectors: Array, codes: Codes) -> None:
    """Fill the int8 codes, terms and sketches of `codes`, which has a row for each vector."""
    _encode(frame, vectors, codes, np.empty((2, len(frame.shuffle)), np.float32))
    sketch(codes)

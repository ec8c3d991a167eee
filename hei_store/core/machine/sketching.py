"""Scoring sketches: the sum of a query's 4-bit levels wherever a sketch has a bit set.

There are two ways, which give the same sums. Counting bits suits AVX-512, which counts whole words.
With AVX2 and on ARM, 32 sketches are transposed, and each four bits of all of them are looked up at
once in a table of the 16 sums that they can stand for.
"""

from collections.abc import Callable
from functools import partial

from numba import types

from hei_store.core.arrays import LINE, Array, aligned, round_up
from hei_store.core.machine.emitter import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Emitter,
    Value,
    Vector,
    instruction,
)
from hei_store.core.machine.simd import bits_of

MOST_AT_ONCE = 32  # sketches that `score_sketches` takes
SKETCHES_AHEAD = 144  # memory serves several times more lines a second with this many on order
_LANE = 16  # bytes in a table, and in the part of a sketch that is transposed at a time


def _looks_up(e: Emitter) -> bool:
    return "+avx512vpopcntdq" not in e.features and not {"+avx2", "+neon"}.isdisjoint(e.features)


def _entries(e: Emitter, table: Value, places: Value) -> Value:
    if "+avx2" in e.features:
        return e.call("llvm.x86.avx2.pshuf.b", places.type, e.joined([table] * 2), places)
    return e.in_parts(2, partial(e.call, "llvm.aarch64.neon.tbl1.v16i8", table.type, table), places)


def digest_for(width: int) -> Array:
    """Room for a query's levels in the form that `score_sketches` reads: a row for each 128."""
    return aligned((round_up(width, 128) // 128, 2 * _LANE * _LANE), "uint8")


@instruction(types.void)
def digest_levels(e: Emitter, levels: Value, word: Value, digest: Value) -> None:
    """Add the 64 levels that meet one word of a sketch.

    They become 16 tables, or else one word in each of the four bit planes of that word's line.
    """
    start = e.skip(e.at(levels), word, LINE)
    if not _looks_up(e):
        block, line = e.load(start, Vector(I8, LINE)), e.ir.lshr(word, I64(3))
        first = e.skip(e.skip(e.at(digest), line, 4 * LINE), e.ir.and_(word, I64(7)), 8)
        for bit in range(4):
            e.store(bits_of(e, block, I64(bit)), e.skip(first, bit, LINE))
        return
    for pair in range(8):
        eight, tables = e.load(e.skip(start, pair, 8), Vector(I8, 8)), Vector(I8, 32)(None)
        for bit in range(4):  # lane 8 of the two vectors is a zero
            lanes = [4 * (at // _LANE) + bit if at >> bit & 1 else 8 for at in range(32)]
            tables = e.ir.add(tables, e.pick(eight, lanes, eight.type(None)))
        e.store(tables, e.skip(e.skip(e.at(digest), word, 4 * LINE), pair, 32))


@instruction(types.int64)
def score_sketches(
    e: Emitter, sketches: Value, slots: Value, start: Value, digest: Value, by: Value, out: Value
) -> Value:
    """Score the sketches of some slots from `slots[start]` into `out[start]` on. Return how many.

    With `dot` a sketch's sum of levels, and the four floats that end it:

        signed = by[0] * dot + by[1] * signs + by[2]
        score = scale * signed + bias + (by[3] - (by[4] * signed) ** 2) * error
    """
    count, lines = MOST_AT_ONCE if _looks_up(e) else 8, e.ir.udiv(e.stride(sketches), I64(LINE))

    def row(n: int) -> Value:
        # An atomic load stays in its loop. Working out every address first would spill them all.
        place = e.ir.bitcast(e.skip(e.at(slots, start), n, 4), I32.as_pointer())
        return e.at(sketches, e.ir.zext(e.ir.load_atomic(place, "monotonic", 4, typ=I32), I64))

    dots = (_looked_up if _looks_up(e) else _counted)(e, row, lines, digest)
    for first in range(0, count, 8):
        ends = [e.skip(e.skip(row(n), lines, LINE), -4, 4) for n in range(first, first + 8)]
        scores = _estimates(e, e.pick(dots, range(first, first + 8)), ends, by)
        e.store(scores, e.skip(e.at(out, start), first, 4))
    return I64(count)


def _transposed(e: Emitter, rows: list[Value]) -> list[Value]:
    """Transpose the first halves of n vectors of 2n lanes, and likewise their second halves."""
    size, half = len(rows), len(rows) // 2
    low = [at // size * size + at % size // 2 + at % 2 * 2 * size for at in range(2 * size)]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        rows = [
            e.pick(rows[n], lanes, rows[n + half]) for n in range(half) for lanes in (low, high)
        ]
    return rows


def _estimates(e: Emitter, dots: Value, ends: list[Value], by: Value) -> Value:
    fours = [e.load(end, Vector(F32, 4)) for end in ends]
    columns = [e.pick(fours[n], range(8), fours[n + 4]) for n in range(4)]
    scale, bias, signs, error = _transposed(e, columns)
    factors = [e.spread(e.load(e.at(by, n), F32), 8) for n in range(5)]
    add, times = e.ir.fadd, e.ir.fmul
    signed = add(times(factors[0], e.ir.sitofp(dots, scale.type)), times(factors[1], signs))
    signed = add(signed, factors[2])
    along = times(factors[4], signed)
    allowance = times(e.ir.fsub(factors[3], times(along, along)), error)
    return add(add(times(scale, signed), bias), allowance)


def _counted(e: Emitter, row: Callable[[int], Value], lines: Value, digest: Value) -> Value:
    words = Vector(I64, 8)

    def add_line(line: Value, sums: list[Value]) -> list[Value]:
        planes = e.skip(e.at(digest), line, 4 * LINE)
        bits = [e.load(e.skip(planes, bit, LINE), words) for bit in range(4)]
        packed = [words(None)] * 2  # four rows to a word, as a line's sum fits in 16 bits
        for n in range(8):
            e.prefetch(e.skip(row(SKETCHES_AHEAD + n), line, LINE))
            signs, total = e.load(e.skip(row(n), line, LINE), words), words(None)
            for plane in reversed(bits):
                ones = e.call("llvm.ctpop.v8i64", words, e.ir.and_(signs, plane))
                total = e.ir.add(e.ir.add(total, total), ones)
            packed[n // 4] = e.ir.or_(packed[n // 4], e.ir.shl(total, words([n % 4 * 16] * 8)))
        both = e.ir.add(*(e.pick(packed[0], _mingled(half), packed[1]) for half in (0, 1)))
        for size in (4, 2):
            both = e.ir.add(e.pick(both, range(size)), e.pick(both, range(size, 2 * size)))
        return [e.ir.add(sums[0], e.ir.zext(e.ir.bitcast(both, Vector(I16, 8)), Vector(I32, 8)))]

    return e.fold(lines, Vector(I32, 8), 1, add_line)[0]


def _mingled(half: int) -> list[int]:
    """The even or odd lanes of two vectors of 8, taken in turn."""
    return [pair + half + other for pair in range(0, 8, 2) for other in (0, 8)]


def _looked_up(e: Emitter, row: Callable[[int], Value], lines: Value, digest: Value) -> Value:
    lane, both, words, wide = Vector(I8, _LANE), Vector(I8, 32), Vector(I16, 16), Vector(I32, 16)

    def add_part(part: Value, sums: list[Value]) -> list[Value]:
        parts = [e.load(e.skip(row(n), part, _LANE), lane) for n in range(MOST_AT_ONCE)]
        pairs = [e.pick(parts[n], range(32), parts[n + _LANE]) for n in range(_LANE)]
        columns = _transposed(e, pairs)  # each has one byte of every sketch
        mixed, odd = words(None), words(None)
        for first in range(0, _LANE, 2):
            # Spread out, so that none waits for another. The last part's reach the four floats.
            for n in range(2 * first, 2 * first + 4):
                e.prefetch(e.skip(e.skip(row(SKETCHES_AHEAD + n), part, _LANE), 1, _LANE))
            total = both(None)  # of four tables' entries, each at most 60
            for table in range(2 * first, 2 * first + 4):
                nibbles = e.ir.lshr(columns[table // 2], both([table % 2 * 4] * 32))
                entries = e.load(e.skip(e.at(digest, part), table, _LANE), lane)
                total = e.ir.add(total, _entries(e, entries, e.ir.and_(nibbles, both([15] * 32))))
            mixed = e.ir.add(mixed, total := e.ir.bitcast(total, words))
            odd = e.ir.add(odd, e.ir.lshr(total, words([8] * 16)))
        even = e.ir.sub(mixed, e.ir.shl(odd, words([8] * 16)))
        return [
            e.ir.add(old, e.ir.zext(new, wide)) for old, new in zip(sums, (even, odd), strict=True)
        ]

    even, odd = e.fold(e.length(digest, 0), wide, 2, add_part)
    return e.pick(even, [at // 2 + at % 2 * 16 for at in range(32)], odd)

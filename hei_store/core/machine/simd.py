"""All of the package's LLVM IR: vector instructions and prefetch, as Numba intrinsics.

The IR is portable, except that `_multiply_bytes` picks an x86 instruction when the target has
one. Every result is an exact integer or a fixed order of float operations, so all CPUs agree.
Rows are C-contiguous and a whole number of cache lines long. Nothing here checks bounds.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hei_store.core.arrays import LINE, Array
from hei_store.core.machine.jit import step

Value = Any
I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32, Vector = ir.FloatType(), ir.VectorType

TILE_ATOMS = 16  # atoms whose coordinates are interleaved in one cache line
BATCH = 8  # sketches that `score_sketches` takes at once
SKETCHES_AHEAD = 144  # memory serves several times more lines a second with this many on order
MOST_ALIKE = 64  # the most likeness that `damp` counts, out of 127
TILE_ROWS = 4  # rows that `activate_rows` takes at once


class _Emitter:
    """An IR builder that holds an intrinsic's arguments, with shorthand for addressing them."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Sequence[Value]) -> None:
        self.ir = builder
        self.target = context.target_data
        self.features = context.codegen().magic_tuple()[2].split(",")
        self.arguments = [
            context.make_array(kind)(context, builder, value)
            if isinstance(kind, types.Array)
            else context.cast(
                builder, value, kind, types.float32 if kind in types.real_domain else types.int64
            )
            for kind, value in zip(signature.args, values, strict=True)
        ]

    def length(self, array: Value, axis: int) -> Value:
        return self.ir.extract_value(array.shape, axis)

    def at(self, array: Value, index: Value = None) -> Value:
        """The address of `array[index]`, as a byte pointer."""
        start = self.ir.bitcast(array.data, cgutils.voidptr_t)
        return start if index is None else self.skip(start, index, self.stride(array))

    def stride(self, array: Value) -> Value:
        if array.shape.type.count == 1:  # a constant, which folds into the addressing mode
            return array.data.type.pointee.get_abi_size(self.target)
        return self.ir.extract_value(array.strides, 0)

    def skip(self, pointer: Value, count: Value, size: Value) -> Value:
        count, size = (I64(n) if isinstance(n, int) else n for n in (count, size))
        return self.ir.gep(pointer, [self.ir.mul(count, size)])

    def load(self, pointer: Value, kind: Any) -> Value:
        return self.ir.load(self.ir.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)

    def store(self, value: Value, pointer: Value) -> None:
        self.ir.store(value, self.ir.bitcast(pointer, value.type.as_pointer()), align=1)

    def call(self, name: str, result: Any, *values: Value) -> Value:
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, name), values)

    def prefetch(self, pointer: Value) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    def pick(self, vector: Value, lanes: Sequence[int], other: Value = None) -> Value:
        mask = Vector(I32, len(lanes))(list(lanes))
        return self.ir.shuffle_vector(vector, vector if other is None else other, mask)

    def spread(self, value: Value, lanes: int) -> Value:
        return self.pick(
            self.ir.insert_element(Vector(value.type, 1)(None), value, I32(0)), [0] * lanes
        )

    def add_neighbours(self, vector: Value) -> Value:
        count = vector.type.count
        even, odd = (self.pick(vector, range(first, count, 2)) for first in (0, 1))
        return self.ir.add(even, odd)

    def total(self, vector: Value) -> Value:
        kind = vector.type
        return self.call(
            f"llvm.vector.reduce.add.v{kind.count}{kind.element}", kind.element, vector
        )

    def fold(
        self, count: Value, kind: Any, width: int, body: Callable[[Value, list[Value]], list[Value]]
    ) -> list[Value]:
        """Loop `count` times (at least once), carrying `width` sums that start at zero."""
        before, loop, after = self.ir.block, *(self.ir.append_basic_block() for _ in range(2))
        self.ir.branch(loop)
        self.ir.position_at_end(loop)
        index, sums = self.ir.phi(I64), [self.ir.phi(kind) for _ in range(width)]
        results, following = body(index, sums), self.ir.add(index, I64(1))
        for phi, value in zip([index, *sums], [following, *results], strict=True):
            phi.add_incoming(phi.type(None), before)
            phi.add_incoming(value, loop)
        self.ir.cbranch(self.ir.icmp_unsigned("<", following, count), loop, after)
        self.ir.position_at_end(after)
        return results


def _instruction(result: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make an intrinsic of `emit(emitter, *arguments)`, whose arguments are arrays and numbers."""

    def define(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Value:
            emitter = _Emitter(context, builder, signature, values)
            value = emit(emitter, *emitter.arguments)
            return context.get_dummy_value() if value is None else value

        typers = {  # Numba reads the number of arguments from the signature
            2: lambda _, a: (result(a), generate),
            3: lambda _, a, b: (result(a, b), generate),
            4: lambda _, a, b, c: (result(a, b, c), generate),
            5: lambda _, a, b, c, d: (result(a, b, c, d), generate),
            7: lambda _, a, b, c, d, e, f: (result(a, b, c, d, e, f), generate),
        }
        return intrinsic(typers[emit.__code__.co_argcount])

    return define


@_instruction(types.void)
def prefetch(e: _Emitter, array: Value, index: Value, line: Value) -> None:
    """Start loading a cache line of `array[index]`. Any address is harmless."""
    e.prefetch(e.skip(e.at(array, index), line, LINE))


@_instruction(types.int64)
def reread(e: _Emitter, shared: Value) -> Value:
    """`shared[0]` as other threads have left it, which the compiler may not remember."""
    return e.ir.load_atomic(shared.data, "acquire", 8, typ=I64)


@step
def prefetch_row(rows: Array, row: int) -> None:
    for line in range(rows.shape[1] * rows.itemsize // LINE):
        prefetch(rows, row, line)


@_instruction(types.void)
def copy_line(e: _Emitter, target: Value, to: Value, source: Value, start: Value) -> None:
    """Copy 64 bytes from `source[start]` onwards to `target[to]` onwards."""
    e.store(e.load(e.at(source, start), Vector(I8, LINE)), e.at(target, to))


@_instruction(types.uint64)
def lowest_bit(e: _Emitter, word: Value, base: Value) -> Value:
    """`base` plus the position of the lowest set bit of a non-zero word."""
    return e.ir.add(base, e.call("llvm.cttz.i64", I64, word, I1(1)))


@_instruction(types.uint64)
def bit_plane(e: _Emitter, values: Value, start: Value, bit: Value) -> Value:
    """One bit of each of the 64 bytes from `values[start]`, packed into a word."""
    kind = Vector(I8, LINE)
    mask = e.spread(e.ir.trunc(e.ir.shl(I64(1), bit), I8), LINE)
    masked = e.ir.and_(e.load(e.at(values, start), kind), mask)
    return e.ir.bitcast(e.ir.icmp_unsigned("!=", masked, kind(None)), I64)


@_instruction(types.int64)
def count_bits(e: _Emitter, word: Value) -> Value:
    return e.call("llvm.ctpop.i64", I64, word)


@_instruction(types.uint64)
def at_least(e: _Emitter, values: Value, start: Value, least: Value) -> Value:
    """A bit for each of the 64 floats or unsigned bytes from `values[start]` that reach `least`."""
    if least.type == F32:
        block = e.load(e.at(values, start), Vector(F32, 64))
        return e.ir.bitcast(e.ir.fcmp_ordered(">=", block, e.spread(least, 64)), I64)
    block = e.load(e.at(values, start), Vector(I8, 64))
    bits = e.ir.bitcast(e.ir.icmp_unsigned(">=", block, e.spread(e.ir.trunc(least, I8), 64)), I64)
    return e.ir.select(e.ir.icmp_signed(">", least, I64(255)), I64(0), bits)


@step
def count_at_least(values: Array, count: int, least: float) -> int:
    """How many of the first `count` values, rounded up to 64, reach `least`."""
    reached = 0
    for start in range(0, count, 64):
        reached += count_bits(at_least(values, start, least))
    return reached


@_instruction(types.void)
def damp(e: _Emitter, levels: Value, likeness: Value, most: Value, share: Value) -> None:
    """Set `levels[1]` to `levels[0] - share * likeness / 128`, or to 0 where that exceeds `most`.

    Levels are unsigned bytes, and stop at 0. Likeness is clipped to between 0 and `MOST_ALIKE`.
    """
    line, words = Vector(I8, LINE), Vector(I16, LINE)
    most, share = e.spread(e.ir.trunc(most, I8), LINE), e.spread(e.ir.trunc(share, I16), LINE)
    with cgutils.for_range(e.ir, e.ir.udiv(e.length(levels, 1), I64(LINE))) as loop:
        own, like, out = (
            e.skip(start, loop.index, LINE)
            for start in (e.at(levels), e.at(likeness), e.at(levels, 1))
        )
        own, like = e.load(own, line), e.load(like, line)
        like = e.call("llvm.smin.v64i8", line, like, line([MOST_ALIKE] * LINE))
        like = e.ir.zext(e.call("llvm.smax.v64i8", line, like, line(None)), words)
        loss = e.ir.lshr(e.ir.mul(like, share), words([7] * LINE))
        left = e.ir.trunc(e.call("llvm.usub.sat.v64i16", words, e.ir.zext(own, words), loss), line)
        e.store(e.ir.select(e.ir.icmp_unsigned(">", own, most), line(None), left), out)


@_instruction(types.void)
def hadamard(e: _Emitter, values: Value, start: Value) -> None:
    """Replace 64 floats from `values[start]` by their orthonormal Walsh-Hadamard transform."""
    kind = Vector(F32, 64)
    block = e.load(e.at(values, start), kind)
    for span in (1, 2, 4, 8, 16, 32):
        signs = kind([-1.0 if lane & span else 1.0 for lane in range(64)])
        partners = e.pick(block, [lane ^ span for lane in range(64)])
        block = e.ir.fadd(e.ir.fmul(block, signs), partners)
    e.store(e.ir.fmul(block, kind([0.125] * 64)), e.at(values, start))


@_instruction(types.void)
def score_sketches(
    e: _Emitter, sketches: Value, slots: Value, start: Value, planes: Value, by: Value, out: Value
) -> None:
    """Score the sketches of the `BATCH` slots from `slots[start]` into `out[start]` onwards.

    `planes` is uint64 (lines, 4, 8): for each cache line, the bits of the query's 4-bit levels,
    lowest first. With `dot` the sum of the levels where a sketch has a bit set, and the four floats
    that end it:

        signed = by[0] * dot + by[1] * signs + by[2]
        score = scale * signed + bias + (by[3] - (by[4] * signed) ** 2) * error
    """
    words, lines = Vector(I64, 8), e.length(planes, 0)

    def rows_from(offset: int) -> list[Value]:
        places = (e.skip(e.at(slots, start), offset + n, 4) for n in range(BATCH))
        return [e.at(sketches, e.ir.zext(e.load(place, I32), I64)) for place in places]

    rows, later = rows_from(0), rows_from(SKETCHES_AHEAD)

    def add_line(line: Value, sums: list[Value]) -> list[Value]:
        bits = [e.load(e.skip(e.at(planes, line), bit, LINE), words) for bit in range(4)]
        packed = [words(None)] * 2  # four rows to a word, as a line's sum fits in 16 bits
        for n, row in enumerate(rows):
            e.prefetch(e.skip(later[n], line, LINE))
            signs, total = e.load(e.skip(row, line, LINE), words), words(None)
            for plane in reversed(bits):
                ones = e.call("llvm.ctpop.v8i64", words, e.ir.and_(signs, plane))
                total = e.ir.add(e.ir.add(total, total), ones)
            packed[n // 4] = e.ir.or_(packed[n // 4], e.ir.shl(total, words([n % 4 * 16] * 8)))
        both = e.ir.add(*(e.pick(packed[0], _mingled(half), packed[1]) for half in (0, 1)))
        for size in (4, 2):
            both = e.ir.add(e.pick(both, range(size)), e.pick(both, range(size, 2 * size)))
        return [e.ir.add(sums[0], e.ir.zext(e.ir.bitcast(both, Vector(I16, 8)), Vector(I32, 8)))]

    (dot,) = e.fold(lines, Vector(I32, BATCH), 1, add_line)
    ends = [e.load(e.skip(e.skip(row, lines, LINE), -4, 4), Vector(F32, 4)) for row in rows]
    while len(ends) > 2:
        ends = [e.pick(a, range(2 * a.type.count), b) for a, b in zip(ends[::2], ends[1::2])]  # noqa: B905
    scale, bias, signs, error = (e.pick(ends[0], range(n, 32, 4), ends[1]) for n in range(4))
    factors = [e.spread(e.load(e.at(by, n), F32), BATCH) for n in range(5)]
    add, times = e.ir.fadd, e.ir.fmul
    signed = add(times(factors[0], e.ir.sitofp(dot, scale.type)), times(factors[1], signs))
    signed = add(signed, factors[2])
    aligned = times(factors[4], signed)
    allowance = times(e.ir.fsub(factors[3], times(aligned, aligned)), error)
    e.store(add(add(times(scale, signed), bias), allowance), e.at(out, start))


def _mingled(half: int) -> list[int]:
    """The even or odd lanes of two vectors of 8, taken in turn."""
    return [pair + half + other for pair in range(0, 8, 2) for other in (0, 8)]


@_instruction(types.int32)
def dot_code(e: _Emitter, codes: Value, slot: Value, query: Value) -> Value:
    """The int8 row `codes[slot]` times an int16 query."""
    wide, row = Vector(I32, 32), e.at(codes, slot)

    def add_line(line: Value, sums: list[Value]) -> list[Value]:
        totals = []
        for half, total in enumerate(sums):
            code = e.load(e.skip(e.skip(row, line, LINE), half, 32), Vector(I8, 32))
            words = e.load(e.skip(e.skip(e.at(query), line, 2 * LINE), half, LINE), Vector(I16, 32))
            products = e.ir.mul(e.ir.sext(code, wide), e.ir.sext(words, wide))
            totals.append(e.ir.add(total, e.add_neighbours(products)))
        return totals

    lines = e.ir.udiv(e.length(codes, 1), I64(LINE))
    return e.total(e.ir.add(*e.fold(lines, Vector(I32, 16), 2, add_line)))


def _multiply_bytes(e: _Emitter, total: Value, *factors: tuple[Value, Value]) -> Value:
    """Add to each 32-bit lane its four products of a 4-bit unsigned and a signed byte.

    With 4 bits, the products of several pairs of `factors` can be summed in 16 before widening.
    """
    if "+avx512vnni" in e.features:
        for pair in factors:
            total = e.call("llvm.x86.avx512.vpdpbusd.512", total.type, total, *pair)
        return total
    if "+avx2" in e.features:
        words, halves = Vector(I16, 16), []
        for lanes in (range(32), range(32, 64)):
            parts = ((e.pick(a, lanes), e.pick(b, lanes)) for a, b in factors)
            sums = reduce(e.ir.add, [e.call("llvm.x86.avx2.pmadd.ub.sw", words, *p) for p in parts])
            halves.append(e.call("llvm.x86.avx2.pmadd.wd", Vector(I32, 8), sums, words([1] * 16)))
        return e.ir.add(total, e.pick(halves[0], range(16), halves[1]))
    words = Vector(I16, LINE)
    products = [e.ir.mul(e.ir.zext(a, words), e.ir.sext(b, words)) for a, b in factors]
    pairs = e.add_neighbours(reduce(e.ir.add, products))
    return e.ir.add(total, e.add_neighbours(e.ir.sext(pairs, Vector(I32, 32))))


def _activate(
    e: _Emitter, tiles: Value, rows: list[Value], outputs: list[Value], wide: int
) -> None:
    """Multiply every atom by each of `rows`, keeping `wide` tiles a row in registers."""
    lanes, line = Vector(I32, TILE_ATOMS), Vector(I8, LINE)
    # With VNNI, one row has too few sums to hide their latency, so each half keeps its own.
    apart = wide if len(rows) == 1 and "+avx512vnni" in e.features else 0
    with cgutils.for_range(e.ir, e.ir.udiv(e.length(tiles, 0), I64(wide))) as outer:
        first = e.ir.mul(outer.index, I64(wide))
        starts = [e.at(tiles, e.ir.add(first, I64(tile))) for tile in range(wide)]

        def add_line(at: Value, sums: list[Value]) -> list[Value]:
            packed, sums = [e.load(e.skip(start, at, LINE), line) for start in starts], list(sums)
            for n, (row, both) in enumerate(product(rows, packed)):
                factors = []
                for half in range(2):
                    atoms = e.ir.and_(e.ir.lshr(both, line([4 * half] * LINE)), line([15] * LINE))
                    quad = e.load(e.skip(e.skip(row, at, 8), half, 4), I32)
                    factors.append((atoms, e.ir.bitcast(e.spread(quad, TILE_ATOMS), line)))
                if apart:
                    sums[n + apart] = _multiply_bytes(e, sums[n + apart], factors.pop())
                sums[n] = _multiply_bytes(e, sums[n], *factors)
            return sums

        sums = e.fold(e.length(tiles, 1), lanes, wide * len(rows) + apart, add_line)
        for n in range(wide * len(rows)):
            total = e.ir.add(sums[n], sums[n + apart]) if apart else sums[n]
            e.store(total, e.skip(e.skip(outputs[n // wide], first, LINE), n % wide, LINE))


@_instruction(types.void)
def activate_one(e: _Emitter, tiles: Value, code: Value, out: Value) -> None:
    """Set `out[a]` to atom `a` times the int8 `code`.

    `tiles` is uint8 (atoms / 16, width / 8, 64). Each line has four bytes for each of 16 atoms:
    four coordinates in their low halves, and the next four in their high halves.
    """
    _activate(e, tiles, [e.at(code)], [e.at(out)], wide=4 if "+avx512vnni" in e.features else 2)


@_instruction(types.void)
def activate_rows(e: _Emitter, tiles: Value, codes: Value, first: Value, out: Value) -> None:
    """`activate_one` for four rows from `codes[first]`; the last row repeats past the end."""
    last = e.ir.sub(e.length(codes, 0), I64(1))
    wanted = [e.ir.add(first, I64(n)) for n in range(TILE_ROWS)]
    rows = [e.at(codes, e.call("llvm.smin.i64", I64, row, last)) for row in wanted]
    outputs = [e.at(out, n) for n in range(TILE_ROWS)]
    _activate(e, tiles, rows, outputs, wide=4 if "+avx512vnni" in e.features else 1)

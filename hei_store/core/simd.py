"""All of the package's LLVM IR: vector instructions and prefetch, as Numba intrinsics.

The IR is portable, except that `_multiply_bytes` picks an x86 instruction when the target has
one. Every result is an exact integer or a fixed order of float operations, so all CPUs agree.
Rows are C-contiguous and a whole number of cache lines long. Nothing here checks bounds.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hei_store.core.arrays import LINE

Value = Any
I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32, Vector = ir.FloatType(), ir.VectorType

TILE_ATOMS = 16  # atoms whose coordinates are interleaved in one cache line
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
            else context.cast(builder, value, kind, types.int64)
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

    def pick(self, vector: Value, lanes: Sequence[int], other: Value = None) -> Value:
        mask = Vector(I32, len(lanes))(list(lanes))
        return self.ir.shuffle_vector(vector, vector if other is None else other, mask)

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
    """Make an intrinsic of `emit(emitter, *arguments)`, whose arguments are arrays and integers."""

    def define(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Value:
            emitter = _Emitter(context, builder, signature, values)
            value = emit(emitter, *emitter.arguments)
            return context.get_dummy_value() if value is None else value

        typers = {  # Numba reads the number of arguments from the signature
            3: lambda _, a, b: (result(a, b), generate),
            4: lambda _, a, b, c: (result(a, b, c), generate),
            5: lambda _, a, b, c, d: (result(a, b, c, d), generate),
        }
        return intrinsic(typers[emit.__code__.co_argcount])

    return define


@_instruction(types.void)
def prefetch(e: _Emitter, array: Value, index: Value, line: Value) -> None:
    """Start loading a cache line of `array[index]`. Any address is harmless."""
    address = e.skip(e.at(array, index), line, LINE)
    e.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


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
    mask = e.ir.insert_element(kind(None), e.ir.trunc(e.ir.shl(I64(1), bit), I8), I32(0))
    masked = e.ir.and_(e.load(e.at(values, start), kind), e.pick(mask, [0] * LINE))
    return e.ir.bitcast(e.ir.icmp_unsigned("!=", masked, kind(None)), I64)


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


@_instruction(types.int32)
def dot_signs(e: _Emitter, sketches: Value, slot: Value, planes: Value) -> Value:
    """Sum a query's 4-bit levels where `sketches[slot]` has a bit set.

    `planes` is uint64 (lines, 4, 8): for each cache line, the levels' bits, lowest first.
    """
    kind, row = Vector(I64, 8), e.at(sketches, slot)

    def add_line(line: Value, sums: list[Value]) -> list[Value]:
        signs, total = e.load(e.skip(row, line, LINE), kind), sums[0]
        for bit in range(4):
            plane = e.load(e.skip(e.skip(e.at(planes), line, 4 * LINE), bit, LINE), kind)
            ones = e.call("llvm.ctpop.v8i64", kind, e.ir.and_(signs, plane))
            total = e.ir.add(total, e.ir.shl(ones, kind([bit] * 8)))
        return [total]

    (sums,) = e.fold(e.length(planes, 0), kind, 1, add_line)
    return e.total(e.ir.trunc(sums, Vector(I32, 8)))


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


def _multiply_bytes(e: _Emitter, total: Value, unsigned: Value, signed: Value) -> Value:
    """Add to each 32-bit lane its four products of a 7-bit unsigned and a signed byte."""
    if "+avx512vnni" in e.features:
        return e.call("llvm.x86.avx512.vpdpbusd.512", total.type, total, unsigned, signed)
    if "+avx2" in e.features:  # 7 bits keep this instruction's 16-bit sums from saturating
        halves = [
            e.call(
                "llvm.x86.avx2.pmadd.wd",
                Vector(I32, 8),
                e.call(
                    "llvm.x86.avx2.pmadd.ub.sw",
                    Vector(I16, 16),
                    e.pick(unsigned, lanes),
                    e.pick(signed, lanes),
                ),
                Vector(I16, 16)([1] * 16),
            )
            for lanes in (range(32), range(32, 64))
        ]
        return e.ir.add(total, e.pick(halves[0], range(16), halves[1]))
    words = Vector(I16, LINE)
    pairs = e.add_neighbours(e.ir.mul(e.ir.zext(unsigned, words), e.ir.sext(signed, words)))
    return e.ir.add(total, e.add_neighbours(e.ir.sext(pairs, Vector(I32, 32))))


def _activate(
    e: _Emitter, tiles: Value, rows: list[Value], outputs: list[Value], wide: int
) -> None:
    """Multiply every atom by each of `rows`, keeping `wide` tiles a row in registers."""
    lanes, line = Vector(I32, TILE_ATOMS), Vector(I8, LINE)
    with cgutils.for_range(e.ir, e.ir.udiv(e.length(tiles, 0), I64(wide))) as outer:
        first = e.ir.mul(outer.index, I64(wide))
        starts = [e.at(tiles, e.ir.add(first, I64(tile))) for tile in range(wide)]

        def add_quad(quad: Value, sums: list[Value]) -> list[Value]:
            atoms = [e.load(e.skip(start, quad, LINE), line) for start in starts]
            quads = [e.load(e.skip(row, quad, 4), Vector(I32, 1)) for row in rows]
            spread = [e.ir.bitcast(e.pick(four, [0] * TILE_ATOMS), line) for four in quads]
            return [
                _multiply_bytes(e, total, atoms[n % wide], spread[n // wide])
                for n, total in enumerate(sums)
            ]

        for n, total in enumerate(e.fold(e.length(tiles, 1), lanes, wide * len(rows), add_quad)):
            e.store(total, e.skip(e.skip(outputs[n // wide], first, LINE), n % wide, LINE))


@_instruction(types.void)
def activate_one(e: _Emitter, tiles: Value, code: Value, out: Value) -> None:
    """Set `out[a]` to atom `a` times the int8 `code`.

    `tiles` is uint8 (atoms / 16, width / 4, 64): each line has 4 coordinates of each of 16 atoms.
    """
    _activate(e, tiles, [e.at(code)], [e.at(out)], wide=4)


@_instruction(types.void)
def activate_rows(e: _Emitter, tiles: Value, codes: Value, first: Value, out: Value) -> None:
    """`activate_one` for four rows from `codes[first]`; the last row repeats past the end."""
    last = e.ir.sub(e.length(codes, 0), I64(1))
    wanted = [e.ir.add(first, I64(n)) for n in range(TILE_ROWS)]
    rows = [e.at(codes, e.call("llvm.smin.i64", I64, row, last)) for row in wanted]
    outputs = [e.at(out, n) for n in range(TILE_ROWS)]
    _activate(e, tiles, rows, outputs, wide=4 if "+avx512vnni" in e.features else 1)

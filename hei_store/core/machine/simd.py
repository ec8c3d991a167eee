"""Vector instructions and prefetch, as Numba intrinsics.

The IR is portable, except that `_multiply_bytes` picks an instruction when the target has
one. Every result is an exact integer or a fixed order of float operations, so all CPUs agree.
Rows are C-contiguous and a whole number of cache lines long. Nothing here checks bounds.
"""

from functools import partial, reduce
from itertools import product

from numba import types
from numba.core import cgutils

from hei_store.core.arrays import LINE, Array
from hei_store.core.machine.emitter import (
    F32,
    I1,
    I8,
    I16,
    I32,
    I64,
    Emitter,
    Value,
    Vector,
    instruction,
)
from hei_store.core.machine.jit import step

TILE_ATOMS = 16  # atoms whose coordinates are interleaved in one cache line
MOST_ALIKE = 64  # the most likeness that damping counts, out of 127
TILE_ROWS = 4  # rows that `activate_rows` takes at once
_DOT_PRODUCTS = (  # a processor's feature, the instructions that a line takes, and their name
    ("+avx512vnni", 1, "llvm.x86.avx512.vpdpbusd.512"),
    ("+avxvnni", 2, "llvm.x86.avx512.vpdpbusd.256"),
    ("+dotprod", 4, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
)


@instruction(types.void)
def prefetch(e: Emitter, array: Value, index: Value, line: Value) -> None:
    """Start loading a cache line of `array[index]`. Any address is harmless."""
    e.prefetch(e.skip(e.at(array, index), line, LINE))


@instruction(types.int64)
def reread(e: Emitter, shared: Value) -> Value:
    """`shared[0]` as other threads have left it, which the compiler may not remember."""
    return e.ir.load_atomic(shared.data, "acquire", 8, typ=I64)


@step
def prefetch_row(rows: Array, row: int) -> None:
    for line in range(rows.shape[1] * rows.itemsize // LINE):
        prefetch(rows, row, line)


@instruction(types.void)
def copy_line(e: Emitter, target: Value, to: Value, source: Value, start: Value) -> None:
    """Copy 64 bytes from `source[start]` onwards to `target[to]` onwards."""
    e.store(e.load(e.at(source, start), Vector(I8, LINE)), e.at(target, to))


@instruction(types.uint64)
def lowest_bit(e: Emitter, word: Value, base: Value) -> Value:
    """`base` plus the position of the lowest set bit of a non-zero word."""
    return e.ir.add(base, e.call("llvm.cttz.i64", I64, word, I1(1)))


@instruction(types.int64)
def take_eight(
    e: Emitter, bitmap: Value, source: Value, start: Value, target: Value, kept: Value
) -> Value:
    """Move the slots from `source[start]` that are in the bitmap out of it, to `target[kept]` on.

    Returns the new `kept`. Stores whose addresses depend on the bitmap come last, since many
    virtual machines make each load wait for the addresses of all earlier stores.
    """
    slots = [e.load(e.skip(e.at(source, start), n, 4), I32) for n in range(8)]
    held = []
    for slot in slots:
        at = e.skip(e.at(bitmap), e.ir.zext(e.ir.lshr(slot, I32(5)), I64), 4)
        word, shift = e.load(at, I32), e.ir.and_(slot, I32(31))
        e.store(e.ir.and_(word, e.ir.not_(e.ir.shl(I32(1), shift))), at)
        held.append(e.ir.zext(e.ir.and_(e.ir.lshr(word, shift), I32(1)), I64))
    for slot, is_held in zip(slots, held, strict=True):
        e.store(slot, e.at(target, kept))
        kept = e.ir.add(kept, is_held)
    return kept


def bits_of(e: Emitter, block: Value, bit: Value) -> Value:
    masked = e.ir.and_(block, e.spread(e.ir.trunc(e.ir.shl(I64(1), bit), I8), LINE))
    return e.ir.bitcast(e.ir.icmp_unsigned("!=", masked, block.type(None)), I64)


@instruction(types.uint64)
def bit_plane(e: Emitter, values: Value, start: Value, bit: Value) -> Value:
    """One bit of each of the 64 bytes from `values[start]`, packed into a word."""
    return bits_of(e, e.load(e.at(values, start), Vector(I8, LINE)), bit)


@instruction(types.int64)
def count_bits(e: Emitter, word: Value) -> Value:
    return e.call("llvm.ctpop.i64", I64, word)


@instruction(types.uint64)
def at_least(e: Emitter, values: Value, start: Value, least: Value) -> Value:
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


@instruction(types.uint64)
def damped_between(
    e: Emitter, levels: Value, likeness: Value, at: Value, share: Value, least: Value, most: Value
) -> Value:
    """A bit for each of 64 levels that `share * likeness / 128` leaves from `least` to `most`.

    Levels and both bounds are unsigned bytes. Likeness is clipped to between 0 and `MOST_ALIKE`.
    """
    line, words = Vector(I8, LINE), Vector(I16, LINE // 2)
    own, like = (e.load(e.at(of, at), line) for of in (levels, likeness))
    like = e.call("llvm.smin.v64i8", line, like, line([MOST_ALIKE] * LINE))
    like = e.ir.bitcast(e.call("llvm.smax.v64i8", line, like, line(None)), words)
    share, low = e.spread(e.ir.trunc(share, I16), LINE // 2), words([255] * (LINE // 2))
    # Even and odd bytes are multiplied where they lie, and each product fits in 14 bits.
    even = e.ir.lshr(e.ir.mul(e.ir.and_(like, low), share), words([7] * (LINE // 2)))
    odd = e.ir.mul(e.ir.lshr(like, words([8] * (LINE // 2))), e.ir.add(share, share))
    loss = e.ir.bitcast(e.ir.or_(even, e.ir.and_(odd, e.ir.not_(low))), line)
    left = e.call("llvm.usub.sat.v64i8", line, own, loss)
    least, most = (e.spread(e.ir.trunc(bound, I8), LINE) for bound in (least, most))
    within = e.ir.and_(e.ir.icmp_unsigned(">=", left, least), e.ir.icmp_unsigned("<=", left, most))
    return e.ir.bitcast(within, I64)


@instruction(types.void)
def hadamard(e: Emitter, values: Value, start: Value) -> None:
    """Replace 64 floats from `values[start]` by their orthonormal Walsh-Hadamard transform."""
    kind = Vector(F32, 64)
    block = e.load(e.at(values, start), kind)
    for span in (1, 2, 4, 8, 16, 32):
        signs = kind([-1.0 if lane & span else 1.0 for lane in range(64)])
        partners = e.pick(block, [lane ^ span for lane in range(64)])
        block = e.ir.fadd(e.ir.fmul(block, signs), partners)
    e.store(e.ir.fmul(block, kind([0.125] * 64)), e.at(values, start))


@instruction(types.int32)
def dot_code(e: Emitter, codes: Value, slot: Value, query: Value) -> Value:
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


def _multiply_bytes(e: Emitter, total: Value, *factors: tuple[Value, Value]) -> Value:
    """Add to each 32-bit lane its four products of a 4-bit unsigned and a signed byte.

    With 4 bits, the products of several pairs of `factors` can be summed in 16 before widening.
    """
    for feature, count, name in _DOT_PRODUCTS:
        if feature in e.features:
            add = partial(e.call, name, Vector(I32, 16 // count))
            return reduce(lambda sums, pair: e.in_parts(count, add, sums, *pair), factors, total)
    if "+avx2" in e.features:
        half = Vector(I16, 16)
        multiply = partial(e.call, "llvm.x86.avx2.pmadd.ub.sw", half)
        sums = reduce(e.ir.add, [e.in_parts(2, multiply, *pair) for pair in factors])
        widen = partial(e.call, "llvm.x86.avx2.pmadd.wd", Vector(I32, 8), half([1] * 16))
        return e.ir.add(total, e.in_parts(2, widen, sums))
    words = Vector(I16, LINE)
    products = [e.ir.mul(e.ir.zext(a, words), e.ir.sext(b, words)) for a, b in factors]
    pairs = e.add_neighbours(reduce(e.ir.add, products))
    return e.ir.add(total, e.add_neighbours(e.ir.sext(pairs, Vector(I32, 32))))


def _activate(e: Emitter, tiles: Value, rows: list[Value], outputs: list[Value], wide: int) -> None:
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


@instruction(types.void)
def activate_one(e: Emitter, tiles: Value, code: Value, out: Value) -> None:
    """Set `out[a]` to atom `a` times the int8 `code`.

    `tiles` is uint8 (atoms / 16, width / 8, 64). Each line has four bytes for each of 16 atoms:
    four coordinates in their low halves, and the next four in their high halves.
    """
    _activate(e, tiles, [e.at(code)], [e.at(out)], wide=4 if "+avx512vnni" in e.features else 2)


@instruction(types.void)
def activate_rows(e: Emitter, tiles: Value, codes: Value, first: Value, out: Value) -> None:
    """`activate_one` for four rows from `codes[first]`; the last row repeats past the end."""
    last = e.ir.sub(e.length(codes, 0), I64(1))
    wanted = [e.ir.add(first, I64(n)) for n in range(TILE_ROWS)]
    rows = [e.at(codes, e.call("llvm.smin.i64", I64, row, last)) for row in wanted]
    outputs = [e.at(out, n) for n in range(TILE_ROWS)]
    _activate(e, tiles, rows, outputs, wide=4 if "+avx512vnni" in e.features else 1)

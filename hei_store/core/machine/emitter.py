"""Writing Numba intrinsics in LLVM IR."""

import re
from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Value = Any
I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32, Vector = ir.FloatType(), ir.VectorType
_WITH_DOT_PRODUCTS = re.compile(r"apple-m|neoverse-|ampere1|cortex-(x|a55|a7[5-8]|a7\d\d)")


class Emitter:
    """An IR builder that holds an intrinsic's arguments, with shorthand for addressing them."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Sequence[Value]) -> None:
        self.ir = builder
        self.target = context.target_data
        triple, cpu, features = context.codegen().magic_tuple()
        self.features = features.split(",")
        if triple.startswith(("aarch64", "arm64")):  # LLVM leaves out what the name implies
            self.features += ["+neon", "+dotprod"] if _WITH_DOT_PRODUCTS.match(cpu) else ["+neon"]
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

    def in_parts(self, count: int, work: Callable[..., Value], *vectors: Value) -> Value:
        """Apply an instruction to vectors that are 2 or 4 times as long as it takes."""

        def part(vector: Value, n: int) -> Value:
            size = vector.type.count // count
            return self.pick(vector, range(n * size, (n + 1) * size))

        return self.joined([work(*(part(v, n) for v in vectors)) for n in range(count)])

    def joined(self, parts: list[Value]) -> Value:
        while len(parts) > 1:
            pairs = batched(parts, 2, strict=True)
            parts = [self.pick(a, range(2 * a.type.count), b) for a, b in pairs]
        return parts[0]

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


def instruction(result: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make an intrinsic of `emit(emitter, *arguments)`, whose arguments are arrays and numbers."""

    def define(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Value:
            emitter = Emitter(context, builder, signature, values)
            value = emit(emitter, *emitter.arguments)
            return context.get_dummy_value() if value is None else value

        typers = {  # Numba reads the number of arguments from the signature
            2: lambda _, a: (result(a), generate),
            3: lambda _, a, b: (result(a, b), generate),
            4: lambda _, a, b, c: (result(a, b, c), generate),
            5: lambda _, a, b, c, d: (result(a, b, c, d), generate),
            6: lambda _, a, b, c, d, e: (result(a, b, c, d, e), generate),
            7: lambda _, a, b, c, d, e, f: (result(a, b, c, d, e, f), generate),
        }
        return intrinsic(typers[emit.__code__.co_argcount])

    return define

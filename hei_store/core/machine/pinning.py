"""Tuples of arrays that cost nothing to pass to a kernel.

On every call Numba works out the type of each argument and converts it, which for an index's
thirty arrays takes as long as the search. A pinned value is converted once, and goes by address.
"""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from hei_store.core.machine.jit import kernel

_ROOM = 2048  # bytes; each array takes about 70


class Pinned[T]:
    """`value` in Numba's native form, at `address` for as long as this object lives.

    `kind` is the `kind_of` an example, and is what the kernel gives to `unpin`.
    """

    __slots__ = "_native", "address", "value"

    def __init__(self, value: T, kind: Any) -> None:
        self.value, self._native = value, np.empty(_ROOM // 8, np.int64)
        self.address: int = _pin(value, kind, self._native)


def kind_of(example: object) -> Any:
    return numba.typeof(example)


@intrinsic  # type: ignore[untyped-decorator]
def _store(_: Any, value: Any, kind: Any, native: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        converted = context.cast(builder, values[0], value, kind.instance_type)
        assert context.get_abi_sizeof(converted.type) <= _ROOM
        start = context.make_array(native)(context, builder, values[2]).data
        builder.store(converted, builder.bitcast(start, converted.type.as_pointer()))
        return builder.ptrtoint(start, context.get_value_type(types.intp))

    return types.intp(value, kind, native), generate


@kernel
def _pin(value: Any, kind: Any, native: Any) -> int:
    return _store(value, kind, native)  # type: ignore[no-any-return]


@intrinsic  # type: ignore[untyped-decorator]
def unpin(_: Any, address: Any, kind: Any) -> Any:
    """In a kernel, the value that is pinned at `address`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        native = context.get_value_type(kind.instance_type)
        return builder.load(builder.inttoptr(values[0], native.as_pointer()), typ=native)

    return kind.instance_type(address, kind), generate

"""A value of 64 floats for numba kernels, which stays in vector registers from one statement to the next.

In a plain loop over an array, the compiler must write each partial sum back to memory, since it cannot tell that the
arrays do not overlap. LLVM cuts these values to the width of whatever processor it compiles for.
Nothing checks bounds: tables must be C-contiguous float32, and a multiple of `WIDTH` wide.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

WIDTH = 64
CACHE_LINE = 64  # bytes
_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)
_FAST = ("fast",)


class _Lanes(types.Type):
    pass


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_LANES = _Lanes("Lanes")
_TABLE = types.float32[:, ::1]


def new_table(rows: int, columns: int) -> np.ndarray:
    """Zeros, widened to a multiple of `WIDTH`. Rows start on a cache line, so that no load straddles two."""
    columns = -(-columns // WIDTH) * WIDTH
    memory = np.zeros(rows * columns + CACHE_LINE // 4, np.float32)
    return memory[-memory.ctypes.data % CACHE_LINE // 4 :][: rows * columns].reshape(rows, columns)


def _address(context: Any, builder: Any, table: Any, row: Any, column: Any) -> Any:
    array = context.make_array(_TABLE)(context, builder, table)
    return builder.bitcast(
        cgutils.get_item_pointer(context, builder, _TABLE, array, [row, column]), _VECTOR.as_pointer()
    )


@intrinsic
def load(_: Any, table: Any, row: Any, column: Any) -> Any:
    """table[row, column : column + WIDTH]"""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, *values), align=4)

    return _LANES(_TABLE, types.intp, types.intp), generate


@intrinsic
def store(_: Any, table: Any, row: Any, column: Any, x: Any) -> Any:
    """table[row, column : column + WIDTH] = x"""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.store(values[3], _address(context, builder, *values[:3]), align=4)
        return context.get_dummy_value()

    return types.void(_TABLE, types.intp, types.intp, _LANES), generate


@intrinsic
def add_scaled(_: Any, x: Any, factor: Any, y: Any) -> Any:
    """x + factor * y"""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        x, factor, y = values
        first = builder.insert_element(_VECTOR(ir.Undefined), factor, ir.IntType(32)(0))
        repeated = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))
        return builder.fadd(x, builder.fmul(repeated, y, flags=_FAST), flags=_FAST)

    return _LANES(_LANES, types.float32, _LANES), generate


@intrinsic
def dot(_: Any, x: Any, y: Any) -> Any:
    """x @ y"""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _VECTOR])
        total = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{WIDTH}f32")
        return builder.call(total, [ir.FloatType()(0), builder.fmul(*values, flags=_FAST)], fastmath=_FAST)

    return types.float32(_LANES, _LANES), generate

"""Matrix products at the sizes of a small MLP.

BLAS first repacks its operands, which at these sizes takes a quarter of its time. Here a tile of
the result stays in vector registers and the operands are read where they lie. BLAS still serves
the widths that a tile does not divide.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from outpace.jit import Array, helper

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# A tile takes half of the vector registers. The rest hold its operands.
_ROWS, _COLUMNS = 4, 64 if "+avx512f" in _FEATURES else 16
# Rows of `right` at a time. More of a narrow strip would evict each other from the first cache.
_DEPTH = 32 if _COLUMNS == 16 else 1024
LINE = 16  # Floats in a cache line. A vector load that straddles two costs double.


def aligned_zeros(rows: int, width: int) -> Array:
    """Float32 rows that each begin at a cache line, and are padded to end at one."""
    width = -(-width // LINE) * LINE
    memory = np.zeros(rows * width + LINE, np.float32)
    skip = -memory.ctypes.data // memory.itemsize % LINE
    return memory[skip : skip + rows * width].reshape(rows, width)


@helper
def is_tiled(columns: int) -> bool:
    return columns % _COLUMNS == 0


@helper
def add_product(
    result: Array, left: Array, row_stride: int, inner_stride: int, right: Array
) -> None:
    """result += A @ right, where A[i, k] is `left`'s element i * row_stride + k * inner_stride.

    All three are C-contiguous float32, and `right`'s width is tiled.
    """
    rows, columns = result.shape
    whole = rows - rows % _ROWS
    for first in range(0, len(right), _DEPTH):
        a, b = left.reshape(left.size)[first * inner_stride :], right[first : first + _DEPTH]
        for j in range(0, columns, _COLUMNS):
            for i in range(0, whole, _ROWS):
                _add_tile(result, a, b, i, j, len(b), columns, row_stride, inner_stride)
            for i in range(whole, rows):
                _add_row(result, a, b, i, j, len(b), columns, row_stride, inner_stride)


def _tile_of(height: int) -> Any:
    """A function that adds to `height` rows by `_COLUMNS` of the result, from (i, j) on.

    It is written as LLVM instructions because no loop in Python makes the compiler keep the sums
    in registers. LLVM splits the wide vector into the machine's own.
    """
    vector = ir.VectorType(ir.FloatType(), _COLUMNS)
    first_lane = ir.Constant(ir.VectorType(ir.IntType(32), _COLUMNS), None)

    def generate(context: Any, code: Any, signature: Any, args: Any) -> Any:
        result, left, right = (
            context.make_array(kind)(context, code, array).data
            for kind, array in zip(signature.args[:3], args[:3], strict=True)
        )
        i, j, inner, columns, row_stride, inner_stride = args[3:]
        rows = [code.add(i, i.type(offset)) for offset in range(height)]

        def vector_at(matrix: Any, row: Any) -> Any:
            element = code.gep(matrix, [code.add(code.mul(row, columns), j)])
            return code.bitcast(element, vector.as_pointer())

        sums = [
            cgutils.alloca_once_value(code, code.load(vector_at(result, row), align=4))
            for row in rows
        ]
        with cgutils.for_range(code, inner) as k:
            right_row = code.load(vector_at(right, k.index), align=4)
            for row, total in zip(rows, sums, strict=True):
                at = code.add(code.mul(row, row_stride), code.mul(k.index, inner_stride))
                factor = code.load(code.gep(left, [at]))
                lanes = code.insert_element(vector(ir.Undefined), factor, ir.IntType(32)(0))
                lanes = code.shuffle_vector(lanes, lanes, first_lane)
                product = code.fmul(lanes, right_row, flags=["contract"])
                code.store(code.fadd(code.load(total), product, flags=["contract"]), total)
        for row, total in zip(rows, sums, strict=True):
            code.store(code.load(total), vector_at(result, row), align=4)
        return context.get_dummy_value()

    def add_tile(
        typing: Any, result: Any, left: Any, right: Any, i: Any, j: Any,
        inner: Any, columns: Any, row_stride: Any, inner_stride: Any,
    ) -> Any:  # fmt: skip
        return types.void(result, left, right, *[types.intp] * 6), generate

    return intrinsic(add_tile)


_add_tile, _add_row = _tile_of(_ROWS), _tile_of(1)

"""Matrix products whose left operand is read in place from an image, as a convolution needs.

That operand's element (i, k) is `left[rows[i] + inner[k]]`, so no patch is ever copied. Row i of
the result begins at `result[result_rows[i]]`. All arrays are flat.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from outpace.nn.compiled.matmul import HAS_AVX512, add_multiple, vector_at
from outpace.utils.jit import Array, helper

_ROWS = 8 if HAS_AVX512 else 6  # Each takes one of the few registers for addresses.
_NARROW, _WIDE = 16, 32 if HAS_AVX512 else 16
_DEPTH = 256  # Rows of `right` at a time, so that they stay in the L1 cache.


@helper
def relu_of_product(
    result: Array, result_rows: Array, left: Array, rows: Array, inner: Array, weights: Array,
    columns: int,
) -> None:  # fmt: skip
    """result = max(0, A @ W + bias). In `weights`, the bias follows W's last row."""
    for j in range(0, columns, _WIDE):
        for i in range(0, len(rows), _ROWS):
            if j + _WIDE <= columns:
                _wide_relu(result, result_rows, left, rows, inner, weights, columns, i, j)
            else:
                _narrow_relu(result, result_rows, left, rows, inner, weights, columns, i, j)


@helper
def add_product(
    result: Array, result_rows: Array, left: Array, rows: Array, inner: Array, right: Array,
    columns: int, right_stride: int,
) -> None:  # fmt: skip
    """result += A @ right. The result's rows may overlap each other."""
    for first in range(0, len(inner), _DEPTH):
        part, b = inner[first : first + _DEPTH], right[first * right_stride :]
        for j in range(0, columns, _WIDE):
            for i in range(0, len(rows), _ROWS):
                if j + _WIDE <= columns:
                    _add_wide(result, result_rows, left, rows, part, b, right_stride, i, j)
                else:
                    _add_narrow(result, result_rows, left, rows, part, b, right_stride, i, j)


def _tile_kernel(width: int, has_relu: bool) -> Any:
    """A function for `_ROWS` by `width` of the result, from (i, j) on, as in `matmul.py`."""
    vector = ir.VectorType(ir.FloatType(), width)
    zeros = vector(None)

    def generate(context: Any, code: Any, signature: Any, args: Any) -> Any:
        result, result_rows, left, rows, inner, right = (
            context.make_array(kind)(context, code, array)
            for kind, array in zip(signature.args[:6], args[:6], strict=True)
        )
        stride, i, j = args[6:]

        def entry(table: Any, index: Any) -> Any:
            return code.load(code.gep(table.data, [index]))

        def right_row(k: Any) -> Any:
            at = code.add(code.mul(k, stride), j)
            return code.load(vector_at(code, right.data, at, vector), align=4)

        indices = [code.add(i, i.type(offset)) for offset in range(_ROWS)]
        exists = [code.icmp_signed("<", index, rows.nitems) for index in indices]
        # A row past the end repeats the first one, and is not stored.
        indices = [code.select(ok, index, i) for ok, index in zip(exists, indices, strict=True)]
        starts = [code.gep(left.data, [entry(rows, index)]) for index in indices]
        first = right_row(inner.nitems) if has_relu else zeros
        sums = [cgutils.alloca_once_value(code, first) for _ in indices]
        with cgutils.for_range(code, inner.nitems) as k:
            row, offset = right_row(k.index), entry(inner, k.index)
            for start, total in zip(starts, sums, strict=True):
                add_multiple(code, total, code.load(code.gep(start, [offset])), row)
        for ok, index, total in zip(exists, indices, sums, strict=True):
            with code.if_then(ok, likely=True):
                at = code.add(entry(result_rows, index), j)
                place, value = vector_at(code, result.data, at, vector), code.load(total)
                if has_relu:
                    value = code.select(code.fcmp_ordered("<", value, zeros), zeros, value)
                else:
                    value = code.fadd(value, code.load(place, align=4))
                code.store(value, place, align=4)
        return context.get_dummy_value()

    def tile(
        typing: Any, result: Any, result_rows: Any, left: Any, rows: Any, inner: Any, right: Any,
        stride: Any, i: Any, j: Any,
    ) -> Any:  # fmt: skip
        arrays = result, result_rows, left, rows, inner, right
        return types.void(*arrays, *[types.intp] * 3), generate

    return intrinsic(tile)


_narrow_relu, _wide_relu = (_tile_kernel(width, has_relu=True) for width in (_NARROW, _WIDE))
_add_narrow, _add_wide = (_tile_kernel(width, has_relu=False) for width in (_NARROW, _WIDE))

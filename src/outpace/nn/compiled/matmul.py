"""Matrix products at the sizes of a small MLP.

BLAS first repacks its operands, which at these sizes takes a quarter of its time. Here a tile of
the result stays in vector registers and the operands are read in place. A narrow result,
such as a last layer's, is computed transposed. BLAS handles all other widths.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from outpace.utils.jit import Array, helper

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX512 = "+avx512f" in _FEATURES
# A tile leaves enough of the vector registers for its operands.
_ROWS, _COLUMNS = (6, 64) if HAS_AVX512 else (4, 16)
# Rows of `right` at a time. More of a narrow strip would evict each other from the L1 cache.
_DEPTH = 128 if HAS_AVX512 else 32
_NARROW = 8
_LANES = 16 if HAS_AVX512 else 8  # Floats in a vector register.
_WIDE = 2048 if HAS_AVX512 else 512  # From here on, repacking pays for itself.
CACHE_LINE = 16  # Floats in a cache line. A vector load that straddles two costs double.


def aligned_zeros(rows: int, width: int) -> Array:
    """Float32 rows that each begin at a cache line, and are padded to end at one."""
    width = -(-width // CACHE_LINE) * CACHE_LINE
    memory = np.zeros(rows * width + CACHE_LINE, np.float32)
    skip = -memory.ctypes.data // memory.itemsize % CACHE_LINE
    return memory[skip : skip + rows * width].reshape(rows, width)


@helper
def affine(y: Array, x: Array, weights: Array, bias: Array) -> None:
    """y = x @ weights + bias"""
    rows, (n, m) = len(x), weights.shape
    if _is_tiled(m):
        for i in range(rows):
            for j in range(m):
                y[i, j] = bias[j]
        _add_product(y, x, n, 1, weights)
    elif m <= _NARROW:
        column = np.empty(n, np.float32)
        for j in range(m):
            for k in range(n):
                column[k] = weights[k, j]
            for i in range(rows):
                total = bias[j]
                for k in range(n):
                    total += x[i, k] * column[k]
                y[i, j] = total
    else:
        np.dot(x, weights, y)
        for i in range(rows):
            for j in range(m):
                y[i, j] += bias[j]


@helper
def add_affine_gradient(
    d_weights: Array, d_bias: Array, x: Array, d_y: Array, scratch: Array
) -> None:
    """d_weights += x.T @ d_y, and d_bias += d_y.sum(0). `scratch` has room for the weights."""
    n, m = d_weights.shape
    if m <= _NARROW and _is_tiled(n):
        transposed = scratch[: n * m].reshape(m, n)
        clear(transposed)
        _add_product(transposed, d_y, 1, m, x)
        for j in range(m):
            for k in range(n):
                d_weights[k, j] += transposed[j, k]
    elif _is_tiled(m):
        _add_product(d_weights, x, 1, n, d_y)
    else:
        product = scratch[: n * m].reshape(n, m)
        np.dot(x.T, d_y, product)
        for k in range(n):
            for j in range(m):
                d_weights[k, j] += product[k, j]
    for i in range(len(d_y)):
        for j in range(m):
            d_bias[j] += d_y[i, j]


@helper
def times_transposed(d_x: Array, d_y: Array, weights: Array, scratch: Array) -> None:
    """d_x = d_y @ weights.T. `scratch` has room for the weights."""
    n, m = weights.shape
    if _is_tiled(n):
        transposed = scratch[: n * m].reshape(m, n)
        transpose(weights, transposed)
        clear(d_x)
        _add_product(d_x, d_y, m, 1, transposed)
    else:
        np.dot(d_y, weights.T, d_x)


@helper
def clear(matrix: Array) -> None:
    flat = matrix.reshape(matrix.size)
    for k in range(len(flat)):
        flat[k] = 0


@helper
def transpose(matrix: Array, result: Array) -> None:
    rows, columns = matrix.shape
    whole_rows, whole_columns = rows - rows % _LANES, columns - columns % _LANES
    for i in range(0, whole_rows, _LANES):
        for j in range(0, whole_columns, _LANES):
            _transpose_square(matrix, result, i, j)
    for j in range(columns):
        for i in range(whole_rows if j < whole_columns else 0, rows):
            result[j, i] = matrix[i, j]


@helper
def _is_tiled(columns: int) -> bool:
    return columns % _COLUMNS == 0 and columns < _WIDE


@helper
def _add_product(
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
            for i in range(whole, rows - 1, 2):
                _add_two_rows(result, a, b, i, j, len(b), columns, row_stride, inner_stride)
            if rows % 2:
                _add_row(result, a, b, rows - 1, j, len(b), columns, row_stride, inner_stride)


def vector_at(code: Any, floats: Any, index: Any, vector: Any) -> Any:
    """Emit a pointer to the vector that begins at `floats[index]`."""
    return code.bitcast(code.gep(floats, [index]), vector.as_pointer())


def add_multiple(code: Any, total: Any, factor: Any, row: Any) -> None:
    """Emit `*total += factor * row`, for a number and a vector."""
    first_lane = ir.Constant(ir.VectorType(ir.IntType(32), row.type.count), None)
    lanes = code.insert_element(row.type(ir.Undefined), factor, ir.IntType(32)(0))
    product = code.fmul(code.shuffle_vector(lanes, lanes, first_lane), row, flags=["contract"])
    code.store(code.fadd(code.load(total), product, flags=["contract"]), total)


def _tile_kernel(height: int) -> Any:
    """A function that adds to `height` rows by `_COLUMNS` of the result, from (i, j) on.

    It is written as LLVM instructions because no loop in Python makes the compiler keep the sums
    in registers. LLVM splits the wide vector into the machine's own.
    """
    vector = ir.VectorType(ir.FloatType(), _COLUMNS)

    def generate(context: Any, code: Any, signature: Any, args: Any) -> Any:
        result, left, right = (
            context.make_array(kind)(context, code, array).data
            for kind, array in zip(signature.args[:3], args[:3], strict=True)
        )
        i, j, inner, columns, row_stride, inner_stride = args[3:]
        rows = [code.add(i, i.type(offset)) for offset in range(height)]

        def row_at(matrix: Any, row: Any) -> Any:
            return vector_at(code, matrix, code.add(code.mul(row, columns), j), vector)

        sums = [
            cgutils.alloca_once_value(code, code.load(row_at(result, row), align=4)) for row in rows
        ]
        with cgutils.for_range(code, inner) as k:
            right_row = code.load(row_at(right, k.index), align=4)
            for row, total in zip(rows, sums, strict=True):
                at = code.add(code.mul(row, row_stride), code.mul(k.index, inner_stride))
                add_multiple(code, total, code.load(code.gep(left, [at])), right_row)
        for row, total in zip(rows, sums, strict=True):
            code.store(code.load(total), row_at(result, row), align=4)
        return context.get_dummy_value()

    def add_tile(
        typing: Any, result: Any, left: Any, right: Any, i: Any, j: Any,
        inner: Any, columns: Any, row_stride: Any, inner_stride: Any,
    ) -> Any:  # fmt: skip
        return types.void(result, left, right, *[types.intp] * 6), generate

    return intrinsic(add_tile)


_add_tile, _add_two_rows, _add_row = map(_tile_kernel, (_ROWS, 2, 1))


@intrinsic  # type: ignore[untyped-decorator]
def _transpose_square(typing: Any, matrix: Any, result: Any, i: Any, j: Any) -> Any:
    """Transpose `_LANES` by `_LANES` from (i, j) on, in registers, by repeated interleaving."""
    vector, half = ir.VectorType(ir.FloatType(), _LANES), _LANES // 2
    interleaved = np.arange(2 * _LANES).reshape(2, _LANES).T.reshape(2, _LANES).tolist()
    masks = [ir.Constant(ir.VectorType(ir.IntType(32), _LANES), lanes) for lanes in interleaved]

    def generate(context: Any, code: Any, signature: Any, args: Any) -> Any:
        def places(operand: int, row: Any, column: Any) -> list[Any]:
            array = context.make_array(signature.args[operand])(context, code, args[operand])
            width = code.extract_value(array.shape, 1)
            starts = (code.mul(code.add(row, row.type(k)), width) for k in range(_LANES))
            return [vector_at(code, array.data, code.add(s, column), vector) for s in starts]

        rows = [code.load(place, align=4) for place in places(0, args[2], args[3])]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [code.shuffle_vector(*pair, mask) for pair in pairs for mask in masks]
        for row, place in zip(rows, places(1, args[3], args[2]), strict=True):
            code.store(row, place, align=4)
        return context.get_dummy_value()

    return types.void(matrix, result, types.intp, types.intp), generate

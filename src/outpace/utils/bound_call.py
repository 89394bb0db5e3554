"""Bind the arguments of a Numba kernel that stay the same from call to call.

On each call Numba checks, unboxes and reference-counts every array. For a dozen arrays, that takes
longer than a small network's forward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numba import types
from numba.experimental import structref
from numba.extending import intrinsic

from outpace.utils.jit import kernel

INT = types.int64
INTS = types.Array(INT, 1, "A", readonly=True)  # Contiguous or not.


@structref.register
class _BundleType(types.StructRef):  # type: ignore[misc]
    pass


class Bundle(structref.StructRefProxy):  # type: ignore[misc]
    """The first argument of a bound kernel. The kernel must not keep any of the `items`."""

    items: tuple[Any, ...]


structref.define_proxy(Bundle, _BundleType, ["items"])


def bound(
    function: Callable[..., Any], items: tuple[Any, ...], *arg_types: Any
) -> Callable[..., Any]:
    """Return the kernel with `items` bound as its first argument.

    `arg_types` are the Numba types of the other arguments. The arrays are not copied, so bind
    again only if an array is replaced.
    """
    bundle = _bundle(items)
    bundle.items = items  # Only this reference keeps the arrays alive.
    return partial(_compiled(function, bundle._numba_type_, *arg_types), bundle)


@cache
def _compiled(function: Any, *signature: Any) -> Any:
    return function.compile(signature)


def _without_refcounts(typing_context: Any, items: Any) -> Any:
    """Return the same tuple with reference counting turned off for its arrays."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = args[0]
        for index, item_type in enumerate(items):
            if isinstance(item_type, types.Array):
                array = context.make_array(item_type)(
                    context, builder, builder.extract_value(result, index)
                )
                array.meminfo = array.meminfo.type(None)
                result = builder.insert_value(result, array._getvalue(), index)
        return result

    return items(items), generate


_borrowed = intrinsic(_without_refcounts)


@kernel
def _bundle(items: tuple[Any, ...]) -> Any:
    return Bundle(_borrowed(items))

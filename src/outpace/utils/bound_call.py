"""Call a kernel at every step without paying each time for the arguments that stay the same.

To type, unwrap and count references to a dozen arrays takes longer than a small network does.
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
INTS = types.Array(INT, 1, "A", readonly=True)  # However they are laid out.


@structref.register
class _BundleType(types.StructRef):  # type: ignore[misc]
    pass


class Bundle(structref.StructRefProxy):  # type: ignore[misc]
    """The first argument of a kernel that is `bound`. It unpacks the `items`, and keeps none."""

    items: tuple[Any, ...]


structref.define_proxy(Bundle, _BundleType, ["items"])


def bound(function: Callable[..., Any], items: tuple[Any, ...], *rest: Any) -> Callable[..., Any]:
    """The kernel with these items given once and for all. `rest` types its other arguments.

    It shares the arrays' memory, so bind again only if one is replaced.
    """
    bundle = _bundle(items)
    bundle.items = items  # This is all that keeps them alive.
    return partial(_compiled(function, bundle._numba_type_, *rest), bundle)


@cache
def _compiled(function: Any, *signature: Any) -> Any:
    return function.compile(signature)


def _without_owners(typing: Any, items: Any) -> Any:
    """The same tuple, but no view of one of its arrays counts as a reference."""

    def generate(context: Any, code: Any, signature: Any, args: Any) -> Any:
        result = args[0]
        for place, kind in enumerate(items):
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, code, code.extract_value(result, place))
                array.meminfo = array.meminfo.type(None)
                result = code.insert_value(result, array._getvalue(), place)
        return result

    return items(items), generate


_borrowed = intrinsic(_without_owners)


@kernel
def _bundle(items: tuple[Any, ...]) -> Any:
    return Bundle(_borrowed(items))

"""Kernels with bound arguments, and the user's own Numba functions."""

import gc
import weakref

import numba
import numpy as np

from outpace.utils.bound_call import INTS, bound


@numba.njit
def add_at(arrays, places):
    values, amount = arrays.items
    for place in places:
        values[place] += amount


def test_a_bound_kernel_shares_its_arrays_and_keeps_them_only_while_it_lives():
    values = np.zeros(4)
    add, held = bound(add_at, (values, 2), INTS), weakref.ref(values)
    values[0] = 1
    del values
    gc.collect()
    add(np.array([0, 1, 3, 1])[::2])  # A non-contiguous array.
    assert held().tolist() == [3, 0, 0, 2]
    del add
    assert held() is None


def test_the_users_generated_functions_still_compile():
    exec("def double(x): return 2 * x", names := {})
    names["double"].__module__ = None
    assert numba.njit(names["double"])(4) == 8

"""Read the arrays and tensors of any library, on any device, with NumPy."""

from __future__ import annotations

from collections import OrderedDict
from copy import deepcopy
from typing import Any

import numpy as np


def to_numpy(value: Any) -> Any:
    """Tensors become arrays, also inside lists. Anything else is returned as it is."""
    if isinstance(value, (list, tuple)):
        is_flat = set(map(type, value)) <= {float, int, bool}  # Quicker than a call for each.
        return value if is_flat else [to_numpy(part) for part in value]
    if hasattr(value, "detach"):  # PyTorch.
        tensor = value.detach().cpu()
        is_short = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if is_short else tensor).numpy()  # NumPy has no bfloat16.
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy.
        return value.get()
    return value


def copied(value: Any) -> Any:
    """A deep copy. PyTorch refuses to make one of a tensor that has a gradient function."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if type(value) in (dict, OrderedDict):
        return type(value)((key, copied(part)) for key, part in value.items())
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return deepcopy(value.detach() if hasattr(value, "detach") else value)

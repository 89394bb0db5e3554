"""Read the arrays and tensors of any library, on any device, with NumPy."""

from __future__ import annotations

from collections import OrderedDict
from copy import deepcopy
from typing import Any

import numpy as np


def to_numpy(value: Any) -> Any:
    """Convert tensors to arrays, also inside lists. Return any other value unchanged."""
    if isinstance(value, (list, tuple)):
        is_flat = set(map(type, value)) <= {float, int, bool}  # Faster than a call for each item.
        return value if is_flat else [to_numpy(part) for part in value]
    if hasattr(value, "detach"):  # PyTorch.
        tensor = value.detach().cpu()
        is_half_precision = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if is_half_precision else tensor).numpy()  # NumPy has no bfloat16.
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy.
        return value.get()
    return value


def copied(value: Any) -> Any:
    """Return a deep copy. Tensors are detached first, or PyTorch would refuse to copy some."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if type(value) in (dict, OrderedDict):
        return type(value)((key, copied(part)) for key, part in value.items())
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return deepcopy(value.detach() if hasattr(value, "detach") else value)

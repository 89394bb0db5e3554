"""Read the batch size, device and size of a running network from the local variables of a stack."""

from __future__ import annotations

import re
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from .libraries import libraries_of
from .stacks import RawFrame

# Exact type names, because reading a compiler's fake tensors would change what it traces.
_ARRAY_TYPES = ("Tensor", "EagerTensor", "ndarray")
_MAX_NETWORKS = 1000
_parameter_counts: dict[int, int] = {}  # By the id of the network.


class ForwardPass(NamedTuple):
    batch: int
    device: str
    parameters: int
    has_images: bool
    epochs: int = 0  # Known only if a caller has them in a variable.


def forward_pass_in(frames: list[tuple[FrameType, RawFrame]]) -> ForwardPass | None:
    """Describe the outermost forward pass on the stack, if there is one."""
    epochs = 0
    try:
        for frame, (module, _, function, _) in reversed(frames):
            input_names, epochs_name = _variables_to_read(module, function)
            if not (input_names or epochs_name):
                continue
            variables = frame.f_locals
            epochs = epochs or int(variables.get(epochs_name) or 0)
            inputs = _arrays_in([variables.get(name) for name in input_names])
            if inputs:
                return _describe(variables["self"], inputs, epochs)
    except Exception:  # These are the script's objects, and another thread is using them.
        pass
    return None


def bytes_in(value: Any, depth: int = 3) -> int:
    """Add up the sizes of the arrays in nested dicts, lists and tuples."""
    items = _items_of(value) if depth else ()
    return sum(bytes_in(item, depth - 1) for item in items) or int(getattr(value, "nbytes", 0))


@lru_cache(maxsize=8192)
def _variables_to_read(module: str, function: str) -> tuple[tuple[str, ...], str]:
    """Return the names of a function's variables for the network's input and for the epochs."""
    inputs: tuple[str, ...] = ()
    epochs = ""
    for library in libraries_of(module):
        if library.forward and re.fullmatch(library.forward[0], function):
            inputs = library.forward[1]
        if library.epochs and library.epochs[0] == function:
            epochs = library.epochs[1]
    return inputs, epochs


def _describe(network: Any, inputs: list[Any], epochs: int) -> ForwardPass:
    shape = max((tuple(array.shape) for array in inputs), key=len)
    is_one_image = _is_one_image(shape)
    is_torch = type(inputs[0]).__name__ == "Tensor"
    return ForwardPass(
        batch=1 if len(shape) < 2 or is_one_image else int(shape[0]),
        device=inputs[0].device.type if is_torch else "",
        parameters=_count_parameters(network) if is_torch else 0,
        has_images=len(shape) > 3 or is_one_image,
        epochs=epochs,
    )


def _is_one_image(shape: tuple[int, ...]) -> bool:
    """Three axes are an image if two are long and one is short, or else a batch of sequences."""
    return len(shape) == 3 and min(shape) <= 4 and sorted(shape)[1] >= 32


def _arrays_in(value: Any, depth: int = 4) -> list[Any]:
    if type(value).__name__ in _ARRAY_TYPES:
        return [value]
    items = _items_of(value)[:8] if depth else ()
    return [array for item in items for array in _arrays_in(item, depth - 1)]


def _items_of(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(dict.values(value))
    return list(value) if isinstance(value, (list, tuple)) else []


def _count_parameters(network: Any) -> int:
    if id(network) not in _parameter_counts:
        if len(_parameter_counts) > _MAX_NETWORKS:
            _parameter_counts.clear()
        weights = [each for each in network.parameters() if type(each).__name__ == "Parameter"]
        _parameter_counts[id(network)] = sum(each.shape.numel() for each in weights)
    return _parameter_counts[id(network)]

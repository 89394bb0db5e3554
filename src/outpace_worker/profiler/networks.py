"""What the frames of a network that is running say of it."""

from __future__ import annotations

import re
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from .libraries import covering
from .stacks import Site

_ARRAYS = ("Tensor", "EagerTensor", "ndarray")  # To touch a tracer's stand-ins would change them.
_sizes: dict[int, int] = {}  # Parameters, by a network's id.


class Forward(NamedTuple):
    batch: int
    device: str
    parameters: int
    has_images: bool
    epochs: int = 0  # If a call on the way names them.


@lru_cache(maxsize=8192)
def _has_variables_to_read(module: str, function: str) -> bool:
    return bool(_inputs_of(module, function) or _epochs_of(module, function))


def forward_in(walked: list[tuple[FrameType, Site]]) -> Forward | None:
    """That of the outermost pass."""
    epochs = 0
    try:
        for frame, (module, _, function, _) in reversed(walked):
            if not _has_variables_to_read(module, function):
                continue
            variables = frame.f_locals
            epochs = epochs or int(variables.get(_epochs_of(module, function)) or 0)
            arrays = _arrays([variables.get(name) for name in _inputs_of(module, function)])
            if arrays:
                return _forward(variables["self"], arrays, epochs)
    except Exception:  # It is someone else's object, in the middle of a call.
        pass
    return None


def bytes_in(value: Any, depth: int = 3) -> int:
    parts = _parts(value) if depth else ()
    return sum(bytes_in(part, depth - 1) for part in parts) or int(getattr(value, "nbytes", 0))


def _inputs_of(module: str, function: str) -> tuple[str, ...]:
    known = [library.forward for library in covering(module) if library.forward]
    return next((inputs for names, inputs in known if re.fullmatch(names, function)), ())


def _epochs_of(module: str, function: str) -> str:
    known = [library.epochs for library in covering(module) if library.epochs]
    return next((variable for name, variable in known if name == function), "")


def _forward(network: Any, inputs: list[Any], epochs: int) -> Forward:
    shape = max((tuple(array.shape) for array in inputs), key=len)
    is_torch = type(inputs[0]).__name__ == "Tensor"
    return Forward(
        batch=int(shape[0]) if len(shape) not in (0, 1, 3) or _is_sequence(shape) else 1,
        device=inputs[0].device.type if is_torch else "",
        parameters=_parameters(network) if is_torch else 0,
        has_images=len(shape) > 2 and not _is_sequence(shape),
        epochs=epochs,
    )


def _is_sequence(shape: tuple[int, ...]) -> bool:
    """Three axes may also be one image, which has two long ones and few channels."""
    least, middle = sorted(shape)[:2] if len(shape) == 3 else (0, 0)
    return len(shape) == 3 and not (least <= 4 and middle >= 32)


def _arrays(value: Any, depth: int = 4) -> list[Any]:
    if type(value).__name__ in _ARRAYS:
        return [value]
    return [found for part in _parts(value)[:8] if depth for found in _arrays(part, depth - 1)]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(dict.values(value))
    return list(value) if isinstance(value, (list, tuple)) else []


def _parameters(network: Any) -> int:
    if id(network) not in _sizes:
        if len(_sizes) > 1000:
            _sizes.clear()
        weights = [each for each in network.parameters() if type(each).__name__ == "Parameter"]
        _sizes[id(network)] = sum(each.shape.numel() for each in weights)
    return _sizes[id(network)]

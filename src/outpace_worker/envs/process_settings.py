"""Put back the settings of NumPy and PyTorch that an env has changed for its whole process."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any, Callable

import numpy as np


def save_settings() -> Callable[[], None]:
    """Returns what puts them back."""
    undo, torch = ExitStack(), sys.modules.get("torch")
    undo.callback(np.seterr, **np.geterr())
    if torch and hasattr(torch, "get_default_device"):  # An older one is only ever in a worker.
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(_set_device, torch, torch.get_default_device())
    return undo.close


def _set_device(torch: Any, device: Any) -> None:
    if torch.get_default_device() != device:  # To name even the CPU slows every operation.
        torch.set_default_device(None if device.type == "cpu" else device)

"""Restore the process-wide settings of NumPy and PyTorch, which an env may change."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any, Callable

import numpy as np


def save_process_settings() -> Callable[[], None]:
    """Save the settings, and return a function that restores them."""
    undo, torch = ExitStack(), sys.modules.get("torch")
    undo.callback(np.seterr, **np.geterr())
    if torch and hasattr(torch, "get_default_device"):  # Only a worker can have an older PyTorch.
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(_set_device, torch, torch.get_default_device())
    return undo.close


def _set_device(torch: Any, device: Any) -> None:
    # Setting a default device, even the CPU, slows every operation.
    if torch.get_default_device() != device:
        torch.set_default_device(None if device.type == "cpu" else device)

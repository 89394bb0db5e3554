"""Find a GPU that PyTorch can use, and say why a card stays idle."""

from __future__ import annotations

import logging
import os
import shutil
import sys
from functools import cache

from outpace_worker.errors import UsageError

_GET_A_BUILD = "Install the build for your GPU, as https://pytorch.org/get-started/locally shows."

log = logging.getLogger("outpace")


@cache  # So that a warning is given once.
def found_device(wanted: str) -> str:
    """The name of a device that works. "auto" is the first GPU, or else the CPU."""
    if wanted == "cpu" or (wanted == "auto" and not may_have_a_gpu()):
        return "cpu"
    import torch

    found = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    found += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    device = {"auto": found[0], "cuda": "cuda:0"}.get(wanted, wanted)
    if device not in found:
        raise UsageError(
            f"PyTorch {torch.__version__} sees no device {wanted!r}, only {', '.join(found)}. "
            f"{_GET_A_BUILD} Or use one of those."
        )
    if device == "cpu":
        if _has_an_nvidia_card() and not torch.backends.cuda.is_built():
            log.warning(
                "Your NVIDIA card stays idle, since PyTorch %s is built for the CPU only. %s",
                torch.__version__, _GET_A_BUILD,
            )  # fmt: skip
        return device
    try:
        torch.ones(1, device=device).add_(1).cpu()
    except RuntimeError as error:  # It is full, or this PyTorch has no kernels for it.
        problem = f"{device} cannot be used: {str(error).splitlines()[0].rstrip('.')}."
        if wanted != "auto":
            raise UsageError(f"{problem} Free it, or use --device cpu.") from None
        log.warning("%s The CPU is used instead.", problem)
        return "cpu"
    return device


def may_have_a_gpu() -> bool:
    """A guess that avoids importing PyTorch, which takes seconds."""
    has_other_driver = any(map(os.path.exists, ("/dev/kfd", "/dev/dxg")))
    return _has_an_nvidia_card() or has_other_driver or sys.platform == "darwin"


def _has_an_nvidia_card() -> bool:
    return os.path.exists("/dev/nvidiactl") or bool(shutil.which("nvidia-smi"))

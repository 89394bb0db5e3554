"""Train reinforcement-learning agents as fast as your simulator and machine allow."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outpace.agent import Agent, load
    from outpace.callback import Update
    from outpace.config.schema import settings
    from outpace.diagnosis.examination import doctor
    from outpace.diagnosis.report import Report
    from outpace.evaluation import evaluate
    from outpace.exporting.onnx_file import export
    from outpace.play import Evaluation
    from outpace.run.summary import Run
    from outpace.training import resume, train
    from outpace.vectors.for_gymnasium import vector
    from outpace.vectors.for_sb3 import sb3_vector
    from outpace_worker.errors import OutpaceError, UsageError

__all__ = [
    "Agent",
    "Evaluation",
    "OutpaceError",
    "Report",
    "Run",
    "Update",
    "UsageError",
    "doctor",
    "evaluate",
    "export",
    "load",
    "resume",
    "sb3_vector",
    "settings",
    "train",
    "vector",
]

# Imported on first use, so that `outpace --help` does not wait for Numba.
_HOMES = {
    "outpace.agent": ("Agent", "load"),
    "outpace.callback": ("Update",),
    "outpace.config.schema": ("settings",),
    "outpace.diagnosis.examination": ("doctor",),
    "outpace.diagnosis.report": ("Report",),
    "outpace.evaluation": ("evaluate",),
    "outpace.exporting.onnx_file": ("export",),
    "outpace.play": ("Evaluation",),
    "outpace.run.summary": ("Run",),
    "outpace.training": ("resume", "train"),
    "outpace.vectors.for_gymnasium": ("vector",),
    "outpace.vectors.for_sb3": ("sb3_vector",),
    "outpace_worker.errors": ("OutpaceError", "UsageError"),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(home), name)
        raise AttributeError(f"module 'outpace' has no attribute {name!r}")

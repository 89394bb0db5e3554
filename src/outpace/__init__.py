"""Train reinforcement-learning agents as fast as your simulator and machine allow."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outpace.config.schema import settings
    from outpace.evaluation.agent import Agent, load
    from outpace.evaluation.api import evaluate
    from outpace.evaluation.episodes import Evaluation
    from outpace.run.summary import Run
    from outpace.tools.compare.command import compare
    from outpace.tools.compare.report import Comparison
    from outpace.tools.doctor.report import Report
    from outpace.tools.doctor.run import doctor
    from outpace.tools.export.onnx_file import export
    from outpace.tools.vector.for_gymnasium import vector
    from outpace.tools.vector.for_sb3 import sb3_vector
    from outpace.training.api import resume, train
    from outpace.training.callback import Update
    from outpace.training.seeds import Group
    from outpace_worker.errors import OutpaceError, UsageError

__all__ = [
    "Agent",
    "Comparison",
    "Evaluation",
    "Group",
    "OutpaceError",
    "Report",
    "Run",
    "Update",
    "UsageError",
    "compare",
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
_NAMES_BY_MODULE = {
    "outpace.evaluation.agent": ("Agent", "load"),
    "outpace.training.callback": ("Update",),
    "outpace.training.seeds": ("Group",),
    "outpace.tools.compare.command": ("compare",),
    "outpace.tools.compare.report": ("Comparison",),
    "outpace.config.schema": ("settings",),
    "outpace.tools.doctor.run": ("doctor",),
    "outpace.tools.doctor.report": ("Report",),
    "outpace.evaluation.api": ("evaluate",),
    "outpace.tools.export.onnx_file": ("export",),
    "outpace.evaluation.episodes": ("Evaluation",),
    "outpace.run.summary": ("Run",),
    "outpace.training.api": ("resume", "train"),
    "outpace.tools.vector.for_gymnasium": ("vector",),
    "outpace.tools.vector.for_sb3": ("sb3_vector",),
    "outpace_worker.errors": ("OutpaceError", "UsageError"),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # Otherwise a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'outpace' has no attribute {name!r}")

"""A finding is one problem, with its evidence, its fix and the predicted speed-up."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

SPEED, BUG = "speed", "bug"
GPU_GAIN = 10  # A large network is assumed to learn this many times as fast on a GPU.


@dataclass(frozen=True)
class Finding:
    cause: str
    evidence: str
    fix: str
    predicted_speedup: float = 1.0  # From this fix alone.
    kind: str = SPEED


def bug(cause: str, evidence: str, fix: str) -> Finding:
    return Finding(cause, evidence, fix, kind=BUG)


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.predicted_speedup)

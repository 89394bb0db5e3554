"""One thing worth changing, and what that would bring."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

SPEED, BUG = "speed", "bug"
GPU_GAIN = 10  # How much faster a large network is supposed to learn on one.


@dataclass(frozen=True)
class Finding:
    cause: str
    evidence: str
    fix: str
    predicted_speedup: float = 1.0  # Of this change alone.
    kind: str = SPEED


def bug(cause: str, evidence: str, fix: str) -> Finding:
    return Finding(cause, evidence, fix, kind=BUG)


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.predicted_speedup)

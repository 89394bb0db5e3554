"""A finding is one problem, with its evidence, its fix and the predicted speed-up."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

SPEED, BUG = "speed", "bug"
# What a finding's `predicted_speedup` is. No figure comes from a guess.
MEASURED = "measured"
UPPER_BOUND = "upper_bound"  # The cost was measured, but not how much of it the fix removes.
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Finding:
    cause: str
    evidence: str
    fix: str
    predicted_speedup: float = 1.0  # From this fix alone.
    kind: str = SPEED
    basis: str = MEASURED

    @property
    def badge(self) -> str:
        if self.kind == BUG or self.basis == UNKNOWN:
            return "BUG" if self.kind == BUG else "?"
        digits = 0 if self.basis == UPPER_BOUND and self.predicted_speedup >= 10 else 1
        return f"{'<' if self.basis == UPPER_BOUND else ''}{self.predicted_speedup:.{digits}f}x"


def bug(cause: str, evidence: str, fix: str) -> Finding:
    return Finding(cause, evidence, fix, kind=BUG)


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """An upper bound ranks as if the fix removed half of the cost."""

    def gain(finding: Finding) -> float:
        speedup = finding.predicted_speedup
        return 2 * speedup / (speedup + 1) if finding.basis == UPPER_BOUND else speedup

    return sorted(findings, key=gain, reverse=True)

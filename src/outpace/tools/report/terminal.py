"""An overview and its findings, fitted to one screen."""

from __future__ import annotations

import shutil
import textwrap
from typing import Any

from outpace.tools.report.findings import BUG, SPEED, Finding
from outpace.utils.format import short_paths
from outpace_worker.errors import printable

_LEAST_WIDTH, _MOST_WIDTH, _LEAST_HEIGHT = 60, 120, 36
_MORE = "--html or --json gives the evidence and the fix for each."


def screen(overview: list[str], findings: list[Finding], if_none: str) -> str:
    columns, rows = shutil.get_terminal_size((_MOST_WIDTH, _LEAST_HEIGHT))
    width = min(max(columns, _LEAST_WIDTH), _MOST_WIDTH)
    lines = _wrapped(overview, width)
    # Bugs first: to fail faster helps nobody.
    findings = sorted(findings, key=lambda finding: finding.kind != BUG)
    for shown, finding in enumerate(findings):
        more = ["", *_wrapped(_told(finding), width)]
        if shown and len(lines) + len(more) + len(findings) - shown > max(rows, _LEAST_HEIGHT):
            rest = [_told(each)[0] for each in findings[shown:]]
            return "\n".join([*lines, "", *_wrapped(rest, width), _MORE])
        lines += more
    return "\n".join([*lines, "", if_none] if if_none and not findings else lines)


def place_of(hot_spot: dict[str, Any]) -> str:
    return f"{hot_spot['function']}  {hot_spot['file']}:{hot_spot['line']}"


def _told(finding: Finding) -> list[str]:
    mark = f"{finding.predicted_speedup:.1f}x" if finding.kind == SPEED else "BUG"
    return [f"{mark:>6}  {finding.cause}", f"{'':8}{finding.evidence}", f"{'':8}Fix: {finding.fix}"]


def _wrapped(lines: list[str], width: int) -> list[str]:
    return [
        part
        for line in lines
        for part in textwrap.wrap(
            printable(short_paths(line)), width, subsequent_indent=" " * 8, break_on_hyphens=False
        )
        or [""]
    ]

"""Format an overview and its findings so that they fit on one terminal screen."""

from __future__ import annotations

import shutil
import textwrap
from typing import Any

from outpace.tools.report.findings import BUG, Finding
from outpace.utils.format import short_paths
from outpace_worker.errors import printable

_MIN_WIDTH, _MAX_WIDTH, _MIN_HEIGHT = 60, 120, 36
_INDENT = " " * 8
_SEE_MORE = "--html or --json gives the evidence and the fix for each."


def format_report(overview: list[str], findings: list[Finding], if_no_findings: str) -> str:
    """Findings that do not fit on the screen are shown as one line each."""
    columns, rows = shutil.get_terminal_size((_MAX_WIDTH, _MIN_HEIGHT))
    width, height = min(max(columns, _MIN_WIDTH), _MAX_WIDTH), max(rows, _MIN_HEIGHT)
    lines = _wrap(overview, width)
    if if_no_findings and not findings:
        lines += ["", if_no_findings]
    # Bugs come first, since speed is of no use to a run that cannot learn.
    findings = sorted(findings, key=lambda finding: finding.kind != BUG)
    for index, finding in enumerate(findings):
        details = [_INDENT + finding.evidence, f"{_INDENT}Fix: {finding.fix}"]
        block = ["", *_wrap([_headline(finding), *details], width)]
        remaining = findings[index:]
        if index > 0 and len(lines) + len(block) + len(remaining) > height:
            lines += ["", *_wrap([_headline(each) for each in remaining], width), _SEE_MORE]
            break
        lines += block
    return "\n".join(lines)


def format_hot_spot(hot_spot: dict[str, Any]) -> str:
    return f"{hot_spot['function']}  {hot_spot['file']}:{hot_spot['line']}"


def _headline(finding: Finding) -> str:
    return f"{finding.badge:>6}  {finding.cause}"


def _wrap(lines: list[str], width: int) -> list[str]:
    wrapper = textwrap.TextWrapper(width, subsequent_indent=_INDENT, break_on_hyphens=False)
    return [part for line in lines for part in wrapper.wrap(printable(short_paths(line))) or [""]]

"""The doctor's report as an HTML page."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from outpace.planner.explain import LIMITS
from outpace.tools.doctor.report import Report
from outpace.tools.report import page

_BINS = 36


class _Histogram(NamedTuple):
    heights: list[float]  # From 0 to 1.
    counts: list[int]
    edges: list[float]


def render_page(report: Report) -> str:
    steps = _histogram(report.measured.get("step_samples", []))
    return page.render("tools/doctor/page.html", report=report, phases=LIMITS, steps=steps)


def _histogram(seconds: list[float]) -> _Histogram | None:
    """The bins are logarithmic, so that both the typical step and a long tail are visible."""
    if not seconds:
        return None
    positive = np.maximum(seconds, 1e-7)
    edges = np.geomspace(positive.min() / 1.2, positive.max() * 1.2, _BINS + 1)
    counts = np.histogram(positive, edges)[0]
    return _Histogram((counts / counts.max()).tolist(), counts.tolist(), edges.tolist())

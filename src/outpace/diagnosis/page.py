"""A report as one HTML file, with no script and nothing to fetch."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from outpace import words
from outpace.diagnosis.report import Report
from outpace.planner.explain import LIMITS
from outpace.run.disk import replace_file
from outpace_worker.errors import UsageError

_BINS = 36


class _Histogram(NamedTuple):
    heights: list[float]  # From 0 to 1.
    counts: list[int]
    edges: list[float]


def checked_path(path: Path) -> Path:
    """Before measuring, so that nothing is lost. Absolute, since an env may change directory."""
    path = path.expanduser().absolute()
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give --html a file's name, such as doctor.html.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None
    return path


def write(report: Report, path: Path) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"duration": words.duration, "rate": words.rate}
    templates.filters |= {"short_paths": words.short_paths, "percent": "{:.0%}".format}
    steps = _histogram(report.measured.get("step_samples", []))
    text = templates.get_template("page.html").render(report=report, phases=LIMITS, steps=steps)
    try:
        replace_file(path, text)
    except OSError as error:
        raise _unwritable(path, error) from None


def _histogram(seconds: list[float]) -> _Histogram | None:
    """On a scale of logarithms, so that a long tail and the usual step both show."""
    if not seconds:
        return None
    positive = np.maximum(seconds, 1e-7)
    edges = np.geomspace(positive.min() / 1.2, positive.max() * 1.2, _BINS + 1)
    counts = np.histogram(positive, edges)[0]
    return _Histogram((counts / counts.max()).tolist(), counts.tolist(), edges.tolist())


def _unwritable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"{path} cannot be written: {error.strerror}. Give --html another path.")

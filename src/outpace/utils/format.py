"""Format quantities and paths for people to read."""

from __future__ import annotations

import os
import sysconfig

_SIZES = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "bytes"))


def duration(seconds: float) -> str:
    if seconds >= 60:
        minutes, seconds = divmod(round(seconds), 60)
        hours, minutes = divmod(minutes, 60)
        return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{_rounded(seconds * 1e3)} ms" if seconds >= 1e-3 else f"{_rounded(seconds * 1e6)} us"


def size(count: float) -> str:
    unit, name = next((u for u in _SIZES if count >= u[0]), _SIZES[-1])
    return f"{_rounded(count / unit)} {name}"


def rate(per_second: float) -> str:
    """Round to three significant figures, since a predicted rate is no more exact than that."""
    return _rounded(float(f"{per_second:.3g}"))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def actions(sample: bool) -> str:
    return "sampled actions" if sample else "greedy actions"


def short_paths(text: str) -> str:
    """Remove the working directory and site-packages from the start of the paths in `text`."""
    for folder in (sysconfig.get_path("purelib"), os.getcwd()):
        if folder != os.path.dirname(folder):  # Skip the root directory.
            text = text.replace(os.path.join(folder, ""), "")
    return text


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"

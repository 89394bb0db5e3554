"""Live progress, on standard error: a bar on a terminal, plain lines elsewhere."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from outpace.run.progress import Progress
from outpace.training.loop import Loop
from outpace.utils.format import duration
from outpace.utils.logs import print_line
from outpace_worker.errors import printable

_FIRST_GAP = 1.0  # Seconds between plain lines. The gap grows, to keep a long run's log short.
_MAX_GAP = 300.0
_RATE_SECONDS = 10.0  # The steps/s are averaged over this window.

log = logging.getLogger("outpace")


def showing_progress(loop: Loop) -> contextlib.AbstractContextManager[Any]:
    if not log.isEnabledFor(logging.INFO):
        return contextlib.nullcontext()
    return _bar(_ProgressText(loop)) if sys.stderr.isatty() else _lines(_ProgressText(loop))


class _ProgressText:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._recent = deque([loop.position()])

    def read(self) -> tuple[float | None, str]:
        """Return the fraction that is done, if it is known, and a line of text."""
        loop, recent = self._loop, self._recent
        steps, seconds = loop.position()
        while len(recent) > 1 and seconds - recent[1][1] > _RATE_SECONDS:
            recent.popleft()
        rate = (steps - recent[0][0]) / max(seconds - recent[0][1], 1e-9)
        recent.append((steps, seconds))
        budget = loop.budget
        parts = [f"{steps:,} steps", f"{rate:,.{0 if rate >= 10 else 1}f} steps/s"]
        parts.append(_result(loop.progress))
        left = budget.seconds - seconds
        if rate:
            left = min(left, (budget.steps - steps) / rate)
        if loop.collector.halt:
            parts.append("saving; interrupt again if the env hangs")
        elif 0 < left < float("inf"):
            parts.append(f"{duration(max(left, 1))} left")
        return max(steps / budget.steps, seconds / budget.seconds) or None, ", ".join(parts)


def _result(progress: Progress) -> str:
    returns = {printable(name): own.mean_return for name, own in progress.policies.items()}
    if progress.rating is not None:
        returns = {"rating": round(progress.rating), **returns}
    named = (returns or {"return": progress.mean_return}).items()
    known = [f"{name} {value:,.5g}" for name, value in named if value is not None]
    return ", ".join(known) or "no episode yet"


@contextlib.contextmanager
def _lines(status: _ProgressText) -> Iterator[None]:
    done = threading.Event()

    def report() -> None:
        gap = _FIRST_GAP
        while not done.wait(gap):
            print_line(status.read()[1])
            gap = min(gap + 1, _MAX_GAP)

    thread = threading.Thread(target=report, name="outpace-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _bar(status: _ProgressText) -> contextlib.AbstractContextManager[Any]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def render() -> Table:
        fraction, line = status.read()
        grid = Table.grid(padding=(0, 1))
        grid.add_row(ProgressBar(1.0 if fraction else None, fraction or 0, width=16), Text(line))
        return grid

    return Live(
        get_renderable=render,
        console=Console(stderr=True),
        refresh_per_second=4,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # Leave a redirected stdout alone.
    )

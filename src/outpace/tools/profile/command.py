"""`outpace profile`, from its options to its files."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable

from outpace.config import values
from outpace.tools.profile import running
from outpace.tools.profile.explain import profile_of
from outpace.tools.profile.report import Profile
from outpace.tools.profile.roles import cast_of
from outpace.tools.profile.tracing import trace_of
from outpace.tools.report.outputs import Output
from outpace_worker.errors import UsageError

_EXAMPLES = {"html": "profile.html", "json": "profile.json", "trace": "trace.json"}


def profile(command: list[str], duration: str | None, **paths: str | None) -> Profile:
    seconds = math.inf
    if duration is not None:
        seconds = values.checked("--duration", values.duration, duration)
    outputs = {kind: _output(kind, path) for kind, path in paths.items() if path is not None}
    if len({output.path for output in outputs.values()}) < len(outputs):
        raise UsageError("Two options name the same file. Give each its own.")
    outcome = running.run(command, seconds)
    cast = cast_of(outcome.recording)
    report = profile_of(command, outcome, cast)
    texts: dict[str, Callable[[], str]] = {
        "html": report.to_html,
        "json": report.to_json,
        "trace": lambda: trace_of(cast, report.timeline).to_json(),
    }
    for kind, output in outputs.items():
        try:
            output.write(texts[kind]())
        except UsageError as error:  # The report, and the other files, are still wanted.
            print(f"Error: {error}", file=sys.stderr)
        else:
            print(f"Wrote {output.path}", file=sys.stderr)
    return report


def _output(kind: str, path: str) -> Output:
    """Other commands' --json takes no value, so here it may have swallowed the next word."""
    if path.startswith("-") or path.endswith(".py") or path in ("python", "python3"):
        raise UsageError(
            f"--{kind} needs a file to write, since the output is the script's: "
            f"--{kind} {_EXAMPLES[kind]} -- python train.py"
        )
    return Output(path, f"--{kind}", _EXAMPLES[kind])

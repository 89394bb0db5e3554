"""The entry point of `outpace profile`: check the options, run the script, write the files."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable

from outpace.config import values
from outpace.tools.profile.explain import build_profile
from outpace.tools.profile.report import Profile
from outpace.tools.profile.roles import assign_roles
from outpace.tools.profile.running import run_script
from outpace.tools.profile.tracing import build_trace
from outpace.tools.report.outputs import ReportFile
from outpace_worker.errors import UsageError

_EXAMPLES = {"html": "profile.html", "json": "profile.json", "trace": "trace.json"}


def profile(command: list[str], duration: str | None, **paths: str | None) -> Profile:
    seconds = math.inf
    if duration is not None:
        seconds = values.checked("--duration", values.duration, duration)
    outputs = {kind: _report_file(kind, path) for kind, path in paths.items() if path is not None}
    if len({output.path for output in outputs.values()}) < len(outputs):
        raise UsageError("Two options name the same file. Give each option its own file.")
    script = run_script(command, seconds)
    run = assign_roles(script.recording)
    report = build_profile(script, run)
    renderers: dict[str, Callable[[], str]] = {
        "html": report.to_html,
        "json": report.to_json,
        "trace": lambda: build_trace(run, report.timeline).to_json(),
    }
    for kind, output in outputs.items():
        try:
            output.write(renderers[kind]())
        except UsageError as error:  # Still print the report and write the other files.
            print(f"Error: {error}", file=sys.stderr)
        else:
            print(f"Wrote {output.path}", file=sys.stderr)
    return report


def _report_file(kind: str, path: str) -> ReportFile:
    """In other commands --json takes no value, so here it may have consumed the next argument."""
    if path.startswith("-") or path.endswith(".py") or path in ("python", "python3"):
        raise UsageError(
            f"--{kind} needs a file to write, since standard output belongs to the script: "
            f"--{kind} {_EXAMPLES[kind]} -- python train.py"
        )
    return ReportFile(path, f"--{kind}", _EXAMPLES[kind])

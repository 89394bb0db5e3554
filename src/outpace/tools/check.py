"""`outpace check`: run the conformance suite, which every built-in adapter passes, on an env."""

from __future__ import annotations

import json
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil

from outpace.planner.env_probe import EnvProbe
from outpace.processes.process_tree import is_alive
from outpace.training.session import prepare_settings
from outpace_worker.checks.conformance import NAMES
from outpace_worker.envs.observation_checks import SHOWN_ONCE
from outpace_worker.errors import EnvError, Fault, UsageError, printable

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
_RESET, _CLOSE = "can_be_reset_at_any_time", "can_be_closed"
_EXIT_SECONDS = 3.0


class CheckResult(NamedTuple):
    check: str
    outcome: str
    reason: str = ""


@dataclass(frozen=True)
class ConformanceReport:
    results: list[CheckResult]

    @property
    def has_failed(self) -> bool:
        return any(result.outcome == FAILED for result in self.results)

    def to_json(self) -> str:
        checks = [result._asdict() for result in self.results]
        return json.dumps({"passed": not self.has_failed, "checks": checks}, indent=2)

    def __str__(self) -> str:
        return "\n".join(
            printable(f"{outcome:<9}{check}: {reason}" if reason else f"{outcome:<9}{check}")
            for check, outcome, reason in self.results
        )


def check(user_settings: dict[str, Any]) -> ConformanceReport:
    """The checks run in a worker. If one crashes the env, it fails and the next gets a new env."""
    with closing(EnvProbe(prepare_settings(user_settings)[0])) as probe:
        results = [_run_check(probe, name) for name in NAMES if name != _CLOSE]
        _run_check(probe, _RESET)  # A new env may start its processes only at its first reset.
        children = probe.process_usage().children()
        closed = _run_check(probe, _CLOSE)
        results.append(closed if closed.outcome == FAILED else _check_ended(children))
        results.append(_run_check(probe, _CLOSE, label="can be closed twice"))
        probe.replace_first_instance()
        results.append(_run_check(probe, _RESET, label="starts again, with the same spaces"))
    return ConformanceReport(results)


def _run_check(probe: EnvProbe, name: str, label: str = "") -> CheckResult:
    label = label or name.replace("_", " ")
    try:
        answer = probe.ask("conforms", name)
    except (EnvError, UsageError) as error:
        answer = Fault.of(error)
    if isinstance(answer, Fault):
        return CheckResult(label, FAILED, answer.problem.removesuffix(SHOWN_ONCE))
    return CheckResult(label, SKIPPED, reason=answer) if answer else CheckResult(label, PASSED)


def _check_ended(children: list[psutil.Process]) -> CheckResult:
    label = "ends the processes that it started"
    psutil.wait_procs(list(filter(is_alive, children)), _EXIT_SECONDS)
    if pids := ", ".join(str(process.pid) for process in children if is_alive(process)):
        return CheckResult(label, FAILED, f"processes {pids} outlived close(). End them there.")
    return CheckResult(label, PASSED)

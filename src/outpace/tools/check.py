"""`check`: put an env through the suite that every adapter passes."""

from __future__ import annotations

import json
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil

from outpace.planner.env_probe import EnvProbe
from outpace.processes.process_tree import is_alive
from outpace.training.session import prepared
from outpace_worker.checks.conformance import NAMES
from outpace_worker.envs.observations import SAID_ONCE
from outpace_worker.errors import EnvError, Fault, UsageError, printable

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
_EXIT_SECONDS = 3.0


class Result(NamedTuple):
    check: str
    outcome: str
    reason: str = ""


@dataclass(frozen=True)
class Conformance:
    results: list[Result]

    @property
    def has_failed(self) -> bool:
        return any(result.outcome == FAILED for result in self.results)

    def to_json(self) -> str:
        checks = [result._asdict() for result in self.results]
        return json.dumps({"passed": not self.has_failed, "checks": checks}, indent=2)

    def __str__(self) -> str:
        return "\n".join(
            printable(f"{outcome:<9}{check}{reason and ': '}{reason}")
            for check, outcome, reason in self.results
        )


def check(given: dict[str, Any]) -> Conformance:
    """In a worker, where a check that crashes its copy fails, and the next gets a new one."""
    with closing(EnvProbe(prepared(given)[0])) as instances:
        results = [_asked(instances, name) for name in NAMES[:-1]]
        _asked(
            instances, "can_be_reset_at_any_time"
        )  # The copy may be new, and have started nothing.
        started = instances.footprint().children()
        closed = _asked(instances, "can_be_closed")
        results += [closed if closed.outcome == FAILED else _left_behind(started)]
        results += [_asked(instances, "can_be_closed")._replace(check="can be closed twice")]
        instances.keep_apart()
        again = _asked(instances, "can_be_reset_at_any_time")
    return Conformance([*results, again._replace(check="starts again, with the same spaces")])


def _asked(instances: EnvProbe, name: str) -> Result:
    words = name.replace("_", " ")
    try:
        answer = instances.ask("conforms", name)
    except (EnvError, UsageError) as error:
        answer = Fault.of(error)
    if isinstance(answer, Fault):
        return Result(words, FAILED, answer.problem.removesuffix(SAID_ONCE))
    return Result(words, SKIPPED, answer) if answer else Result(words, PASSED)


def _left_behind(started: list[psutil.Process]) -> Result:
    words = "ends the processes that it started"
    psutil.wait_procs(list(filter(is_alive, started)), _EXIT_SECONDS)
    if left := [str(process.pid) for process in started if is_alive(process)]:
        return Result(words, FAILED, f"{', '.join(left)} outlived close(). End them there.")
    return Result(words, PASSED)

"""The messages that explain why env instances do not share a process or a server."""

from __future__ import annotations

from outpace_worker.checks.shared_state import SHARED, TOO_SLOW_TO_TEST, UNREPEATABLE
from outpace_worker.errors import UsageError, printable

ONE_SERVER = (
    "Instances of this env disturb each other even from separate processes, as clients of one "
    "server do"
)
MAY_BE_ONE_SERVER = (
    "This env's instances may all be clients of one server, so there is one instance. If they are "
    "independent, set --envs."
)
NO_THREADS = "The env behaved differently on another thread, so each instance has a main thread."
_CAUSES = {
    SHARED: "Instances of this env share state inside a process.",
    UNREPEATABLE: "This env is random even with a fixed seed, so its instances may share state.",
    TOO_SLOW_TO_TEST: "It would take long to test that two instances can share a process.",
}


def why_not_shared(verdict: str, failure: str = "") -> str:
    failed = f"Two instances of this env failed in one process: {failure.rstrip('.')}."
    return printable(failed) if failure else _CAUSES[verdict]


def process_each(
    verdict: str, failure: str, instances: int, skip: str = "--set check_copies=false"
) -> str:
    """For a user who had asked for fewer processes."""
    outcome = (
        "there is one instance"
        if instances == 1
        else f"each of the {instances} has its own process"
    )
    return f"{why_not_shared(verdict, failure)} So {outcome}.{_how_to_share(verdict, skip)}"


def refusal_to_share(verdict: str, failure: str) -> UsageError:
    return UsageError(
        f"{why_not_shared(verdict, failure)} Here they cannot have a process each. Leave --envs "
        "unset, or give the env as file.py:Name and leave --plan and --workers unset."
        + _how_to_share(verdict, "--set check_copies=false")
    )


def _how_to_share(verdict: str, skip: str) -> str:
    if verdict == SHARED:
        return ""
    return f" If you know that instances are independent, use {skip}."

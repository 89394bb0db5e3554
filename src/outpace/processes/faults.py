"""Describe a worker's fault, and report it to the user."""

from __future__ import annotations

import logging
import re
import signal
from collections.abc import Callable
from dataclasses import replace

from outpace_worker.errors import OWN_FILES, Fault, printable

STEP_TIMEOUT = 60.0
LOST_ACTOR = Fault(Fault.DIED, "its actor was lost, with its process or its node")

log = logging.getLogger("outpace")


def with_exit_status(fault: Fault | None, status: int, stack: str) -> Fault:
    """Add what is known after the process has ended. `fault` is None if it reported nothing."""
    users_lines = [
        line
        for line in stack.splitlines()
        if "Extension modules" not in line and not any(f'File "{f}' in line for f in OWN_FILES)
    ]
    stack = "\n".join(users_lines).strip()
    if 'File "' not in stack:
        stack = ""
    if fault is None:
        return Fault(Fault.DIED, f"its process {_describe_exit(status)}", None, stack)
    return replace(fault, stack=fault.stack or stack)


def with_instance(fault: Fault, instances: range) -> Fault:
    """Say which env instance failed, or else which ones it may have been."""
    if len(instances) == 1:
        return replace(fault, instance=instances.start)
    if fault.instance is None:
        return replace(fault, when=f" (instances {instances.start} to {instances[-1]})")
    return fault


def came_from_outside(fault: Fault) -> bool:
    return fault == LOST_ACTOR or (fault.kind == Fault.DIED and "SIGKILL" in fault.problem)


class FaultLog:
    """Warns of each fault, and passes it to a listener such as the run's journal."""

    def __init__(self) -> None:
        self._backlog: list[str] = []
        self._listener: Callable[[str], None] = self._backlog.append
        self._shown_stacks: set[str] = set()

    def listen(self, listener: Callable[[str], None]) -> None:
        """The listener also gets the faults that were reported before this call."""
        self._listener = listener
        while self._backlog:
            listener(self._backlog.pop(0))

    def report(self, fault: Fault, outcome: str) -> None:
        message = printable(str(fault.error(outcome)))
        self.record(message)
        self.warn(message, fault.stack)

    def record(self, message: str) -> None:
        self._listener(message)

    def warn(self, message: str, stack: str) -> None:
        """A stack is shown only the first time that it is seen."""
        # Numbers tell threads and steps apart, but not causes.
        cause = re.sub(r"0x\w+|(?<!line )\b\d+", "", stack)
        if stack and cause not in self._shown_stacks:
            self._shown_stacks.add(cause)
            message += "\n" + stack.rstrip()
        # An actor's warnings are shown once for each topic, and a fault must be shown every time.
        log.warning("%s", message, extra={"topic": None})


def _describe_exit(status: int) -> str:
    """The words that follow "its process"."""
    if status >= 0 and status != 128 + signal.SIGTERM:
        return f"exited with status {status}"
    number = -status if status < 0 else signal.SIGTERM
    name = next((s.name for s in signal.Signals if s == number), f"signal {number}")
    if name == "SIGKILL":
        return "was killed (SIGKILL), perhaps for lack of memory"
    return f"was ended by {name}" if name == "SIGTERM" else f"crashed ({name})"

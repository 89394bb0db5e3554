"""Find the env bugs that would ruin learning, however fast it runs."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from outpace.planner.measurements import EnvMeasurements, Machine
from outpace.tools.doctor.checks import ENDLESS_STEPS, Diagnostics, MemoryLeak
from outpace.tools.report.findings import Finding, bug
from outpace.utils.format import counted, rate, size
from outpace_worker.checks.determinism import NEVER_REPEATS, REPEATS_IF_GLOBALS_SEEDED
from outpace_worker.envs.observation_checks import SHOWN_ONCE
from outpace_worker.errors import Fault

_MIN_CONSTANT_STEPS = 100  # A reward is called constant only after this many steps.
_FAULTS = {  # The cause and the fix for each kind of fault.
    Fault.RAISED: ("The env raised an error", "Correct the error at that line."),
    Fault.HUNG: (
        "The env hangs",
        "Check what the env waits for there, such as a server that is not running.",
    ),
    Fault.DIED: (
        "The env crashed its process",
        "Run it alone under `python -X faulthandler`, and check its native libraries and memory.",
    ),
}
_INVALID_OUTPUT = (
    "The env returned something that cannot be trained on",
    "Return values that match the env's spaces.",
)
_SEEDING_EFFECTS: dict[str | None, str] = {
    NEVER_REPEATS: "So no run can be repeated.",
    REPEATS_IF_GLOBALS_SEEDED: "Outpace seeds the global generators to make up for that.",
}


def find_bugs(
    diagnostics: Diagnostics, env: EnvMeasurements, machine: Machine
) -> Iterator[Finding]:
    if diagnostics.fault:
        yield fault_finding(diagnostics.fault)
    elif env.has_crashed:
        yield bug(
            "The env failed once while it was measured",
            "A new env instance then worked.",
            "Training restarts an instance that fails, and shows the error each time.",
        )
    if diagnostics.seen:
        yield from _invalid_values(diagnostics)
        yield from _episode_bugs(diagnostics, env)
    if diagnostics.leak:
        yield _leak(diagnostics.leak, env, machine)
    if diagnostics.seeding in _SEEDING_EFFECTS:
        yield bug(
            "The env ignores its seed",
            "reset(seed=1) and the same actions gave two different episodes. "
            + _SEEDING_EFFECTS[diagnostics.seeding],
            "Call super().reset(seed=seed), take random numbers only from self.np_random, and pass "
            "the seed on to the simulator.",
        )


def fault_finding(fault: Fault) -> Finding:
    cause, fix = _FAULTS.get(fault.kind, _INVALID_OUTPUT)
    frames = re.findall(r'File "(.+)", line (\d+),? in (\S+)', fault.stack)
    # Python lists the innermost call last, and faulthandler lists it first.
    innermost = frames[-1:] if fault.kind == Fault.RAISED else frames[:1]
    where = "".join(f" It was in {name}, at {file}:{line}." for file, line, name in innermost)
    return bug(cause, f"{str(fault.error()).rstrip('.')}.{where}", fix)


def _invalid_values(diagnostics: Diagnostics) -> Iterator[Finding]:
    for found in diagnostics.seen["bad_values"]:
        name, value, step = found["name"], found["value"], found["step"]
        when = f"after {counted(step, 'step')}" if step else "at a reset"
        if math.isfinite(value):
            yield bug(
                "Observations are outside their space",
                f"{name} was {value:g} {when}; its bounds are "
                f"[{found['low']:g}, {found['high']:g}].",
                "Correct the observation space, or clip the value.",
            )
        else:
            yield bug(
                f"The env returns {'NaN' if math.isnan(value) else 'infinity'}",
                f"{name} was {value} {when}. Training would stop there.",
                "Look for a division by zero or an unstable simulation.",
            )
    for warning in diagnostics.seen["warnings"]:
        evidence, fix = warning.removesuffix(SHOWN_ONCE).rsplit(". ", 1)
        yield bug("Images are outside their space", f"{evidence}.", fix)


def _episode_bugs(diagnostics: Diagnostics, env: EnvMeasurements) -> Iterator[Finding]:
    steps, episodes = diagnostics.seen["steps"], diagnostics.seen["episodes"]
    is_endless = not (episodes or env.episode_limit or env.episode_steps) and steps >= ENDLESS_STEPS
    if is_endless:
        yield bug(
            "Episodes never end",
            f"None ended in {steps:,} random steps, and the env declares no time limit. "
            "There would be no return to report, and an agent that is stuck would stay stuck.",
            "Return terminated or truncated, or give --set max_episode_steps=1000.",
        )
    lowest, highest = diagnostics.seen["rewards"]
    shortest, longest = diagnostics.seen["lengths"]
    # A constant reward is still a signal if the actions affect the length of the episode.
    is_return_fixed = lowest == 0 or is_endless or (episodes > 1 and shortest == longest)
    if lowest == highest and is_return_fixed and steps >= _MIN_CONSTANT_STEPS:
        lengths = f", and every episode took {longest:,} steps" if episodes and lowest else ""
        yield bug(
            "The reward is constant",
            f"It was {lowest:g} at each of {steps:,} random steps{lengths}, so no action looks "
            "better than another.",
            "Check that step() returns the reward. If the reward is only sparse, reward progress "
            "too, or start nearer the goal.",
        )


def _leak(leak: MemoryLeak, env: EnvMeasurements, machine: Machine) -> Finding:
    steps_left = machine.free_bytes / leak.bytes * leak.steps
    limit_gb = math.ceil(2 * env.process_bytes / 1e9)
    return bug(
        "The env leaks memory",
        f"It grew by {size(leak.bytes)} in {counted(leak.steps, 'step')}. At that rate the "
        f"{size(machine.free_bytes)} of free memory lasts {rate(steps_left)} steps.",
        "Look for a list or a cache that reset() does not clear. Until then, "
        f"--set recycle_memory={limit_gb}GB restarts an env instance when it grows too large.",
    )

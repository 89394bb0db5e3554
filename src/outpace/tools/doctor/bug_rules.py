"""Findings that ruin learning, however fast it runs."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from outpace.planner.measurements import EnvMeasurements, Machine
from outpace.tools.doctor.observations import ENDLESS_STEPS, Symptoms
from outpace.tools.report.findings import Finding, bug
from outpace.utils.format import counted, rate, size
from outpace_worker.checks.determinism import NEVER_REPEATS, REPEATS_WITH_HELP
from outpace_worker.envs.observations import SAID_ONCE
from outpace_worker.errors import Fault

_TELLING_STEPS = 100  # With the same reward.
_FAULTS = {
    Fault.RAISED: ("The env raised an error", "Correct the error at that line."),
    Fault.HUNG: (
        "The env hangs",
        "See what it waits for there, such as a server that is not running.",
    ),
    Fault.DIED: (
        "The env crashed its process",
        "Run it alone under `python -X faulthandler`, and check its native libraries and memory.",
    ),
}
_INVALID = ("The env returned something that cannot be trained on", "Return what its spaces say.")


def bugs(symptoms: Symptoms, env: EnvMeasurements, machine: Machine) -> Iterator[Finding]:
    if symptoms.fault:
        yield of_fault(symptoms.fault)
    elif env.has_crashed:
        yield bug(
            "The env failed once while it was measured",
            "A new copy then worked.",
            "Training restarts a copy that fails, and shows the error each time.",
        )
    if symptoms.seen:
        yield from _values(symptoms)
        yield from _episodes(symptoms, env)
    if symptoms.leak:
        grown, steps = symptoms.leak
        yield bug(
            "The env leaks memory",
            f"It gained {size(grown)} in {counted(steps, 'step')}. At that pace the "
            f"{size(machine.free_bytes)} that is free lasts "
            f"{rate(machine.free_bytes / grown * steps)} steps.",
            "Look for a list or a cache that reset() does not clear. Until then, "
            f"--set recycle_memory={_roomy(env.process_bytes)} replaces a copy as it grows.",
        )
    if symptoms.seeding in (NEVER_REPEATS, REPEATS_WITH_HELP):
        is_helped = symptoms.seeding == REPEATS_WITH_HELP
        yield bug(
            "The env ignores its seed",
            "reset(seed=1) and the same actions gave two different episodes. "
            + (
                "Outpace makes up for that by seeding every generator that it can reach."
                if is_helped
                else "So no run can be repeated."
            ),
            "Call super().reset(seed=seed), draw only from self.np_random, and pass the seed on "
            "to the simulator.",
        )


def of_fault(fault: Fault) -> Finding:
    cause, fix = _FAULTS.get(fault.kind, _INVALID)
    places = re.findall(r'File "(.+)", line (\d+),? in (\S+)', fault.stack)
    # Python lists the innermost call last, and faulthandler lists it first.
    innermost = places[-1:] if fault.kind == Fault.RAISED else places[:1]
    where = "".join(f" It was in {name}, at {file}:{line}." for file, line, name in innermost)
    return bug(cause, f"{str(fault.error()).rstrip('.')}.{where}", fix)


def _values(symptoms: Symptoms) -> Iterator[Finding]:
    for stray in symptoms.seen["strays"]:
        name, value, step = stray["name"], stray["value"], stray["step"]
        when = f"after {counted(step, 'step')}" if step else "at a reset"
        if math.isfinite(value):
            yield bug(
                "Observations are outside their space",
                f"{name} was {value:g} {when}; its bounds are "
                f"[{stray['low']:g}, {stray['high']:g}].",
                "Correct the observation space, or clip the value.",
            )
        else:
            yield bug(
                f"The env returns {'NaN' if math.isnan(value) else 'infinity'}",
                f"{name} was {value} {when}. Training would stop there.",
                "Look for a division by zero or an unstable simulation.",
            )
    for warning in symptoms.seen["warnings"]:
        evidence, fix = warning.removesuffix(SAID_ONCE).rsplit(". ", 1)
        yield bug("Images are outside their space", f"{evidence}.", fix)


def _episodes(symptoms: Symptoms, env: EnvMeasurements) -> Iterator[Finding]:
    steps, episodes = symptoms.seen["steps"], symptoms.seen["episodes"]
    is_endless = not (episodes or env.episode_limit or env.episode_steps) and steps >= ENDLESS_STEPS
    if is_endless:
        yield bug(
            "Episodes never end",
            f"None ended in {steps:,} random steps, and the env declares no time limit. "
            "There would be no return to report, and an agent that is stuck would stay so.",
            "Return terminated or truncated, or give --set max_episode_steps=1000.",
        )
    (least, most), (shortest, longest) = symptoms.seen["rewards"], symptoms.seen["lengths"]
    # A constant reward still teaches, if the actions decide how long it is paid.
    is_fixed = least == 0 or is_endless or (episodes > 1 and shortest == longest)
    if least == most and is_fixed and steps >= _TELLING_STEPS:
        lengths = f", and every episode took {longest:,}" if episodes and least else ""
        yield bug(
            "The reward is constant",
            f"It was {least:g} at each of {steps:,} random steps{lengths}, so no action looks "
            "better than another.",
            "Check that step() returns the reward. If it is only rare, reward progress too, or "
            "start nearer the goal.",
        )


def _roomy(process_bytes: int) -> str:
    return f"{math.ceil(2 * process_bytes / 1e9)}GB"

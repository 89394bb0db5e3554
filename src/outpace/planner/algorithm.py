"""Choose the algorithm and the size of its network, from the time that env steps leave."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from outpace.config import defaults
from outpace.config.algorithms import AUTO
from outpace.planner import memory
from outpace.planner.choose import Decision, choose
from outpace.planner.measurements import SIMULATOR_STEP, EnvMeasurements, Machine, PlanRequest
from outpace.utils.format import duration
from outpace_worker.errors import UsageError

_CHEAP_STEP = 0.15e-3  # Below this a replay cannot pay, and its learner is not even compiled.
# An off-policy learner that replays so many samples for each env step needs about as many steps as
# PPO. With four times the samples it needs about half.
_BREAK_EVEN_SAMPLES, _BREAK_EVEN_IMAGES = 16, 32
# A network must get an update ratio of its width over this. Else more steps would help more.
_WIDTH_FOR_EACH_GRADIENT_STEP = 256
_LARGE_CNN_COST = 6  # On a CPU, its update takes at least this many times as long.
_NO_SLOWER = 0.95
_USEFUL_REPLAY = 20_000  # Steps. A smaller one forgets too soon.

MachineFor = Callable[[PlanRequest], Machine]  # With the timings of that request's network.


class Choice(NamedTuple):
    job: PlanRequest  # With the algorithm and the network's size set.
    machine: Machine
    decision: Decision
    reason: str = ""
    gain: float = 1.0  # How many times as fast it should learn as the on-policy algorithm.


def choose_algorithm(job: PlanRequest, env: EnvMeasurements, machine_for: MachineFor) -> Choice:
    best = best_algorithm(job, env, machine_for)
    if not _is_measured(job):
        return best
    if job.network.spec.images and job.network.encoder is None and job.is_unset("cnn"):
        return _with_the_large_cnn_if_free(best, env, machine_for)
    # An encoder or a GRU would take the time that a wider MLP needs.
    if best.job.network.is_plain and job.is_unset("hidden"):
        return _with_the_widest_mlp(best, env, machine_for)
    return best


def best_algorithm(job: PlanRequest, env: EnvMeasurements, machine_for: MachineFor) -> Choice:
    """Each algorithm is judged with its smallest network."""
    first, *others = defaults.algos_for(job.settings, job.network.spec)
    best = _choice(job.with_network(algo=first), env, machine_for)
    if others and _is_measured(job):
        best = _compared(best, job.with_network(algo=others[0]), env, machine_for)
    elif job.settings.algo == AUTO and best.job.network.is_off_policy:
        why = "relabels goals" if job.network.spec.has_goals else "takes your settings"
        best = best._replace(reason=f"{best.job.network.algorithm.title}, since it {why}.")
    return best


def _is_measured(job: PlanRequest) -> bool:
    return job.settings.plan == "auto" and not job.settings.deterministic


def _compared(
    on_policy: Choice, other: PlanRequest, env: EnvMeasurements, machine_for: MachineFor
) -> Choice:
    usual, cores = on_policy.decision.chosen.prediction, on_policy.machine.cores
    titles = on_policy.job.network.algorithm.title, other.network.algorithm.title
    step = f"steps come every {duration(usual.collecting)}"
    # Cheap steps that fill every core are better spent than shared with a learner.
    has_time = usual.busy_cores < cores - 0.5 or env.step > SIMULATOR_STEP
    if usual.collecting < _CHEAP_STEP or not has_time:
        return on_policy._replace(reason=f"{titles[0]}, since {step}: too fast to replay them.")
    room = memory.default_replay_size(other.network.spec, on_policy.machine.free_bytes)
    if room < min(_USEFUL_REPLAY, other.settings.steps or math.inf):
        return on_policy._replace(reason=f"{titles[0]}, since a replay would not fit in memory.")
    try:
        off_policy = _choice(other, env, machine_for)
    except UsageError:  # It does not fit in memory.
        return on_policy
    gain = _progress(off_policy) / usual.rate
    if gain <= 1:
        reason = f"{titles[0]}, since {step}, and {titles[1]} would not learn more in this budget."
        return on_policy._replace(reason=reason)
    reason = f"{titles[1]}, since {step}, which leaves time to replay them and so need fewer."
    return off_policy._replace(reason=reason, gain=gain)


def _progress(off_policy: Choice) -> float:
    """The steps per second at which an on-policy algorithm would learn as much in the budget."""
    config, prediction = off_policy.decision.chosen.config, off_policy.decision.chosen.prediction
    break_even = _BREAK_EVEN_IMAGES if off_policy.job.network.spec.images else _BREAK_EVEN_SAMPLES
    steps = min(config.steps or math.inf, prediction.rate * (config.time or math.inf))
    learning_share = max(0.0, 1 - 2 * config.learning_starts / steps)  # It must also catch up.
    worth = math.sqrt(prediction.update_ratio * config.minibatch / break_even)
    return prediction.rate * learning_share * worth


def _with_the_large_cnn_if_free(
    choice: Choice, env: EnvMeasurements, machine_for: MachineFor
) -> Choice:
    small = choice.decision.chosen
    before = small.prediction
    if small.plan.device == "cpu" and before.collecting < _LARGE_CNN_COST * before.updating:
        return choice  # It is not worth timing.
    try:
        large = _choice(choice.job.with_network(cnn="large"), env, machine_for)
    except UsageError:  # It does not fit in memory.
        return choice
    after = large.decision.chosen.prediction
    if min(after.rate / before.rate, after.update_ratio / before.update_ratio) < _NO_SLOWER:
        return choice
    reason = f"{choice.reason} There is time for the large CNN.".lstrip()
    return large._replace(reason=reason, gain=choice.gain)


def _with_the_widest_mlp(choice: Choice, env: EnvMeasurements, machine_for: MachineFor) -> Choice:
    for hidden in choice.job.network.algorithm.larger_networks:
        least_ratio = max(hidden) / _WIDTH_FOR_EACH_GRADIENT_STEP
        if choice.decision.chosen.prediction.update_ratio <= least_ratio:
            break
        larger = _choice(choice.job.with_network(hidden=hidden), env, machine_for)
        before, after = (each.decision.chosen.prediction for each in (choice, larger))
        if after.update_ratio < least_ratio or after.rate < _NO_SLOWER * before.rate:
            break
        choice = larger._replace(reason=choice.reason, gain=choice.gain)
    return choice


def _choice(job: PlanRequest, env: EnvMeasurements, machine_for: MachineFor) -> Choice:
    machine = machine_for(job)
    return Choice(job, machine, choose(job, env, machine))

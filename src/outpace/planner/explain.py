"""Say why a plan was chosen, in a few lines."""

from __future__ import annotations

from dataclasses import replace

from outpace.config.plan import MAX_WAITING_INSTANCES
from outpace.planner.choose import Candidate, Decision, choose
from outpace.planner.independence_messages import NO_THREADS, ONE_SERVER, why_not_shared
from outpace.planner.measurements import UNTESTED, EnvMeasurements, Machine, PlanRequest
from outpace.utils.format import counted, duration, rate, size
from outpace_worker.checks.shared_state import INDEPENDENT
from outpace_worker.errors import UsageError, printable

LIMITS = {
    "env": "stepping the env",
    "reset": "resetting the env",
    "inference": "choosing actions",
    "messages": "messages to and from the workers",
    "learning": "learning",
}


def reasons(
    job: PlanRequest,
    env: EnvMeasurements,
    machine: Machine,
    decision: Decision,
    worker_problem: str = "",
) -> list[str]:
    chosen = decision.chosen
    lines = [f"Measured: {measured(env)}.", *_about_instances(job, env, machine, decision)]
    if worker_problem:
        lines.append(
            f"The env stays in this process, since a worker could not take it. {worker_problem}"
        )
    if env.has_crashed and chosen.plan.workers:
        lines.append("It failed once while it was measured, so it runs where it can be restarted.")
    elif job.risk.has_happened and chosen.plan.workers:
        lines.append("The trainer has crashed once, so the env runs in workers.")
    if len(machine.devices) > 1:
        lines.append(_about_devices(machine, chosen))
    if decision.changes:
        changed = ", ".join(f"{key}={value}" for key, value in decision.changes.items())
        lines.append(f"Env steps are expensive and the learner has time to spare, so {changed}.")
    others = [c for c in best_of_each_kind(decision) if c.plan.kind != chosen.plan.kind]
    against = " and ".join(f"{rate(c.prediction.rate)} for {c.plan.kind}" for c in others)
    lines.append(
        f"Predicted: {rate(chosen.prediction.rate)} steps/s for {chosen.plan.kind}"
        f"{f', against {against}' if against else ''}. "
        f"The limit is {LIMITS[chosen.prediction.limit]}."
    )
    if any(other.prediction.rate > chosen.prediction.rate for other in others):
        lines[-1] += " The faster plan does not pay for its start-up, policy lag or crash risk."
    return [printable(line) for line in lines]


def measured(env: EnvMeasurements) -> str:
    doing = "computing"
    if env.waits:
        doing = "waiting for its own simulator" if env.has_children else "mostly waiting"
    tail = (
        f" (up to {duration(env.step_tail)})" if env.step_tail > 2 * env.step and env.waits else ""
    )
    return (
        f"a step takes {duration(env.step)}{tail}, {doing}; a reset {duration(env.reset)}; "
        f"{size(env.step_bytes)} a step"
    )


def best_of_each_kind(decision: Decision) -> list[Candidate]:
    best: dict[str, Candidate] = {}
    for candidate in decision.ranked:
        best.setdefault(candidate.plan.kind, candidate)
    return list(best.values())


def with_more_instances(
    job: PlanRequest, env: EnvMeasurements, machine: Machine
) -> Candidate | None:
    """The plan if instances were independent, and the planner could choose their number."""
    # A short trial would not pay for their start-up; the real run would.
    settings = job.settings.without("envs", "max_copies", "workers", "steps")
    try:
        freed = replace(env, takes_index=True, max_instances=None)
        more = choose(replace(job, settings=settings), freed, machine).chosen
    except UsageError:
        return None
    return more if more.plan.envs <= max(MAX_WAITING_INSTANCES, 8 * machine.cores) else None


def _about_instances(
    job: PlanRequest, env: EnvMeasurements, machine: Machine, decision: Decision
) -> list[str]:
    plan = decision.chosen.plan
    lines: list[str] = []
    if job.fixed_num_envs:
        return lines
    if (
        env.may_be_one_server
        and plan.envs == 1
        and not (job.settings.envs or job.settings.max_copies)
    ):
        lines.append(
            "It talks to something outside its process and takes no index, so that may be one "
            "shared server: one instance."
        )
        if (more := with_more_instances(job, env, machine)) and more.plan.envs > 1:
            lines[-1] += (
                f" If instances are independent, --envs {more.plan.envs} would give about "
                f"{rate(more.prediction.rate)} steps/s."
            )
    if env.max_instances and env.failure_reason == ONE_SERVER:
        lines.append(f"{ONE_SERVER}: one instance.")
    elif env.max_instances:
        lines.append(f"Only {counted(env.max_instances, 'instance')} would start.")
    elif env.sharing not in (UNTESTED, INDEPENDENT):
        lines.append(f"{why_not_shared(env.sharing, env.failure_reason)} So no two share one.")
    elif env.needs_main_thread and plan.envs > 1:
        lines.append(NO_THREADS)
    if env.max_rate and env.scaling:
        at_once, gain = env.scaling
        lines.append(f"{at_once} instances at once gave only {gain:.1f} times the steps of one.")
    if decision.is_short_of_memory:
        lines.append(
            f"An instance takes {size(env.process_bytes)} and {size(machine.free_bytes)} is free, "
            "which limits their number."
        )
    return lines


def _about_devices(machine: Machine, chosen: Candidate) -> str:
    batch = chosen.plan.envs if chosen.plan.kind == "inline" else 1
    learning = (f"{duration(d.learning.gradient_step)} on {d.name}" for d in machine.devices)
    acting = (f"{duration(d.acting_alone.seconds(batch))} on {d.name}" for d in machine.devices)
    return f"A gradient step takes {' and '.join(learning)}; acting {' and '.join(acting)}."

"""When env steps are expensive and the learner is idle, update sooner and run more epochs."""

from __future__ import annotations

from outpace.config.plan import Plan
from outpace.config.schema import Config, applies
from outpace.planner.measurements import EnvMeasurements, Machine, PlanRequest
from outpace.planner.predict import predict, update_seconds

_EXPENSIVE_STEP = 1e-3  # Collection takes at least this long for each step.
_SMALLEST_ROLLOUT, _SMALLEST_MINIBATCH = 128, 64
_ROLLOUT_SHRINKS, _EPOCHS_GROW = 4, 2  # The largest factors.
_FREE_SHARE = 0.5  # An overlapping update may take this share of collection's time.
_MIN_RATE_KEPT = 0.97


def changes(
    job: PlanRequest, plan: Plan, base: Config, env: EnvMeasurements, machine: Machine
) -> dict[str, int]:
    """The largest changes that cost no time. Settings that the user gave are left alone."""
    algorithm, baseline = base.algorithm, predict(plan, base, job.network.spec, env, machine)
    may_change = base.plan == "auto" and not base.deterministic and algorithm.splits_rollouts
    if not may_change or baseline.collecting < _EXPENSIVE_STEP or baseline.limit == "learning":
        return {}
    least = max(
        _SMALLEST_ROLLOUT,
        algorithm.min_steps_per_env * plan.envs * job.network.spec.usual_agents,
    )
    least = max(least, job.settings.minibatch or 0, job.settings.first_rollout_steps or 0)
    shorter_rollouts = {}
    if job.settings.rollout_steps is None:
        most = max(least, base.rollout_steps // _ROLLOUT_SHRINKS)
        shorter_rollouts = {"first_rollout_steps": least, "rollout_steps": most}
    smaller_minibatch = {"minibatch": min(base.minibatch, _SMALLEST_MINIBATCH)}
    more_epochs = {"epochs": base.epochs * _EPOCHS_GROW}
    for wanted in (
        shorter_rollouts | smaller_minibatch | more_epochs,
        shorter_rollouts | smaller_minibatch,
        shorter_rollouts,
    ):
        found = {
            k: v
            for k, v in wanted.items()
            if applies(k, base.algo) and k not in job.settings.set_keys and v != getattr(base, k)
        }
        config = job.config(envs=plan.envs, **found)
        updating = update_seconds(plan, config, job.network.spec, machine, plan.learn_threads)
        is_free = (
            predict(plan, config, job.network.spec, env, machine).rate
            >= _MIN_RATE_KEPT * baseline.rate
        )
        if is_free and updating <= max(_FREE_SHARE * baseline.collecting, 1.05 * baseline.updating):
            return found
    return {}

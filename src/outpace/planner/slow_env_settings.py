"""When samples are dear and the learner is idle, learn sooner and more from each."""

from __future__ import annotations

from outpace.config import defaults
from outpace.config.plan import Plan
from outpace.config.schema import Config
from outpace.planner.measurements import EnvMeasurements, Job, Machine
from outpace.planner.predict import predict, update_seconds

_DEAR_STEP = 1e-3  # Collection takes at least this long for each step.
_SMALLEST_ROLLOUT, _SMALLEST_MINIBATCH = 128, 64
_ROLLOUT_SHRINKS, _EPOCHS_GROW = 4, 2  # At most so many times.
_FREE_SHARE = 0.5  # Of the time that collection takes, an update beside it may use this much.
_MOST_SLOWING = 0.97


def changes(
    job: Job, plan: Plan, base: Config, env: EnvMeasurements, machine: Machine
) -> dict[str, int]:
    """The boldest settings that cost no time, of those that the user left unset."""
    before = predict(plan, base, job.network.spec, env, machine)
    is_ours_to_change = base.plan == "auto" and not base.deterministic and base.algo == "ppo"
    if not is_ours_to_change or before.collecting < _DEAR_STEP or before.limit == "learning":
        return {}
    least = max(
        _SMALLEST_ROLLOUT,
        defaults.LEAST_STEPS_EACH["ppo"] * plan.envs * job.network.spec.usual_agents,
    )
    least = max(least, job.settings.minibatch or 0, job.settings.first_rollout_steps or 0)
    sooner = {}
    if job.settings.rollout_steps is None:
        most = max(least, base.rollout_steps // _ROLLOUT_SHRINKS)
        sooner = {"first_rollout_steps": least, "rollout_steps": most}
    smaller = {"minibatch": min(base.minibatch, _SMALLEST_MINIBATCH)}
    longer = {"epochs": base.epochs * _EPOCHS_GROW}
    for wanted in (sooner | smaller | longer, sooner | smaller, sooner):
        found = {
            k: v
            for k, v in wanted.items()
            if k not in job.settings.set_keys and v != getattr(base, k)
        }
        config = job.config(envs=plan.envs, **found)
        updating = update_seconds(plan, config, job.network.spec, machine, plan.learn_threads)
        is_free = (
            predict(plan, config, job.network.spec, env, machine).rate
            >= _MOST_SLOWING * before.rate
        )
        if is_free and updating <= max(_FREE_SHARE * before.collecting, 1.05 * before.updating):
            return found
    return {}

"""`outpace.evaluate`: run whole episodes with a trained policy, or with an expert."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from outpace.algorithms.factory import greedy_policy
from outpace.collect import factory
from outpace.collect.collector import Collector
from outpace.collect.expert_policy import ExpertPolicy
from outpace.collect.host import LocalHost
from outpace.config import files, stored, values
from outpace.config.plan import allowed_kinds
from outpace.config.schema import Settings, parse
from outpace.data.normalize import Normalizer
from outpace.data.rollout import rows_needed
from outpace.data.snapshot import Snapshot
from outpace.evaluation.agent import Agent, load
from outpace.evaluation.episodes import MAX_STEPS, EvalSpec, Evaluation, run_episodes
from outpace.nn.policy import Policy
from outpace.run.folder import RunFolder
from outpace.utils import logs
from outpace_worker.envs.preprocessing import Preprocessing
from outpace_worker.envs.vector import is_vector
from outpace_worker.errors import UsageError

if TYPE_CHECKING:
    from outpace.evaluation.recording import EvalRecorder

EPISODES = 10

log = logging.getLogger("outpace")


def evaluate(
    policy: Any,
    env: Any = None,
    *,
    expert: Any = None,
    env_arg: Mapping[str, Any] | Iterable[str] | None = None,
    python: str | os.PathLike[str] | None = None,
    checkpoint: str | int = "latest",
    episodes: int | str = EPISODES,
    seed: int | str = 0,
    max_steps: int | str = MAX_STEPS,
    sample: bool | None = None,
    video: str | os.PathLike[str] | None = None,
    record: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Evaluate a loaded policy or a run, on its own env or on `env`.

    `policy` may also be any function from an observation to an action. `expert` is such a function,
    its name or "random", and plays on the env or the run's env that comes first.

    An episode that has not ended after `max_steps` is cut there, and marked as capped. The
    run's own env uses the run's interpreter, unless `python` names another. `video` is an .mp4 or
    .gif file to write, and `record` is a folder that gets an NPZ file for each episode.
    """
    eval_spec = EvalSpec(
        episodes=values.checked("episodes", values.count(), episodes),
        max_steps=values.checked("max_steps", values.count(), max_steps),
        seed=values.checked("seed", values.count(0), seed),
    )
    with logs.showing(), ExitStack() as stack:
        recorder = None
        if video or record:
            from outpace.evaluation.recording import open_recorder  # Imports OpenCV and Pillow.

            recorder = stack.enter_context(open_recorder(video, record))
        if expert is None and callable(policy):
            policy, expert = None, policy
        elif expert is not None and env is None and not _is_a_run(policy):
            policy, env = None, policy
        if expert is None:
            agent = _agent_for(policy, env, checkpoint, stack)
            run_settings = agent._settings
            eval_spec = eval_spec._replace(sample=agent._samples(sample))
        else:
            agent, run_settings = None, _settings_for_expert(policy, env, stack)
            expert = stored.with_absolute_names(parse({"expert": expert}))["expert"]
        time_limit = run_settings.max_episode_steps
        args = files.pairs(env_arg, "--env-arg")
        python = parse({"python": python})["python"]
        if env is None:
            python = python or run_settings.python
            env, args = run_settings.env, run_settings.env_args | args
            stored.require_code({"env": env, "env_args": args}, ("env",))
        elif is_vector(env) and time_limit:  # A vector env may be unable to reset one instance.
            eval_spec = eval_spec._replace(max_steps=min(eval_spec.max_steps, time_limit))
            time_limit = None
        settings = Settings.of(Preprocessing.select(run_settings.set_values())).updated(
            env=env,
            env_args=args,
            seed=eval_spec.seed,
            envs=1,
            hindsight=False,
            expert=expert,
            max_episode_steps=time_limit,
            python=python,
            step_timeout=run_settings.step_timeout if python else None,
        )
        kind = allowed_kinds(settings.without("action_delay"))[0]
        with closing(factory.open_host(settings, kind, evaluates=True)) as host:
            is_seeded = factory.can_seed_every_episode(settings) and not host.steps_as_batch
            eval_spec = eval_spec._replace(seeds_every_episode=is_seeded)
            evaluation = _evaluate_on(agent, host, eval_spec, recorder)
        if recorder:
            recorder.finish()
        if capped := sum(row["capped"] for row in evaluation.rows):
            log.warning(
                "%d of the episodes were cut at %d steps. --max-steps changes that.",
                capped,
                eval_spec.max_steps,
            )
    return evaluation


def _is_a_run(policy: Any) -> bool:
    return isinstance(policy, Agent) or (
        isinstance(policy, str | os.PathLike) and RunFolder(policy).holds_a_run()
    )


def _agent_for(policy: Any, env: Any, checkpoint: str | int, stack: ExitStack) -> Agent:
    if isinstance(policy, Agent):
        if checkpoint != "latest":
            raise UsageError("This policy is loaded already. Give checkpoint to outpace.load.")
        return policy
    # Evaluation already runs the env that the config names, so trust its encoder too.
    folder = RunFolder(policy)
    stack.enter_context(folder.hinting_at_directory())
    encoder = (folder.runnable_settings() if env is None else folder.settings()).get("encoder")
    stored.require_code({"encoder": encoder}, ("encoder",))
    return load(policy, checkpoint=checkpoint, encoder=encoder)


def _settings_for_expert(policy: Any, env: Any, stack: ExitStack) -> Settings:
    """With a run, the expert gets the same env and preprocessing as the run's policy."""
    if policy is None:
        if env is None:
            raise UsageError(
                "Say which env the function plays on: outpace.evaluate(function, env)."
            )
        return Settings()
    if isinstance(policy, Agent):
        return policy._settings
    folder = RunFolder(policy)
    stack.enter_context(folder.hinting_at_directory())
    return Settings.of(folder.runnable_settings())


def _evaluate_on(
    agent: Agent | None, host: LocalHost, eval_spec: EvalSpec, recorder: EvalRecorder | None
) -> Evaluation:
    """With no agent, the host's expert plays."""
    spec, instances = host.spec, host.fixed_num_envs or 1
    trajectories = instances * spec.agents
    network, policy = None, cast(Policy, ExpertPolicy(spec, None))
    snapshot = Snapshot(0, {}, Normalizer.unknown(spec, enabled=False))
    if agent:
        if problem := agent._network.spec.mismatch(spec):
            raise UsageError(
                f"The policy does not fit this env: {problem}. Use one with its spaces."
            )
        snapshot = replace(
            agent._snapshot, normalizer=replace(agent._snapshot.normalizer, spec=spec)
        )
        network = replace(agent._network, spec=spec)
        policy = greedy_policy(network, snapshot, trajectories, eval_spec.seed)
    frame_queue = (
        recorder.start(network, snapshot, trajectories, eval_spec.episodes) if recorder else None
    )
    pool = host.evaluation_pool(instances, frame_queue)
    collector = Collector(pool, policy, rows_needed(1, trajectories, spec.frame_stack, endings=1))
    evaluation = run_episodes(collector, instances, snapshot, eval_spec, observer=recorder)
    assert evaluation is not None  # It has no deadline, and nothing halts the collector.
    return replace(evaluation, is_expert=agent is None)

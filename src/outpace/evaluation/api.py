"""Play whole episodes with a trained policy."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from outpace.algorithms.factory import greedy_policy
from outpace.collect import factory
from outpace.collect.collector import Collector
from outpace.collect.host import LocalHost
from outpace.config import files, stored, values
from outpace.config.plan import allowed_kinds
from outpace.config.schema import Settings, parse
from outpace.data.rollout import rows_needed
from outpace.evaluation.agent import Agent, load
from outpace.evaluation.episodes import MAX_STEPS, EvalSpec, Evaluation, play
from outpace.run.folder import RunFolder
from outpace.utils import logs
from outpace_worker.envs.factory import Preprocessing
from outpace_worker.envs.vector import is_vector
from outpace_worker.errors import UsageError

if TYPE_CHECKING:
    from outpace.evaluation.recording import EvalRecorder

EPISODES = 10

log = logging.getLogger("outpace")


def evaluate(
    policy: Agent | str | os.PathLike[str],
    env: Any = None,
    *,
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

    An episode that has not ended after `max_steps` is cut there, and marked as capped. The
    run's own env is played under the run's interpreter, unless `python` names another. `video`
    is an .mp4 or .gif file for both views, and `record` a folder for an NPZ of each episode.
    """
    match = EvalSpec(
        episodes=values.checked("episodes", values.count(), episodes),
        max_steps=values.checked("max_steps", values.count(), max_steps),
        seed=values.checked("seed", values.count(0), seed),
    )
    with logs.showing(), ExitStack() as stack:
        filming = None
        if video or record:
            from outpace.evaluation.recording import filming_to  # It loads OpenCV and Pillow.

            filming = stack.enter_context(filming_to(video, record))
        if not isinstance(policy, Agent):
            # Evaluating runs the env that the config names, so its encoder is trusted as well.
            folder = RunFolder(policy)
            stack.enter_context(folder.naming_its_directory())
            encoder = (folder.whole_settings() if env is None else folder.settings()).get("encoder")
            stored.require_code({"encoder": encoder}, ("encoder",))
            policy = load(policy, checkpoint=checkpoint, encoder=encoder)
        elif checkpoint != "latest":
            raise UsageError("This policy is loaded already. Give checkpoint to outpace.load.")
        match = match._replace(sample=policy._samples(sample))
        trained = policy._settings
        limit = trained.max_episode_steps
        args = files.pairs(env_arg, "--env-arg")
        python = parse({"python": python})["python"]
        if env is None:
            python = python or trained.python
            env, args = trained.env, trained.env_args | args
            stored.require_code({"env": env, "env_args": args}, ("env",))
        elif is_vector(env) and limit:  # It may not reset copies singly.
            match = match._replace(max_steps=min(match.max_steps, limit))
            limit = None
        settings = Settings.of(Preprocessing.among(trained.set_values())).updated(
            env=env,
            env_args=args,
            seed=match.seed,
            envs=1,
            hindsight=False,
            max_episode_steps=limit,
            python=python,
            step_timeout=trained.step_timeout if python else None,
        )
        kind = allowed_kinds(settings.without("action_delay"))[0]
        with closing(factory.open_host(settings, kind, evaluates=True)) as host:
            evaluation = _played(policy, host, match, filming)
        if filming:
            filming.finish()
        if capped := sum(row["capped"] for row in evaluation.rows):
            log.warning(
                "%d of the episodes were cut at %d steps. --max-steps changes that.",
                capped,
                match.max_steps,
            )
    return evaluation


def _played(
    agent: Agent, host: LocalHost, match: EvalSpec, filming: EvalRecorder | None
) -> Evaluation:
    spec, snapshot = host.spec, agent._snapshot
    if problem := agent._network.spec.mismatch(spec):
        raise UsageError(f"The policy does not fit this env: {problem}. Use one with its spaces.")
    instances = host.fixed_count or 1
    trajectories = instances * spec.agents
    snapshot = replace(snapshot, normalizer=replace(snapshot.normalizer, spec=spec))
    network = replace(agent._network, spec=spec)
    policy = greedy_policy(network, snapshot, trajectories, match.seed)
    frame_queue = (
        filming.begin(network, snapshot, trajectories, match.episodes) if filming else None
    )
    pool = host.evaluation_pool(instances, frame_queue)
    collector = Collector(pool, policy, rows_needed(1, trajectories, spec.frame_stack, endings=1))
    evaluation = play(collector, instances, snapshot, match, witness=filming)
    assert evaluation is not None  # Nothing halts it.
    return evaluation

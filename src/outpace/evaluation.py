"""Play whole episodes with a trained policy."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from outpace import display, hosting
from outpace.agent import Agent, greedy_policy, load
from outpace.collect import Collector, rows_needed
from outpace.config import files, stored, values
from outpace.config.schema import parse
from outpace.plan import allowed_kinds
from outpace.play import MAX_STEPS, Evaluation, Match, play
from outpace.pool import InlinePool, Pool
from outpace.run.folder import RunFolder
from outpace.workers.pool import WorkerPool
from outpace_worker.errors import UsageError
from outpace_worker.launch import Launcher, Preprocessing
from outpace_worker.vector import is_vector

if TYPE_CHECKING:
    from outpace.footage.filming import Filming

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
    match = Match(
        episodes=values.checked("episodes", values.count(), episodes),
        max_steps=values.checked("max_steps", values.count(), max_steps),
        seed=values.checked("seed", values.count(0), seed),
    )
    with display.showing(), ExitStack() as stack:
        filming = None
        if video or record:
            from outpace.footage.filming import filming_to  # It loads OpenCV and Pillow.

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
        settings: dict[str, Any] = {"max_episode_steps": None, **policy._settings}
        args = files.pairs(env_arg, "--env-arg")
        python = parse({"python": python})["python"]
        if env is None:
            python = python or settings.get("python")
            env, args = settings.get("env"), settings.get("env_args", {}) | args
            stored.require_code({"env": env, "env_args": args}, ("env",))
        elif is_vector(env) and settings["max_episode_steps"]:  # It may not reset copies singly.
            match = match._replace(max_steps=min(match.max_steps, settings["max_episode_steps"]))
            settings["max_episode_steps"] = None
        given = Preprocessing.among(settings) | {"env": env, "env_args": args, "seed": match.seed}
        given |= {
            "envs": 1,
            "hindsight": False,
            "python": python,
            "step_timeout": python and settings.get("step_timeout"),
        }
        kind = allowed_kinds(given | {"action_delay": 0})[0]
        with closing(hosting.open_host(given, kind, evaluates=True)) as host:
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


def _played(agent: Agent, host: hosting.Host, match: Match, filming: Filming | None) -> Evaluation:
    spec, snapshot = host.spec, agent._snapshot
    if problem := agent._network.spec.mismatch(spec):
        raise UsageError(f"The policy does not fit this env: {problem}. Use one with its spaces.")
    copies = host.fixed_count or 1
    streams = copies * spec.agents
    snapshot = replace(snapshot, normalizer=replace(snapshot.normalizer, spec=spec))
    network = replace(agent._network, spec=spec)
    policy = greedy_policy(network, snapshot, streams, match.seed)
    spool = filming.begin(network, snapshot, streams, match.episodes) if filming else None
    pool: Pool
    if isinstance(host, Launcher):
        pool = InlinePool(host.start(copies, try_native=False, spool=spool))
    else:
        host.hire([range(copies)])
        pool = WorkerPool(host, lock_step=True, spool=spool)
    collector = Collector(pool, policy, rows_needed(1, streams, spec.frame_stack, endings=1))
    evaluation = play(collector, copies, snapshot, match, witness=filming)
    assert evaluation is not None  # Nothing halts it.
    return evaluation

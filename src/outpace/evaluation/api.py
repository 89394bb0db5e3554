"""`outpace.evaluate`: run whole episodes with a trained policy, or with an expert."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from outpace.collect import factory
from outpace.collect.collector import Collector
from outpace.collect.host import LocalHost
from outpace.config import files, stored, values
from outpace.config.curriculum import set_lessons
from outpace.config.plan import allowed_kinds
from outpace.config.schema import Settings, parse
from outpace.data.rollout import rows_needed
from outpace.evaluation.agent import Agent
from outpace.evaluation.episodes import MAX_STEPS, EvalSpec, Evaluation, play
from outpace.evaluation.players import Player, counted_slots
from outpace.evaluation.saved import SavedPolicies
from outpace.run.folder import RunFolder
from outpace.utils import logs
from outpace_worker.envs.expert import RANDOM
from outpace_worker.envs.preprocessing import Preprocessing
from outpace_worker.envs.vector import is_vector
from outpace_worker.errors import UsageError

if TYPE_CHECKING:
    from outpace.evaluation.recording import EvalRecorder

EPISODES = 10

log = logging.getLogger("outpace")


def evaluate(
    run: Any = None,
    /,
    env: Any = None,
    *,
    policy: Any = None,
    expert: Any = None,
    opponent: Any = None,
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

    In place of the run there may be any function from an observation to an action. `expert` is
    such a function, its name or "random", and plays on the env or the run's env that comes first.
    After a run, `policy` names the one of its policies whose episodes count. `opponent` is a run,
    a loaded policy or an expert, and plays the other agents.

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
        played, name = (policy, None) if run is None else (run, policy)
        is_random = isinstance(played, str) and played == RANDOM and not _is_a_run(played)
        if expert is not None and env is not None and not _is_a_run(played):
            raise UsageError("With an expert, give a run or an env first, and no other function.")
        if expert is None and (callable(played) or is_random):
            played, expert = None, played
        elif expert is not None and env is None and not _is_a_run(played):
            played, env = None, played
        if isinstance(played, Agent) and name is None:
            name = played._name
        saved = None if expert is not None else _saved(played, env, checkpoint, stack)
        run_settings = saved.settings if saved else _settings_for_expert(played, env, stack)
        if saved:
            sample = (
                saved.sample if sample is None else values.checked("sample", values.flag, sample)
            )
            eval_spec = eval_spec._replace(sample=bool(sample))
        elif sample is not None or checkpoint != "latest":
            raise UsageError("An expert has no checkpoint, and does not sample. Leave those out.")
        opponents_policies, expert = _opponent_and_expert(opponent, expert, stack)
        expert = stored.with_absolute_names(parse({"expert": expert}))["expert"]
        time_limit = run_settings.max_episode_steps
        args = files.pairs(env_arg, "--env-arg")
        python = parse({"python": python})["python"]
        curriculum = None if env is not None or args else run_settings.curriculum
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
            player = Player.of(saved, host.spec, "policy")
            rival = (
                None if opponent is None else Player.of(opponents_policies, host.spec, "opponent")
            )
            parts = counted_slots(host.spec, name, rival is not None)
            collector = _collector(host, player, rival, eval_spec, recorder)
            if curriculum:
                collector.reset(eval_spec.seed)  # A parameter may need an episode to be set in.
                set_lessons(curriculum, _lessons_reached(saved, played), collector.call)
            evaluation = _play(collector, host, player, rival, parts, eval_spec, recorder)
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


def _saved(policy: Any, env: Any, checkpoint: str | int, stack: ExitStack) -> SavedPolicies:
    if isinstance(policy, Agent):
        if checkpoint != "latest":
            raise UsageError("This policy is loaded already. Give checkpoint to outpace.load.")
        return replace(policy._whole, sample=policy.sample)
    if policy is None:
        raise UsageError("Say what to evaluate: a run, a loaded policy or a function.")
    # Evaluation already runs the env that the config names, so trust its encoder too.
    folder = RunFolder(policy)
    stack.enter_context(folder.hinting_at_directory())
    encoder = (folder.runnable_settings() if env is None else folder.settings()).get("encoder")
    stored.require_code({"encoder": encoder}, ("encoder",))
    return SavedPolicies.read(policy, checkpoint, encoder)


def _lessons_reached(saved: SavedPolicies | None, run: Any) -> dict[str, int]:
    """An expert plays the same lesson as the run's policy."""
    saved = saved or (run._whole if isinstance(run, Agent) else None)
    source = saved or RunFolder(run).checkpoints.latest()
    return source.progress.lessons if source else {}


def _opponent_and_expert(
    opponent: Any, expert: Any, stack: ExitStack
) -> tuple[SavedPolicies | None, Any]:
    """An opponent that is no run is played as the env's expert."""
    is_code = callable(opponent) or (
        isinstance(opponent, str) and (opponent == RANDOM or ":" in opponent[2:])
    )
    if opponent is None or _is_a_run(opponent) or not is_code:
        return None if opponent is None else _saved(opponent, None, "latest", stack), expert
    if expert not in (None, opponent):
        raise UsageError("Only one side can be a function or random. Give a run for the other.")
    return None, opponent


def _settings_for_expert(policy: Any, env: Any, stack: ExitStack) -> Settings:
    """With a run, the expert gets the same env and preprocessing as the run's policy."""
    if policy is None:
        if env is None:
            raise UsageError(
                "Say which env the function plays on: outpace.evaluate(function, env)."
            )
        return Settings()
    if isinstance(policy, Agent):
        return policy._whole.settings
    folder = RunFolder(policy)
    stack.enter_context(folder.hinting_at_directory())
    return Settings.of(folder.runnable_settings())


def _collector(
    host: LocalHost, player: Player, opponent: Player | None, eval_spec: EvalSpec,
    recorder: EvalRecorder | None,
) -> Collector:  # fmt: skip
    spec, instances = host.spec, host.fixed_num_envs or 1
    trajectories, frame_queue = instances * spec.agents, None
    if opponent:
        policy = player.policy_against(opponent, trajectories, eval_spec.seed)
    else:
        policy = player.policy(trajectories, eval_spec.seed)
    if recorder:
        frame_queue = recorder.start(
            player.network, player.snapshot, trajectories, eval_spec.episodes
        )
    pool = host.evaluation_pool(instances, frame_queue)
    return Collector(pool, policy, rows_needed(1, trajectories, spec.frame_stack, endings=1))


def _play(
    collector: Collector, host: LocalHost, player: Player, opponent: Player | None,
    parts: list[tuple[bool, ...]], eval_spec: EvalSpec, recorder: EvalRecorder | None,
) -> Evaluation:  # fmt: skip
    """The episodes are divided among the `parts`, so that a policy plays each side as often."""
    rows: list[dict[str, Any]] = []
    margins: list[float] = []
    for index, slots in enumerate(parts[: eval_spec.episodes]):
        episodes = len(range(index, eval_spec.episodes, len(parts)))
        snapshot = player.snapshot_against(opponent, slots) if opponent else player.snapshot
        part = eval_spec._replace(episodes=episodes, counted=slots)
        played = play(collector, host.fixed_num_envs or 1, snapshot, part, observer=recorder)
        assert played is not None  # It has no deadline, and nothing halts the collector.
        rows, margins = rows + played.rows, margins + played.margins
    if not rows:
        raise UsageError("No agent of that policy took part. Name another, or play more episodes.")
    evaluation = Evaluation.of(rows, eval_spec.episodes, eval_spec.sample)
    if opponent:
        won, drawn, lost = (float(np.mean(np.sign(margins) == sign)) for sign in (1, 0, -1))
        evaluation = replace(evaluation, won=won, drawn=drawn, lost=lost)
    return replace(evaluation, is_expert=player.network is None)

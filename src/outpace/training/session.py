"""One session of a run: plan it, build the learner and the collector, and run the loop."""

from __future__ import annotations

import faulthandler
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from outpace.collect.collector import RolloutSource
from outpace.collect.host import CollectorConfig
from outpace.config import defaults, stored
from outpace.config.schema import Settings
from outpace.data.env_weights import EnvWeights
from outpace.data.snapshot import Snapshot
from outpace.demos.load import load_demonstrations
from outpace.evaluation.periodic import Evaluator
from outpace.planner.measurements import CrashRisk
from outpace.planner.memory import rollout_capacity
from outpace.planner.planned_run import PlannedRun
from outpace.planner.planner import plan_run
from outpace.processes import trainer_state
from outpace.run import journal
from outpace.run.budget import Budget
from outpace.run.checkpoints import Checkpoint
from outpace.run.folder import RunFolder
from outpace.run.progress import WINDOW, Progress
from outpace.run.summary import Run
from outpace.stalls.monitor import LearningMonitor
from outpace.stalls.several_monitors import SeveralMonitors
from outpace.training.banner import banner_lines, change_lines
from outpace.training.callback import Callbacks
from outpace.training.curriculum import Curriculum
from outpace.training.imitation import Imitation
from outpace.training.learner_setup import build_learners, inherit
from outpace.training.loop import Loop
from outpace.training.progress_bar import showing_progress
from outpace.training.run_writer import RunWriter
from outpace.training.self_play import SelfPlay
from outpace.utils.machine import free_memory
from outpace.viewer.capture import capturing
from outpace.viewer.server_process import server_process
from outpace_worker.envs.seeds import instance_seed

log = logging.getLogger("outpace")


class Restart(NamedTuple):
    """What a trainer takes over from one that crashed during the same command."""

    seconds: float  # The run's total seconds at which to stop.
    restarts: int
    stopped_by: str | None  # Set if training had ended, and the env crashed as it was closed.


class SessionOptions(NamedTuple):
    """What belongs to this call, and not to the run."""

    began: float
    watch: bool = False
    should_prune: Callable[[dict[str, Any]], bool] | None = None  # Called with each row of metrics.
    is_in_script: bool = False  # Then nothing starts the trainer again after a crash.
    has_crashed: bool = False
    restart: Restart | None = None  # Set if it crashed after training had begun.


def run_session(
    folder: RunFolder,
    user_settings: dict[str, Any],
    resumed: Checkpoint | None,
    options: SessionOptions,
    new: bool,
) -> Run:
    """Train until the budget is spent. A `new` run's folder appears only once it can start."""
    if options.is_in_script and not faulthandler.is_enabled():
        faulthandler.enable(2)  # Never disabled, since that would undo a simulator's handlers.
    start, directory = resumed, os.getcwd()  # Read before an env can change it.
    if start is None:
        start, user_settings = inherit(user_settings)
    settings, encoder = prepare_settings(user_settings)
    callbacks = None if settings.callback is None else Callbacks(settings.callback)
    will_render = bool(options.watch or settings.video_every)
    risk = CrashRisk(options.is_in_script, will_render, options.has_crashed)

    with ExitStack() as stack:
        planned = plan_run(settings, encoder, stack, risk)
        session = _Session(folder, planned, resumed, options, stack)
        session.build(start)
        if new:
            stack.enter_context(folder.locked())
            folder.refuse_if_occupied()
        return session.run(session.make_loop(callbacks, directory))


def prepare_settings(user_settings: dict[str, Any]) -> tuple[Settings, Any]:
    """Return the settings that the first env needs, and the user's encoder if there is one."""
    stored.require_code(user_settings)
    # Before any env runs, since one may change the working directory.
    user_settings = stored.with_absolute_names(user_settings)
    encoder = stored.loaded(user_settings.get("encoder"), "encoder")
    return defaults.before_launch(user_settings), encoder


class _Session:
    def __init__(
        self,
        folder: RunFolder,
        planned: PlannedRun,
        resumed: Checkpoint | None,
        options: SessionOptions,
        stack: ExitStack,
    ) -> None:
        self._folder, self._planned, self._options, self._stack = folder, planned, options, stack
        config = planned.config
        progress = replace(resumed.progress if resumed else Progress(), cluster=None)
        progress.stopped_by = None
        self._progress, self._budget = progress, Budget.of(config, progress)
        # Each session has its own seed, or a resumed run would repeat its first episodes.
        self._seed = instance_seed(config.seed, progress.steps)
        if restart := options.restart:
            self._budget = replace(self._budget, seconds=restart.seconds)
            progress.restarts = restart.restarts
            self._seed = instance_seed(self._seed, restart.restarts)
        # Then fast env instances give more steps than slow ones.
        self._is_ragged = planned.plan.workers > 0 and not config.deterministic

    def build(self, start: Checkpoint | None) -> None:
        """Do all that can fail before anything is written to the run folder."""
        planned, folder = self._planned, self._folder
        config, network, plan = planned.config, planned.network, planned.plan
        capacity = rollout_capacity(config, network, plan.kind, plan.overlap, free_memory())
        steps_left = self._budget.steps - self._progress.steps
        will_lag = plan.overlap or self._is_ragged
        self._plays_itself = SelfPlay.applies(config, network.spec)
        self._learners = build_learners(
            config, network, plan, folder, start, steps_left, will_lag, self._stack
        )
        demonstrations = self._add_demonstrations()
        setup = CollectorConfig(
            config=config,
            plan=plan,
            network=network,
            snapshot=self._learners.whole.snapshot(),
            capacity=capacity,
            seed=self._seed,
            max_steps=steps_left,
            frame_queue=str(folder.live),
        )
        self._collector = planned.host.collector(setup)
        self._collector.reset(self._seed)
        self._evaluator = None
        if config.eval_every:
            self._evaluator = self._make_evaluator(self._collector, setup.snapshot)
        self._banner = self._banner_lines() + demonstrations

    def make_loop(self, callbacks: Callbacks | None, directory: str) -> Loop:
        planned, progress, evaluator = self._planned, self._progress, self._evaluator
        progress.plan = planned.record()
        progress.startup_seconds = perf_counter() - self._options.began
        config, spec, learners = planned.config, planned.network.spec, self._learners
        details = {
            "plan": progress.plan,
            "lines": self._banner,
            "directory": directory,
            "policies": list(planned.network.policies),
        }
        opponents = self._folder.opponents.all()
        writer = RunWriter(self._folder, config, progress, learners.replays, opponents, details)
        self._stack.enter_context(closing(writer))
        self._report_to_parent(writer)
        self._banner += change_lines(writer.changes)
        needs_weights, announce = self._is_ragged and not learners.replays, writer.log_decision
        # Evaluating on the training envs would look like a slowdown.
        shares_envs = evaluator is not None and not evaluator.has_own_env
        imitation = self_play = None
        if config.imitates:
            learner, steps = learners.by_policy[None], self._demonstrated_steps
            imitation = Imitation(config, self._budget, progress, learner, steps, announce)
        if self._plays_itself:
            self_play = SelfPlay(config, spec, progress, opponents, announce)
        return Loop(
            imitation=imitation,
            self_play=self_play,
            curriculum=Curriculum(config, spec, progress, announce) if config.curriculum else None,
            config=config,
            budget=self._budget,
            collector=self._collector,
            learner=learners.whole,
            monitor=self._make_monitor(announce),
            writer=writer,
            progress=progress,
            callbacks=callbacks,
            evaluator=evaluator,
            env_weights=EnvWeights(planned.plan.envs) if needs_weights else None,
            overlap=planned.plan.overlap,
            cores=learners.cores,
            on_metrics=None if shares_envs else planned.on_metrics,
            should_prune=self._options.should_prune,
        )

    def run(self, loop: Loop) -> Run:
        folder, host, options = self._folder, self._planned.host, self._options

        def add_to_journal(event: str, cause: str) -> None:
            with suppress(OSError):  # The run writer reports a full disk.
                journal.append(folder.journal, event, loop.position()[0], cause=cause)

        host.faults.listen(partial(add_to_journal, journal.FAULT))
        self._stack.enter_context(capturing(folder, self._planned, loop, bool(options.restart)))
        if options.watch:
            self._banner.append(self._stack.enter_context(server_process(folder)))
            if not log.isEnabledFor(logging.INFO):  # Even a quiet run must say where its page is.
                print(self._banner[-1], file=sys.stderr, flush=True)
        try:
            with showing_progress(loop):
                run = loop.run(lambda: log.info("%s", "\n".join(self._banner)))
        except Exception as error:
            add_to_journal(journal.ERROR, str(error))
            raise
        if run.stopped_by != "signal":
            host.report_last_faults()
        return run

    def _add_demonstrations(self) -> list[str]:
        """Give the learner those that it still needs. Return the lines for the banner."""
        config, progress = self._planned.config, self._progress
        self._demonstrated_steps, is_new = 0, progress.pretrained_at is None
        if not (config.demos and (is_new or progress.imitation_weight)):
            return []
        found = load_demonstrations(config, self._planned.network, free_memory())
        self._demonstrated_steps = found.steps
        self._learners.by_policy[None].add_demonstrations(
            found.rollouts, bool(found.returns), is_new
        )
        if config.expert is None:
            progress.expert_returns = found.returns[:WINDOW]
        return [f"  {found.description}"]

    def _make_monitor(self, announce: Callable[[Any], None]) -> LearningMonitor | SeveralMonitors:
        config, progress = self._planned.config, self._progress
        learners, untrained = self._learners.by_policy, self._learners.untrained
        if untrained.policies:
            return SeveralMonitors(config, progress, learners, untrained, announce)
        return LearningMonitor(config, progress, learners[None], untrained, announce)

    def _make_evaluator(self, collector: RolloutSource, snapshot: Snapshot) -> Evaluator:
        planned, best = self._planned, self._folder.checkpoints.best()
        evaluator = Evaluator(
            planned.config, planned.network, planned.plan, collector, self._progress, best
        )
        self._stack.callback(evaluator.close)
        evaluator.make_own_env(
            snapshot, planned.allows_another_instance, planned.host.resolved_env_args
        )
        return evaluator

    def _banner_lines(self) -> list[str]:
        planned, replay = self._planned, self._learners.replays.get(None)
        lines = banner_lines(
            planned.config, planned.network, planned.plan, planned.host.is_native, replay
        )
        lines += [f"  {reason}" for reason in planned.reasons]
        if self._evaluator:
            has_own_env = self._evaluator.has_own_env
            where = "on an env instance of its own" if has_own_env else "between rollouts"
            lines.append(f"  Evaluation runs {where}.")
        return lines

    def _report_to_parent(self, writer: RunWriter) -> None:
        """What the parent process needs in order to restart this session after a crash."""
        planned, progress = self._planned, self._progress
        session = {
            "planned": {key: progress.plan[key] for key in planned.planned_keys},
            "may_use_workers": planned.config.plan == "auto" and planned.config.workers != 0,
            "envs": planned.plan.envs,
            "seconds": self._budget.seconds,
            "steps": progress.steps,
            "episodes": progress.episodes,
        }
        trainer_state.report(session=session, saved=writer.position())

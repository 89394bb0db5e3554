"""One session of a run: start the envs, build the parts, and hand them to the loop."""

from __future__ import annotations

import faulthandler
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from outpace.collect.collector import Collector, RolloutSource
from outpace.collect.env_workers import EnvWorkers
from outpace.collect.factory import Host
from outpace.collect.inline_pool import RestartingPool
from outpace.collect.ray.supervisor import RaySupervisor
from outpace.config import defaults, stored
from outpace.config.schema import Settings
from outpace.data.env_weights import EnvWeights
from outpace.evaluation.periodic import Evaluator
from outpace.planner.measurements import CrashRisk
from outpace.planner.memory import rollout_capacity
from outpace.planner.planner import plan_run
from outpace.planner.ray import RayPlannedRun
from outpace.processes import trainer_state
from outpace.run import journal
from outpace.run.budget import Budget
from outpace.run.checkpoints import Checkpoint
from outpace.run.folder import RunFolder
from outpace.run.progress import Progress
from outpace.run.summary import Run
from outpace.training.banner import banner_lines
from outpace.training.callback import Callback
from outpace.training.learner_setup import build_learner, inherit
from outpace.training.loop import Loop
from outpace.training.progress_bar import showing_progress
from outpace.training.run_writer import RunWriter
from outpace.utils.machine import free_memory
from outpace.viewer.capture import capturing
from outpace.viewer.server_process import server_process
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.seeds import instance_seed

log = logging.getLogger("outpace")


class Restart(NamedTuple):
    """What a trainer takes over from the one that crashed in the same command."""

    seconds: float  # The run's total at which to stop.
    restarts: int
    stopped_by: str | None  # If training had ended, and the env crashed as it was closed.


class SessionOptions(NamedTuple):
    """What belongs to this call, and not to the run."""

    began: float
    watch: bool = False
    is_hopeless: Callable[[dict[str, Any]], bool] | None = None  # Asked with each row of metrics.
    is_in_a_script: bool = False  # Then nothing starts the trainer again after a crash.
    has_crashed: bool = False
    restart: Restart | None = None  # If it crashed after training had begun.


def run_session(
    folder: RunFolder,
    given: dict[str, Any],
    resumed: Checkpoint | None,
    launch: SessionOptions,
    new: bool,
) -> Run:
    """Train until the budget is spent. A `new` run's folder appears only once it can start."""
    if launch.is_in_a_script and not faulthandler.is_enabled():
        faulthandler.enable(2)  # For good: to disable it would undo a simulator's own handlers.
    start, directory = resumed, os.getcwd()  # Before an env can change it.
    if start is None and given.get("init_from"):
        start, given = inherit(given)
    settings, encoder = prepared(given)
    callback = None if settings.callback is None else Callback(settings.callback)
    will_render = bool(launch.watch or settings.video_every)
    risk = CrashRisk(launch.is_in_a_script, will_render, launch.has_crashed)

    with ExitStack() as stack:
        arranged = (
            RayPlannedRun(settings, encoder, stack)
            if settings.ray
            else plan_run(settings, encoder, stack, risk)
        )
        host, network = arranged.host, arranged.job.network
        config, plan = arranged.config, arranged.plan
        capacity = rollout_capacity(config, network, plan.kind, plan.overlap, free_memory())
        progress = replace(resumed.progress if resumed else Progress(), cluster=None)
        progress.stopped_by = None
        budget = Budget.of(config, progress)
        if launch.restart:
            budget = replace(budget, seconds=launch.restart.seconds)
            progress.restarts = launch.restart.restarts
        steps_left = budget.steps - progress.steps
        # Each session has seeds of its own, or a resumed run would replay its first episodes.
        seed = instance_seed(config.seed, progress.steps)
        seed = instance_seed(seed, progress.restarts) if launch.restart else seed

        is_ragged = plan.workers > 0 and not config.deterministic
        learner, replay, cores = build_learner(
            config, network, plan, folder, start, steps_left, plan.overlap or is_ragged, stack
        )
        collector = arranged.collector(
            learner.snapshot(),
            capacity=capacity,
            seed=seed,
            most_steps=steps_left,
            frame_queue=str(folder.live),
        )
        collector.reset(seed)
        lines = banner_lines(config, network, plan, host.is_native, replay)
        lines += [f"  {reason}" for reason in arranged.reasons]
        evaluator = None
        if config.eval_every:
            best = folder.checkpoints.best()
            evaluator = Evaluator(config, network, plan, collector, progress, best)
            stack.callback(evaluator.close)
            evaluator.make_own_env(
                learner.snapshot(), arranged.allows_another_instance, host.resolved_env_args
            )
            where = "on a copy of its own" if evaluator.has_own_env else "between rollouts"
            lines.append(f"  Evaluation runs {where}.")

        if new:
            stack.enter_context(folder.locked())
            folder.refuse_if_occupied()
        progress.plan, progress.startup_seconds = arranged.record(), perf_counter() - launch.began
        details = {"plan": progress.plan, "lines": lines, "directory": directory}
        recorder = stack.enter_context(
            closing(RunWriter(folder, config, progress, replay, details))
        )
        session = {
            "planned": {key: progress.plan[key] for key in progress.plan.get("planned", ())},
            "may_use_workers": config.plan == "auto" and config.workers != 0,
            "envs": plan.envs,
            "seconds": budget.seconds,
            "steps": progress.steps,
            "episodes": progress.episodes,
        }
        trainer_state.report(session=session, saved=recorder.position())
        balance = EnvWeights(plan.envs) if is_ragged and replay is None else None
        borrows = evaluator is not None and not evaluator.has_own_env
        loop = Loop(
            config=config,
            budget=budget,
            collector=collector,
            learner=learner,
            recorder=recorder,
            progress=progress,
            callback=callback,
            evaluator=evaluator,
            balance=balance,
            overlap=plan.overlap,
            cores=cores,
            on_row=None if borrows else arranged.on_row,  # Its time would look like a slowdown.
            is_hopeless=launch.is_hopeless,
        )
        restarter = _restarter(host, collector)

        def journal_fault(cause: str) -> None:
            with suppress(OSError):
                journal.append(folder.journal, journal.FAULT, loop.position()[0], cause=cause)

        def pids() -> list[int]:
            workers = host.workers if isinstance(host, EnvWorkers) else []
            return [worker.process.pid for worker in workers if worker.process]

        restarter.verdicts.listen(journal_fault)
        stack.enter_context(capturing(folder, loop, network, pids, launch.restart is not None))
        if launch.watch:
            lines.append(stack.enter_context(server_process(folder)))
            if not log.isEnabledFor(logging.INFO):  # Even a quiet run must say where its page is.
                print(lines[-1], file=sys.stderr, flush=True)
        with showing_progress(loop):
            run = loop.run(lambda: log.info("%s", "\n".join(lines)))
        if run.stopped_by != "signal" and not isinstance(restarter, RaySupervisor):
            restarter.tell_last_faults()
        return run


def prepared(given: dict[str, Any]) -> tuple[Settings, Any]:
    """The settings with all that the first env needs, and the user's encoder if there is one."""
    stored.require_code(given)
    # Before any env runs, since one may change the working directory.
    given = stored.with_absolute_names(given)
    encoder = stored.loaded(given.get("encoder"), "encoder")
    return defaults.before_launch(given), encoder


def _restarter(
    host: Host | RaySupervisor, collector: RolloutSource
) -> EnvWorkers | RaySupervisor | RestartingPool:
    """What replaces a copy that fails."""
    if not isinstance(host, EnvFactory):
        return host
    assert isinstance(collector, Collector)
    assert isinstance(collector.pool, RestartingPool)
    return collector.pool

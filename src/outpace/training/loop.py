"""The training loop: collect, learn, log, and save however it ends.

Envs are driven from the calling thread. With overlap, updates and checkpoints run on a second one,
in order, and only that thread changes the run's progress until the loop has waited for it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from outpace.algorithms.base import RolloutLearner
from outpace.collect.collector import RolloutSource
from outpace.config.schema import Config
from outpace.data.env_weights import EnvWeights
from outpace.data.episode import Episode
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.evaluation.best import final_check, random_play
from outpace.evaluation.periodic import Evaluator
from outpace.run.budget import Budget, rollout_steps
from outpace.run.phases import with_learning
from outpace.run.progress import Progress
from outpace.run.summary import Run
from outpace.stalls.monitor import LearningMonitor
from outpace.stalls.several_monitors import SeveralMonitors
from outpace.training.callback import Callbacks
from outpace.training.curriculum import Curriculum
from outpace.training.imitation import Imitation
from outpace.training.run_writer import RunWriter
from outpace.training.self_play import SelfPlay
from outpace.utils.signals import stopping_on_signals
from outpace.utils.threads import Cores
from outpace_worker.envs.expert import STOP_ASKING
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.errors import EnvError, OutpaceError

Result = TypeVar("Result")
Row = dict[str, Any]

_OVERTIME = 0.1  # The share of a session's time limit by which its last evaluation may pass it.


class _Collected(NamedTuple):
    rollout: Rollout
    steps: int
    planned: int
    episodes: list[Episode]
    seconds: dict[str, float]
    was_halted: bool


class _LearnerState(NamedTuple):
    snapshot: Snapshot
    optimizer: dict[str, Any]


@dataclass(kw_only=True)
class Loop:
    config: Config
    budget: Budget
    collector: RolloutSource
    learner: RolloutLearner
    monitor: LearningMonitor | SeveralMonitors
    writer: RunWriter
    progress: Progress
    callbacks: Callbacks | None
    evaluator: Evaluator | None
    env_weights: EnvWeights | None  # Where env instances give unequal numbers of steps.
    overlap: bool
    cores: Cores
    on_metrics: Callable[[Row, Progress], None] | None
    should_prune: Callable[[Row], bool] | None
    imitation: Imitation | None
    self_play: SelfPlay | None
    curriculum: Curriculum | None

    def __post_init__(self) -> None:
        self._keep_last_good()
        self._steps_before, self._restarts_before = self.progress.steps, self.progress.restarts
        self._clock_zero = perf_counter() - self.progress.seconds
        self._deadline = self._clock_zero + self.budget.seconds
        self._allowed_seconds = self.budget.seconds - self.progress.seconds
        self._learner_thread = ThreadPoolExecutor(1, "outpace-learner") if self.overlap else None
        self._update: Future[Row] | None = None
        self._saving: Future[None] | None = None
        self._idle_since: float | None = None  # When collection began to wait for the update.
        self._stopped_by: str | None = None
        self._was_signalled = self._is_in_last_save = False
        self._is_evaluating = False  # On the training envs. Those steps do not count.
        self.is_waiting_for_envs = False
        self.calls: list[tuple[str, Any, Any]] = []  # To repeat on the live page's env instance.
        self._asks_expert = self.config.expert is not None

    def position(self) -> tuple[int, float]:
        """The run's steps and seconds at this instant, for a display on another thread."""
        steps = self._steps_before + self.collector.steps
        return (
            self.progress.steps if self._is_evaluating else steps,
            perf_counter() - self._clock_zero,
        )

    def snapshot(self) -> Snapshot:
        """The newest policy. Any thread may ask."""
        return self._last_good.snapshot

    def run(self, announce: Callable[[], None]) -> Run:
        """From the moment of `announce`, a signal saves the run."""
        with stopping_on_signals(self._halt, lambda: self._is_in_last_save):
            try:
                announce()
                stopped_by = self._train()
            except BaseException as error:
                # A signal to the whole job also reaches the simulator, and then the env raises.
                was_signalled = self.collector.halt and isinstance(error, EnvError)
                if not (was_signalled or isinstance(error, KeyboardInterrupt)):
                    with contextlib.suppress(OutpaceError):  # The first error is the one to report.
                        self._finish("error")
                    raise
                stopped_by = "signal"
            return self._finish(stopped_by)

    def _train(self) -> str:
        imitation, curriculum = self.imitation, self.curriculum
        if curriculum:
            curriculum.begin(self._call)
            self._reset_envs()
        if imitation and imitation.needs_pretraining and not imitation.expert_plays:
            self._pretrain(imitation)
        self._load_policy()
        while True:
            collected = self._collect()
            self._await_update()
            if self._stopped_by:
                return self._stopped_by
            steps, seconds = self.position()
            is_last = steps >= self.budget.steps or seconds >= self.budget.seconds
            # Only after an episode has ended. Evaluation cuts episodes, so none might ever end.
            evaluates_here = bool(
                collected.episodes and self.evaluator and self.evaluator.needs_training_envs(steps)
            )
            may_reset = not self._expert_plays and self.monitor.may_need_reset(
                collected.rollout, collected.episodes
            )
            waits = is_last or evaluates_here or may_reset or collected.was_halted
            hands_over = self._expert_plays and bool(
                imitation and imitation.expert_has_played_enough(steps, seconds)
            )
            has_new_lesson = bool(curriculum and curriculum.needs_reset)
            waits = waits or hands_over or has_new_lesson or not self.overlap
            self._set_idle(waits)
            self._update = self._submit(self._learn, collected)
            if waits:
                self._await_update()
                if self._stopped_by or self.collector.halt:
                    return self._stopped_by or "signal"
                if reason := self.budget.spent(self.progress):
                    return reason
            if hands_over and imitation:
                self._pretrain(imitation)
            elif evaluates_here and self.evaluator:
                self._evaluate_on_training_envs(self.evaluator)
            elif curriculum and curriculum.needs_reset and waits:
                curriculum.needs_reset = False
                self._reset_envs()
            elif may_reset and self.monitor.decides_to_reset():
                self._reset_envs()

    @property
    def _expert_plays(self) -> bool:
        return bool(self.imitation and self.imitation.expert_plays)

    def _pretrain(self, imitation: Imitation) -> None:
        began, self.cores.are_all_free = perf_counter(), True
        imitation.pretrain(perf_counter, lambda: self.collector.halt)
        self._keep_last_good()
        self.progress.phase_seconds["learning"] += perf_counter() - began
        self._trace("update", began)
        self.cores.are_all_free = False
        if not self.collector.halt:  # No episode is part the expert's and part the policy's.
            self._reset_envs()

    def _load_policy(self) -> None:
        snapshot = self.snapshot()
        self.collector.load(self.self_play.for_acting(snapshot) if self.self_play else snapshot)

    def _reset_envs(self) -> None:
        self.collector.reset(instance_seed(self.config.seed, self.progress.steps))
        self._load_policy()

    def _evaluate_on_training_envs(self, evaluator: Evaluator) -> None:
        snapshot, steps = self.snapshot(), self.progress.steps
        self._is_evaluating, began = True, perf_counter()
        evaluator.evaluate_on_training_envs(snapshot, steps, self._deadline)
        self._trace("evaluation", began)
        self._is_evaluating = False
        if not self.collector.halt:
            self._reset_envs()
        self.collector.take_seconds()  # Those seconds were not training.

    def _collect(self) -> _Collected:
        collector, done = self.collector, self.position()[0]
        planned, began = rollout_steps(self.config, done), perf_counter()
        self.is_waiting_for_envs = True
        rollout = collector.collect(
            int(min(planned, self.budget.steps - done)),
            self._deadline,
            # New weights are used at once, unless timing must not change the result.
            self._take_any_update if self._update and not self.config.deterministic else None,
        )
        self.is_waiting_for_envs = False
        steps, episodes = self.position()[0] - done, collector.take_episodes()
        seconds = collector.take_seconds()
        self._trace("rollout", began, steps=steps, **seconds)
        return _Collected(rollout, steps, planned, episodes, seconds, collector.halt)

    def _take_any_update(self) -> None:
        if self._update and self._update.done():
            self._await_update()

    def _await_update(self) -> None:
        """Act on the update that is under way: new weights, the callback, perhaps a checkpoint."""
        if self._update is None:
            return
        if self._idle_since is None:
            self._set_idle(True)
        row, self._update = self._update.result(), None
        self._load_policy()
        if self.collector.halt:
            return
        if self._asks_expert and self.imitation and self.imitation.has_ended:
            self._asks_expert = False
            self.collector.call(STOP_ASKING)
        if self.curriculum:
            self.curriculum.advance(self.budget.share_done(self.config, self.progress), self._call)
        has_updated = "learning_rate" in row
        self._log_evaluations()
        callbacks = self.callbacks if has_updated else None
        if callbacks and callbacks.run(row, self.writer.path, self._call):
            self._stopped_by = "callback"
        elif self.budget.has_return(self.progress):
            self._stopped_by = "return"
        elif self.should_prune and self.should_prune(row) and not self.budget.spent(self.progress):
            self._stopped_by = "pruned"
        self.collector.halt |= self._stopped_by is not None
        self.writer.flush_if_due()  # Only now, since the row has what the callbacks logged.
        if self._saving and self._saving.done():
            self._saving.result()  # A full disk ends the run.
        is_over = self._stopped_by or self.budget.spent(self.progress)
        if not is_over and self.writer.checkpoint_is_due():
            self._saving = self._submit(self._save, self._last_good)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        results = self.collector.call(method, *args, **kwargs)
        self.calls.append((method, args, kwargs))
        if self.evaluator:
            self.evaluator.repeat_call(method, args, kwargs)
        return results

    def _learn(self, collected: _Collected) -> Row:
        """One update, and its row of metrics."""
        acting_snapshot, update_metrics, began = self.snapshot(), {}, perf_counter()
        is_check_due = False
        if self.imitation:
            own_episodes = self.imitation.observe(collected.rollout, collected.episodes)
            collected = collected._replace(episodes=own_episodes)
        if self.env_weights and collected.steps:
            self.env_weights.weigh(collected.rollout)
        has_own_steps = collected.steps > 0
        if self.self_play:
            rollout, own_episodes = self.self_play.observe(collected.rollout, collected.episodes)
            collected = collected._replace(rollout=rollout, episodes=own_episodes)
            has_own_steps = len(rollout.steps()) > 0
        if has_own_steps:
            steps = self.progress.steps + collected.steps
            if not self._expert_plays:
                is_check_due = self.monitor.observe(collected.rollout, collected.episodes, steps)
            self.learner.observe(collected.rollout)
        # After a signal there may be only seconds left to save.
        if has_own_steps and not (collected.was_halted or self.collector.halt):
            # A rollout that was cut to a few steps gets a smaller learning rate.
            share = min(1.0, collected.steps / min(collected.planned, self.config.minibatch))
            update_metrics = self.learner.step(
                self.budget.rate_scale(self.config, self.progress) * share
            )
            self._keep_last_good()
        row = self._advance(collected, update_metrics, began)
        if self.imitation:
            row["imitation_weight"] = self.progress.imitation_weight
            self.imitation.advance(collected.steps)
        if is_check_due and update_metrics:
            share_done = self.budget.share_done(self.config, self.progress)
            if self.monitor.check(update_metrics, share_done):
                self._keep_last_good()
        if self.self_play and not self._expert_plays:
            self.self_play.advance(self.snapshot())
            self.self_play.judge()
        self._trace("update", began, steps=row["steps"])
        if collected.steps:
            self.writer.log(row, acting_snapshot)
            if self.on_metrics:
                self.on_metrics(row, self.progress)
        if self.evaluator and update_metrics:
            self.evaluator.offer(self.snapshot(), self.progress.steps)
        return row

    def _log_evaluations(self) -> None:
        while self.evaluator and self.evaluator.results:
            result = self.evaluator.results.popleft()
            self.writer.log_evaluation(*result)
            if self.callbacks and self.progress.stopped_by not in ("signal", "error"):
                self.callbacks.on_evaluation(result.steps, result.evaluation)

    def _advance(
        self, collected: _Collected, update_metrics: dict[str, float], began: float
    ) -> Row:
        """Bring the counters up to date, and return the row of metrics."""
        progress, idle_since, now = self.progress, self._idle_since, perf_counter()
        seconds = now - self._clock_zero - progress.seconds
        shared = now - began if self.overlap and not self.config.ray else 0.0
        spent = with_learning(collected.seconds, now - idle_since if idle_since else 0.0, shared)
        progress.steps += collected.steps
        progress.seconds += seconds
        progress.updates += bool(update_metrics)
        progress.restarts = self._restarts_before + self.collector.restarts
        progress.add_episodes(collected.episodes)
        progress.has_met_masks |= bool(
            collected.rollout.invalid_actions[: collected.rollout.size].any()
        )
        for phase, phase_seconds in spent.items():
            progress.phase_seconds[phase] += phase_seconds
        return {
            "steps": progress.steps,
            "seconds": progress.seconds,
            "updates": progress.updates,
            "episodes": progress.episodes,
            "restarts": progress.restarts,
            "mean_return": progress.mean_return,
            "mean_length": progress.mean_length,
            "steps_per_second": collected.steps / seconds,
            **progress.optional_metrics(),
            **update_metrics,
            **{f"{phase}_seconds": phase_seconds for phase, phase_seconds in spent.items()},
            "update_seconds": now - began,
            **{f"info/{key}": value for key, value in progress.mean_info.items()},
        }

    def _finish(self, stopped_by: str) -> Run:
        self._is_in_last_save = True  # Which begins with the wait for any update.
        if self._learner_thread:
            self.cores.are_all_free = True  # So that an update stops filling the time.
            self._learner_thread.shutdown()
        self.progress.stopped_by = stopped_by
        self.progress.restarts = self._restarts_before + self.collector.restarts
        self._save(self._last_good)
        self._is_in_last_save = False
        if stopped_by not in ("signal", "error"):
            self._evaluate_last_policy()
        try:
            self._log_evaluations()
        finally:  # A callback's error must not lose the best policy or the summary.
            run = self.writer.finish()
        return run

    def _evaluate_last_policy(self) -> None:
        self.collector.halt = False  # From here on, `halt` means a signal.
        if self._was_signalled:  # One came while the run was being saved.
            self._halt()
        self._is_evaluating, progress = True, self.progress
        deadline = self._deadline + _OVERTIME * self._allowed_seconds
        seed, instances = instance_seed(self.config.seed, progress.steps), progress.plan["envs"]
        where = self.collector, instances, progress, seed, deadline
        # On Ray, actors come and go, so the episodes could not be shared out among them.
        may_play = not self.config.ray and progress.stopped_by != "pruned"
        may_play &= progress.rating is None and not progress.policies  # No one return judges those.
        if self.evaluator:
            self.evaluator.finish(self.snapshot(), progress.steps, deadline)
        elif may_play:
            self.writer.run_final_check(partial(final_check, *where))
        may_play &= not (self.collector.halt or progress.learning.has_measured_random_play)
        self.monitor.finish(
            random_play(*where, self.monitor.untrained_policy()) if may_play else None
        )
        if self.self_play:
            self.self_play.judge()

    def _save(self, state: _LearnerState) -> None:
        began = perf_counter()
        self.writer.checkpoint(state.snapshot, state.optimizer)
        self._trace("checkpoint", began)

    def _trace(self, name: str, began: float, **details: float) -> None:
        zero = self._clock_zero
        self.writer.spans.add(name, began - zero, perf_counter() - zero, **details)

    def _submit(self, work: Callable[..., Result], *args: Any) -> Future[Result]:
        if self._learner_thread:
            return self._learner_thread.submit(work, *args)
        done: Future[Result] = Future()
        with np.errstate(all="warn", under="ignore"):  # An env on this thread may have changed it.
            done.set_result(work(*args))
        return done

    def _set_idle(self, is_idle: bool) -> None:
        self._idle_since = perf_counter() if is_idle else None
        self.cores.are_all_free = is_idle

    def _halt(self) -> None:
        self._was_signalled = self.collector.halt = True

    def _keep_last_good(self) -> None:
        """Checkpoints save this, since an interrupted update leaves the learner half changed."""
        snapshot = self.learner.snapshot()
        if self._expert_plays:
            snapshot = replace(snapshot, follows_expert=True)
        self._last_good = _LearnerState(snapshot, self.learner.state())

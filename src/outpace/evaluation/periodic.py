"""Evaluate the policy while it trains: on a copy of its own, or else between rollouts."""

from __future__ import annotations

import logging
import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from outpace.collect import factory
from outpace.collect.collector import RolloutSource
from outpace.collect.host import CollectorConfig
from outpace.collect.worker_host import WorkerHost
from outpace.config import stored
from outpace.config.plan import Plan, acting_only
from outpace.config.schema import Config, Settings
from outpace.data.rollout import rows_needed
from outpace.data.snapshot import Snapshot
from outpace.evaluation.best import FEWEST_EPISODES
from outpace.evaluation.episodes import (
    EvalSpec,
    Evaluation,
    Expected,
    NoEpisodeEnds,
    play,
    play_the_better_way,
)
from outpace.nn.policy import NetworkSpec
from outpace.planner.rules import backend_on
from outpace.run.budget import Every
from outpace.run.checkpoints import Checkpoint
from outpace.run.progress import Progress
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.errors import OutpaceError, UsageError, printable

_STRIDE = 32
_SEED = 2**40  # In the place of a count of steps, from which no session will take its seeds.

log = logging.getLogger("outpace")


class Evaluated(NamedTuple):
    steps: int
    evaluation: Evaluation
    best: Checkpoint  # Of all that have been evaluated.


class Evaluator:
    """Every evaluation has the same seed, so that they differ only in the policy."""

    def __init__(
        self,
        config: Config,
        network: NetworkSpec,
        plan: Plan,
        training: RolloutSource,
        progress: Progress,
        best: Checkpoint | None,
    ) -> None:
        assert config.eval_every is not None
        self.results: deque[Evaluated] = deque()
        self._config, self._network, self._plan, self._training = config, network, plan, training
        self._every = Every(config.eval_every, progress.steps)
        self._progress, self._best = progress, best if best and best.is_evaluated else None
        self._calls: deque[tuple[str, Any, Any]] = deque()  # Since the last evaluation began.
        seed, stride = instance_seed(config.seed, _SEED), min(_STRIDE, config.rollout_steps)
        self._match = EvalSpec(config.eval_episodes, seed, stride=stride)
        self._crew: WorkerHost | None = None
        self._own: RolloutSource | None = None
        self._thread = ThreadPoolExecutor(1, "outpace-evaluator")
        self._job: Future[None] | None = None
        self._last_steps: int | None = None
        self._is_best_outdated = False
        self._may_borrow = not config.ray  # A cluster's copies come and go.

    @property
    def has_own_env(self) -> bool:
        return self._own is not None

    def make_own_env(
        self, snapshot: Snapshot, is_allowed: bool, resolved_env_args: dict[str, Any]
    ) -> None:
        """`settled` has the env arguments that training's first copy found out."""
        if is_allowed:
            try:
                self._own = self._opened(snapshot, resolved_env_args)
            except OutpaceError as error:
                self._give_up(error)
        if not (self._own or self._may_borrow):
            raise UsageError(
                "With --ray, evaluation needs a copy of its own on this machine. Make room for "
                "one, or leave eval_every unset and use `outpace eval` where the env can run."
            )
        is_by_clock = isinstance(self._config.eval_every, str)
        if not self._own and self._config.deterministic and is_by_clock:
            raise UsageError(
                "Evaluation would borrow training's envs at times that a clock chooses, which "
                "deterministic forbids. Give eval_every in steps."
            )

    def repeat_call(self, method: str, args: Any, kwargs: Any) -> None:
        """What a callback has called on training's copies, for before the next evaluation."""
        self._calls.append((method, args, kwargs))

    def offer(self, snapshot: Snapshot, steps: int) -> None:
        """It never waits. If the last evaluation is still under way, a later policy is taken."""
        if self._own and not self._is_busy() and self._every.is_due(steps):
            self._begin(snapshot, steps)

    def needs_training_envs(self, steps: int) -> bool:
        return self._may_borrow and not self._own and self._every.is_due(steps)

    def borrow(self, snapshot: Snapshot, steps: int, deadline: float) -> None:
        """Between rollouts. Training's episodes are cut, and it goes on with new ones."""
        source, counted = self._training, self._training.steps
        try:
            self._play(source, self._plan.envs, snapshot, steps, self._expected(), deadline)
        finally:
            source.steps = counted
        self._every.mark(steps)

    def finish(self, snapshot: Snapshot, steps: int, deadline: float) -> None:
        """The last policy has its turn too, unless a signal halts training's source."""

        def is_owed() -> bool:
            return self._last_steps != steps and not self._training.halt

        log.info("Saved. Evaluating the last policy, which Ctrl-C would skip.")
        self._wait(deadline)
        if self._own and is_owed() and not self._is_busy():
            self._begin(snapshot, steps)
            self._wait(deadline)
        if self._may_borrow and not self._own and is_owed():
            self.borrow(snapshot, steps, deadline)
        if is_owed():
            log.warning("There was no time left to evaluate the last policy. Use `outpace eval`.")

    def close(self) -> None:
        if self._crew:
            self._crew.cancel()
        self._thread.shutdown()
        if self._crew:
            self._crew.close()

    def _opened(self, snapshot: Snapshot, resolved_env_args: dict[str, Any]) -> RolloutSource:
        """In an actor where it can be, which takes nothing from the trainer's interpreter."""
        config, kind = self._config, "central" if self._config.python else "actors"
        settings = Settings.of(config.all_values()).updated(
            env_args=config.env_args | resolved_env_args,
            envs=1,
            workers=1,
            deterministic=True,
            hindsight=False,
        )
        crew = factory.open_workers(settings, kind, first_instance=self._plan.envs, evaluates=True)
        self._crew, instances = crew, crew.fixed_count or 1
        crew.spawn([range(instances)])
        plan = acting_only(
            kind, instances, workers=1, backend=backend_on("cpu", config, self._network)
        )
        trajectories = instances * crew.spec.agents
        config = replace(config, rollout_steps=_STRIDE, deterministic=False)
        capacity = rows_needed(2 * _STRIDE, 4 * trajectories, crew.spec.frame_stack, 2 * _STRIDE)
        return crew.collector(
            CollectorConfig(
                config=config,
                plan=plan,
                network=self._network,
                snapshot=snapshot,
                capacity=capacity,
                seed=0,
            )
        )

    def _begin(self, snapshot: Snapshot, steps: int) -> None:
        self._every.mark(steps)
        self._job = self._thread.submit(self._play_apart, snapshot, steps, self._expected())

    def _play_apart(self, snapshot: Snapshot, steps: int, training: Expected | None) -> None:
        assert self._own is not None
        assert self._crew is not None
        try:
            self._play(self._own, self._crew.fixed_count or 1, snapshot, steps, training)
        except OutpaceError as error:
            if not self._crew.is_cancelled:
                self._give_up(error)

    def _play(
        self,
        source: RolloutSource,
        instances: int,
        snapshot: Snapshot,
        steps: int,
        training: Expected | None,
        deadline: float = math.inf,
    ) -> None:
        calls = [self._calls.popleft() for _ in range(len(self._calls))]
        for method, args, kwargs in calls if source is self._own else ():
            source.call(method, *args, **kwargs)
        self._is_best_outdated |= bool(calls)
        try:
            if played := play_the_better_way(
                source, instances, snapshot, self._match, training, deadline
            ):
                self._last_steps = steps
                unbeaten = self._unbeaten(source, instances, played, deadline)
                best = self._best = unbeaten or Checkpoint(
                    steps, snapshot, stored.model_config(self._config),
                    mean_return=played.mean_return, is_evaluated=True, sample=played.sample,
                )  # fmt: skip
                self._is_best_outdated = False
                self.results.append(Evaluated(steps, played, best))
        except NoEpisodeEnds as error:
            self._last_steps = steps
            log.warning("The evaluation at step %s is left out. %s", f"{steps:,}", error)

    def _unbeaten(
        self, source: RolloutSource, instances: int, played: Evaluation, deadline: float
    ) -> Checkpoint | None:
        """The best so far, if it still is. A call may change the task, so it then plays anew."""
        best = self._best
        if best is None or best.mean_return is None or best.mean_return <= played.mean_return:
            return None
        if not self._is_best_outdated:
            return best
        match = self._match._replace(sample=best.sample)
        again = play(source, instances, best.snapshot, match, deadline)
        if again is None or again.mean_return <= played.mean_return:
            return None
        return replace(best, mean_return=again.mean_return)

    def _expected(self) -> Expected | None:
        is_known = self._progress.episodes >= FEWEST_EPISODES
        return Expected.of(self._progress.returns) if is_known else None

    def _is_busy(self) -> bool:
        if self._job and self._job.done():
            self._job.result()
        return bool(self._job and not self._job.done())

    def _wait(self, deadline: float) -> None:
        while (
            self._job and self._is_busy() and perf_counter() < deadline and not self._training.halt
        ):
            wait([self._job], timeout=0.1)

    def _give_up(self, error: OutpaceError) -> None:
        log.warning(
            "Evaluation cannot have a copy of its own%s. %s",
            ", so it runs between rollouts" * self._may_borrow,
            printable(str(error)),
        )
        crew, self._crew, self._own = self._crew, None, None
        if crew:
            crew.close()

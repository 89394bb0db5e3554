"""Evaluate the policy while it trains: on its own env instance, or else between rollouts."""

from __future__ import annotations

import logging
import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from outpace.collect.collector import RolloutSource
from outpace.collect.worker_host import WorkerHost
from outpace.config import stored
from outpace.config.plan import Plan
from outpace.config.schema import Config
from outpace.data.snapshot import Snapshot
from outpace.evaluation.best import MIN_EPISODES
from outpace.evaluation.episodes import (
    EvalSpec,
    Evaluation,
    NoEpisodeEnds,
    ReturnStats,
    run_episodes,
    run_greedy_or_sampled,
    uncounted_steps,
)
from outpace.nn.policy import NetworkSpec
from outpace.planner.extra_env import MAX_ROLLOUT_STEPS, open_extra_env
from outpace.run.budget import IntervalTimer
from outpace.run.checkpoints import Checkpoint
from outpace.run.progress import Progress
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.errors import OutpaceError, UsageError, printable
from outpace_worker.ipc.serve import numbered_from

_SEED = 2**40  # Sessions derive their seeds from a step count, and never reach this one.

log = logging.getLogger("outpace")


class EvalResult(NamedTuple):
    steps: int
    evaluation: Evaluation
    best: Checkpoint  # The best of all evaluated so far.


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
        self.results: deque[EvalResult] = deque()
        self._config, self._network, self._plan = config, network, plan
        self._training_source = training
        self._every = IntervalTimer(config.eval_every, progress.steps)
        self._progress, self._best = progress, best if best and best.is_evaluated else None
        self._calls: deque[tuple[str, Any, Any]] = deque()  # To repeat before the next evaluation.
        seed, steps = (
            instance_seed(config.seed, _SEED),
            min(MAX_ROLLOUT_STEPS, config.rollout_steps),
        )
        self._eval_spec = EvalSpec(config.eval_episodes, seed, rollout_steps=steps)
        self._host: WorkerHost | None = None
        self._own_source: RolloutSource | None = None
        self._executor = ThreadPoolExecutor(1, "outpace-evaluator")
        self._future: Future[None] | None = None
        self._last_steps: int | None = None
        self._is_best_outdated = False
        self._can_share_envs = not config.ray  # Ray's env instances come and go.

    @property
    def has_own_env(self) -> bool:
        return self._own_source is not None

    def make_own_env(
        self, snapshot: Snapshot, is_allowed: bool, resolved_env_args: dict[str, Any]
    ) -> None:
        """`resolved_env_args` are the env arguments that training's first instance worked out."""
        if is_allowed:
            try:
                with numbered_from(self._plan.envs):
                    self._host, self._own_source = open_extra_env(
                        self._config, self._network, snapshot, resolved_env_args, self._plan.envs,
                        evaluates=True,
                    )  # fmt: skip
            except OutpaceError as error:
                self._drop_own_env(error)
        if not (self._own_source or self._can_share_envs):
            raise UsageError(
                "With --ray, evaluation needs its own env instance on this machine. Make room for "
                "one, or leave eval_every unset and use `outpace eval` where the env can run."
            )
        is_timed = isinstance(self._config.eval_every, str)
        if not self._own_source and self._config.deterministic and is_timed:
            raise UsageError(
                "Evaluation would interrupt training's envs at times that depend on the clock, "
                "which deterministic forbids. Give eval_every in steps."
            )

    def repeat_call(self, method: str, args: Any, kwargs: Any) -> None:
        """Queue a callback's call on training's envs, to repeat it on the evaluation env."""
        self._calls.append((method, args, kwargs))

    def offer(self, snapshot: Snapshot, steps: int) -> None:
        """Start a background evaluation if one is due and none is running. This never waits."""
        if self._own_source and not self._is_busy() and self._every.is_due(steps):
            self._start_in_background(snapshot, steps)

    def needs_training_envs(self, steps: int) -> bool:
        return self._can_share_envs and not self._own_source and self._every.is_due(steps)

    def evaluate_on_training_envs(self, snapshot: Snapshot, steps: int, deadline: float) -> None:
        """Evaluate on training's envs, between rollouts. This cuts their current episodes."""
        source, training = self._training_source, self._training_returns()
        with uncounted_steps(source):
            self._evaluate(source, self._plan.envs, snapshot, steps, training, deadline)
        self._every.mark(steps)

    def finish(self, snapshot: Snapshot, steps: int, deadline: float) -> None:
        """Evaluate the last policy, unless a signal halts training's rollout source."""

        def is_unevaluated() -> bool:
            return self._last_steps != steps and not self._training_source.halt

        log.info("Saved. Evaluating the last policy, which Ctrl-C would skip.")
        self._wait(deadline)
        if self._own_source and is_unevaluated() and not self._is_busy():
            self._start_in_background(snapshot, steps)
            self._wait(deadline)
        if self._can_share_envs and not self._own_source and is_unevaluated():
            self.evaluate_on_training_envs(snapshot, steps, deadline)
        if is_unevaluated():
            log.warning("There was no time left to evaluate the last policy. Use `outpace eval`.")

    def close(self) -> None:
        if self._host:
            self._host.cancel()
        self._executor.shutdown()
        if self._host:
            self._host.close()

    def _start_in_background(self, snapshot: Snapshot, steps: int) -> None:
        self._every.mark(steps)
        self._future = self._executor.submit(
            self._evaluate_on_own_env, snapshot, steps, self._training_returns()
        )

    def _evaluate_on_own_env(
        self, snapshot: Snapshot, steps: int, training: ReturnStats | None
    ) -> None:
        assert self._own_source is not None
        assert self._host is not None
        try:
            with numbered_from(self._plan.envs):
                instances = self._host.fixed_num_envs or 1
                self._evaluate(self._own_source, instances, snapshot, steps, training)
        except OutpaceError as error:
            if not self._host.is_cancelled:
                self._drop_own_env(error)

    def _evaluate(
        self,
        source: RolloutSource,
        instances: int,
        snapshot: Snapshot,
        steps: int,
        training: ReturnStats | None,
        deadline: float = math.inf,
    ) -> None:
        calls = [self._calls.popleft() for _ in range(len(self._calls))]
        if source is self._own_source:
            for method, args, kwargs in calls:
                source.call(method, *args, **kwargs)
        self._is_best_outdated |= bool(calls)
        try:
            evaluation = run_greedy_or_sampled(
                source, instances, snapshot, self._eval_spec, training, deadline
            )
            if evaluation is None:
                return
            self._last_steps = steps
            previous_best = self._best_if_better(source, instances, evaluation, deadline)
        except NoEpisodeEnds as error:
            self._last_steps = steps
            log.warning("The evaluation at step %s is left out. %s", f"{steps:,}", error)
            return
        returns = {name: own["mean_return"] for name, own in evaluation.policies.items()}
        policies = {n: {"steps": steps, "mean_return": returns.get(n)} for n in snapshot.policies}
        current = Checkpoint(
            steps, snapshot, stored.model_config(self._config),
            mean_return=evaluation.mean_return, is_evaluated=True, sample=evaluation.sample,
            policies=policies,
        )  # fmt: skip
        best = self._best = previous_best or self._with_better_policies(current)
        self._is_best_outdated = False
        self.results.append(EvalResult(steps, evaluation, best))

    def _with_better_policies(self, current: Checkpoint) -> Checkpoint:
        """With several policies, each has a best of its own."""
        best = self._best
        if best is None or self._is_best_outdated or not current.policies:
            return current

        def return_of(checkpoint: Checkpoint, name: str) -> float:
            value = checkpoint.of_policy(name).mean_return
            return -math.inf if value is None else value

        better = [
            name for name in best.policies if return_of(current, name) >= return_of(best, name)
        ]
        return best.with_policies_of(current, better) if better else best

    def _best_if_better(
        self, source: RolloutSource, instances: int, evaluation: Evaluation, deadline: float
    ) -> Checkpoint | None:
        """Return the best checkpoint so far, if it beats `evaluation`.

        A callback's call may have changed the task, and then the best is evaluated again.
        """
        best = None if evaluation.policies else self._best
        if best is None or best.mean_return is None or best.mean_return <= evaluation.mean_return:
            return None
        if not self._is_best_outdated:
            return best
        eval_spec = self._eval_spec._replace(sample=best.sample)
        again = run_episodes(source, instances, best.snapshot, eval_spec, deadline)
        if again is None or again.mean_return <= evaluation.mean_return:
            return None
        return replace(best, mean_return=again.mean_return)

    def _training_returns(self) -> ReturnStats | None:
        is_known = self._progress.episodes >= MIN_EPISODES
        return ReturnStats.of(self._progress.returns) if is_known else None

    def _is_busy(self) -> bool:
        if self._future and self._future.done():
            self._future.result()
        return bool(self._future and not self._future.done())

    def _wait(self, deadline: float) -> None:
        while (
            self._future
            and self._is_busy()
            and perf_counter() < deadline
            and not self._training_source.halt
        ):
            wait([self._future], timeout=0.1)

    def _drop_own_env(self, error: OutpaceError) -> None:
        log.warning(
            "Evaluation cannot have its own env instance%s. %s",
            ", so it runs between rollouts" if self._can_share_envs else "",
            printable(str(error)),
        )
        host, self._host, self._own_source = self._host, None, None
        if host:
            host.close()

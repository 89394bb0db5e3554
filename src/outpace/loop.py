"""The training loop: collect, learn, log, and save however it ends."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from outpace.budget import Budget, rollout_steps
from outpace.callback import Callback
from outpace.collect import Collector
from outpace.config.schema import Config
from outpace.learners.contract import Learner
from outpace.pool import Pool
from outpace.run.progress import Progress
from outpace.run.recorder import Recorder
from outpace.run.summary import Run
from outpace.signals import stopping_on_signals
from outpace_worker.errors import EnvError, OutpaceError


@dataclass
class Loop:
    config: Config
    budget: Budget
    pool: Pool
    collector: Collector
    learner: Learner
    recorder: Recorder
    progress: Progress
    callback: Callback | None

    def __post_init__(self) -> None:
        self._remember()
        self._steps_before = self.progress.steps
        self._clock_zero = perf_counter() - self.progress.seconds

    def position(self) -> tuple[int, float]:
        """The run's steps and seconds at this instant, for a display on another thread."""
        return self._steps_before + self.collector.steps, perf_counter() - self._clock_zero

    def run(self) -> Run:
        progress = self.progress
        progress.stopped_by = None
        with stopping_on_signals(self._halt):
            try:
                while progress.stopped_by is None:
                    progress.stopped_by = self._update()
                    if progress.stopped_by is None and self.recorder.checkpoint_is_due():
                        self._checkpoint()
            except BaseException as error:
                # A signal to the whole job also reaches the simulator, and then the env raises.
                was_signalled = self.collector.halt and isinstance(error, EnvError)
                if not (was_signalled or isinstance(error, KeyboardInterrupt)):
                    progress.stopped_by = "error"
                    with contextlib.suppress(OutpaceError):  # The first error is the one to tell.
                        self._checkpoint()
                        self.recorder.finish()
                    raise
                progress.stopped_by = "signal"
            self._checkpoint()
            return self.recorder.finish()

    def _update(self) -> str | None:
        """One rollout and what is learnt from it. Returns why to stop, if it is time to."""
        progress, collector, acted = self.progress, self.collector, self._last_good[0]
        rate_scale = self.budget.rate_scale(self.config, progress)
        planned = rollout_steps(self.config, progress)
        wanted = int(min(planned, self.budget.steps - progress.steps))
        env_before, reset_before = collector.env_seconds, self.pool.reset_seconds
        began = perf_counter()
        collector.policy.load(acted)
        rollout = collector.collect(wanted, self._clock_zero + self.budget.seconds)
        collected = perf_counter()
        steps = self._steps_before + collector.steps - progress.steps

        learnt: dict[str, float] = {}
        if steps and not collector.halt:  # After a signal there may be only seconds left to save.
            # A rollout cut down to a few steps moves the weights only as far as it has earned.
            share = min(1.0, steps / min(planned, self.config.minibatch))
            self.learner.observe(rollout)
            learnt = self.learner.step(rate_scale * share)
            self._remember()
        ended = perf_counter()

        in_pool, reset = collector.env_seconds - env_before, self.pool.reset_seconds - reset_before
        spent = {"env": in_pool - reset, "reset": reset, "inference": collected - began - in_pool}
        row = self._advance(steps, ended, spent | {"learning": ended - collected}, learnt)
        if steps:
            self.recorder.log(row, acted)
        if learnt and self.callback and self.callback.wants_to_stop(row, self.pool):
            return "callback"
        return "signal" if collector.halt else self.budget.spent(progress)

    def _advance(
        self, steps: int, now: float, spent: dict[str, float], learnt: dict[str, float]
    ) -> dict[str, Any]:
        """Bring the counters up to date, and return the row of metrics."""
        progress = self.progress
        seconds = now - self._clock_zero - progress.seconds
        progress.steps += steps
        progress.seconds += seconds
        progress.updates += bool(learnt)
        progress.add_episodes(self.collector.take_episodes())
        for phase, phase_seconds in spent.items():
            progress.phase_seconds[phase] += phase_seconds
        return {
            "steps": progress.steps,
            "seconds": progress.seconds,
            "updates": progress.updates,
            "episodes": progress.episodes,
            "mean_return": progress.mean_return,
            "mean_length": progress.mean_length,
            "steps_per_second": steps / seconds,
            **learnt,
            **{f"{phase}_seconds": phase_seconds for phase, phase_seconds in spent.items()},
            **{f"info/{key}": value for key, value in progress.mean_info.items()},
        }

    def _halt(self) -> None:
        self.collector.halt = True

    def _remember(self) -> None:
        """What a checkpoint saves: the learner itself is no use after an update that broke off."""
        self._last_good = self.learner.snapshot(), self.learner.state()

    def _checkpoint(self) -> None:
        self.recorder.checkpoint(*self._last_good)

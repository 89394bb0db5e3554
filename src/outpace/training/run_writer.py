"""Keep a run's folder up to date while it trains."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

from outpace.config import stored
from outpace.config.schema import Config, applies
from outpace.data.replay import Replay
from outpace.data.snapshot import Snapshot
from outpace.evaluation.best import MIN_EPISODES, Peaks
from outpace.evaluation.episodes import Evaluation, means_of
from outpace.processes import trainer_state
from outpace.run import journal
from outpace.run.budget import IntervalTimer
from outpace.run.checkpoints import Checkpoint
from outpace.run.events import EventsWriter
from outpace.run.folder import RunFolder
from outpace.run.learning_record import describe_decision
from outpace.run.metrics import MetricsFile, policy_column
from outpace.run.progress import Progress
from outpace.run.spans import Spans
from outpace.run.summary import Run
from outpace.utils.files import delete, replace_file
from outpace.utils.jit import Array
from outpace_worker.capture.queue import FrameQueue
from outpace_worker.errors import OutpaceError

_METRICS_SECONDS = 0.5  # The time between flushes of metrics.csv, which the live page reads.
_FIRST_EVENTS_SECONDS = 5.0  # A short run imports TensorBoard only after it has trained.
# Temporary checkpoints limit what a crash can lose.
_FIRST_CHECKPOINT_SECONDS = 1.0
_CHECKPOINT_SECONDS = 3.0  # The shortest time between two of them.
_CHECKPOINT_SHARE = 0.02  # The largest fraction of the run's time that they may take.

log = logging.getLogger("outpace")

# Evaluates the latest and the best policy, and returns the two checkpoints to save in their place.
FinalCheck = Callable[[Checkpoint, Checkpoint | None], tuple[Checkpoint, Checkpoint] | None]


class RunWriter:
    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        progress: Progress,
        replays: dict[str | None, Replay],
        opponents: list[Checkpoint],
        details: dict[str, Any],
    ) -> None:
        """`details` go into the journal's line for this session."""
        self._replays, self._opponents = replays, opponents
        self._folder = folder
        self._config = config
        self._progress = progress
        self._model_config = stored.model_config(config)
        self.spans = Spans()
        self._permanent_timer = IntervalTimer(config.checkpoint_every, progress.steps)
        self._saved_steps, self._saved_in = progress.steps, folder.path
        self._temporary_due_at = perf_counter() + _FIRST_CHECKPOINT_SECONDS
        self._first_events_at = perf_counter() + _FIRST_EVENTS_SECONDS
        self._metrics_flushed_at = 0.0
        self._best = folder.checkpoints.best()
        self._peaks = Peaks(progress, has_risen=self._best is not None)
        self._latest: Checkpoint | None = None
        self._sample: bool | None = None  # Set once this session has evaluated the policy.
        with self._writing():
            self.changes = folder.begin_session(progress.steps, stored.text(config), details)
            folder.checkpoints.clear_after(progress.steps)
            delete(folder.summary)  # It would be stale if this session crashed.
            self._metrics = MetricsFile(folder.following(folder.metrics), progress.steps)
            self._evaluations = (
                MetricsFile(folder.following(folder.evaluations), progress.steps)
                if config.eval_every
                else None
            )
        self._events = EventsWriter()

    def log(self, row: Mapping[str, float | None], acting_policy: Snapshot) -> None:
        """Log an update. `acting_policy` is the policy that collected its rollout."""
        if not self._evaluations or self._progress.rating is not None:
            self._best = self._peaks.best_of(self._best, lambda: self._policy_only(acting_policy))
        self._metrics.write(row)
        self._events.add_update(row)

    def flush_if_due(self) -> None:
        if perf_counter() - self._metrics_flushed_at > _METRICS_SECONDS:
            with self._writing():
                self._metrics.flush()
            self._metrics_flushed_at = perf_counter()

    @property
    def path(self) -> Path:
        return self._folder.path

    def log_decision(self, decision: dict[str, Any]) -> None:
        log.info("%s", describe_decision(decision))
        with self._writing():
            journal.append(self._folder.journal, journal.DECISION, **decision)

    def log_evaluation(self, steps: int, evaluation: Evaluation, best: Checkpoint) -> None:
        assert self._evaluations is not None
        if self._progress.rating is None:
            self._sample, self._best = evaluation.sample, best
        row = {"mean_return": evaluation.mean_return, "std_return": evaluation.std_return}
        row |= means_of(evaluation)
        for name, own in evaluation.policies.items():
            row[policy_column(name, "mean_return")] = own["mean_return"]
        with self._writing():
            self._evaluations.write({"steps": steps, "episodes": evaluation.episodes, **row})
            self._evaluations.flush()
        self._events.add_evaluation({"steps": steps} | {f"eval/{k}": x for k, x in row.items()})

    def checkpoint_is_due(self) -> bool:
        # The supervisor learns a moved folder's new path from the next checkpoint's report.
        has_moved = self._folder.path != self._saved_in
        is_time = perf_counter() >= self._temporary_due_at
        return has_moved or is_time or self._permanent_timer.is_due(self._progress.steps)

    def position(self) -> dict[str, Any]:
        """Return what the supervisor needs to restart from a checkpoint saved now."""
        folder, progress = self._folder, self._progress
        return {
            "run": str(folder.path),
            "journal": str(folder.journal),
            "rendering": str(FrameQueue(folder.live).render_marker(0)),
            **{name: getattr(progress, name) for name in ("steps", "episodes", "restarts")},
            "stopped_by": progress.stopped_by,
        }

    def checkpoint(self, snapshot: Snapshot, optimizer: dict[str, Array]) -> None:
        progress = self._progress
        began = perf_counter()
        is_permanent = progress.stopped_by is not None or self._permanent_timer.is_due(
            progress.steps
        )
        latest = self._latest = replace(
            self._policy_only(snapshot), optimizer=optimizer, progress=progress
        )
        self._write_with_retry(lambda: self._save(latest, is_permanent))
        if is_permanent:
            self._permanent_timer.mark(progress.steps)
        self._saved_steps, self._saved_in, now = progress.steps, self._folder.path, perf_counter()
        self._temporary_due_at = now + max(_CHECKPOINT_SECONDS, (now - began) / _CHECKPOINT_SHARE)
        trainer_state.report(saved=self.position())
        # Events are written only up to a checkpoint, so that a resume never logs a step twice.
        if now >= self._first_events_at:
            self._write_with_retry(lambda: self._events.flush(self._folder.path))

    def _save(self, latest: Checkpoint, is_permanent: bool) -> None:
        # The metrics and the replay are saved first, so that they are never behind a checkpoint.
        self._metrics.flush(to_disk=True)
        for policy, replay in self._replays.items():
            replay.save(self._folder.replay_of(policy))
        for opponent in self._opponents:
            self._folder.opponents.save(opponent, "step", self._config.opponents)
        if self._best is not None:
            self._folder.checkpoints.save(self._best, "best", keep=1)
        self._folder.checkpoints.save(
            latest, "step", self._config.keep_checkpoints, not is_permanent
        )

    def run_final_check(self, check: FinalCheck) -> None:
        """Evaluate the policies after the last checkpoint. `finish` saves the result."""
        assert self._latest is not None
        if checked := check(self._policy_only(self._latest.snapshot), self._best):
            latest, best = checked
            if self._best and self._best.steps == best.steps and best is latest:
                with self._writing():  # The saved best has the weights from before the last update.
                    self._folder.checkpoints.delete_best()
            self._sample, self._best = latest.sample, best

    def finish(self) -> Run:
        """Write the final results, and return the summary."""
        assert self._latest is not None
        latest = self._policy_only(self._latest.snapshot)
        run = Run._of(
            self._folder.path, self._config.algo, self._progress, self._best, latest.sample
        )
        with self._writing():  # The last evaluation comes after the last checkpoint.
            self._folder.checkpoints.save_learning(self._latest)
            if self._sample is not None:
                self._folder.checkpoints.save_evaluation(latest, "step")
            if self._best is not None:
                self._folder.checkpoints.save(self._best, "best", keep=1)
                self._folder.checkpoints.save_evaluation(self._best, "best")
            self._events.flush(self._folder.path)
            replace_file(self._folder.trace, self.spans.trace().to_json())
            replace_file(self._folder.summary, run.to_json() + "\n")
        return run

    def close(self) -> None:
        for file in (self._metrics, self._evaluations, self._events):
            if file is not None:
                with contextlib.suppress(OSError):  # The last checkpoint flushed all that matters.
                    file.close()

    def _policy_only(self, snapshot: Snapshot) -> Checkpoint:
        """Return a checkpoint of this policy, with no optimizer state and no progress."""
        return Checkpoint(
            self._progress.steps,
            snapshot,
            self._model_config,
            mean_return=self._progress.mean_return,
            sample=self._should_sample(snapshot) if self._sample is None else self._sample,
            rating=self._progress.rating,
            policies={
                name: {"steps": self._progress.steps, "mean_return": own.mean_return}
                for name, own in self._progress.policies.items()
            },
        )

    def _should_sample(self, snapshot: Snapshot) -> bool:
        """Choose between sampled and greedy actions for a policy that has not been evaluated.

        A stochastic policy over discrete actions often needs its randomness. Noise on continuous
        actions is rarely needed, and lowers the return. In a game of turns, the best move is best.
        """
        if self._progress.rating is not None and snapshot.normalizer.spec.is_turn_based:
            return False
        if self._best and self._best.sample:
            return True
        is_stochastic = applies("entropy", self._config.algo)
        is_discrete = bool(snapshot.normalizer.spec.branches)
        return is_stochastic and is_discrete and self._progress.episodes >= MIN_EPISODES

    def _write_with_retry(self, write: Callable[[], None]) -> None:
        with self._writing():
            try:
                write()
            except FileNotFoundError:  # The folder was moved during the write.
                self._folder.require_present()
                write()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self._folder.require_present()
        try:
            yield
        except OSError as error:
            raise OutpaceError(
                f"Cannot write to {self._folder.path}: {error.strerror or error}. Fix that, "
                f"and `outpace resume` will continue from step {self._saved_steps:,}."
            ) from None

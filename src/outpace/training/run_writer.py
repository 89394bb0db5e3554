"""Keep a run's folder up to date while it trains."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

from outpace.config import stored
from outpace.config.schema import Config, applies
from outpace.data.replay import Replay
from outpace.data.snapshot import Snapshot
from outpace.evaluation.best import FEWEST_EPISODES, Peak
from outpace.evaluation.episodes import Evaluation, means_of
from outpace.processes import trainer_state
from outpace.run.budget import Every
from outpace.run.checkpoints import Checkpoint
from outpace.run.events import EventsFile
from outpace.run.folder import RunFolder
from outpace.run.metrics import MetricsFile
from outpace.run.progress import Progress
from outpace.run.spans import Spans
from outpace.run.summary import Run
from outpace.utils.files import replace_file
from outpace.utils.jit import Array
from outpace_worker.capture.queue import FrameQueue
from outpace_worker.errors import OutpaceError

_METRICS_SECONDS, _EVENTS_SECONDS = 0.5, 5.0  # Between flushes. A live page reads the metrics.
# Temporary checkpoints, which bound what a crash loses: the first, then the least time between two.
_FIRST_CHECKPOINT_SECONDS, _CHECKPOINT_SECONDS = 1.0, 3.0
_CHECKPOINT_SHARE = 0.02  # The most of the time that they may take.

# From the latest policy and the best so far, to the same two as they are to be saved.
FinalCheck = Callable[[Checkpoint, Checkpoint | None], tuple[Checkpoint, Checkpoint] | None]


class RunWriter:
    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        progress: Progress,
        replay: Replay | None,
        details: dict[str, Any],
    ) -> None:
        """`details` go into the journal's line for this session."""
        self._replay = replay
        self._folder = folder
        self._config = config
        self._progress = progress
        self._shaping = stored.model_config(config)
        self.spans = Spans()
        self._saving = Every(config.checkpoint_every, progress.steps)
        self._saved_steps, self._saved_in = progress.steps, folder.path
        self._temporary_due_at = perf_counter() + _FIRST_CHECKPOINT_SECONDS
        self._metrics_flushed_at, self._events_flushed_at = 0.0, perf_counter()
        self._best = folder.checkpoints.best()
        self._peak = Peak(has_risen=self._best is not None)
        self._latest: Checkpoint | None = None
        self._sample: bool | None = None  # As this session's last evaluation found.
        with self._writing():
            folder.begin_session(progress.steps, stored.text(config), details)
            folder.checkpoints.clear_after(progress.steps)
            folder.summary.unlink(missing_ok=True)  # It would be stale if this session crashed.
            self._metrics = MetricsFile(folder.following(folder.metrics), progress.steps)
            self._evaluations = (
                MetricsFile(folder.following(folder.evaluations), progress.steps)
                if config.eval_every
                else None
            )
        self._events = EventsFile(folder, progress.steps)

    def log(self, row: Mapping[str, float | None], acted: Snapshot) -> None:
        """Log an update. `acted` is the policy that earned its return."""
        if not self._evaluations and self._peak.is_better(self._progress, self._best):
            self._best = self._policy_only(acted)
        with self._writing():
            self._metrics.write(row)
            self._events.write(row)
            if perf_counter() - self._metrics_flushed_at > _METRICS_SECONDS:
                self._metrics.flush()
                self._metrics_flushed_at = perf_counter()
            if perf_counter() - self._events_flushed_at > _EVENTS_SECONDS:
                self._events.flush()
                self._events_flushed_at = perf_counter()

    def log_evaluation(self, steps: int, evaluation: Evaluation, best: Checkpoint) -> None:
        assert self._evaluations is not None
        earned, self._sample, self._best = evaluation.mean_return, evaluation.sample, best
        row = {"mean_return": earned, "std_return": evaluation.std_return, **means_of(evaluation)}
        with self._writing():
            self._evaluations.write({"steps": steps, "episodes": evaluation.episodes, **row})
            self._evaluations.flush()
            self._events.keep({"steps": steps} | {f"eval/{key}": x for key, x in row.items()})

    def checkpoint_is_due(self) -> bool:
        has_moved = self._folder.path != self._saved_in  # A checkpoint tells the supervisor.
        is_time = perf_counter() >= self._temporary_due_at
        return has_moved or is_time or self._saving.is_due(self._progress.steps)

    def position(self) -> dict[str, Any]:
        """What the supervisor needs to know of a checkpoint of this moment."""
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
        is_kept = progress.stopped_by is not None or self._saving.is_due(progress.steps)
        latest = self._latest = replace(
            self._policy_only(snapshot), optimizer=optimizer, progress=progress
        )
        with self._writing():
            try:
                self._save(latest, is_kept)
            except FileNotFoundError:  # The folder was moved meanwhile.
                self._folder.require_present()
                self._save(latest, is_kept)
        if is_kept:
            self._saving.mark(progress.steps)
        self._saved_steps, self._saved_in, now = progress.steps, self._folder.path, perf_counter()
        self._temporary_due_at = now + max(_CHECKPOINT_SECONDS, (now - began) / _CHECKPOINT_SHARE)
        trainer_state.report(saved=self.position())

    def _save(self, latest: Checkpoint, is_kept: bool) -> None:
        self._metrics.flush(to_disk=True)  # First, so no checkpoint is ahead of its rows.
        if self._replay is not None:  # Likewise. One that is ahead does no harm.
            self._replay.save(self._folder.replay)
        if self._best is not None:
            self._folder.checkpoints.save(self._best, "best", keep=1)
        self._folder.checkpoints.save(latest, "step", self._config.keep_checkpoints, not is_kept)

    def check_by_playing(self, check: FinalCheck) -> None:
        """After the last checkpoint."""
        assert self._latest is not None
        if checked := check(self._policy_only(self._latest.snapshot), self._best):
            latest, best = checked
            if self._best and self._best.steps == best.steps and best is latest:
                with self._writing():  # It has the weights from before the last update.
                    self._folder.checkpoints.delete_best()
            self._sample, self._best = latest.sample, best

    def finish(self) -> Run:
        assert self._latest is not None
        latest = self._policy_only(self._latest.snapshot)
        run = Run._of(self._folder.path, self._progress, self._best, latest.sample)
        with self._writing():  # The last evaluation comes after the last checkpoint.
            if self._sample is not None:
                self._folder.checkpoints.amend(latest, "step")
            if self._best is not None:
                self._folder.checkpoints.save(self._best, "best", keep=1)
                self._folder.checkpoints.amend(self._best, "best")
            self._events.flush()
            replace_file(self._folder.trace, self.spans.trace().to_json())
            replace_file(self._folder.summary, run.to_json() + "\n")
        return run

    def close(self) -> None:
        for file in filter(None, (self._metrics, self._evaluations)):
            with contextlib.suppress(OSError):  # Rows that matter were flushed with a checkpoint.
                file.close()

    def _policy_only(self, snapshot: Snapshot) -> Checkpoint:
        progress, sample = self._progress, self._sample
        if sample is None:
            # A learnt distribution over choices is often needed, and sampling it plays as training
            # did. Noise on continuous actions is seldom needed, and costs return.
            learns_a_distribution = applies("entropy", self._config.algo)
            has_choices = learns_a_distribution and bool(snapshot.normalizer.spec.branches)
            sample = has_choices and progress.episodes >= FEWEST_EPISODES
            sample |= bool(self._best and self._best.sample)
        earned = progress.mean_return
        return Checkpoint(
            progress.steps, snapshot, self._shaping, mean_return=earned, sample=sample
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self._folder.require_present()
        try:
            yield
        except OSError as error:
            raise OutpaceError(
                f"Cannot write to {self._folder.path}: {error.strerror or error}. Put that right, "
                f"and `outpace resume` will go on from step {self._saved_steps:,}."
            ) from None

"""Keep a run's folder up to date while it trains."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from time import perf_counter

from outpace.config import stored
from outpace.config.schema import Config
from outpace.jit import Array
from outpace.policies.contract import Snapshot
from outpace.run.checkpoints import Checkpoint
from outpace.run.disk import replace_file
from outpace.run.events import EventsFile
from outpace.run.folder import RunFolder
from outpace.run.metrics import MetricsFile
from outpace.run.progress import Progress
from outpace.run.summary import Run
from outpace_worker.errors import OutpaceError

_FLUSH_SECONDS = 5.0
_FEWEST_EPISODES_FOR_BEST = 10  # Or one lucky early episode would never be beaten.


class Recorder:
    def __init__(self, folder: RunFolder, config: Config, progress: Progress) -> None:
        self._folder = folder
        self._config = config
        self._progress = progress
        self._shaping = stored.shaping(config)
        self._saved_steps = progress.steps
        self._saved_at = self._flushed_at = perf_counter()
        self._best = folder.checkpoints.best()
        with self._writing():
            replace_file(folder.config, stored.text(config))
            folder.checkpoints.clear_after(progress.steps)
            folder.summary.unlink(missing_ok=True)  # It would be stale if this sitting crashed.
            self._metrics = MetricsFile(folder.metrics, progress.steps)
        self._events = EventsFile(folder.path, progress.steps)

    def log(self, row: Mapping[str, float | None], acted: Snapshot) -> None:
        """Log an update. `acted` is the policy that earned its return."""
        steps, earned = self._progress.steps, self._progress.mean_return
        to_beat = self._best.mean_return if self._best else None
        has_enough = self._progress.episodes >= _FEWEST_EPISODES_FOR_BEST
        if has_enough and earned is not None and (to_beat is None or earned >= to_beat):
            self._best = Checkpoint(steps, acted, self._shaping, mean_return=earned)
        with self._writing():
            self._metrics.write(row)
            self._events.write(row)
            if perf_counter() - self._flushed_at > _FLUSH_SECONDS:
                self._metrics.flush()
                self._events.flush()
                self._flushed_at = perf_counter()

    def checkpoint_is_due(self) -> bool:
        every = self._config.checkpoint_every
        if isinstance(every, int):
            return self._progress.steps // every > self._saved_steps // every
        return perf_counter() - self._saved_at >= float(every.removesuffix("s"))

    def checkpoint(self, snapshot: Snapshot, optimizer: dict[str, Array]) -> None:
        progress, checkpoints = self._progress, self._folder.checkpoints
        latest = Checkpoint(
            progress.steps,
            snapshot,
            self._shaping,
            optimizer,
            progress,
            progress.mean_return,
        )
        with self._writing():
            self._metrics.flush(to_disk=True)  # First, so no checkpoint is ahead of its rows.
            if self._best is not None:
                checkpoints.save(self._best, "best", keep=1)
            checkpoints.save(latest, "step", keep=self._config.keep_checkpoints)
        self._saved_steps, self._saved_at = progress.steps, perf_counter()

    def finish(self) -> Run:
        run = Run._of(self._folder.path, self._progress)
        with self._writing():
            self._events.flush()
            replace_file(self._folder.summary, run.to_json() + "\n")
        return run

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Rows that matter were flushed with a checkpoint.
            self._metrics.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutpaceError(
                f"Cannot write to {self._folder.path}: {error.strerror or error}. Put that right, "
                f"and `outpace resume` will go on from step {self._saved_steps:,}."
            ) from None

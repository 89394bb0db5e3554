"""Capture every step of an evaluation, for `--video` and `--record`."""

from __future__ import annotations

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outpace.config.files import PathLike
from outpace.data.snapshot import Snapshot
from outpace.evaluation import records
from outpace.nn.policy import NetworkSpec
from outpace.utils.files import refuse_to_overwrite
from outpace.utils.signals import stopping_on_signals
from outpace.viewer import video
from outpace.viewer.mailbox import FrameValues
from outpace.viewer.values import ValueEstimator
from outpace_worker import names
from outpace_worker.capture.queue import (
    EVERY_STEP,
    CaptureRequests,
    FrameBatch,
    FrameQueue,
    read_batch,
)
from outpace_worker.errors import OutpaceError, UsageError, printable

log = logging.getLogger("outpace")


@contextlib.contextmanager
def open_recorder(
    video_path: PathLike | None, record_folder: PathLike | None
) -> Iterator[EvalRecorder]:
    """Yield a recorder. Unusable paths are refused here, before any simulator starts.

    After a signal, the finished episodes remain, and partial files are removed.
    """

    def interrupt() -> None:
        raise KeyboardInterrupt

    file, folder = (Path(names.full_path(p)) if p else None for p in (video_path, record_folder))
    if file and (file.suffix.lower() not in video.SUFFIXES or file.is_dir()):
        raise UsageError(f"Give --video a file that ends in .mp4 or .gif, not {file}.")
    if file:
        refuse_to_overwrite(file, video.SIGNATURE, "--video")
    if folder and any(folder.glob(records.PATTERN)):
        raise UsageError(f"{folder} holds episodes already. Choose another --record.")
    with (
        stopping_on_signals(interrupt),
        _writable_folder(file and file.parent, "--video"),
        _writable_folder(folder, "--record"),
        contextlib.closing(EvalRecorder(file, folder)) as recorder,
    ):
        yield recorder


class EvalRecorder:
    """An `EvalObserver` that passes each captured frame to the video and the records."""

    def __init__(self, video_path: Path | None, record_folder: Path | None) -> None:
        self._video_path, self._record_folder = video_path, record_folder
        self._frame_queue = FrameQueue(tempfile.mkdtemp(prefix="outpace-"))
        self._video: video.Video | None = None
        self._records: records.EpisodeRecords | None = None
        self._video_trajectory: int | None = None  # Always one of the first env instance.
        self._render_problem = ""

    def start(
        self, network: NetworkSpec | None, snapshot: Snapshot, trajectories: int, episodes: int
    ) -> str:
        """Request every step, and return the frame queue's folder for the envs to write to."""
        spec = snapshot.normalizer.spec
        self._estimator, self._agents = network and ValueEstimator(network, snapshot), spec.agents
        with self._explaining_write_errors():
            captured = trajectories if self._record_folder else self._agents
            requests = CaptureRequests(every_step_trajectories=captured, preserve_rng=True)
            self._frame_queue.write_requests(requests)
            if self._video_path:
                self._video = video.Video(self._video_path, spec)
            if self._record_folder:
                max_rows = episodes * self._agents
                self._records = records.EpisodeRecords(self._record_folder, spec, max_rows)
        return str(self._frame_queue.folder)

    def on_reset(self) -> None:
        self.on_rollout([], [])  # Use up the frames from before the reset.
        self._video_trajectory = None
        if self._records:
            self._records.reset()

    def on_rollout(self, rows: list[dict[str, Any]], trajectories: list[int]) -> None:
        with self._explaining_write_errors():
            # When the video's agent leaves, choose another at the next step, not at this one.
            may_choose = self._video_trajectory is None
            for path in self._frame_queue.batch_paths(EVERY_STEP):
                batch = read_batch(path)
                path.unlink()
                if may_choose and batch.trajectory < self._agents:
                    self._video_trajectory, may_choose = batch.trajectory, False
                self._add_batch(batch)
            if self._records:
                for row, trajectory in zip(rows, trajectories, strict=True):
                    self._records.save_next(row, trajectory)

    def finish(self) -> None:
        with self._explaining_write_errors():
            if self._video:
                self._video.finish()
                log.info("Wrote %s", self._video.path)
            if self._records:
                log.info("Recorded the episodes in %s", self._record_folder)

    def close(self) -> None:
        if self._video:
            self._video.discard()
        if self._records:
            self._records.discard()
        shutil.rmtree(self._frame_queue.folder, ignore_errors=True)

    def _add_batch(self, batch: FrameBatch) -> None:
        values = FrameValues([None] * len(batch.frames), [True] * len(batch.frames))
        values = self._estimator.estimate(batch) if self._estimator else values
        if self._video and batch.trajectory == self._video_trajectory:
            self._video.add(batch, values)
            self._video_trajectory = None if batch.frames[-1].end_flags else batch.trajectory
        if self._records:
            self._records.add(batch, values)
        if batch.render_problem != self._render_problem:
            self._render_problem = batch.render_problem
            log.warning("There are no rendered frames. %s", printable(batch.render_problem))

    @contextlib.contextmanager
    def _explaining_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            paths = " or ".join(map(str, filter(None, (self._video_path, self._record_folder))))
            raise OutpaceError(f"Cannot write {paths}: {error.strerror or error}.") from None


@contextlib.contextmanager
def _writable_folder(folder: Path | None, option: str) -> Iterator[None]:
    """Create `folder` and check that it is writable. Afterwards, remove new folders if empty."""
    missing: list[Path] = []
    try:
        try:
            if folder:
                missing = [path for path in (folder, *folder.parents) if not path.exists()]
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UsageError(
                f"Cannot write to {folder}: {error.strerror}. Choose another {option}."
            ) from None
        yield
    finally:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()

"""Film an evaluation, for `--video` and `--record`."""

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
from outpace.viewer.values import ValueEstimator
from outpace_worker import names
from outpace_worker.capture.queue import EVERYTHING, CaptureRequests, FrameBatch, FrameQueue, read
from outpace_worker.errors import OutpaceError, UsageError, printable

log = logging.getLogger("outpace")


@contextlib.contextmanager
def filming_to(
    video_path: PathLike | None, record_folder: PathLike | None
) -> Iterator[EvalRecorder]:
    """It refuses a place that will not do before any simulator starts.

    A signal leaves the episodes that have been counted, and nothing that is half made.
    """

    def interrupt() -> None:
        raise KeyboardInterrupt

    film, folder = (Path(names.full_path(p)) if p else None for p in (video_path, record_folder))
    if film and (film.suffix.lower() not in video.SUFFIXES or film.is_dir()):
        raise UsageError(f"Give --video a file that ends in .mp4 or .gif, not {film}.")
    if film:
        refuse_to_overwrite(film, video.SIGNATURE, "--video")
    if folder and any(folder.glob(records.PATTERN)):
        raise UsageError(f"{folder} holds episodes already. Choose another --record.")
    with (
        stopping_on_signals(interrupt),
        _writable(film and film.parent, "--video"),
        _writable(folder, "--record"),
        contextlib.closing(EvalRecorder(film, folder)) as it,
    ):
        yield it


class EvalRecorder:
    """A witness for `play`."""

    def __init__(self, video_path: Path | None, record_folder: Path | None) -> None:
        self._video_path, self._record_folder = video_path, record_folder
        self._frame_queue = FrameQueue(tempfile.mkdtemp(prefix="outpace-"))
        self._video: video.Video | None = None
        self._records: records.Records | None = None
        self._filmed: int | None = None  # The first copy's stream that is in the video.
        self._why_no_scene = ""

    def begin(
        self, network: NetworkSpec, snapshot: Snapshot, trajectories: int, episodes: int
    ) -> str:
        """Returns the spool for the envs to write to."""
        self._critic, self._agents = ValueEstimator(network, snapshot), network.spec.agents
        with self._writing():
            filmed = trajectories if self._record_folder else self._agents
            self._frame_queue.order(CaptureRequests(every_step_of=filmed, keeps_generators=True))
            if self._video_path:
                self._video = video.Video(self._video_path, network.spec)
            if self._record_folder:
                most_rows = episodes * self._agents
                self._records = records.Records(self._record_folder, network.spec, most_rows)
        return str(self._frame_queue.folder)

    def start_afresh(self) -> None:
        self.follow([], [])
        self._filmed = None
        if self._records:
            self._records.start_afresh()

    def follow(self, rows: list[dict[str, Any]], trajectories: list[int]) -> None:
        with self._writing():
            may_choose = self._filmed is None  # Not twice for one step.
            for path in self._frame_queue.frame_batches(EVERYTHING):
                frame_batch = read(path)
                path.unlink()
                if may_choose and frame_batch.trajectory < self._agents:
                    self._filmed, may_choose = frame_batch.trajectory, False
                self._develop(frame_batch)
            if self._records:
                for row, trajectory in zip(rows, trajectories, strict=True):
                    self._records.keep(row, trajectory)

    def finish(self) -> None:
        with self._writing():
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

    def _develop(self, frame_batch: FrameBatch) -> None:
        values = self._critic.estimate(frame_batch)
        if self._video and frame_batch.trajectory == self._filmed:
            self._video.add(frame_batch, values)
            self._filmed = None if frame_batch.frames[-1].ending else frame_batch.trajectory
        if self._records:
            self._records.add(frame_batch, values)
        if frame_batch.why_no_scene != self._why_no_scene:
            self._why_no_scene = frame_batch.why_no_scene
            log.warning("There is no scene view. %s", printable(frame_batch.why_no_scene))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            places = " or ".join(map(str, filter(None, (self._video_path, self._record_folder))))
            raise OutpaceError(f"Cannot write {places}: {error.strerror or error}.") from None


@contextlib.contextmanager
def _writable(folder: Path | None, option: str) -> Iterator[None]:
    """The folders that it has to make are removed again if they stay empty."""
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

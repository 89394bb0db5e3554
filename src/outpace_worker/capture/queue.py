"""A folder through which capture requests reach the env processes, and frames come back.

A file needs no reader at the other end, so a viewer can come and go without blocking a step.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any, BinaryIO, Iterator, NamedTuple, Sequence

import numpy as np

# The purposes of frames: the live page, `video_every`, and `eval --video` or `--record`.
LIVE, EPISODE, EVERY_STEP = "live", "episode", "every_step"
_REQUESTS = "requests.json"


class CaptureRequests(NamedTuple):
    """Which frames the env processes should capture."""

    live_trajectories: Sequence[int] = ()  # The trajectories that viewers are watching.
    time_share: float = 1.0  # The most of its process's time that a live trajectory's frames take.
    is_real_time: bool = False  # Whether their env instance must keep to its own frame rate.
    episode_number: int = 0  # Each new number requests one episode of trajectory 0. Zero is none.
    every_step_trajectories: int = 0  # Capture every step of this many trajectories, from 0 up.
    preserve_rng: bool = False  # Whether to restore the global random generators after `render()`.


class Frame(NamedTuple):
    """One step: the observation, the rendered frame, the action taken there, and its result."""

    step: int  # Counted from the start of the episode.
    time: float  # When the step ended.
    obs: list[np.ndarray[Any, Any]]  # In the order of `Observations.arrays`.
    rendered: np.ndarray[Any, Any] | None
    action: list[float] | None = None  # None for an episode's final observation.
    reward: float | None = None
    end_flags: int = 0  # TERMINATED, TRUNCATED, both or neither.
    info: dict[str, float] | None = None


class FrameBatch(NamedTuple):
    """Some frames of one clip, in order."""

    purpose: str
    trajectory: int
    clip_id: int
    env_fps: float  # The env's own frame rate, which videos use.
    render_problem: str  # Why the env cannot render, or "".
    is_last: bool
    frames: list[Frame]

    def missed_render(self, frame: Frame) -> bool:
        """Return whether the env can render, but reset itself before `frame` was rendered."""
        return frame.rendered is None and not self.render_problem


class FrameQueue:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._last_timestamp = 0

    def read_requests(self) -> CaptureRequests:
        return CaptureRequests(**self.read_json(_REQUESTS) or {})

    def write_requests(self, requests: CaptureRequests) -> None:
        self.write_json(_REQUESTS, requests._asdict())

    def render_marker(self, first_instance: int) -> Path:
        """Return the file whose one byte is 1 while that instance's process is in `render()`."""
        return self.folder / f"rendering-{first_instance}"

    def write_batch(self, batch: FrameBatch) -> None:
        """Write a file of consecutive NPY arrays: JSON metadata, observations, rendered frames.

        An NPZ would also checksum each rendered frame, which costs more than writing it.
        """
        obs = [np.array(part) for part in zip(*(frame.obs for frame in batch.frames))]
        rendered = [frame.rendered for frame in batch.frames if frame.rendered is not None]
        frames = [
            {**frame._asdict(), "obs": None, "rendered": frame.rendered is not None}
            for frame in batch.frames
        ]
        metadata = json.dumps({**batch._asdict(), "frames": frames, "obs_parts": len(obs)})
        # The clock may be too coarse to give two batches different names.
        self._last_timestamp = max(self._last_timestamp + 1, time.time_ns())
        with self._create(f"{batch.purpose}-{batch.trajectory}-{self._last_timestamp}.npy") as file:
            for array in (np.frombuffer(metadata.encode(), np.uint8), *obs, *rendered):
                # `np.save` writes through a C buffer, and can miss that the disk is full.
                header = np.lib.format.header_data_from_array_1_0(array)
                np.lib.format.write_array_header_1_0(file, header)
                file.write(array.data)

    def batch_paths(self, purpose: str, trajectory: int | str = "*") -> list[Path]:
        """Return the files of the waiting batches. Each trajectory's oldest comes first."""
        return sorted(self.folder.glob(f"{purpose}-{trajectory}-*.npy"))

    def read_json(self, name: str) -> Any:
        """Return the file's contents, or None if the file is missing or damaged."""
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError):
            return None

    def write_json(self, name: str, data: Any) -> None:
        with self._create(name) as file:
            file.write(json.dumps(data).encode())

    @contextlib.contextmanager
    def _create(self, name: str) -> Iterator[BinaryIO]:
        """Open a file that readers see only once it is complete."""
        partial = self.folder / f"{name}.partial"
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(self.folder / name)
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise


def read_batch(path: Path, with_rendered: bool = True) -> FrameBatch:
    with path.open("rb") as file:
        metadata = json.loads(np.load(file).tobytes())
        obs = [np.load(file) for _ in range(metadata.pop("obs_parts"))]
        frames = []
        for row, fields in enumerate(metadata.pop("frames")):
            fields["obs"] = [part[row] for part in obs]
            fields["rendered"] = np.load(file) if fields["rendered"] and with_rendered else None
            frames.append(Frame(**fields))
    return FrameBatch(**metadata, frames=frames)

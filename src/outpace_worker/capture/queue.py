"""A folder through which orders reach the envs' processes, and their frames come back.

Files need no one to be listening, so a viewer can come and go and never holds up a step.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Sequence

import numpy as np

LIVE, EPISODE, EVERYTHING = "live", "episode", "everything"  # What frames are for.
_ORDERS = "orders.json"


class CaptureRequests(NamedTuple):
    live: Sequence[int] = ()  # The streams that someone watches.
    share: float = 0.0  # Of a core, which each of those may cost.
    surcharge: float = 0.0  # Seconds that a frame costs after it has left its process.
    episode: int = 0  # Each new number asks for one whole episode of the first stream.
    every_step_of: int = 0  # So many of the first streams, each written before it is reported.
    keeps_generators: bool = False  # Whether rendering must leave the global ones as they were.


class Frame(NamedTuple):
    """An observation, the scene at that moment, and what came of the action that followed."""

    step: int  # In its episode.
    time: float
    observation: list[np.ndarray[Any, Any]]  # As `Observations.arrays`.
    scene: np.ndarray[Any, Any] | None
    action: list[float] | None = None  # An episode's final observation has none.
    reward: float | None = None
    ending: int = 0
    info: dict[str, float] | None = None


class FrameBatch(NamedTuple):
    """Some frames of a take, which is an unbroken run of one stream's steps."""

    purpose: str
    trajectory: int
    take: int
    own_fps: float  # The env's, for a video.
    fps: float  # For playing it live: no more than the pace of its steps.
    is_real_time: bool  # Whether it is that pace.
    cost: float  # Seconds for a frame, on the thread that steps.
    why_no_scene: str
    is_last: bool
    frames: list[Frame]

    def has_missed_the_scene_of(self, frame: Frame) -> bool:
        """Its env can be drawn, but was reset before this frame could be."""
        return frame.scene is None and not self.why_no_scene


class FrameQueue:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._written_at = 0

    def orders(self) -> CaptureRequests:
        try:
            return CaptureRequests(**json.loads((self.folder / _ORDERS).read_bytes()))
        except (OSError, ValueError, TypeError):
            return CaptureRequests()

    def order(self, orders: CaptureRequests) -> None:
        self.put(_ORDERS, [json.dumps(orders._asdict()).encode()])

    def render_marker(self, first_instance: int) -> Path:
        """Its one byte is 1 while that copy's process is in `render()`."""
        return self.folder / f"rendering-{first_instance}"

    def put(self, name: str, chunks: Sequence[Any]) -> None:
        """A file that appears whole."""
        partial = self.folder / f"{name}.partial"
        try:
            with partial.open("wb") as file:
                file.writelines(chunks)
            partial.replace(self.folder / name)
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise

    def write(self, frame_batch: FrameBatch) -> None:
        frames = frame_batch.frames
        arrays = [a for frame in frames for a in (*frame.observation, frame.scene) if a is not None]
        outlines = [
            [step, at, [_outline(a) for a in observation], _outline(scene), *rest]
            for step, at, observation, scene, *rest in frames
        ]
        header = json.dumps([*frame_batch[:-1], outlines]).encode() + b"\n"
        # A clock may tick too coarsely to tell two reels apart.
        self._written_at = max(self._written_at + 1, time.time_ns())
        name = f"{frame_batch.purpose}-{frame_batch.trajectory}-{self._written_at}.reel"
        self.put(name, [header, *(array.data for array in arrays if array.size)])

    def frame_batches(self, purpose: str, trajectory: int | str = "*") -> list[Path]:
        """Each stream's are oldest first."""
        return sorted(self.folder.glob(f"{purpose}-{trajectory}-*.reel"))


def read(path: Path, with_scenes: bool = True) -> FrameBatch:
    with path.open("rb") as file:
        *head, outlines = json.loads(file.readline())
        frames = []
        for step, at, observed, scene, *rest in outlines:
            observation = [_read_array(file, *outline) for outline in observed]
            if scene and not with_scenes:
                file.seek(np.dtype(scene[0]).itemsize * int(np.prod(scene[1])), os.SEEK_CUR)
            scene = _read_array(file, *scene) if scene and with_scenes else None
            frames.append(Frame(step, at, observation, scene, *rest))
    return FrameBatch._make([*head, frames])


def _outline(array: np.ndarray[Any, Any] | None) -> Any:
    return None if array is None else (array.dtype.str, array.shape)


def _read_array(file: BinaryIO, dtype: str, shape: list[int]) -> np.ndarray[Any, Any]:
    data = file.read(np.dtype(dtype).itemsize * int(np.prod(shape)))
    return np.frombuffer(data, dtype).reshape(shape)

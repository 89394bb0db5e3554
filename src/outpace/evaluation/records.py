"""`eval --record`: save every step of each episode, in one NPZ file for each episode."""

from __future__ import annotations

import logging
import shutil
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from outpace.utils.files import rename
from outpace.utils.jit import Array
from outpace.viewer.mailbox import FrameValues
from outpace.viewer.policy_frames import PolicyFrames
from outpace_worker.capture.queue import Frame, FrameBatch
from outpace_worker.envs.slots import TERMINATED, TRUNCATED
from outpace_worker.spec import Field, Spec, spans

FORMAT = 2
PATTERN = "episode-*.npz"

log = logging.getLogger("outpace")


class EpisodeRecords:
    """Keeps episodes in a hidden folder until they are counted, since some never are."""

    def __init__(self, folder: Path, spec: Spec, max_rows: int) -> None:
        self._folder, self._spec, self._frames = folder, spec, PolicyFrames(spec)
        self._digits = max(3, len(str(max_rows - 1)))
        self._temp_folder = Path(tempfile.mkdtemp(".partial", ".", folder))
        self._running: dict[int, _RecordedEpisode] = {}
        self._ended: defaultdict[int, list[_RecordedEpisode]] = defaultdict(list)
        self._rows = 0

    def add(self, batch: FrameBatch, values: FrameValues) -> None:
        trajectory = batch.trajectory
        spec = self._frames.specs[self._frames.policy_of(trajectory)]
        for frame, value in zip(self._frames.of(batch).frames, values.values, strict=True):
            if frame.step == 0:
                self._running[trajectory] = _RecordedEpisode(spec, self._temp_folder)
            if episode := self._running.get(trajectory):
                episode.add(frame, value)
                if frame.action is None:
                    self._ended[trajectory].append(self._running.pop(trajectory))

    def save_next(self, row: dict[str, Any], trajectory: int) -> None:
        """Save the episode that the evaluation's next row describes."""
        name = PATTERN.replace("*", f"{self._rows:0{self._digits}d}")
        episode = (
            self._running.pop(trajectory, None) if row["capped"] else self._pop_counted(trajectory)
        )
        if episode and episode.length == row["length"]:
            episode.save(self._folder / name)
        else:
            log.warning("Episode %d lost steps to a fault, and has no record.", self._rows)
        self._rows += 1

    def reset(self) -> None:
        self._running.clear()
        self._ended.clear()
        self.discard()
        self._temp_folder.mkdir(exist_ok=True)

    def discard(self) -> None:
        shutil.rmtree(self._temp_folder, ignore_errors=True)

    def _pop_counted(self, trajectory: int) -> _RecordedEpisode | None:
        """Pop the oldest episode. An endless env counts an episode as it ends, so the newest."""
        ended = self._ended[trajectory]
        return ended.pop(-1 if self._spec.is_endless else 0) if ended else None


class _RecordedEpisode:
    """Keeps its images on disk, since those of a long episode would not fit in memory."""

    def __init__(self, spec: Spec, temp_folder: Path) -> None:
        self._spec = spec
        self._folder = Path(tempfile.mkdtemp(dir=temp_folder))
        self._images: dict[str, _DiskArray] = {}
        self._steps: list[Frame] = []
        self._values: list[float | None] = []
        self._final: dict[str, Array] = {}

    def add(self, frame: Frame, value: float | None) -> None:
        vector, invalid_actions, *obs_images = frame.obs
        names = (key_of("observation", field.path) for field in self._spec.images)
        images = dict(zip(names, obs_images, strict=True))
        if frame.rendered is not None:
            images["scene"] = frame.rendered
        if frame.action is None:
            final = images | _by_field("observation", self._spec.env_vectors, vector)
            self._final = {f"final_{key}": array for key, array in final.items()}
            return
        for key, image in images.items():
            if key not in self._images:
                self._images[key] = _DiskArray(self._folder / str(len(self._images)), image)
            self._images[key].add(image)
        self._steps.append(frame._replace(obs=[vector, invalid_actions], rendered=None))
        self._values.append(value)

    @property
    def length(self) -> int:
        return len(self._steps)

    def save(self, path: Path) -> None:
        arrays, partial = self._arrays(), self._folder / "episode.npz"
        # `np.savez_compressed` has no fast compression level.
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, array, allow_pickle=False)
        rename(partial, path)
        del arrays, array  # Windows cannot delete a file that is mapped.
        shutil.rmtree(self._folder, ignore_errors=True)

    def _arrays(self) -> dict[str, Array]:
        steps, spec = self._steps, self._spec
        infos = [step.info or {} for step in steps]
        end_flags = np.array([step.end_flags for step in steps])
        end_flags[-1] = end_flags[-1] or TRUNCATED  # A capped episode has no flag of its own.
        vectors = np.array([step.obs[0] for step in steps])
        arrays = {
            "format": np.array(FORMAT),
            "action_repeat": np.array(spec.action_repeat),
            **_by_field("observation", spec.env_vectors, vectors),
            **_by_field("action", list(spec.actions), np.array([step.action for step in steps])),
            "reward": np.array([step.reward for step in steps], np.float64),
            "value": np.array(self._values, np.float64),
            "terminated": end_flags & TERMINATED != 0,
            "truncated": end_flags & TRUNCATED != 0,
        }
        if (invalid_actions := np.array([step.obs[1] for step in steps])).any():
            arrays["action_mask"] = ~invalid_actions
        for key in dict.fromkeys(key for info in infos for key in info):
            arrays[f"info/{_safe_name(key)}"] = np.array([info.get(key, np.nan) for info in infos])
        for key, column in self._images.items():
            if column.count == len(steps):
                arrays[key] = column.mapped()
            else:
                log.warning(
                    "render() failed or changed size, so an episode's record has no `scene`."
                )
        return arrays | self._final


class _DiskArray:
    """An array that grows on disk, one row at a time."""

    def __init__(self, path: Path, first: Array) -> None:
        self._path, self._dtype, self._shape = path, first.dtype, first.shape
        self.count = 0

    def add(self, array: Array) -> None:
        if (array.dtype, array.shape) == (self._dtype, self._shape):
            with self._path.open("ab") as file:
                file.write(array.data)
            self.count += 1

    def mapped(self) -> Array:
        return np.memmap(self._path, self._dtype, "r", shape=(self.count, *self._shape))


def _by_field(root: str, fields: list[Field], rows: Array) -> dict[str, Array]:
    """Split `rows` into fields, with the env's own shapes, and its dtypes if those are exact."""
    arrays = {}
    for field, span in zip(fields, spans(fields), strict=True):
        values = rows[..., span].reshape(rows.shape[:-1] + field.shape)
        is_integer = np.dtype(field.dtype).kind != "f"
        typed = (np.rint(values) if is_integer else values).astype(field.dtype)
        # The env gets actions in its dtype, but its observations may not match their space.
        use_dtype = root == "action" or np.array_equal(typed, values)
        arrays[key_of(root, field.path)] = np.asarray(typed if use_dtype else values)
    return arrays


def key_of(root: str, path: tuple[str | int, ...]) -> str:
    return f"{root}/{_safe_name('.'.join(map(str, path)))}" if path else root


def _safe_name(name: str) -> str:
    """Replace the characters that would turn a name into a path inside the archive."""
    return "".join(c if c.isprintable() and c not in "/\\" else "_" for c in name)

"""`eval --record`: every step of each episode, as one NPZ file."""

from __future__ import annotations

import logging
import shutil
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from outpace.utils.jit import Array
from outpace.viewer.mailbox import Values
from outpace_worker.capture.queue import Frame, FrameBatch
from outpace_worker.envs.slots import TERMINATED, TRUNCATED
from outpace_worker.spec import Field, Spec, spans

FORMAT = 1
PATTERN = "episode-*.npz"

log = logging.getLogger("outpace")


class Records:
    """An episode waits in a hidden folder until it is counted: copies may play more than that."""

    def __init__(self, folder: Path, spec: Spec, most_rows: int) -> None:
        self._folder, self._spec = folder, spec
        self._digits = max(3, len(str(most_rows - 1)))
        self._scratch = Path(tempfile.mkdtemp(".partial", ".", folder))
        self._under_way: dict[int, _Episode] = {}
        self._ended: defaultdict[int, list[_Episode]] = defaultdict(list)
        self._rows = 0

    def add(self, frame_batch: FrameBatch, values: Values) -> None:
        for frame, value in zip(frame_batch.frames, values.values, strict=True):
            if frame.step == 0:
                self._under_way[frame_batch.trajectory] = _Episode(self._spec, self._scratch)
            if episode := self._under_way.get(frame_batch.trajectory):
                episode.add(frame, value)
                if frame.action is None:
                    self._ended[frame_batch.trajectory].append(
                        self._under_way.pop(frame_batch.trajectory)
                    )

    def keep(self, row: dict[str, Any], trajectory: int) -> None:
        """Save the episode behind the evaluation's next row."""
        name = PATTERN.replace("*", f"{self._rows:0{self._digits}d}")
        episode = (
            self._under_way.pop(trajectory, None) if row["capped"] else self._counted(trajectory)
        )
        if episode and episode.length == row["length"]:
            episode.save(self._folder / name)
        else:
            log.warning("Episode %d lost steps to a fault, and has no record.", self._rows)
        self._rows += 1

    def start_afresh(self) -> None:
        self._under_way.clear()
        self._ended.clear()
        self.discard()
        self._scratch.mkdir(exist_ok=True)

    def discard(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _counted(self, trajectory: int) -> _Episode | None:
        """A copy's first episodes count. In an endless scene, a life does as it ends, if at all."""
        ended = self._ended[trajectory]
        return ended.pop(-1 if self._spec.is_endless else 0) if ended else None


class _Episode:
    """Pictures wait on disk, since a long episode's would not fit in memory."""

    def __init__(self, spec: Spec, scratch: Path) -> None:
        self._spec = spec
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._pictures: dict[str, _Column] = {}
        self._steps: list[Frame] = []
        self._values: list[float | None] = []
        self._final: dict[str, Array] = {}

    def add(self, frame: Frame, value: float | None) -> None:
        vector, _, *images = frame.observation
        names = (_key("observation", field) for field in self._spec.images)
        pictures = dict(zip(names, images, strict=True))
        pictures |= {} if frame.scene is None else {"scene": frame.scene}
        if frame.action is None:
            final = pictures | _by_field("observation", self._spec.sensed_vectors, vector)
            self._final = {f"final_{key}": array for key, array in final.items()}
            return
        for key, picture in pictures.items():
            if key not in self._pictures:
                self._pictures[key] = _Column(self._folder / str(len(self._pictures)), picture)
            self._pictures[key].add(picture)
        self._steps.append(frame._replace(observation=[vector], scene=None))
        self._values.append(value)

    @property
    def length(self) -> int:
        return len(self._steps)

    def save(self, path: Path) -> None:
        arrays, partial = self._arrays(), self._folder / "whole"
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, array, allow_pickle=False)
        partial.replace(path)
        del arrays, array  # Windows cannot delete a file that is mapped.
        shutil.rmtree(self._folder, ignore_errors=True)

    def _arrays(self) -> dict[str, Array]:
        steps, spec = self._steps, self._spec
        infos, endings = [step.info or {} for step in steps], np.array([s.ending for s in steps])
        endings[-1] = endings[-1] or TRUNCATED  # It was capped.
        vectors = np.array([step.observation[0] for step in steps])
        arrays = {
            "format": np.array(FORMAT),
            **_by_field("observation", spec.sensed_vectors, vectors),
            **_by_field("action", list(spec.actions), np.array([step.action for step in steps])),
            "reward": np.array([step.reward for step in steps], np.float64),
            "value": np.array(self._values, np.float64),
            "terminated": endings & TERMINATED != 0,
            "truncated": endings & TRUNCATED != 0,
        }
        for key in dict.fromkeys(key for info in infos for key in info):
            arrays[f"info/{_plain(key)}"] = np.array([info.get(key, np.nan) for info in infos])
        for key, column in self._pictures.items():
            if column.count == len(steps):
                arrays[key] = column.mapped()
            else:
                log.warning("render() failed or changed size in an episode, which has no scene.")
        return arrays | self._final


class _Column:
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
    """In the env's own shapes and types, where those lose nothing."""
    arrays = {}
    for field, span in zip(fields, spans(fields), strict=True):
        values = rows[..., span].reshape(rows.shape[:-1] + field.shape)
        is_whole = np.dtype(field.dtype).kind != "f"
        typed = (np.rint(values) if is_whole else values).astype(field.dtype)
        # An action is converted on its way to the env, but an observation is taken as it comes.
        is_true = root == "action" or np.array_equal(typed, values)
        arrays[_key(root, field)] = np.asarray(typed if is_true else values)
    return arrays


def _key(root: str, field: Field) -> str:
    return f"{root}/{_plain(field.key)}" if field.path else root


def _plain(name: str) -> str:
    """A name from the env must not become a path inside the archive."""
    return "".join(c if c.isprintable() and c not in "/\\" else "_" for c in name)

"""`eval --record`: every step of each episode, as one NPZ file."""

from __future__ import annotations

import logging
import math
import shutil
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from outpace.footage.desk import Values
from outpace.jit import Array
from outpace_worker.filming.spool import Frame, Reel
from outpace_worker.slots import TERMINATED, TRUNCATED
from outpace_worker.spec import Field, Spec, spans

FORMAT = 1
PATTERN = "episode-*.npz"

log = logging.getLogger("outpace")


class Records:
    def __init__(self, folder: Path, spec: Spec) -> None:
        self._folder, self._spec = folder, spec
        self._scratch = Path(tempfile.mkdtemp(".partial", ".", folder))
        self._under_way: dict[int, _Episode] = {}
        self._saved: list[_Saved] = []

    def add(self, reel: Reel, values: Values) -> None:
        for frame, value in zip(reel.frames, values.values, strict=True):
            if frame.step == 0:
                self._save(reel.stream)
                self._under_way[reel.stream] = _Episode(self._spec, self._scratch)
            if episode := self._under_way.get(reel.stream):
                episode.add(frame, value)
            if frame.action is None:
                self._save(reel.stream)

    def finish(self, rows: list[dict[str, Any]]) -> None:
        """Keep a file for each row of the evaluation. Copies may have played more than counted."""
        for stream in list(self._under_way):
            self._save(stream)
        for number, row in enumerate(rows):
            saved = next((each for each in self._saved if each.is_of(row)), None)
            if saved is None:
                log.warning("Episode %d lost steps to a fault, and has no record.", number)
                continue
            self._saved.remove(saved)
            digits = max(3, len(str(len(rows) - 1)))
            saved.path.replace(self._folder / PATTERN.replace("*", f"{number:0{digits}d}"))

    def discard(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _save(self, stream: int) -> None:
        if episode := self._under_way.pop(stream, None):
            self._saved.append(episode.save(self._scratch / f"{len(self._saved)}.npz"))


@dataclass(frozen=True)
class _Saved:
    path: Path
    length: int
    reward: float

    def is_of(self, row: dict[str, Any]) -> bool:
        is_close = math.isclose(self.reward, row["return"], rel_tol=1e-9, abs_tol=1e-6)
        return self.length == row["length"] and is_close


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

    def save(self, path: Path) -> _Saved:
        arrays = self._arrays()
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, array, allow_pickle=False)
        reward = float(arrays["reward"].sum())
        del arrays, array  # Windows cannot delete a file that is mapped.
        shutil.rmtree(self._folder, ignore_errors=True)
        return _Saved(path, len(self._steps), reward)

    def _arrays(self) -> dict[str, Array]:
        steps, spec = self._steps, self._spec
        infos, endings = [step.info or {} for step in steps], np.array([s.ending for s in steps])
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
    return f"{root}/{_plain('.'.join(map(str, field.path)))}" if field.path else root


def _plain(name: str) -> str:
    """A name from the env must not become a path inside the archive."""
    return "".join(c if c.isprintable() and c not in "/\\" else "_" for c in name)

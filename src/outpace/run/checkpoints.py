"""Checkpoints: a folder each, with safetensors and JSON, that appears whole or not at all."""

from __future__ import annotations

import json
import logging
import re
import shutil
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from outpace.config import values
from outpace.config.schema import parse
from outpace.data.normalize import Normalizer
from outpace.data.snapshot import Snapshot
from outpace.run.progress import Progress
from outpace.run.typed import require_numbers
from outpace.utils.files import PARTIAL, replace_file, sync_folder, write_durably
from outpace.utils.jit import Array
from outpace_worker.errors import UsageError
from outpace_worker.spec import Spec

FORMAT = 2
_TENSORS, _DETAILS = "tensors.safetensors", "checkpoint.json"
_TEMPORARY = "temporary"  # An empty file, in a checkpoint that the next one replaces.

log = logging.getLogger("outpace")


@dataclass(frozen=True)
class Checkpoint:
    steps: int
    snapshot: Snapshot
    model_config: dict[str, Any]  # The settings that the weights only make sense with.
    optimizer: dict[str, Array] | None = None
    progress: Progress = field(default_factory=Progress)  # The best is a policy only, and has none.
    mean_return: float | None = None
    is_evaluated: bool = False  # Whether that return is an evaluation's, and not training's.
    sample: bool = False  # Whether to sample actions, and not take the likeliest.


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def latest(self) -> Checkpoint | None:
        """The newest that is whole, or None if there never was one."""
        checkpoint = self._newest("step")
        if checkpoint is None and self._saved("step"):
            raise UsageError(
                f"Every checkpoint in {self._folder} is damaged. Restore one from a copy, "
                "or delete that folder to start the run again."
            )
        return checkpoint

    def best(self) -> Checkpoint | None:
        return self._newest("best")

    def pick(self, which: str | int) -> Checkpoint:
        """`latest`, `best`, or the one at a step."""
        if which in ("latest", "best"):
            checkpoint = (self.best() if which == "best" else None) or self.latest()
            if checkpoint is None:
                raise UsageError(
                    f"{self._folder.parent} has no checkpoint yet. Let it train first."
                )
            return checkpoint
        found = self._saved("best") | self._saved("step")
        try:
            step = values.count(0)(which)
        except values.Wanted:
            step = None
        checkpoint = _newest_whole({step: found[step]}) if step in found else None
        if checkpoint is None:
            choices = ", ".join(["latest", "best", *map(str, sorted(found))])
            raise UsageError(f"There is no whole checkpoint {which!r}. Choose from: {choices}.")
        return checkpoint

    def save(
        self, checkpoint: Checkpoint, kind: str, keep: int, is_temporary: bool = False
    ) -> None:
        """Write a "step" or "best" checkpoint, and only then delete the oldest of its kind.

        A temporary one is not among the `keep`, and lasts only until the next is written.
        """
        final = self._folder / f"{kind}-{checkpoint.steps:012d}"
        if not final.exists():  # The weights change only with the steps.
            self._add(final, checkpoint, is_temporary)
        elif not is_temporary:
            (final / _TEMPORARY).unlink(missing_ok=True)
        others = [path for _, path in sorted(self._saved(kind).items()) if path != final]
        kept = [path for path in others[::-1] if not (path / _TEMPORARY).exists()]
        for old in set(others) - set(kept[: keep - (not is_temporary)]):
            # Renamed first, so that a crash in mid-deletion leaves nothing that looks whole.
            shutil.rmtree(old.rename(old.with_name(old.name + PARTIAL)), ignore_errors=True)

    def _add(self, final: Path, checkpoint: Checkpoint, is_temporary: bool) -> None:
        partial = final.with_name(final.name + PARTIAL)
        try:
            self._folder.mkdir(exist_ok=True)  # Never the run's folder, which may have moved.
            partial.mkdir(exist_ok=True)
            if is_temporary:
                (partial / _TEMPORARY).touch()
            _write(partial, checkpoint)
            partial.rename(final)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        sync_folder(self._folder)

    def delete_best(self) -> None:
        for path in self._saved("best").values():
            shutil.rmtree(path.rename(path.with_name(path.name + PARTIAL)), ignore_errors=True)

    def amend(self, checkpoint: Checkpoint, kind: str) -> None:
        """Add to a saved one what was found out by playing it."""
        file = self._folder / f"{kind}-{checkpoint.steps:012d}" / _DETAILS
        details = json.loads(file.read_bytes())
        changed = {"sample": checkpoint.sample, "mean_return": checkpoint.mean_return}
        if {"sample": False} | details != details | changed:
            replace_file(file, json.dumps(details | changed))

    def clear_after(self, steps: int) -> None:
        """Before resuming: delete unfinished writes, and set aside damaged later checkpoints."""
        for partial in self._folder.glob(f"*{PARTIAL}"):
            shutil.rmtree(partial, ignore_errors=True)
        for step, path in self._saved("step").items():
            if step > steps:
                damaged = path.with_name(path.name + ".damaged")
                shutil.rmtree(damaged, ignore_errors=True)
                path.rename(damaged)

    def _newest(self, kind: str) -> Checkpoint | None:
        while True:  # A trainer may replace it while it is read.
            checkpoint = _newest_whole(found := self._saved(kind))
            if (checkpoint and checkpoint.steps == max(found)) or found == self._saved(kind):
                return checkpoint

    def _saved(self, kind: str) -> dict[int, Path]:
        named = ((re.fullmatch(rf"{kind}-(\d+)", p.name), p) for p in self._folder.glob("*"))
        return {int(match[1]): path for match, path in named if match}


def _write(folder: Path, checkpoint: Checkpoint) -> None:
    snapshot = checkpoint.snapshot
    groups = {
        "weights": snapshot.weights,
        "normalizer": snapshot.normalizer.to_tensors(),
        "optimizer": checkpoint.optimizer or {},
    }
    tensors = safetensors.numpy.save(
        {
            # safetensors writes memory as it lies, which would scramble a transposed view.
            f"{group}/{name}": np.asarray(array, order="C")
            for group, arrays in groups.items()
            for name, array in arrays.items()
        }
    )
    details = {
        "format": FORMAT,
        "steps": checkpoint.steps,
        "version": snapshot.version,
        "mean_return": checkpoint.mean_return,
        "is_evaluated": checkpoint.is_evaluated,
        "sample": checkpoint.sample,
        "crc32": zlib.crc32(tensors),
        "shaping": checkpoint.model_config,
        "spec": snapshot.normalizer.spec.to_json(),
        "progress": asdict(checkpoint.progress),
    }
    write_durably(folder / _TENSORS, tensors)
    write_durably(folder / _DETAILS, json.dumps(details).encode())
    sync_folder(folder)


def _newest_whole(found: dict[int, Path]) -> Checkpoint | None:
    for _, folder in sorted(found.items(), reverse=True):
        try:
            return _read(folder)
        except UsageError:
            raise
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
            if folder.exists():
                log.warning("Passing over the damaged checkpoint %s: %s", folder, error)
        except OSError as error:
            raise UsageError(f"Cannot read {folder}: {error.strerror}.") from None
    return None


def _require_types(details: dict[str, Any], spec: Spec, progress: Progress) -> None:
    kinds = {"steps": int, "version": int, "mean_return": float | None, "is_evaluated": bool}
    for key, kind in kinds.items():
        require_numbers(details[key], kind, key)
    require_numbers(spec, Spec, "spec")
    require_numbers(progress, Progress, "progress")
    try:
        parse(dict(details["shaping"]))
    except UsageError as error:
        raise ValueError(error) from None


def _read(folder: Path) -> Checkpoint:
    details = json.loads((folder / _DETAILS).read_bytes())
    require_numbers(details["format"], int, "format")
    if details["format"] not in (1, FORMAT):
        raise UsageError(f"{folder} has format {details['format']}. Upgrade Outpace to read it.")
    tensors = (folder / _TENSORS).read_bytes()
    if zlib.crc32(tensors) != details["crc32"]:
        raise ValueError("its tensors do not match their checksum")
    groups: dict[str, dict[str, Array]] = {"weights": {}, "normalizer": {}, "optimizer": {}}
    for key, array in safetensors.numpy.load(tensors).items():
        group, name = key.split("/", 1)
        groups[group][name] = array.copy()
    if details["format"] == 1:
        _upgrade(groups["normalizer"])
    spec, model_config = Spec.from_json(details["spec"]), details["shaping"]
    progress = Progress(**details["progress"])
    _require_types(details, spec, progress)
    normalizer = Normalizer.from_tensors(spec, model_config["normalize"], groups["normalizer"])
    return Checkpoint(
        steps=details["steps"],
        snapshot=Snapshot(details["version"], groups["weights"], normalizer),
        model_config=model_config,
        optimizer=groups["optimizer"] or None,
        progress=progress,
        mean_return=details["mean_return"],
        is_evaluated=details["is_evaluated"],
        sample=bool(details.get("sample")),
    )


def _upgrade(normalizer: dict[str, Array]) -> None:
    """Format 1's statistics, in today's terms, so that they give the inputs that they gave."""
    for name in [key.removesuffix(".mean") for key in normalizer if key.endswith(".mean")]:
        mean, variance = normalizer[f"{name}.mean"], normalizer[f"{name}.variance"]
        if name == "vector":  # It took less than this for no change at all.
            variance[np.sqrt(variance) <= 1e-11 * np.abs(mean) + 1e-12] = 0.0
        # So large that everything is scaled by its standard deviation.
        normalizer[f"{name}.deviation"] = np.full_like(variance, np.sqrt(variance.max(initial=0)))
    normalizer["tail"] = np.zeros(1)

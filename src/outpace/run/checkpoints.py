"""The checkpoint format: a folder with one safetensors file and one JSON file."""

from __future__ import annotations

import json
import zlib
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from outpace.config.schema import Settings, parse
from outpace.data.normalize import Normalizer
from outpace.data.snapshot import Snapshot
from outpace.run import format_1
from outpace.run.learning_record import LearningRecord
from outpace.run.progress import Progress
from outpace.run.type_check import require_numbers
from outpace.utils.files import replace_file, sync_folder, write_durably
from outpace.utils.jit import Array
from outpace_worker.errors import UsageError
from outpace_worker.spec import Spec

FORMAT = 2
_TENSORS, _DETAILS = "tensors.safetensors", "checkpoint.json"
_MODEL_CONFIG_KEY = "shaping"  # The key under which checkpoint.json stores `model_config`.
# The fields of `Spec` that checkpoint.json stores under another key.
_SPEC_KEYS = {"is_multi_agent": "is_scene", "spare_slots": "spare_seats"}
_SPEC_FIELDS = {key: name for name, key in _SPEC_KEYS.items()}


@dataclass(frozen=True)
class Checkpoint:
    """A saved policy. A `best` checkpoint has no optimizer state and no progress."""

    steps: int
    snapshot: Snapshot
    model_config: dict[str, Any]  # The settings that are needed to rebuild the network.
    optimizer: dict[str, Array] | None = None
    progress: Progress = field(default_factory=Progress)
    mean_return: float | None = None
    is_evaluated: bool = False  # Whether `mean_return` is from an evaluation or from training.
    sample: bool = False  # Whether the policy's actions should be sampled or greedy.
    rating: float | None = None  # In self-play.
    # With several policies, the `steps` and the `mean_return` of each. In `best` the steps differ.
    policies: dict[str, dict[str, Any]] = field(default_factory=dict)

    def of_policy(self, name: str) -> Checkpoint:
        return replace(
            self, **self.policies[name], snapshot=self.snapshot.policies[name], policies={}
        )

    def with_policies_of(self, other: Checkpoint, names: list[str]) -> Checkpoint:
        """Take these policies from the other checkpoint, and keep the rest."""
        snapshots = self.snapshot.policies | {name: other.snapshot.policies[name] for name in names}
        return replace(
            other,
            snapshot=replace(other.snapshot, policies=snapshots),
            policies=self.policies | {name: other.policies[name] for name in names},
        )


def write(folder: Path, checkpoint: Checkpoint) -> None:
    snapshot = checkpoint.snapshot
    groups = {"optimizer": checkpoint.optimizer or {}}
    for prefix, own in zip(
        _prefixes(snapshot.normalizer.spec), (snapshot, *_in_order(snapshot)), strict=True
    ):
        groups |= {
            f"{prefix}weights": own.weights,
            f"{prefix}normalizer": own.normalizer.to_tensors(),
        }
    tensors = safetensors.numpy.save(
        {
            # safetensors ignores strides, so it would scramble a transposed view.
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
        "rating": checkpoint.rating,
        "policies": checkpoint.policies,
        "policy_versions": [own.version for own in _in_order(snapshot)],
        "crc32": zlib.crc32(tensors),
        _MODEL_CONFIG_KEY: checkpoint.model_config,
        "spec": _rename_keys(snapshot.normalizer.spec.to_json(), _SPEC_KEYS),
        "progress": asdict(checkpoint.progress),
    }
    write_durably(folder / _TENSORS, tensors)
    write_durably(folder / _DETAILS, json.dumps(details).encode())
    sync_folder(folder)


def write_evaluation(folder: Path, checkpoint: Checkpoint) -> None:
    """Update `sample` and `mean_return` in a checkpoint that is already saved."""
    details = json.loads((folder / _DETAILS).read_bytes())
    result = {"sample": checkpoint.sample, "mean_return": checkpoint.mean_return}
    saved = {"sample": details.get("sample", False), "mean_return": details["mean_return"]}
    if result != saved:
        replace_file(folder / _DETAILS, json.dumps(details | result))


def write_learning(folder: Path, learning: LearningRecord) -> None:
    """Update the record of learning in a checkpoint that is already saved."""
    details = json.loads((folder / _DETAILS).read_bytes())
    if details["progress"].get("learning") != asdict(learning):
        details["progress"]["learning"] = asdict(learning)
        replace_file(folder / _DETAILS, json.dumps(details))


def read(folder: Path) -> Checkpoint:
    """Read a checkpoint. Damage raises ValueError, KeyError or TypeError."""
    details = json.loads((folder / _DETAILS).read_bytes())
    require_numbers(details["format"], int, "format")
    if details["format"] not in (1, FORMAT):
        raise UsageError(f"{folder} has format {details['format']}. Upgrade Outpace to read it.")
    tensors = (folder / _TENSORS).read_bytes()
    if zlib.crc32(tensors) != details["crc32"]:
        raise ValueError("its tensors do not match their checksum")
    groups: dict[str, dict[str, Array]] = defaultdict(dict)
    for key, array in safetensors.numpy.load(tensors).items():
        group, name = key.split("/", 1)
        groups[group][name] = array.copy()
    spec = Spec.from_json(_rename_keys(dict(details["spec"]), _SPEC_FIELDS))
    model_config = details[_MODEL_CONFIG_KEY]
    if details["format"] == 1:
        format_1.upgrade(groups, model_config)
    progress = Progress.from_json(dict(details["progress"]))
    _require_types(details, spec, progress)
    settings = Settings.of(parse(model_config))

    def snapshot(prefix: str, own: Spec, version: int, normalize: bool) -> Snapshot:
        normalizer = Normalizer.from_tensors(own, normalize, groups[f"{prefix}normalizer"])
        return Snapshot(version, groups[f"{prefix}weights"], normalizer)

    versions = details.get("policy_versions", [])
    policies = {
        name: snapshot(prefix, own, version, settings.for_policy(name).normalize)
        for prefix, (name, own), version in zip(
            _prefixes(spec)[1:], spec.policies, versions, strict=True
        )
    }
    whole = snapshot("", spec, details["version"], model_config["normalize"])
    return Checkpoint(
        steps=details["steps"],
        snapshot=replace(whole, policies=policies),
        model_config=model_config,
        optimizer=groups["optimizer"] or None,
        progress=progress,
        mean_return=details["mean_return"],
        is_evaluated=details["is_evaluated"],
        sample=bool(details.get("sample")),
        rating=details.get("rating"),
        policies=details.get("policies", {}),
    )


def _prefixes(spec: Spec) -> list[str]:
    """Of the tensors' names: the whole snapshot's, and then each policy's."""
    return ["", *(f"policy{index}." for index in range(len(spec.policies)))]


def _in_order(snapshot: Snapshot) -> list[Snapshot]:
    return [snapshot.policies[name] for name, _ in snapshot.normalizer.spec.policies]


def _rename_keys(data: dict[str, Any], new_keys: dict[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in data.items()}


def _require_types(details: dict[str, Any], spec: Spec, progress: Progress) -> None:
    types = {"steps": int, "version": int, "mean_return": float | None, "is_evaluated": bool}
    for key, annotation in types.items():
        require_numbers(details[key], annotation, key)
    require_numbers(spec, Spec, "spec")
    require_numbers(progress, Progress, "progress")
    try:
        parse(dict(details[_MODEL_CONFIG_KEY]))
    except UsageError as error:
        raise ValueError(error) from None

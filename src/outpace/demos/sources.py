"""Find the episodes that a path of `--demos` names. Each comes in the layout of `eval --record`."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from outpace.demos import unity_script
from outpace.evaluation import records
from outpace.utils.jit import Array
from outpace_worker.errors import UsageError, suggest_file

Episodes = Generator[tuple[str, Mapping[str, Array]], None, None]  # Each with a name for messages.

_NUMBERS = ("format", "action_repeat")  # The entries of a record that are one whole number.


def episodes_in(path: str, python: str | None, max_steps: int, seed: int) -> Episodes:
    """One at a time, and in a random order if the format allows, since not all may be wanted."""
    place, rng = Path(path), np.random.default_rng(seed)
    if place.is_file() and place.suffix.lower() == ".demo":
        return _from_unity([place], python, max_steps)
    if place.is_file() and place.suffix.lower() == ".npz":
        return _from_records([place])
    if files := sorted(place.glob(records.PATTERN)):
        return _from_records([files[index] for index in rng.permutation(len(files))])
    if files := sorted(place.glob("*.demo")):
        return _from_unity(files, python, max_steps)
    for folder in (place / "data", place, place.parent):
        if place.exists() and (folder / "metadata.json").is_file():
            return _from_minari(folder, rng)
    if not os.path.isabs(path):
        return _from_minari(path, rng)
    if not place.exists():
        raise UsageError(f"There are no demonstrations at {path}.{suggest_file(path)}")
    raise UsageError(
        f"{path} holds no demonstrations. Give --demos a folder of `eval --record`, a .demo file "
        "of ML-Agents, or a Minari data set."
    )


def _from_records(files: list[Path], name: str = "") -> Episodes:
    for file in files:
        try:
            with zipfile.ZipFile(file), np.load(file) as stored:  # NumPy takes other formats too.
                arrays = {key: stored[key] for key in stored if "scene" not in key.split("/")[0]}
            numbers = {key: int(arrays[key].item()) for key in _NUMBERS if key in arrays}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(
                f"Cannot read {file}: {error}. Delete it, or record it again."
            ) from None
        if numbers.get("format", 1) not in range(1, records.FORMAT + 1):
            raise UsageError(f"{file} has format {arrays['format']}. Upgrade Outpace to read it.")
        yield name or str(file), arrays


def _from_unity(files: list[Path], python: str | None, max_steps: int) -> Episodes:
    """ML-Agents' client reads them, and it may need another interpreter."""
    for file in files:
        with tempfile.TemporaryDirectory(prefix="outpace-") as folder:
            command = [
                python or sys.executable,
                unity_script.__file__,
                str(file),
                folder,
                str(max_steps),
            ]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:
                problem = done.stderr.strip().rpartition("\n")[2]
                raise UsageError(f"Cannot read {file}: {problem}")
            yield from _from_records(sorted(Path(folder).iterdir()), str(file))


def _from_minari(folder_or_id: Path | str, rng: np.random.Generator) -> Episodes:
    try:
        import minari

        is_id = isinstance(folder_or_id, str)
        dataset = (minari.load_dataset if is_id else minari.MinariDataset)(folder_or_id)
        for episode in dataset.iterate_episodes(rng.permutation(dataset.episode_indices).tolist()):
            yield f"Episode {episode.id} of {folder_or_id}", _as_record(episode)
    except ImportError as error:
        raise UsageError(
            f'Reading {folder_or_id} needs Minari: {error}. Run: pip install "minari[hdf5,arrow]"'
        ) from None
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(
            f"Minari cannot read {folder_or_id}: {error}\n"
            "Give the data set's folder, or get it with `minari download`."
        ) from None


def _as_record(episode: Any) -> dict[str, Array]:
    arrays = dict(_by_key("action", episode.actions))
    for key, values in _by_key("observation", episode.observations):
        arrays |= {key: values[: len(episode)], f"final_{key}": values[-1]}
    if (masks := (episode.infos or {}).get("action_mask")) is not None:
        arrays["action_mask"] = masks[: len(episode)]
    return arrays | {"reward": episode.rewards, "terminated": episode.terminations}


def _by_key(root: str, tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[str, Array]]:
    if isinstance(tree, Mapping | tuple):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _by_key(root, child, (*path, key))
    else:
        yield records.key_of(root, path), np.asarray(tree)

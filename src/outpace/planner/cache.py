"""Remember the network's timings on the CPU, while the settings and the machine stay the same.

Nothing about the env's behaviour or about a GPU is remembered: those are measured in every run.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import platform
import sys
import time
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from outpace.config import stored
from outpace.config.schema import Settings
from outpace.nn.policy import NetworkSpec
from outpace.planner.measurements import Acting, Device, Learning
from outpace.processes import serialization
from outpace.utils.machine import usable_cores
from outpace_worker.errors import UsageError

FORMAT = 3
_KEPT_SECONDS = 7 * 24 * 3600
_RELEVANT_SETTINGS = (
    *("env_args", "python", "action_repeat", "action_delay", "frame_stack", "image_size"),
    *("max_episode_steps", "hidden", "minibatch", "rollout_steps", "device", "act_device"),
    *("backend", "mixed_precision", "native_vector", "max_copies", "algo", "n_step"),
    *("recurrent", "memory_size", "memory_steps", "action_masks", "max_agents", "hindsight"),
)
_VARIABLES = ("OMP_NUM_THREADS", "DISPLAY")
_LIBRARIES = ("torch", "numba", "numpy", "scipy")


@dataclass
class Measured:
    cpu: dict[str, Device] = field(default_factory=dict)  # By `network_key`.
    was_inline: bool = False  # Then the first env is made in the trainer, which saves a launch.


class Cache:
    """Any error here only means that the timings are measured again."""

    def __init__(self, settings: Settings) -> None:
        self._path: Path | None = None
        with contextlib.suppress(UsageError, RuntimeError):  # No name, or no home.
            self._path = _folder() / f"{digest(_identity(settings))}.json"

    def read(self) -> Measured:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            if self._path and time.time() - self._path.stat().st_mtime < _KEPT_SECONDS:
                data = json.loads(self._path.read_text())
                if data["format"] == FORMAT and data["sources"] == _file_stamps(data["sources"]):
                    return _parsed(data["measured"])
        return Measured()

    def write(self, measured: Measured, sources: list[str]) -> None:
        data = {"format": FORMAT, "sources": _file_stamps(sources), "measured": asdict(measured)}
        with contextlib.suppress(OSError):
            if self._path:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                for old in self._path.parent.glob("*.json"):
                    if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                        old.unlink()
                self._path.write_text(json.dumps(data))

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            if self._path:
                self._path.unlink()


def network_key(network: NetworkSpec) -> str:
    """Of what the planner may change about a network. The rest is in the file's name."""
    return digest((network.spec, network.algorithm.title, network.hidden, network.cnn))


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:24]


def _folder() -> Path:
    own = os.environ.get("OUTPACE_CACHE")
    usual = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(own or Path(usual or Path.home() / ".cache", "outpace"), "measured")


def _identity(settings: Settings) -> list[Any]:
    code = [
        serialization.pack(thing, key, code=thing) if name == stored.UNNAMED else name
        for key, thing in (("env", settings.env), ("encoder", settings.encoder))
        for name in [stored.name_of(thing)]
    ]
    values = {
        key: value for key, value in settings.set_values().items() if key in _RELEVANT_SETTINGS
    }
    machine = platform.node(), platform.machine(), usable_cores(), sys.executable
    return [
        code,
        serialization.pack(values, "the settings"),
        machine,
        _file_stamps(spec.origin for spec in map(find_spec, _LIBRARIES) if spec),
        [os.environ.get(name) for name in _VARIABLES],
    ]


def _file_stamps(files: Any) -> dict[str, list[int] | None]:
    stamps: dict[str, list[int] | None] = dict.fromkeys(files)
    for file in stamps:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            stamps[file] = [status.st_mtime_ns, status.st_size]
    return stamps


def _parsed(data: dict[str, Any]) -> Measured:
    kinds: dict[str, Any] = {"acting": Acting, "learning": Learning}

    def device(saved: dict[str, Any]) -> Device:
        parts = {k: kinds[k.split("_")[0]](**v) for k, v in saved.items() if isinstance(v, dict)}
        return Device(**saved | parts)

    return Measured({key: device(saved) for key, saved in data["cpu"].items()}, data["was_inline"])

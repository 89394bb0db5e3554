"""Remember what was measured, while the env, the settings and the machine stay the same."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import platform
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from outpace.config import stored
from outpace.machine import usable_cores
from outpace.planner.facts import Acting, Device, EnvFacts, Learning
from outpace.workers import shipping
from outpace_worker.errors import UsageError

FORMAT = 1
_KEPT_SECONDS = 7 * 24 * 3600
_MEASURED_WITH = (
    *("env_args", "python", "action_repeat", "action_delay", "frame_stack", "image_size"),
    *("max_episode_steps", "hidden", "minibatch", "rollout_steps", "device", "act_device"),
    *("backend", "mixed_precision", "native_vector", "max_copies", "algo", "n_step"),
    *("recurrent", "memory_size", "memory_steps", "action_masks", "max_agents", "hindsight"),
)
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "DISPLAY")


@dataclass(frozen=True)
class Measured:
    env: EnvFacts
    devices: tuple[Device, ...]
    round_trip: float
    spec: str  # A digest, as a last check that it is the same env.
    was_inline: bool
    shrinking_gain: float | None


class Cache:
    """Whatever goes wrong with it only means measuring again."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._path: Path | None = None
        with contextlib.suppress(UsageError, RuntimeError):  # No name, or no home.
            self._path = _folder() / f"{digest(_identity(given))}.json"

    def read(self) -> Measured | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if self._path and time.time() - self._path.stat().st_mtime < _KEPT_SECONDS:
                data = json.loads(self._path.read_text())
                if data["format"] == FORMAT and data["sources"] == _stamps(data["sources"]):
                    return _parsed(data["measured"])
        return None

    def write(self, measured: Measured, sources: list[str]) -> None:
        data = {"format": FORMAT, "sources": _stamps(sources), "measured": asdict(measured)}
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


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:24]


def _folder() -> Path:
    own = os.environ.get("OUTPACE_CACHE")
    usual = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(own or Path(usual or Path.home() / ".cache", "outpace"), "measured")


def _identity(given: Mapping[str, Any]) -> list[Any]:
    code = [
        shipping.pack(given[key], key, code=given[key]) if name == stored.UNNAMED else name
        for key in ("env", "encoder")
        for name in [stored.name_of(given.get(key))]
    ]
    settings = shipping.pack([given.get(key) for key in _MEASURED_WITH], "the settings")
    machine = platform.node(), platform.machine(), usable_cores(), sys.executable
    return [
        code,
        settings,
        "image_size" in given,
        machine,
        [os.environ.get(name) for name in _VARIABLES],
    ]


def _stamps(files: Any) -> dict[str, list[int] | None]:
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

    devices = tuple(map(device, data["devices"]))
    plain = {key: value for key, value in data.items() if key not in ("env", "devices")}
    return Measured(EnvFacts(**data["env"]), devices, **plain)

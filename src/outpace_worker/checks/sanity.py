"""Step an env with random actions, and check its results for anything that harms learning."""

from __future__ import annotations

import contextlib
import logging
import math
import pickle
from collections.abc import Mapping
from time import perf_counter
from typing import Any, Callable, Iterator

import numpy as np

from outpace_worker.envs.actions import random_rows
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.masks import replace_invalid_actions
from outpace_worker.envs.observation_checks import with_tolerance
from outpace_worker.envs.slots import ENDED, READY, TERMINATED
from outpace_worker.errors import EnvError, Fault
from outpace_worker.ipc import protocol
from outpace_worker.spec import CATEGORY, spans

_ACTION_ROWS = 1024
_MEASURED_INFOS = 8
_RENDERS = 3

log = logging.getLogger("outpace")


class SanityCheck:
    """Keeps only totals, so that any growth of the process's memory is due to the env."""

    def __init__(self, env_factory: EnvFactory, heartbeat: Callable[[bytes], None]) -> None:
        self._env_factory, self._heartbeat = env_factory, heartbeat
        self._envs = env_factory.first_runner()
        self._fields = fields = env_factory.spec.env_vectors
        self._low, self._high = with_tolerance(
            *([x for field in fields for x in getattr(field, bound)] for bound in ("low", "high"))
        )
        self._is_category = np.array([f.kind == CATEGORY for f in fields for _ in f.low], bool)
        trajectories = len(self._envs.slots.status)
        rows = random_rows(env_factory.spec.actions, _ACTION_ROWS * trajectories, seed=3)
        self._actions = rows.reshape(_ACTION_ROWS, trajectories, -1)
        self._ids = np.arange(trajectories, dtype=np.int64)
        self._lengths = np.zeros(trajectories, np.int64)
        self._min_length, self._max_length = math.inf, 0
        self._min_reward, self._max_reward = math.inf, -math.inf
        self._steps = self._episodes = 0
        self._infos: list[dict[str, Any]] = []
        self._bad_values: dict[str, dict[str, Any]] = {}
        self._warnings: list[str] = []

    def run(self, seconds: float) -> dict[str, Any]:
        """Step for this long, and return everything found so far."""
        fault = None
        try:
            with _collect_warnings(self._warnings):
                self._step_for(seconds)
        except EnvError as error:
            error.when = f", after {self._steps:,} random steps"
            fault = Fault.of(error)
        return {
            "steps": self._steps,
            "episodes": self._episodes,
            "lengths": (self._min_length, self._max_length),
            "rewards": (self._min_reward, self._max_reward),
            "bad_values": list(self._bad_values.values()),
            "warnings": self._warnings,
            "info": max(self._infos, key=lambda info: info["bytes"], default=None),
            "fault": fault,
        }

    def _step_for(self, seconds: float) -> None:
        envs, last_heartbeat = self._envs, 0.0
        if not self._steps:
            self._heartbeat(protocol.FIRST_RESET)
            first = envs.reset(3)
            self._check_obs(envs.slots.current.vector[first])
        deadline = perf_counter() + seconds
        while perf_counter() < deadline:
            now = perf_counter()
            if now - last_heartbeat > protocol.HEARTBEAT_SECONDS:
                last_heartbeat = now
                self._heartbeat(protocol.RUNNING)
            measures_info = self._steps < _MEASURED_INFOS
            with self._measuring_info() if measures_info else contextlib.nullcontext():
                rows = replace_invalid_actions(
                    envs, self._ids, self._actions[self._steps % _ACTION_ROWS]
                )
                reported = envs.step(self._ids, rows)
            self._steps += 1
            self._check_step(reported)

    def _check_step(self, reported: np.ndarray[Any, Any]) -> None:
        slots = self._envs.slots
        for trajectory in reported.tolist():
            status = slots.status[trajectory]
            if self._lengths[trajectory] >= 0:  # The length is -1 before a next-step reset.
                self._check_reward(float(slots.reward[trajectory]))
            self._lengths[trajectory] += 1
            if status & ENDED:
                length = int(self._lengths[trajectory])
                self._min_length = min(self._min_length, length)
                self._max_length = max(self._max_length, length)
                self._episodes += 1
                self._lengths[trajectory] = 0 if status & READY else -1
                if not status & TERMINATED:  # Training does not use a terminal observation.
                    self._check_obs(slots.final.vector[trajectory][None])
        self._check_obs(slots.current.vector[slots.status & READY != 0])

    def _check_reward(self, reward: float) -> None:
        if math.isfinite(reward):
            self._min_reward = min(self._min_reward, reward)
            self._max_reward = max(self._max_reward, reward)
        else:
            self._record_bad_value("reward", "The reward", reward, -math.inf, math.inf)

    def _check_obs(self, vectors: np.ndarray[Any, Any]) -> None:
        vectors = vectors[:, : len(self._low)]
        is_inside = (self._low <= vectors) & (vectors <= self._high)
        is_inside &= ~self._is_category | (vectors == np.floor(vectors))
        if is_inside.all():
            return
        for field, span in zip(self._fields, spans(self._fields)):
            is_finite = np.isfinite(vectors[:, span])
            for is_wrong in (~is_finite, is_finite & ~is_inside[:, span]):
                for row, i in np.argwhere(is_wrong)[:1].tolist():
                    found = float(vectors[row, span][i]), field.low[i], field.high[i]
                    self._record_bad_value(field.name(), field.element_name(i), *found)

    def _record_bad_value(
        self, field: str, name: str, value: float, low: float, high: float
    ) -> None:
        first = {"name": name, "value": value, "low": low, "high": high, "step": self._steps}
        self._bad_values.setdefault(f"{field} {math.isfinite(value)}", first)

    @contextlib.contextmanager
    def _measuring_info(self) -> Iterator[None]:
        """Wrap the env's own `step` to see the whole `info`, which the runners discard."""
        env = self._env_factory.made[0]
        attributes, step = getattr(env, "__dict__", {}), env.step
        had_attribute = "step" in attributes

        def measured_step(action: Any) -> Any:
            result = step(action)
            with contextlib.suppress(Exception):  # The info may not be picklable.
                self._infos.append(_measure_info(result[-1]))
            return result

        attributes["step"] = measured_step
        try:
            yield
        finally:
            attributes["step"] = step
            if not had_attribute:
                del attributes["step"]


def render_seconds(env: Any) -> float | None:
    """Return the time of one `render()`, or None if the env is not set up to return frames."""
    if "array" not in str(getattr(env, "render_mode", None)):
        return None
    seconds = []
    for _ in range(_RENDERS):
        start = perf_counter()
        try:
            env.render()
        except Exception:  # Training does not need rendering.
            return None
        seconds.append(perf_counter() - start)
    return min(seconds)


def _measure_info(info: Mapping[Any, Any]) -> dict[str, Any]:
    start = perf_counter()
    sizes = {str(key): len(pickle.dumps(value, 4)) for key, value in info.items()}
    largest = max(sizes, key=sizes.__getitem__, default="")
    return {"bytes": sum(sizes.values()), "seconds": perf_counter() - start, "largest": largest}


@contextlib.contextmanager
def _collect_warnings(warnings: list[str]) -> Iterator[None]:
    """Collect the image writer's warnings into a list, instead of logging them."""

    def keep(record: logging.LogRecord) -> bool:
        if hasattr(record, "topic"):
            warnings.append(record.getMessage())
        return not hasattr(record, "topic")

    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)

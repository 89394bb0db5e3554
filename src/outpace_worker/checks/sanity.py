"""Play an env at random and look at all that it returns, for what would ruin or slow learning."""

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
from outpace_worker.envs.masks import permitted
from outpace_worker.envs.observations import with_slack
from outpace_worker.envs.slots import ENDED, READY, TERMINATED
from outpace_worker.errors import EnvError, Fault
from outpace_worker.ipc import protocol
from outpace_worker.spec import CATEGORY, spans

_ACTIONS = 1024
_WEIGHED_INFOS = 8
_RENDERS = 3

log = logging.getLogger("outpace")


class CheckUp:
    """It keeps only totals, so that any memory which the process gains is the env's."""

    def __init__(self, env_factory: EnvFactory, show_life: Callable[[bytes], None]) -> None:
        self._env_factory, self._show_life = env_factory, show_life
        self._envs = env_factory.over(slice(1))
        self._fields = fields = env_factory.spec.sensed_vectors
        self._low, self._high = with_slack(
            *([x for field in fields for x in getattr(field, end)] for end in ("low", "high"))
        )
        self._is_category = np.array([f.kind == CATEGORY for f in fields for _ in f.low], bool)
        trajectories = len(self._envs.slots.status)
        rows = random_rows(env_factory.spec.actions, _ACTIONS * trajectories, seed=3)
        self._actions = rows.reshape(_ACTIONS, trajectories, -1)
        self._ids = np.arange(trajectories, dtype=np.int64)
        self._lengths = np.zeros(trajectories, np.int64)
        self._least_length, self._most_length = math.inf, 0
        self._least_reward, self._most_reward = math.inf, -math.inf
        self._steps = self._episodes = 0
        self._infos: list[dict[str, Any]] = []
        self._strays: dict[str, dict[str, Any]] = {}
        self._warnings: list[str] = []

    def go_on(self, seconds: float) -> dict[str, Any]:
        """Play for so long, and give all that has been seen so far."""
        fault = None
        try:
            with _heard(self._warnings):
                self._play(seconds)
        except EnvError as error:
            error.when = f", after {self._steps:,} random steps"
            fault = Fault.of(error)
        return {
            "steps": self._steps,
            "episodes": self._episodes,
            "lengths": (self._least_length, self._most_length),
            "rewards": (self._least_reward, self._most_reward),
            "strays": list(self._strays.values()),
            "warnings": self._warnings,
            "info": max(self._infos, key=lambda info: info["bytes"], default=None),
            "fault": fault,
        }

    def _play(self, seconds: float) -> None:
        envs, shown_at = self._envs, 0.0
        if not self._steps:
            self._show_life(protocol.FIRST_RESET)
            first = envs.reset(3)
            self._check_observed(envs.slots.current.vector[first])
        deadline = perf_counter() + seconds
        while perf_counter() < deadline:
            now = perf_counter()
            if now - shown_at > protocol.SILENT_SECONDS:
                shown_at = now
                self._show_life(protocol.RUNNING)
            is_weighed = self._steps < _WEIGHED_INFOS
            with self._weighing_info() if is_weighed else contextlib.nullcontext():
                rows = permitted(envs, self._ids, self._actions[self._steps % _ACTIONS])
                reported = envs.step(self._ids, rows)
            self._steps += 1
            self._look_at(reported)

    def _look_at(self, reported: np.ndarray[Any, Any]) -> None:
        slots = self._envs.slots
        for trajectory in reported.tolist():
            status = slots.status[trajectory]
            if self._lengths[trajectory] >= 0:  # It is negative before a next-step reset.
                self._check_reward(float(slots.reward[trajectory]))
            self._lengths[trajectory] += 1
            if status & ENDED:
                length = int(self._lengths[trajectory])
                self._least_length = min(self._least_length, length)
                self._most_length = max(self._most_length, length)
                self._episodes += 1
                self._lengths[trajectory] = 0 if status & READY else -1
                if not status & TERMINATED:  # Then training does not need it.
                    self._check_observed(slots.final.vector[trajectory][None])
        self._check_observed(slots.current.vector[slots.status & READY != 0])

    def _check_reward(self, reward: float) -> None:
        if math.isfinite(reward):
            self._least_reward = min(self._least_reward, reward)
            self._most_reward = max(self._most_reward, reward)
        else:
            self._note_stray("reward", "The reward", reward, -math.inf, math.inf)

    def _check_observed(self, vectors: np.ndarray[Any, Any]) -> None:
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
                    self._note_stray(field.name(), field.element_name(i), *found)

    def _note_stray(self, field: str, name: str, value: float, low: float, high: float) -> None:
        first = {"name": name, "value": value, "low": low, "high": high, "step": self._steps}
        self._strays.setdefault(f"{field} {math.isfinite(value)}", first)

    @contextlib.contextmanager
    def _weighing_info(self) -> Iterator[None]:
        """Listen in on the env's own `step`, since training lets an info go no further."""
        env = self._env_factory.made[0]
        own, step = getattr(env, "__dict__", {}), env.step
        was_its_own = "step" in own

        def listening(action: Any) -> Any:
            result = step(action)
            with contextlib.suppress(Exception):  # It need not be something that pickles.
                self._infos.append(_weighed(result[-1]))
            return result

        own["step"] = listening
        try:
            yield
        finally:
            own["step"] = step
            if not was_its_own:
                del own["step"]


def render_seconds(env: Any) -> float | None:
    """What one picture takes. None if the env is not set up to return any."""
    if "array" not in str(getattr(env, "render_mode", None)):
        return None
    seconds = []
    for _ in range(_RENDERS):
        began = perf_counter()
        try:
            env.render()
        except Exception:  # Training does not need it.
            return None
        seconds.append(perf_counter() - began)
    return min(seconds)


def _weighed(info: Mapping[Any, Any]) -> dict[str, Any]:
    began = perf_counter()
    sizes = {str(key): len(pickle.dumps(value, 4)) for key, value in info.items()}
    largest = max(sizes, key=sizes.__getitem__, default="")
    return {"bytes": sum(sizes.values()), "seconds": perf_counter() - began, "largest": largest}


@contextlib.contextmanager
def _heard(warnings: list[str]) -> Iterator[None]:
    """Images are checked as they are written. Keep what that has to say, and say nothing."""

    def keep(record: logging.LogRecord) -> bool:
        if hasattr(record, "topic"):
            warnings.append(record.getMessage())
        return not hasattr(record, "topic")

    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)

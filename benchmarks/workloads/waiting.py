"""A Gymnasium env whose every step also waits, as a slow simulator's does."""

import time
from pathlib import Path

import gymnasium
import numpy as np

_SHORTEST_SLEEP = 1e-4  # A shorter sleep would overshoot several times.


class Waiting(gymnasium.Wrapper):
    """It adds a line to `log` for each episode, so that every library is timed in the same way."""

    def __init__(self, name: str, wait: float, log: str) -> None:
        super().__init__(gymnasium.make(name))
        self._wait, self._log, self._return, self._steps = wait, Path(log), 0.0, 0

    def reset(self, **keywords):
        self._return = 0.0
        return super().reset(**keywords)

    def step(self, action):
        if not (self._steps or self._log.exists()):
            self._write("nan")
        end = time.perf_counter() + self._wait
        if self._wait >= _SHORTEST_SLEEP:
            time.sleep(self._wait)
        while time.perf_counter() < end:
            pass
        _, reward, terminated, truncated, _ = result = super().step(action)
        self._return, self._steps = self._return + reward, self._steps + 1
        if terminated or truncated:
            self._write(self._return)
        return result

    def _write(self, episode_return) -> None:
        with self._log.open("a") as file:
            file.write(f"{time.time()} {self._steps} {episode_return}\n")


def episodes(log: str) -> np.ndarray:
    """A row for each episode: the seconds since the first step, the steps, and the return."""
    lines = Path(log).read_text().splitlines(keepends=True)
    rows = np.array([line.split() for line in lines if line.endswith("\n")], float)
    rows[:, 0] -= rows[0, 0]
    return rows[1:]

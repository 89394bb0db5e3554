"""Times every side in the same way, from inside the env, so that no side's own log is trusted."""

import math
import os
import struct
import tempfile
from pathlib import Path
from time import monotonic

import gymnasium
import numpy as np

_ENTRY = struct.Struct("ddd")  # The time, the steps since the last entry, and a return or NaN.
_MAX_SECONDS_BETWEEN_ENTRIES = 0.01
WINDOW = 100


class StepWriter:
    """Logs steps and returns. Each env instance writes its own file, in whichever process."""

    def __init__(self, folder: str) -> None:
        self._file = tempfile.mkstemp(".steps", dir=folder)[0]
        self._steps, self._return, self._due = 0, 0.0, 0.0

    def begin_episode(self, counts_as_step: bool = False) -> None:
        self._return = 0.0
        self._steps += counts_as_step

    def add_step(self, reward: float, has_ended: bool) -> None:
        self._steps += 1
        self._return += reward
        now = monotonic()
        if has_ended or now > self._due:
            os.write(
                self._file, _ENTRY.pack(now, self._steps, self._return if has_ended else math.nan)
            )
            self._steps, self._due = 0, now + _MAX_SECONDS_BETWEEN_ENTRIES


class Stopwatch(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, folder: str, counts_resets: bool = False) -> None:
        super().__init__(env)
        self._writer, self._counts_resets = StepWriter(folder), counts_resets

    def reset(self, **options):
        self._writer.begin_episode(self._counts_resets)
        return self.env.reset(**options)

    def step(self, action):
        result = _, reward, terminated, truncated, _ = self.env.step(action)
        self._writer.add_step(reward, terminated or truncated)
        return result


class StepLog:
    """The entries of all env instances, in order, with seconds counted from the first step."""

    def __init__(self, folder: str) -> None:
        written = [path.read_bytes() for path in Path(folder).glob("*.steps")]
        whole = b"".join(data[: len(data) - len(data) % _ENTRY.size] for data in written)
        entries = np.frombuffer(whole).reshape(-1, 3)
        times, steps, self._returns = entries[np.argsort(entries[:, 0], kind="stable")].T
        self.began = times[0] if len(times) else math.inf
        self.seconds, self.steps = times - self.began, np.cumsum(steps)

    def mean_returns(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the entries that end an episode, and the mean of `WINDOW` returns at each."""
        ends = np.flatnonzero(~np.isnan(self._returns))
        totals = np.concatenate([[0.0], np.cumsum(self._returns[ends])])
        last = np.arange(1, len(ends) + 1)
        counts = np.minimum(last, WINDOW)
        return ends, (totals[last] - totals[last - counts]) / counts

    def first_at(self, goal: float) -> int | None:
        """Return the first entry at which a full window of episodes had this mean."""
        ends, means = (column[WINDOW - 1 :] for column in self.mean_returns())
        return int(ends[np.argmax(means >= goal)]) if (means >= goal).any() else None

    def whole_cycles(self, rollout_steps: int) -> tuple[int, float] | None:
        """Return the steps and seconds of the later half of the collect-and-learn cycles.

        The first update is left out, because a side may compile in it. The timing starts and ends
        inside a rollout, where a step is clearly before or after each update.
        """
        last = math.floor(self.steps[-1] / rollout_steps - 0.25) if len(self.steps) else 0
        if last < 2:
            return None
        first = (last + 1) // 2
        marks = (np.array([first, last]) + 0.25) * rollout_steps
        began, ended = np.interp(marks, self.steps, self.seconds)
        return (last - first) * rollout_steps, float(ended - began)

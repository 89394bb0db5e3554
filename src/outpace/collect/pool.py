"""The collector's interface to the envs, wherever they step."""

from __future__ import annotations

import math
from typing import Any, Protocol

import numpy as np

from outpace.utils.jit import Array
from outpace_worker.envs.factory import Envs
from outpace_worker.envs.slots import Slots
from outpace_worker.spec import Spec


class Pool(Protocol):
    """Trajectories take actions and report into `slots`, in any order and at any pace.

    A trajectory is one env instance, or one agent slot in a multi-agent env. The collector may
    read a trajectory's slot from the `recv` that names it until the next `send`.
    """

    spec: Spec
    slots: Slots

    @property
    def reset_seconds(self) -> float:
        """How long a trajectory has spent resetting, or waiting for another's reset, on average."""

    @property
    def restarts(self) -> int: ...

    def reset(self, seed: int) -> Array:
        """Reset every env instance, and return the ids of those that have reported."""

    def send(self, ids: Array, actions: Array) -> None:
        """Give these READY trajectories an action each. Leave the arrays alone until `recv`."""

    def recv(self, deadline: float, at_most: float = math.inf) -> Array:
        """Wait for reports until `deadline` at most, and return their ids.

        There may be none, since it returns often enough for a signal to be acted on. There
        may be more than `at_most`, if the trajectories move together.
        """

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method on every env instance."""


class InlinePool:
    """Steps the envs in this process, inside `recv`."""

    restarts = 0

    def __init__(self, envs: Envs) -> None:
        self.spec = envs.spec
        self.slots = envs.slots
        self._envs = envs
        self._sent = np.zeros(0, np.int64), np.zeros((0, envs.spec.action_size))

    @property
    def reset_seconds(self) -> float:
        return self._envs.reset_seconds

    def reset(self, seed: int) -> Array:
        return self._envs.reset(seed)

    def send(self, ids: Array, actions: Array) -> None:
        self._sent = ids, actions

    def recv(self, deadline: float, at_most: float = math.inf) -> Array:
        return self._envs.step(*self._sent)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._envs.call(name, *args, **kwargs)

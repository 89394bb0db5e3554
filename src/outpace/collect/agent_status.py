"""Each agent's status in a multi-agent env, from its worker's message until it is collected."""

from __future__ import annotations

import numpy as np

from outpace.utils.jit import Array
from outpace_worker.envs.slots import ENDED, ENV_CONTINUES, STEP_DROPPED


class AgentStatus:
    def __init__(self, instances: int, agents: int) -> None:
        self._statuses = np.zeros((instances, agents), np.uint8)
        self._trajectories = np.arange(instances * agents).reshape(instances, agents)

    def add(self, payload: bytes) -> bool:
        """Take an instance's index and a byte for each agent slot. True if an episode has ended."""
        instance, statuses = int.from_bytes(payload[:8], "little"), payload[8:]
        self._statuses[instance] |= np.frombuffer(statuses, np.uint8)
        return any(status & ENDED and not status & ENV_CONTINUES for status in set(statuses))

    def drop_instance(self, instance: int) -> None:
        """Its replacement will overwrite the observations, but an episode's end stays valid."""
        self._statuses[instance] &= ENDED | ENV_CONTINUES

    def clear(self) -> None:
        self._statuses[:] = 0

    def take(self, instance: int, is_fresh: bool, status: Array) -> Array:
        """Write the status of this instance's trajectories, and return those that have one."""
        statuses, trajectories = self._statuses[instance], self._trajectories[instance]
        if is_fresh:  # For empty slots too, whose agents may have had an action in flight.
            statuses[statuses & ENDED == 0] |= STEP_DROPPED
        status[trajectories], reported = statuses, trajectories[statuses != 0]
        statuses[:] = 0
        return np.asarray(reported)

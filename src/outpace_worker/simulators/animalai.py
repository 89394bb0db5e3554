"""`animalai:PATH`: an arena of Animal-AI."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
from typing import Any, Mapping, Sequence

import numpy as np

from outpace_worker.envs.async_agents import AgentSteps
from outpace_worker.errors import UsageError
from outpace_worker.simulators.adapter import (
    folder_arg,
    import_client,
    int_arg,
    list_arg,
    number_arg,
    random_seed,
)
from outpace_worker.simulators.animalai_logs import LOG_FOLDER, discard_logs
from outpace_worker.simulators.arena_file import Arena, ArenaFile
from outpace_worker.simulators.top_down import draw
from outpace_worker.simulators.unity_agents import UnityAgents, without_team
from outpace_worker.simulators.unity_connection import connect, find_player

_INSTALL = (
    "Animal-AI needs Python 3.14. In an environment with that and without mlagents-envs, run "
    '`pip install animalai==6.2.0 "pillow<13.1"`'
)
_RESOLUTION = 84
_HEALTH, _VELOCITY, _POSITION = 0, slice(1, 4), slice(4, 7)  # Positions in the state vector.
_TICK_SECONDS = 0.02
_MIN_JUMP = 1.25  # How much farther than its speed explains the agent must move.
_STEPS_BETWEEN_DISCARDS = 1000

log = logging.getLogger("outpace")


class AnimalAI(UnityAgents):
    """Running out of time is a termination, because the agent observes its health, the timer."""

    render_mode = "rgb_array"

    def __init__(
        self,
        location: str,
        arena: ArenaFile,
        index: int = 0,
        image_size: tuple[int, int] | None = None,
        camera: bool = True,
        grey: bool = False,
        rays: int = 2,
        ray_degrees: int = 60,
        decision_period: int = 3,
        time_scale: float = 20.0,
        args: Sequence[str] | str = (),
        timeout: float = 100.0,
        log_folder: str | None = None,
        csv_log: bool = False,
    ) -> None:
        client_class = import_client("animalai.environment", _INSTALL).AnimalAIEnvironment
        if not isinstance(arena, ArenaFile):
            raise UsageError("Animal-AI needs an arena file: --env-arg arena=FILE")
        options = {
            # Without a path, the client would download a player.
            "file_name": find_player(location),
            "worker_id": index,
            "seed": random_seed(),
            "useCamera": bool(camera),
            "no_graphics": not camera,
            "resolution": max(image_size or [_RESOLUTION]),
            "grayscale": bool(grey),
            "useRayCasts": bool(rays),
            "raysPerSide": int_arg("rays", rays, low=0),
            "rayMaxDegrees": int_arg("ray_degrees", ray_degrees),
            "decisionPeriod": int_arg("decision_period", decision_period),
            "timescale": number_arg("time_scale", time_scale),
            "targetFrameRate": -1,
            "captureFrameRate": 60,
            "additional_args": list_arg("args", args) or None,
            "log_folder": folder_arg("log_folder", log_folder),
        }
        if arena.is_random:
            arena = arena.shuffled(random_seed())
        with tempfile.TemporaryDirectory(prefix="outpace-") as scratch:
            path = os.path.join(scratch, arena.name)  # The player reads it at its first reset.
            with open(path, "w", encoding="utf-8") as file:
                file.write(arena.text)
            timeout = number_arg("timeout", timeout)
            unity = connect(client_class, 0, timeout, arenas_configurations=path, **options)
        keys = [
            key for key, is_on in (("camera", camera), ("rays", rays), ("state", True)) if is_on
        ]
        behavior = without_team(next(iter(unity.behavior_specs)))
        super().__init__(unity, {behavior: max(each.agents for each in arena.arenas)}, 0, keys)
        self._file, self._arena_index = arena, 0
        self._step_seconds = decision_period * _TICK_SECONDS
        self._keeps_logs, self._steps = bool(csv_log), 0
        self._states: dict[int, Any] = {}
        self._returns: dict[int, float] = {}
        self._discard_logs()
        if sys.platform != "linux" and not csv_log and index == 0:
            log.warning(
                "The player logs about 0.7 GB for each million steps into %s, beside itself. "
                "Outpace can discard that only on Linux, so clear that folder now and then.",
                LOG_FOLDER,
            )

    def reset(self) -> AgentSteps:
        self._states, self._returns = {}, {}
        return super().reset()

    def step(self, actions: Mapping[int, Any]) -> AgentSteps:
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_DISCARDS == 0:
            self._discard_logs()
        return super().step(actions)

    def read_steps(self) -> AgentSteps:
        steps, previous_index = super().read_steps(), self._arena_index
        for row, (agent, step) in enumerate(steps):
            state, previous = step.observation["state"], self._states.get(agent)
            if (
                previous is not None
                and self._arena_index == previous_index
                and self._has_merged(previous, state)
            ):
                self._arena_index += 1
            if step.ending:
                self._states.pop(agent, None)
                episode_return = self._returns.pop(agent, 0.0) + step.reward
                info = {"passed": episode_return >= self._arena.pass_mark, "health": state[_HEALTH]}
                steps[row] = agent, step._replace(info=info)
                continue
            if not self._states:
                self._arena_index = self._file.next_start(self._arena_index, state[_POSITION])
            self._returns[agent] = self._returns.get(agent, -step.reward) + step.reward
            self._states[agent] = state
        return steps

    def render(self) -> np.ndarray[Any, Any]:
        """Draw the arena from above, with each agent at its latest observed position."""
        return draw(self._arena, [state[_POSITION] for state in self._states.values()])

    @property
    def _arena(self) -> Arena:
        return self._file.arenas[self._arena_index]

    def _has_merged(self, previous: Any, state: Any) -> bool:
        """Detect a move into the next arena, which shows only as a jump in position."""
        if not self._arena.merges:
            return False
        speed = max(np.linalg.norm(each[_VELOCITY]) for each in (previous, state))
        moved = np.linalg.norm(state[_POSITION] - previous[_POSITION])
        has_jumped = moved > speed * self._step_seconds + _MIN_JUMP
        return bool(has_jumped) and self._file.arenas[self._arena_index + 1].may_start_at(
            state[_POSITION]
        )

    def _discard_logs(self) -> None:
        if not self._keeps_logs:
            discard_logs(self.unity._process.pid)

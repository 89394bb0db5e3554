"""`animalai:PATH`: an arena of Animal-AI."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
from typing import Any, Mapping, Sequence

import numpy as np

from outpace_worker.envs.async_agents import Reports
from outpace_worker.errors import UsageError
from outpace_worker.simulators.adapter import client, drawn_seed, folder, number, whole, words
from outpace_worker.simulators.animalai_logs import FOLDER, discard_logs
from outpace_worker.simulators.arena_file import Arena, ArenaFile
from outpace_worker.simulators.top_down import draw
from outpace_worker.simulators.unity_agents import UnityAgents, without_team
from outpace_worker.simulators.unity_connection import connect, player_at

_INSTALL = (
    "Animal-AI needs Python 3.14. In an environment with that and without mlagents-envs, run "
    "`pip install animalai==6.2.0`"
)
_RESOLUTION = 84
_HEALTH, _VELOCITY, _POSITION = 0, slice(1, 4), slice(4, 7)  # In the state.
_TICK_SECONDS = 0.02
_LEAST_JUMP = 1.25  # Beyond the distance that the agent's speed explains.
_STEPS_BETWEEN_DISCARDS = 1000

log = logging.getLogger("outpace")


class AnimalAI(UnityAgents):
    """An episode that runs out of time is terminated: health is its clock, and is observed."""

    render_mode = "rgb_array"

    def __init__(
        self,
        place: str,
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
        kind = client("animalai.environment", _INSTALL).AnimalAIEnvironment
        if not isinstance(arena, ArenaFile):
            raise UsageError("Animal-AI needs an arena file: --env-arg arena=FILE")
        options = {
            "file_name": player_at(place),  # With none, the client would download one.
            "worker_id": index,
            "seed": drawn_seed(),
            "useCamera": bool(camera),
            "no_graphics": not camera,
            "resolution": max(image_size or [_RESOLUTION]),
            "grayscale": bool(grey),
            "useRayCasts": bool(rays),
            "raysPerSide": whole("rays", rays, least=0),
            "rayMaxDegrees": whole("ray_degrees", ray_degrees),
            "decisionPeriod": whole("decision_period", decision_period),
            "timescale": number("time_scale", time_scale),
            "targetFrameRate": -1,
            "captureFrameRate": 60,
            "additional_args": words("args", args) or None,
            "log_folder": folder("log_folder", log_folder),
        }
        if arena.is_random:
            arena = arena.shuffled(drawn_seed())
        with tempfile.TemporaryDirectory(prefix="outpace-") as scratch:
            path = os.path.join(scratch, arena.name)  # The player reads it at its first reset.
            with open(path, "w", encoding="utf-8") as file:
                file.write(arena.text)
            timeout = number("timeout", timeout)
            unity = connect(kind, 0, timeout, arenas_configurations=path, **options)
        keys = ["camera"] * bool(camera) + ["rays"] * bool(rays) + ["state"]
        super().__init__(unity, without_team(next(iter(unity.behavior_specs))), keys)
        self._file, self._at = arena, 0
        self.usual_agents = self.seats = max(each.agents for each in arena.arenas)
        self._step_seconds = decision_period * _TICK_SECONDS
        self._keeps_logs, self._steps = bool(csv_log), 0
        self._states: dict[int, Any] = {}
        self._returns: dict[int, float] = {}
        self._discard_logs()
        if sys.platform != "linux" and not csv_log and index == 0:
            log.warning(
                "The player logs about 0.7 GB for each million steps into %s, beside itself. "
                "Outpace can discard that only on Linux, so clear that folder now and then.",
                FOLDER,
            )

    def reset(self) -> Reports:
        self._states, self._returns = {}, {}
        return super().reset()

    def step(self, actions: Mapping[int, Any]) -> Reports:
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_DISCARDS == 0:
            self._discard_logs()
        return super().step(actions)

    def reports(self) -> Reports:
        reports, was_at = super().reports(), self._at
        for row, (agent, turn) in enumerate(reports):
            state, before = turn.observation["state"], self._states.get(agent)
            if before is not None and self._at == was_at and self._has_merged(before, state):
                self._at += 1
            if turn.ending:
                self._states.pop(agent, None)
                earned = self._returns.pop(agent, 0.0) + turn.reward
                info = {"passed": earned >= self._arena.pass_mark, "health": state[_HEALTH]}
                reports[row] = agent, turn._replace(info=info)
                continue
            if not self._states:
                self._at = self._file.next_first(self._at, state[_POSITION])
            self._returns[agent] = self._returns.get(agent, -turn.reward) + turn.reward
            self._states[agent] = state
        return reports

    def render(self) -> np.ndarray[Any, Any]:
        """From above, with each agent where its latest observation has it."""
        return draw(self._arena, [state[_POSITION] for state in self._states.values()])

    @property
    def _arena(self) -> Arena:
        return self._file.arenas[self._at]

    def _has_merged(self, before: Any, state: Any) -> bool:
        """Whether the player has moved the agent into the next arena. Only the jump shows it."""
        if not self._arena.merges:
            return False
        speed = max(np.linalg.norm(each[_VELOCITY]) for each in (before, state))
        moved = np.linalg.norm(state[_POSITION] - before[_POSITION])
        has_jumped = moved > speed * self._step_seconds + _LEAST_JUMP
        return bool(has_jumped) and self._file.arenas[self._at + 1].may_start_at(state[_POSITION])

    def _discard_logs(self) -> None:
        if not self._keeps_logs:
            discard_logs(self.unity._process.pid)

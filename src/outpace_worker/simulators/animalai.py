"""`animalai:PATH`: an arena of Animal-AI."""

from __future__ import annotations

import os
import tempfile
from typing import Any, Sequence

import numpy as np

from ..crowds import Reports
from ..errors import UsageError
from .adapter import client, drawn_seed, folder, number, whole, words
from .top_down import Arena, ArenaFile, draw
from .unity_agents import UnityAgents, without_team
from .unity_link import connect, player_at

_INSTALL = (
    "Animal-AI needs Python 3.14. In an environment with that and without mlagents-envs, run "
    "`pip install animalai==6.2.0`"
)
_RESOLUTION = 84
_HEALTH, _POSITION = 0, slice(4, 7)  # In the state. The velocity is between them.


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
        with tempfile.TemporaryDirectory(prefix="outpace-") as scratch:
            path = os.path.join(scratch, arena.name)  # The player reads it at its first reset.
            with open(path, "w", encoding="utf-8") as file:
                file.write(arena.text)
            timeout = number("timeout", timeout)
            unity = connect(kind, 0, timeout, arenas_configurations=path, **options)
        keys = ["camera"] * bool(camera) + ["rays"] * bool(rays) + ["state"]
        super().__init__(unity, without_team(next(iter(unity.behavior_specs))), keys)
        self._arenas = arena.arenas
        self.usual_agents = self.seats = max(len(each.starts) for each in self._arenas) or 1
        self._at = 0
        self._positions: dict[int, Any] = {}
        self._returns: dict[int, float] = {}

    def reset(self) -> Reports:
        self._positions, self._returns = {}, {}
        return super().reset()

    def reports(self) -> Reports:
        reports = super().reports()
        for row, (agent, turn) in enumerate(reports):
            state = turn.observation["state"]
            if turn.ending:
                self._positions.pop(agent, None)
                earned = self._returns.pop(agent, 0.0) + turn.reward
                passed = earned >= self._arenas[self._at].pass_mark
                reports[row] = (
                    agent,
                    turn._replace(info={"passed": passed, "health": state[_HEALTH]}),
                )
                continue
            if not self._positions:
                self._at = _next_arena(self._arenas, self._at, state[_POSITION])
            self._returns[agent] = self._returns.get(agent, -turn.reward) + turn.reward
            self._positions[agent] = state[_POSITION]
        return reports

    def render(self) -> np.ndarray[Any, Any]:
        """From above, with each agent where its latest observation has it."""
        return draw(self._arenas[self._at], self._positions.values())


def _next_arena(arenas: Sequence[Arena], last: int, start: Any) -> int:
    """The player takes them in turn, and never says which. Where an agent starts may tell."""
    in_turn = [(last + step) % len(arenas) for step in range(1, len(arenas) + 1)]
    return next((at for at in in_turn if arenas[at].may_start_at(start[0], start[2])), in_turn[0])

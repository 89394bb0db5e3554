"""Questions about an env, answered where it lives, by the copies that training will go on with."""

from __future__ import annotations

import os
import sys
import sysconfig
from functools import partial
from typing import Any, Callable

from outpace_worker.checks import shared_state as sharing
from outpace_worker.checks.conformance import Checks
from outpace_worker.checks.determinism import Transitions, seeding
from outpace_worker.checks.hot_spots import profiled
from outpace_worker.checks.image_detail import first_harmless_size
from outpace_worker.checks.sanity import CheckUp, render_seconds
from outpace_worker.checks.timing import Player
from outpace_worker.envs.compat import close_env, unwrapped
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.errors import EnvError
from outpace_worker.ipc import protocol

_NATIVE_SECONDS = 0.004


class Probe:
    """Each question is a method that takes and returns plain values."""

    def __init__(self, env_factory: EnvFactory, show_life: Callable[[bytes], None]) -> None:
        self._env_factory = env_factory
        self._show_life = show_life
        self._player: Player | None = None
        self._check_up: CheckUp | None = None

    def answer(self, question: str, *args: Any) -> Any:
        return getattr(self, question)(*args)

    def ping(self) -> None:
        pass

    def making(self) -> dict[str, Any]:
        env_factory = self._env_factory
        return {
            "making": env_factory.making_seconds,
            "takes_index": env_factory.takes_index,
            "runs_as": env_factory.adapter.runs_as if env_factory.adapter else "",
        }

    def resize(self, image_size: tuple[int, int] | None) -> dict[str, Any]:
        self._player = None
        self._env_factory.resize(image_size)
        return self._env_factory.spec.to_json()

    def grow(self, count: int) -> tuple[int, float, str]:
        """How many copies there are afterwards, what the last took, and why not more."""
        made, env_factory = len(self._env_factory.made), self._env_factory
        try:
            while made < count and not env_factory.fixed_count:
                self._show_life(protocol.MAKING)
                env_factory.grow(made + 1)
                made += 1
        except EnvError as error:
            return made, 0.0, error.problem
        return made, env_factory.making_seconds, ""

    def play(self, seconds: float, least_steps: int, most_steps: int) -> dict[str, Any]:
        """Step the first copy at random, and give its timings so far."""
        self._first().play(seconds, least_steps, most_steps)
        return self._first().timings()

    def pace(self, seconds: float) -> float:
        """What a step takes just now."""
        return self._first().play(seconds, least_steps=2)

    def native_step(self, count: int) -> float | None:
        """What the id's own vector env takes for one copy's step."""
        self._show_life(protocol.MAKING)
        envs = self._env_factory.native(count)
        if envs is None:
            return None
        try:
            player = Player(envs, None, self._show_life)
            player.play(0.0, least_steps=2)
            return player.play(_NATIVE_SECONDS, least_steps=8)
        finally:
            close_env(envs.env)

    def sharing(self, seconds: float, threads: bool) -> str:
        """It closes the copies, and leaves one new one."""
        env_factory, self._player, self._check_up = self._env_factory, None, None
        self._show_life(protocol.MAKING)
        with env_factory.closed_meanwhile():
            play = partial(sharing.random_play, env_factory)
            verdict = sharing.verdict(play, env_factory.seed, seconds, threads, self._show_life)
            self._show_life(protocol.MAKING)
        return verdict

    def begin(self, seed: int) -> None:
        self._player = None  # Its episode will not be the one under way.
        self._show_life(protocol.FIRST_RESET)
        self._transitions = Transitions(self._env_factory, seed)

    def transition(self) -> Any:
        """The next step after `begin`."""
        return self._transitions.step()

    def first_harmless_size(self, sizes: list[tuple[int, int]]) -> tuple[int, int] | None:
        self._player = None
        return first_harmless_size(self._env_factory, sizes, self._show_life)

    def check_up(self, seconds: float) -> dict[str, Any]:
        self._player = None
        self._check_up = self._check_up or CheckUp(self._env_factory, self._show_life)
        return self._check_up.go_on(seconds)

    def render_seconds(self) -> float | None:
        self._show_life(protocol.FIRST_RESET)  # A first picture may open a display.
        return render_seconds(self._env_factory.made[0])

    def hot_spots(self, seconds: float) -> dict[str, Any]:
        self._first().play(0.0, least_steps=1)
        return profiled(lambda: self.pace(seconds))

    def seeding(self, steps: int) -> str | None:
        self._player = None
        return seeding(self._env_factory, steps, self._show_life)

    def conforms(self, check: str) -> str | None:
        reason: str | None = getattr(Checks(self._env_factory, self._show_life), check)()
        return reason

    def sources(self) -> list[str]:
        """Files whose change may change the env: its classes', and all that are not installed."""
        paths = sysconfig.get_paths()
        installed = tuple(paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib"))
        files = {name: _file_of(module) for name, module in list(sys.modules.items())}
        env = self._env_factory.made[0]
        classes = {type(layer).__module__ for layer in (env, unwrapped(env))}
        return sorted(
            os.path.abspath(file)
            for name, file in files.items()
            if file and (name in classes or not file.startswith(installed))
        )

    def _first(self) -> Player:
        if self._player is None:
            envs = self._env_factory.over(slice(1))
            self._player = Player(envs, self._env_factory.episode_limit, self._show_life)
        return self._player


def _file_of(module: Any) -> str:
    file = getattr(module, "__dict__", {}).get("__file__")  # A lazy module would import itself.
    return file if isinstance(file, str) else ""

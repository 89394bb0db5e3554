"""Measure and check an env, in its own process, on the instances that training will then use."""

from __future__ import annotations

import os
import sys
import sysconfig
from functools import partial
from typing import Any, Callable

from outpace_worker.checks import shared_state
from outpace_worker.checks.conformance import ConformanceChecks
from outpace_worker.checks.determinism import RandomTransitions, seeding
from outpace_worker.checks.hot_spots import profiled
from outpace_worker.checks.sanity import SanityCheck, render_seconds
from outpace_worker.checks.timing import StepTimer
from outpace_worker.envs.compat import close_env, unwrapped
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.errors import EnvError
from outpace_worker.ipc import protocol

_NATIVE_SECONDS = 0.004


class Probe:
    """The planner and the doctor call these methods by name. They take and return plain values."""

    def __init__(self, env_factory: EnvFactory, heartbeat: Callable[[bytes], None]) -> None:
        self._env_factory = env_factory
        self._heartbeat = heartbeat
        self._timer: StepTimer | None = None
        self._sanity_check: SanityCheck | None = None

    def answer(self, question: str, *args: Any) -> Any:
        return getattr(self, question)(*args)

    def ping(self) -> None:
        pass

    def creation_info(self) -> dict[str, Any]:
        """Return what is known from making the latest instance."""
        env_factory = self._env_factory
        return {
            "making": env_factory.make_seconds,
            "takes_index": env_factory.takes_index,
            "runs_as": env_factory.adapter.runs_as if env_factory.adapter else "",
        }

    def make_instances(self, count: int) -> tuple[int, float, str]:
        """Make up to `count` instances. Return their number, the last one's time, and any error."""
        total, env_factory = len(self._env_factory.made), self._env_factory
        try:
            while total < count and not env_factory.fixed_num_envs:
                self._heartbeat(protocol.MAKING)
                env_factory.grow(total + 1)
                total += 1
        except EnvError as error:
            return total, 0.0, error.problem
        return total, env_factory.make_seconds, ""

    def time_random_steps(self, seconds: float, min_steps: int, max_steps: int) -> dict[str, Any]:
        """Step the first instance with random actions, and return all its timings so far."""
        self._first_timer().run(seconds, min_steps, max_steps)
        return self._first_timer().timings()

    def seconds_per_step(self, seconds: float) -> float:
        """Return the mean seconds of a step, measured over the next `seconds`."""
        return self._first_timer().run(seconds, min_steps=2)

    def native_step(self, count: int) -> float | None:
        """Return the seconds per instance of a step of the id's registered vector env."""
        self._heartbeat(protocol.MAKING)
        envs = self._env_factory.native_runner(count)
        if envs is None:
            return None
        try:
            timer = StepTimer(envs, None, self._heartbeat)
            timer.run(0.0, min_steps=2)
            return timer.run(_NATIVE_SECONDS, min_steps=8)
        finally:
            close_env(envs.env)

    def sharing(self, seconds: float, threads: bool) -> str:
        """Run the shared-state test. This closes every instance, and leaves one new one."""
        env_factory, self._timer, self._sanity_check = self._env_factory, None, None
        self._heartbeat(protocol.MAKING)
        with env_factory.temporarily_closed():
            rollout = partial(shared_state.random_rollout, env_factory)
            verdict = shared_state.verdict(
                rollout, env_factory.seed, seconds, threads, self._heartbeat
            )
            self._heartbeat(protocol.MAKING)
        return verdict

    def begin(self, seed: int) -> None:
        """Reset the first instance, ready for `transition`."""
        self._timer = None  # The reset ends the episode that was being timed.
        self._heartbeat(protocol.FIRST_RESET)
        self._transitions = RandomTransitions(self._env_factory, seed)

    def transition(self) -> Any:
        """Take one random step."""
        return self._transitions.step()

    def sanity_check(self, seconds: float) -> dict[str, Any]:
        self._timer = None
        self._sanity_check = self._sanity_check or SanityCheck(self._env_factory, self._heartbeat)
        return self._sanity_check.run(seconds)

    def render_seconds(self) -> float | None:
        # The first render may be slow, if it opens a display.
        self._heartbeat(protocol.FIRST_RESET)
        return render_seconds(self._env_factory.made[0])

    def hot_spots(self, seconds: float) -> dict[str, Any]:
        self._first_timer().run(0.0, min_steps=1)
        return profiled(lambda: self.seconds_per_step(seconds))

    def seeding(self, steps: int) -> str | None:
        self._timer = None
        return seeding(self._env_factory, steps, self._heartbeat)

    def conforms(self, check: str) -> str | None:
        reason: str | None = getattr(ConformanceChecks(self._env_factory, self._heartbeat), check)()
        return reason

    def sources(self) -> list[str]:
        """List the files that may define the env: those of its classes, and all not installed."""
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

    def _first_timer(self) -> StepTimer:
        if self._timer is None:
            envs = self._env_factory.first_runner()
            self._timer = StepTimer(envs, self._env_factory.episode_limit, self._heartbeat)
        return self._timer


def _file_of(module: Any) -> str:
    file = getattr(module, "__dict__", {}).get("__file__")  # `getattr` would load a lazy module.
    return file if isinstance(file, str) else ""

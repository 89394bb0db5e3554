"""Make env instances: first one, to read the Spec from, and then as many as the plan needs."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import replace
from time import perf_counter
from typing import Any, Callable, Iterator, Union

from outpace_worker.capture.queue import FrameQueue
from outpace_worker.capture.render import Renderer
from outpace_worker.capture.thread import CaptureThread
from outpace_worker.envs import atari
from outpace_worker.envs.action_delay import DelayedRunner
from outpace_worker.envs.async_agents import AsyncAgentsAdapter
from outpace_worker.envs.compat import EnvAdapter, close_env, method_of, unwrapped
from outpace_worker.envs.expert import Expert, load_expert, takes_env
from outpace_worker.envs.hindsight import GoalEnvAdapter
from outpace_worker.envs.masks import MaskReader
from outpace_worker.envs.multi_agent import MultiAgentRunner
from outpace_worker.envs.native_vector import make_native_vector
from outpace_worker.envs.pettingzoo import ParallelEnvAdapter
from outpace_worker.envs.preprocessing import Preprocessing, spec_of
from outpace_worker.envs.process_settings import save_process_settings
from outpace_worker.envs.resolve import EnvSource
from outpace_worker.envs.runner import Runner
from outpace_worker.envs.seeds import instance_seed, save_globals, seed_globals
from outpace_worker.envs.serial import SerialRunner
from outpace_worker.envs.slots import Slots
from outpace_worker.envs.turns import TurnsAdapter
from outpace_worker.envs.vector import VectorRunner, is_vector
from outpace_worker.envs.vector_api import is_bare_sync_vector
from outpace_worker.errors import UsageError
from outpace_worker.simulators.adapter import Adapter

Envs = Union[Runner, DelayedRunner]


class EnvFactory:
    """Makes env instances and closes them. An env object that the user passed is left open."""

    def __init__(
        self,
        source: EnvSource,
        preprocessing: Preprocessing,
        seed: int,
        first_index: int = 0,
        expert: Any = None,
    ) -> None:
        self.seed = seed
        self.seeds_every_episode = False
        self._expert = load_expert(expert)
        self.is_native = False
        self.is_atari = source.is_atari
        self.takes_index = bool(source.index_names)
        self.make_seconds = 0.0  # The time that the latest instance took to make.
        self._first_index = first_index
        self._source = source
        self._preprocessing = preprocessing
        self._envs: list[Any] = []
        self._capture: CaptureThread | None = None
        self._restore_globals, self._restore_settings = save_globals(), save_process_settings()
        self._working_directory = os.getcwd()
        try:
            self._first = self._make(first_index)
            spec = spec_of(self._first, preprocessing, self.is_atari)
            self.spec = replace(spec, has_expert=expert is not None)
            if self.steps_as_batch and callable(self._expert) and takes_env(self._expert):
                raise UsageError(
                    "The expert takes `env`, but a vector env hides its instances. "
                    "Give a function that makes one single env."
                )
            self.adapter = self._first if isinstance(self._first, Adapter) else None
            self.resolved_env_args = self.adapter.resolved_env_args if self.adapter else {}
            source.args.update(self.resolved_env_args)
        except BaseException:
            self.close()
            raise

    @property
    def fixed_num_envs(self) -> int | None:
        """The number of instances, if the env decides it."""
        if is_vector(self._first):
            return int(self._first.num_envs)
        return 1 if self._source.is_instance else None

    @property
    def steps_as_batch(self) -> bool:
        """Whether the instances can only be stepped all at once."""
        return is_vector(self._first) and not is_bare_sync_vector(self._first)

    @property
    def made(self) -> list[Any]:
        """The envs to step.

        A bare `SyncVectorEnv` is unpacked. Stepping its envs directly is faster, and no reset
        overwrites a final observation.
        """
        return list(self._first.envs if is_bare_sync_vector(self._first) else self._envs)

    @property
    def episode_limit(self) -> float | None:
        """The time limit that Outpace applies, in steps."""
        return self._tick_limit and self._tick_limit / self._repeat

    def start(
        self,
        count: int,
        try_native: bool,
        slots: Slots | None = None,
        heartbeat: Callable[[], None] = lambda: None,
        total_instances: int | None = None,
        frame_queue: str | None = None,
    ) -> Envs:
        """Make `count` instances, and return the runner that steps them.

        `heartbeat` is called after each instance is made, reset or called. `total_instances` is
        the number of instances in the whole run. `frame_queue` is the folder for captured frames.
        """
        runner: SerialRunner | VectorRunner
        native = self.native_runner(count, slots) if try_native else None
        if native:
            self._close_envs()
            runner, self._envs, self.is_native = native, [native.env], True
        else:
            self.grow(count, heartbeat)
            if self.adapter:
                for env in self._envs:
                    env.prepare_for_training(total_instances or count)
            if self.steps_as_batch:
                runner = self._vector_runner(self._first, slots, self._tick_limit)
            else:
                runner = self.serial_runner(self.made, slots, heartbeat)
                runner.seeds_every_episode = self.seeds_every_episode
        self._add_expert(runner)
        if frame_queue:
            self._capture = self._start_capture(runner, FrameQueue(frame_queue))
        return DelayedRunner(runner) if self.spec.action_delay else runner

    def grow(self, count: int, heartbeat: Callable[[], None] = lambda: None) -> None:
        """Make instances until there are `count`."""
        while len(self._envs) < count and not self.fixed_num_envs:
            index = self._first_index + len(self._envs)
            self._check_matches_first(self._make(index), index)
            heartbeat()

    def first_runner(self) -> Runner:
        """Return a runner of the first env alone, with no action delay, for checks and timings."""
        if self.steps_as_batch:
            return self._add_expert(self._vector_runner(self._first, None, self._tick_limit))
        return self._add_expert(self.serial_runner(self.made[:1]))

    def serial_runner(
        self,
        envs: list[Any],
        slots: Slots | None = None,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> SerialRunner:
        adapters = [self._adapt(env) for env in envs]
        args = adapters, self.spec, slots, self._first_index, heartbeat, self._masks()
        if not self.spec.is_multi_agent:
            return SerialRunner(*args)
        return MultiAgentRunner(*args, teams=self._preprocessing.teams or {})

    def native_runner(self, count: int, slots: Slots | None = None) -> VectorRunner | None:
        """Return a runner of the id's registered vector env, if that gives the same task."""
        if count <= 1:
            return None
        env = make_native_vector(self._source, self._first, self.spec, self._tick_limit, count)
        return None if env is None else self._vector_runner(env, slots, None)

    def clone(self, instance: int) -> EnvFactory:
        """Return a new factory, whose first env has the index of this factory's `instance`."""
        first_index = self._first_index + instance
        return EnvFactory(self._source, self._preprocessing, self.seed, first_index, self._expert)

    @contextlib.contextmanager
    def temporarily_closed(self) -> Iterator[None]:
        """Close every instance, and make a new first one when the block ends."""
        self._close_envs()
        yield
        self.remake()

    def remake(self) -> None:
        """Close every instance and make a new first one, ready for `start`."""
        self._close_envs()
        self._first = self._make(self._first_index)

    def close(self) -> None:
        """Close every instance, and restore the process-wide state that envs may have changed."""
        self._close_envs()
        self._restore_globals()
        self._restore_settings()
        with contextlib.suppress(OSError):  # The directory may have been deleted.
            os.chdir(self._working_directory)

    @property
    def _repeat(self) -> int:
        return 1 if self.is_atari else self._preprocessing.action_repeat  # Atari repeats by itself.

    @property
    def _tick_limit(self) -> int | None:
        if self._preprocessing.max_episode_steps:
            return self._preprocessing.max_episode_steps * self._repeat
        return self.adapter.tick_limit if self.adapter else self._source.tick_limit

    def _add_expert(self, runner: Runner) -> Runner:
        if self._expert is not None:
            seed = instance_seed(self.seed, self._first_index) + 2  # Not the env's own.
            runner.expert = Expert(self._expert, self.spec, runner.slots, seed)
        return runner

    def _masks(self) -> MaskReader | None:
        is_enabled = self._preprocessing.action_masks and self.spec.branches
        return MaskReader(self.spec) if is_enabled else None

    def _adapt(self, env: Any) -> Any:
        spec, repeat, limit = self.spec, self._repeat, self._tick_limit
        if spec.is_endless:
            return AsyncAgentsAdapter(env, spec, repeat, limit)
        if spec.is_turn_based:
            return TurnsAdapter(env, limit)
        if spec.is_multi_agent:
            return ParallelEnvAdapter(env, repeat, limit)
        return (GoalEnvAdapter if spec.has_goals else EnvAdapter)(env, spec, repeat, limit)

    def _vector_runner(self, env: Any, slots: Slots | None, tick_limit: int | None) -> VectorRunner:
        return VectorRunner(env, self.spec, slots, self._repeat, tick_limit, self._masks())

    def _start_capture(
        self, runner: SerialRunner | VectorRunner, frame_queue: FrameQueue
    ) -> CaptureThread:
        renderer = Renderer(
            self.made,
            is_vector=self.is_native or self.steps_as_batch,
            is_native=self.is_native,
            marker=frame_queue.render_marker(self._first_index),
        )
        if self.adapter and not method_of(self._first, "render"):
            renderer.render_problem = (
                "This simulator's client gives no picture beyond the agent's own."
            )
        fps = atari.FPS if self.is_atari else renderer.declared_fps
        first_trajectory = self._first_index * self.spec.agents
        return CaptureThread(runner, renderer, frame_queue, first_trajectory, fps)

    def _make(self, index: int) -> Any:
        # With the seed of the first reset, that reset would repeat the constructor's numbers.
        seed_globals(instance_seed(self.seed, index) + 1)
        settings, module_count, start = self._preprocessing, len(sys.modules), perf_counter()
        self._envs.append(self._source.make(index, settings.action_repeat, settings.image_size))
        self.make_seconds = perf_counter() - start
        if len(sys.modules) > module_count:
            # Keep any setting that an import changed, because the import will not run again.
            self._restore_settings = save_process_settings()
        return self._envs[-1]

    def _close_envs(self) -> None:
        capture, self._capture = self._capture, None
        if capture:
            capture.close()
        envs, self._envs = self._envs, []
        if not self._source.is_instance:
            for env in envs:
                close_env(env)

    def _check_matches_first(self, env: Any, index: int) -> None:
        if unwrapped(env) is unwrapped(self._first):
            self._envs.pop()
            raise UsageError(
                "The env function returned the same env twice, but each instance needs its own. "
                "Make a new env in each call, or use --envs 1."
            )
        first = self._first
        with contextlib.suppress(ValueError):  # Custom spaces may not support comparison.
            if not self.spec.is_multi_agent and _spaces(env) == _spaces(first):
                return
        self.spec.require_same_spaces(spec_of(env, self._preprocessing, self.is_atari), index)


def _spaces(env: Any) -> tuple[Any, Any]:
    return env.observation_space, env.action_space

"""Start envs in two moves: one copy to read the Spec from, then as many as the plan wants."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import asdict, dataclass, fields, replace
from time import perf_counter
from typing import Any, Callable, Iterator, Mapping, Union

from outpace_worker.capture.queue import FrameQueue
from outpace_worker.capture.render import Renderer
from outpace_worker.capture.thread import CaptureThread
from outpace_worker.envs import atari
from outpace_worker.envs.action_delay import Delayed
from outpace_worker.envs.async_agents import AsyncAgentsAdapter, crowd_spec, is_crowd
from outpace_worker.envs.compat import EnvAdapter, close_env, method_of, unwrapped
from outpace_worker.envs.hindsight import GoalEnvAdapter, has_goals
from outpace_worker.envs.masks import METHOD, MaskReader
from outpace_worker.envs.multi_agent import MultiAgentRunner
from outpace_worker.envs.native_vector import native_vector
from outpace_worker.envs.pettingzoo import ParallelEnvAdapter, is_multi_agent, scene_spec
from outpace_worker.envs.process_settings import save_settings
from outpace_worker.envs.resolve import EnvSource
from outpace_worker.envs.seeds import instance_seed, save_globals, seed_globals
from outpace_worker.envs.serial import SerialRunner
from outpace_worker.envs.slots import Slots
from outpace_worker.envs.spaces import read_spec
from outpace_worker.envs.vector import VectorRunner, is_vector
from outpace_worker.errors import UsageError
from outpace_worker.simulators.adapter import Adapter
from outpace_worker.spec import Spec

Envs = Union[SerialRunner, VectorRunner, Delayed]

_SYNC_VECTOR_ENV = "gymnasium.vector.sync_vector_env.SyncVectorEnv"


@dataclass(frozen=True)
class Preprocessing:
    action_repeat: int = 1
    image_size: tuple[int, int] | None = None
    frame_stack: int = 1
    max_episode_steps: int | None = None
    action_delay: int = 0
    action_masks: bool = True
    max_agents: int | None = None
    hindsight: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any], is_atari: bool) -> Preprocessing:
        return cls(**cls.among({**(atari.DEFAULTS if is_atari else {}), **settings}))

    @classmethod
    def among(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {entry.name: settings[entry.name] for entry in fields(cls) if entry.name in settings}


class EnvFactory:
    """Owns the envs that it makes. An env that the user made stays the user's to close."""

    def __init__(
        self, source: EnvSource, preprocessing: Preprocessing, seed: int, first_index: int = 0
    ) -> None:
        self.is_native = False
        self.is_atari = source.is_atari
        self.takes_index = bool(source.index_names)
        self.making_seconds = 0.0  # For the latest copy.
        self._first_index = first_index
        self._source = source
        self._preprocessing = preprocessing
        self.seed = seed
        self._envs: list[Any] = []
        self._camera: CaptureThread | None = None
        self._restore_globals, self._restore_settings = save_globals(), save_settings()
        self._folder = os.getcwd()
        try:
            self._first = self._make(first_index)
            self.spec = self._read_spec(self._first)
            self.adapter = self._first if isinstance(self._first, Adapter) else None
            self.resolved_env_args = self.adapter.resolved_env_args if self.adapter else {}
            source.args.update(self.resolved_env_args)
        except BaseException:
            self.close()
            raise

    @property
    def fixed_count(self) -> int | None:
        """The number of copies, where it is not ours to choose."""
        if is_vector(self._first):
            return int(self._first.num_envs)
        return 1 if self._source.is_instance else None

    @property
    def ticks_together(self) -> bool:
        """Whether the copies can only be stepped all at once."""
        return is_vector(self._first) and not _is_a_plain_loop(self._first)

    def start(
        self,
        count: int,
        try_native: bool,
        slots: Slots | None = None,
        show_life: Callable[[], None] = lambda: None,
        among: int | None = None,
        frame_queue: str | None = None,
    ) -> Envs:
        """`show_life` is called after each copy's part in anything slow that they all do.

        `among` counts the run's copies, if other launchers have some. The copies are filmed as
        the orders in the `spool` folder say.
        """
        envs: SerialRunner | VectorRunner | None = self.native(count, slots) if try_native else None
        if isinstance(envs, VectorRunner):
            self._close_envs()
            self._envs, self.is_native = [envs.env], True
        else:
            self.grow(count, show_life)
            for env in self._envs if self.adapter else ():
                env.take_share(among or count)
            envs = self.over(slice(None), slots, show_life)
        if frame_queue:
            self._camera = self._film(envs, FrameQueue(frame_queue))
        return Delayed(envs) if self.spec.action_delay else envs

    @property
    def preprocessing(self) -> dict[str, Any]:
        return asdict(self._preprocessing)

    @property
    def made(self) -> list[Any]:
        # Stepping a loop's envs ourselves is faster, and no reset overwrites an observation.
        return list(self._first.envs if _is_a_plain_loop(self._first) else self._envs)

    def grow(self, count: int, show_life: Callable[[], None] = lambda: None) -> None:
        """Make copies until there are `count`."""
        while len(self._envs) < count and not self.fixed_count:
            index = self._first_index + len(self._envs)
            self._check_alike(self._make(index), index)
            show_life()

    def another(self, number: int) -> EnvFactory:
        """With a new copy, which has the same index as this one's copy of that number."""
        return EnvFactory(self._source, self._preprocessing, self.seed, self._first_index + number)

    @contextlib.contextmanager
    def closed_meanwhile(self) -> Iterator[None]:
        """Before `start`. Afterwards it has one new copy."""
        self._close_envs()
        yield
        self.make_again()

    def resize(self, image_size: tuple[int, int] | None) -> None:
        """Before `start`. Not for Atari, whose envs are made with their size."""
        self._preprocessing = replace(self._preprocessing, image_size=image_size)
        self.spec = self._read_spec(self._first)

    def over(
        self, which: slice, slots: Slots | None = None, show_life: Callable[[], None] = lambda: None
    ) -> SerialRunner | VectorRunner:
        """What steps these of the copies, with no delay."""
        repeat, limit = self._repeat_and_limit()
        spec, masks = self.spec, self._mask_reader()
        if self.ticks_together:
            return VectorRunner(self._first, spec, slots, repeat, limit, masks)
        if spec.is_multi_agent:
            scenes = [
                AsyncAgentsAdapter(env, spec.agents, repeat, limit)
                if spec.is_endless
                else ParallelEnvAdapter(env, repeat, limit)
                for env in self.made[which]
            ]
            return MultiAgentRunner(scenes, spec, slots, self._first_index, show_life, masks)
        kind = GoalEnvAdapter if spec.has_goals else EnvAdapter
        instances = [kind(env, spec, repeat, limit) for env in self.made[which]]
        return SerialRunner(instances, spec, slots, self._first_index, show_life, masks)

    def native(self, count: int, slots: Slots | None = None) -> VectorRunner | None:
        """A new vector env of the id's own, if it has one that gives the same task."""
        repeat, limit = self._repeat_and_limit()
        env = self._native(count, limit) if count > 1 else None
        if env is None:
            return None
        return VectorRunner(env, self.spec, slots, repeat, None, self._mask_reader())

    @property
    def episode_limit(self) -> float | None:
        """In decisions."""
        repeat, limit = self._repeat_and_limit()
        return limit and limit / repeat

    def make_again(self) -> None:
        """Close every copy and make a new first one, ready for `start`."""
        if self._camera:
            self._camera.close()
        self._close_envs()
        self._first = self._make(self._first_index)

    def close(self) -> None:
        if self._camera:
            self._camera.close()
        self._close_envs()
        self._restore_globals()
        self._restore_settings()
        with contextlib.suppress(OSError):  # It may be gone.
            os.chdir(self._folder)

    def _film(self, envs: SerialRunner | VectorRunner, frame_queue: FrameQueue) -> CaptureThread:
        marker = frame_queue.render_marker(self._first_index)
        if isinstance(envs, VectorRunner):
            renderer = Renderer([envs.env], is_vector=True, is_native=self.is_native, marker=marker)
        else:
            singles = [instance.env for instance in envs.instances]
            renderer = Renderer(singles, is_vector=False, is_native=False, marker=marker)
        if self.adapter and not method_of(self._envs[0], "render"):
            renderer.why_not = "This simulator's client gives no picture beyond the agent's own."
        fps = atari.FPS if self.is_atari else renderer.declared_fps
        return CaptureThread(envs, renderer, frame_queue, self._first_index * self.spec.agents, fps)

    def _mask_reader(self) -> MaskReader | None:
        is_wanted = self._preprocessing.action_masks and self.spec.branches
        return MaskReader(self.spec) if is_wanted else None

    def _repeat_and_limit(self) -> tuple[int, int | None]:
        repeat = 1 if self.is_atari else self._preprocessing.action_repeat
        own_limit = self._preprocessing.max_episode_steps
        usual_limit = self.adapter.tick_limit if self.adapter else self._source.tick_limit
        return repeat, own_limit * repeat if own_limit else usual_limit

    def _close_envs(self) -> None:
        envs, self._envs = self._envs, []
        for env in () if self._source.is_instance else envs:
            close_env(env)

    def _make(self, index: int) -> Any:
        # Not the seed of its first reset, which would replay the constructor's draws.
        seed_globals(instance_seed(self.seed, index) + 1)
        steps, modules, began = self._preprocessing, len(sys.modules), perf_counter()
        self._envs.append(self._source.make(index, steps.action_repeat, steps.image_size))
        self.making_seconds = perf_counter() - began
        if len(sys.modules) > modules:  # What an import has set, no later copy would set again.
            self._restore_settings = save_settings()
        return self._envs[-1]

    def _read_spec(self, env: Any) -> Spec:
        prefix = "single_" if is_vector(env) else ""
        spaces = [f"{prefix}observation_space", f"{prefix}action_space"]
        for name in ("step", "reset", *spaces):
            if getattr(env, name, None) is None:
                raise UsageError(
                    f"The env is a {type(env).__name__} with no {name}. "
                    "An env needs step, reset, observation_space and action_space."
                )
        if hasattr(env, "step_wait") and not prefix:
            raise UsageError("The env is a Stable-Baselines3 VecEnv. Give the single env instead.")
        steps = self._preprocessing
        if is_crowd(env):
            spec = crowd_spec(env, steps.image_size, steps.max_agents)
        elif is_multi_agent(env):
            spec = scene_spec(env, steps.image_size, steps.max_agents)
        else:
            spec = read_spec(getattr(env, spaces[0]), getattr(env, spaces[1]), steps.image_size)
            single = env.envs[0] if _is_a_plain_loop(env) else env
            can_relabel = steps.hindsight and not is_vector(single) and has_goals(single, spec)
            spec = replace(spec, has_goals=can_relabel)
        if self.is_atari:
            screen = (*env.unwrapped.observation_space.shape[:2], 3)
            spec = replace(spec, observations=(replace(spec.observations[0], screen=screen),))
        return replace(
            spec,
            action_repeat=steps.action_repeat,
            frame_stack=steps.frame_stack,
            action_delay=steps.action_delay,
        )

    def _native(self, count: int, limit: int | None) -> Any:
        source, steps = self._source, self._preprocessing
        if source.registration is None or is_vector(self._first):
            return None
        if self.spec.has_goals or method_of(self._first, METHOD):  # Its copies could not be asked.
            return None
        if not source.is_atari:
            return native_vector(
                source.registration, source.args, limit, self._first, self.spec, count
            )
        if limit is not None:
            return None
        size = steps.image_size or atari.IMAGE_SIZE
        return atari.make_vector(source.registration, source.args, steps.action_repeat, size, count)

    def _check_alike(self, env: Any, index: int) -> None:
        if unwrapped(env) is unwrapped(self._first):
            self._envs.pop()
            raise UsageError(
                "The env function returned the same env twice, so copies would step each other. "
                "Make a new env in each call, or use --envs 1."
            )
        spaces = (env.observation_space, env.action_space)
        with contextlib.suppress(ValueError):  # Home-made spaces may not know how to compare.
            if spaces == (self._first.observation_space, self._first.action_space):
                return
        self.spec.require_alike(self._read_spec(env), index)


def _is_a_plain_loop(env: Any) -> bool:
    """Gymnasium's SyncVectorEnv with no wrapper or subclass, which adds nothing to its envs."""
    return f"{type(env).__module__}.{type(env).__name__}" == _SYNC_VECTOR_ENV

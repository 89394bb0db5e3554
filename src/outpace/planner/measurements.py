"""What the planner knows: plain numbers, measured or merely described. Times are in seconds."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

from outpace.config import defaults
from outpace.config.schema import Config, Settings
from outpace.nn.policy import NetworkSpec
from outpace_worker.spec import Spec

UNTESTED = "untested"  # Or else `sharing` is a verdict of `outpace_worker.checks.shared_state`.
SIMULATOR_STEP = 1e-3
_UNSEEN_EPISODE = 200  # Steps, when none has ended yet.
_UNSEEN_RESET_SHARE = 0.25  # A first reset may load a world, and say little of the later ones.


@dataclass(frozen=True, kw_only=True)
class EnvMeasurements:
    step: float
    step_cpu: float  # Including the processes that the env started.
    step_median: float = 0.0
    step_tail: float = 0.0
    step_samples: list[float] = field(default_factory=list, repr=False)
    steps_seen: int = 0
    waits: bool = False  # For much of a step, this process has nothing to do.
    reset: float = 0.0
    reset_tail: float = 0.0
    reset_waiting: float = 0.0  # The idle time in the first reset.
    resets_seen: int = 2
    episode_steps: float | None = None
    episode_limit: float | None = None
    step_bytes: int = 0  # Of an observation, as it is stored.
    native_step: float | None = None  # What an instance adds to a step of the id's vector env.
    native_tick: float = 0.0  # What that step takes for any number of instances.

    launch: float = 0.5  # To start a worker and make its first instance.
    making: float = 0.0  # To make one more instance.
    process_bytes: int = 50_000_000  # A worker with one instance, and its child processes.
    instance_bytes: int = 1_000_000

    is_vector_env: bool = False  # A vector env, which cannot be divided among workers.
    takes_index: bool = False
    runs_as: str = ""  # What an adapter says of its simulator.
    has_children: bool = False
    is_connected: bool = False  # It, or a process that it started, has a network socket.
    has_masks: bool = False
    has_crashed: bool = False
    sharing: str = UNTESTED
    needs_main_thread: bool = False
    is_interference_tested: bool = False
    max_instances: int | None = None  # Set if only so many would start, or work together.
    failure_reason: str = ""  # Why there can be no more, or why two cannot share a process.
    scaling: tuple[int, float] | None = None  # The instances stepped at once, and their speed-up.
    max_rate: float | None = None  # Steps/s. Set if the speed-up was poor.

    def for_ticks_of(self, agents: int) -> EnvMeasurements:
        """As if one step were that of so many agents."""
        keys = ("step", "step_cpu", "step_tail", "reset", "step_bytes")
        return replace(self, **{key: agents * getattr(self, key) for key in keys})

    def native_seconds(self, instances: int) -> float | None:
        """One instance's step in the id's own vector env, if it has one."""
        return None if self.native_step is None else self.native_step + self.native_tick / instances

    def wants_threads(self, setting: bool | None = None) -> bool:
        """Whether instances that took turns would mostly wait for each other."""
        would_wait = (self.waits and self.step > SIMULATOR_STEP) or self.reset_waiting > 0.1
        return would_wait if setting is None else setting

    def gets_threads(self, setting: bool | None) -> bool:
        return self.wants_threads(setting) and not self.needs_main_thread

    @property
    def may_be_one_server(self) -> bool:
        """A simulator that an instance started, and that has no port, is not shared."""
        is_outside = self.is_connected or (self.waits and not self.has_children)
        return is_outside and not (self.takes_index or self.runs_as)

    @property
    def reset_per_step(self) -> float:
        guess = min(self.episode_limit or float("inf"), max(_UNSEEN_EPISODE, 2 * self.steps_seen))
        share = self.reset / (self.episode_steps or guess)
        return share if self.resets_seen > 1 else min(share, _UNSEEN_RESET_SHARE * self.step)

    @property
    def seconds(self) -> float:
        """What one instance takes for a step, resets included."""
        return self.step + self.reset_per_step

    @property
    def cpu_seconds(self) -> float:
        reset_waits = self.reset_waiting > self.reset_tail / 2 and not self.has_children
        return self.step_cpu + (0.0 if reset_waits else self.reset_per_step)


@dataclass(frozen=True)
class Acting:
    """One round of choosing actions and recording the steps."""

    fixed: float
    each: float

    def seconds(self, batch: float) -> float:
        return self.fixed + self.each * batch


@dataclass(frozen=True)
class Learning:
    gradient_step: float  # On a whole minibatch.
    each: float  # For every step of the rollout, before the first of those.


@dataclass(frozen=True, kw_only=True)
class Device:
    """This run's network on one device. On the CPU, `_alone` is with one thread, not all."""

    name: str
    backend: str  # For learning.
    act_backend: str
    model: str = ""
    acting: Acting
    acting_alone: Acting
    learning: Learning
    learning_alone: Learning
    max_threads: float = math.inf  # The most that learning can use.
    minibatch: int
    weight_sync_seconds: float = 0.0  # New weights, from the learner to the policy.
    cuda_graphs: bool = False
    mixed_precision: bool = False


@dataclass(frozen=True, kw_only=True)
class Machine:
    cores: int
    free_bytes: int
    round_trip: float  # To a worker and back.
    devices: tuple[Device, ...]

    def device(self, name: str) -> Device:
        return next(device for device in self.devices if device.name == name)


@dataclass(frozen=True)
class CrashRisk:
    """What an env's crash would do under `inline`, where it takes the trainer with it."""

    ends_the_run: bool = False  # In a script, nothing starts the trainer again.
    will_render: bool = False  # The planner has not tried `render()`.
    has_happened: bool = False


@dataclass(frozen=True)
class PlanRequest:
    """What the user asked for."""

    settings: Settings
    network: NetworkSpec
    kinds: tuple[str, ...]
    fixed_num_envs: int | None = None
    is_atari: bool = False
    risk: CrashRisk = field(default_factory=CrashRisk)

    @classmethod
    def of(
        cls,
        settings: Settings,
        encoder: Any,
        spec: Spec,
        kinds: tuple[str, ...],
        fixed_num_envs: int | None,
        is_atari: bool,
    ) -> PlanRequest:
        """With the network that the settings and the env's spaces call for."""
        config = defaults.resolve(settings, spec, fixed_num_envs, is_atari)
        return cls(settings, NetworkSpec.of(spec, config, encoder), kinds, fixed_num_envs, is_atari)

    def is_unset(self, key: str) -> bool:
        """Whether the user left this setting to the planner."""
        return self.settings.set_values().get(key) is None

    def with_settings(self, **changes: Any) -> PlanRequest:
        return replace(self, settings=self.settings.updated(**changes))

    def with_network(self, **changes: Any) -> PlanRequest:
        """For settings that change the network."""
        job, network = self.with_settings(**changes), self.network
        return replace(job, network=NetworkSpec.of(network.spec, job.config(), network.encoder))

    def config(self, **chosen: Any) -> Config:
        """With these of the planner's choices, wherever the user made none."""
        unset = {key: value for key, value in chosen.items() if self.is_unset(key)}
        return defaults.resolve(
            self.settings.updated(**unset), self.network.spec, self.fixed_num_envs, self.is_atari
        )

"""The copies that one thread of a worker steps, and what it tells the trainer of them."""

from __future__ import annotations

import json
import pickle
from array import array
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np

from outpace_worker.envs.action_delay import undelayed
from outpace_worker.envs.actions import idle_action
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.multi_agent import MultiAgentRunner
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.envs.serial import SerialRunner
from outpace_worker.envs.slots import ENDED, PARKED, READY, STATUS_BITS, shared_layout
from outpace_worker.ipc import protocol
from outpace_worker.ipc.connection import Connection
from outpace_worker.ipc.serve import answer_calls, numbered_from
from outpace_worker.ipc.shared_memory import Handle, mapped

_QUICK_STEP = 200e-6  # Quicker steps are reported together, since a message would cost as much.


class WorkerConfig(NamedTuple):
    trajectories: range
    all_trajectories: int
    memory: Handle
    threaded: bool
    lock_step: bool
    may_spin: bool
    step_timeout: float
    recycle_episodes: int | None
    frame_queue: str | None
    total_instances: int  # With those of other machines.


class StepServer:
    def __init__(
        self, link: Connection, env_factory: EnvFactory, trajectories: range, order: WorkerConfig
    ) -> None:
        spec = env_factory.spec
        slots, actions = mapped(
            order.memory, shared_layout(spec, order.all_trajectories * spec.agents)
        )
        self._link = link
        self._first = trajectories.start
        own = range(trajectories.start * spec.agents, trajectories.stop * spec.agents)
        self._slots = slots.part(own)
        self._actions = actions[own.start : own.stop]
        self._envs = env_factory.start(
            len(trajectories),
            try_native=False,
            slots=self._slots,
            show_life=lambda: link.send(protocol.ALIVE),
            among=order.total_instances,
            frame_queue=order.frame_queue,
        )
        self._is_quick = False
        inner = undelayed(self._envs)
        self._instances = (
            inner if isinstance(inner, SerialRunner) else None
        )  # None for a vector env.
        self._ticks_ahead = bool(self._instances and spec.action_delay)
        self._resizer = None  # A thread that shrinks one tick's images during the next.
        if self._instances:
            self._instances.autoreset = False  # So that an ending is told before a slow reset.
            self._instances.retire_after(order.recycle_episodes)
            if order.lock_step:
                self._instances.separate_global_generators()
        if self._ticks_ahead and any(field.resize for field in spec.images):
            self._resizer = ThreadPoolExecutor(1, "outpace-sensors")

    def handle(self, kind: int, payload: bytes) -> None:
        if kind == protocol.CALL:
            answer_calls(self._link, self._envs, self._first, payload)
            return
        with numbered_from(self._first):
            if kind == protocol.STEP:
                self._step(np.frombuffer(payload, np.int64) - self._first)
            elif kind == protocol.RESET:
                self._reset(*pickle.loads(payload))
            elif kind == protocol.RETIRE and self._instances:
                self._instances.retire_after(1)

    def _reset(self, seed: int, is_rehearsal: bool) -> None:
        """A rehearsal is the reset before replayed calls, which may need a world to act on."""
        if self._instances is None:
            reported = self._envs.reset(seed)
            if not is_rehearsal:
                self._report(reported.tolist())
            return
        for trajectory in range(len(self._instances.instances)):
            self._begin(trajectory, instance_seed(seed, self._first + trajectory), is_rehearsal)

    def _step(self, ids: np.ndarray[Any, Any]) -> None:
        if self._instances is None:
            self._record(ids, self._actions[ids])
            return
        if self._ticks_ahead:
            for trajectory in ids.tolist():
                self._record_and_tick(self._instances, trajectory)
        else:
            began = perf_counter()
            for group in [ids] if self._is_quick else ids[:, None]:
                self._record(group, self._actions[group])
            self._is_quick = perf_counter() - began < _QUICK_STEP * len(ids)
        for trajectory, status in zip(ids.tolist(), self._slots.status[ids].tolist()):
            if status & ENDED and not status & PARKED:
                self._begin(trajectory, None)

    def _record_and_tick(self, instances: SerialRunner, trajectory: int) -> None:
        """The tick before has been made already. Hand it over, and start the next at once."""
        ids = np.array([trajectory], np.int64)
        rows = self._actions[ids]
        goes_on = not instances.has_ended_ahead(trajectory)
        if self._resizer and goes_on:
            recording = self._resizer.submit(self._record, ids, rows)
            instances.tick_ahead(trajectory, rows[0])
            recording.result()
        else:
            self._record(ids, rows)
            if goes_on:
                instances.tick_ahead(trajectory, rows[0])

    def _record(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> None:
        self._report(self._envs.step(ids, rows).tolist())

    def _begin(self, trajectory: int, seed: int | None, is_rehearsal: bool = False) -> None:
        assert self._instances is not None
        self._envs.begin(trajectory, seed)
        if is_rehearsal:
            self._link.send(protocol.ALIVE)
            return
        self._report([trajectory])
        if self._ticks_ahead:
            self._instances.tick_ahead(trajectory, idle_action(self._envs.spec))

    def _report(self, ids: list[int]) -> None:
        statuses, codes = self._slots.status.data, array("q")
        for trajectory in ids:
            status, number = statuses[trajectory], self._first + trajectory
            if status & ENDED:
                self._send_info(trajectory, number)
            codes.append(number << STATUS_BITS | status)
        self._link.send(protocol.REPORT, codes.tobytes())

    def _send_info(self, trajectory: int, number: int) -> None:
        if self._slots.final_info[trajectory]:
            self._link.send(
                protocol.INFO, json.dumps([number, self._slots.final_info[trajectory]]).encode()
            )


class MultiAgentStepServer(StepServer):
    """Its messages number copies as any station's do, and one more says what their agents did."""

    def __init__(
        self, link: Connection, env_factory: EnvFactory, trajectories: range, order: WorkerConfig
    ) -> None:
        super().__init__(link, env_factory, trajectories, order)
        self._scenes = cast(MultiAgentRunner, self._instances)
        self._scenes.autoreset, self._ticks_ahead = True, False

    def _step(self, ids: np.ndarray[Any, Any]) -> None:
        for instance in ids.tolist():
            trajectories = self._scenes.trajectories_of(instance)
            ready = trajectories.start + np.flatnonzero(self._slots.status[trajectories] & READY)
            self._envs.step(ready, self._actions[ready])
            self._report([instance])

    def _report(self, ids: list[int]) -> None:
        (instance,) = ids
        trajectories, number = self._scenes.trajectories_of(instance), self._first + instance
        statuses = self._slots.status[trajectories]
        for seat in np.flatnonzero(statuses & ENDED).tolist():
            self._send_info(trajectories.start + seat, number * len(statuses) + seat)
        self._link.send(protocol.SEATS, number.to_bytes(8, "little") + statuses.tobytes())
        status = PARKED if self._scenes.is_parked(instance) else READY
        self._link.send(protocol.REPORT, array("q", [number << STATUS_BITS | status]).tobytes())


def station_for(
    link: Connection, env_factory: EnvFactory, trajectories: range, order: WorkerConfig
) -> StepServer:
    return (MultiAgentStepServer if env_factory.spec.is_multi_agent else StepServer)(
        link, env_factory, trajectories, order
    )

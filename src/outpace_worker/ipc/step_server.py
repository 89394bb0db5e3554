"""Step the env instances of one worker thread, and report the results to the trainer."""

from __future__ import annotations

import json
import pickle
from array import array
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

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
    instances: range
    pool_instances: int  # Of all the workers that share the memory.
    memory: Handle
    threaded: bool
    lock_step: bool
    may_spin: bool
    step_timeout: float
    recycle_episodes: int | None
    frame_queue: str | None
    total_instances: int  # Including those on other machines.


class StepServer:
    def __init__(
        self,
        connection: Connection,
        env_factory: EnvFactory,
        instances: range,
        config: WorkerConfig,
    ) -> None:
        spec = env_factory.spec
        slots, actions = mapped(
            config.memory, shared_layout(spec, config.pool_instances * spec.agents)
        )
        self._connection = connection
        self._first = instances.start
        own = range(instances.start * spec.agents, instances.stop * spec.agents)
        self._slots = slots.part(own)
        self._actions = actions[own.start : own.stop]
        self._envs = env_factory.start(
            len(instances),
            try_native=False,
            slots=self._slots,
            heartbeat=lambda: connection.send(protocol.ALIVE),
            total_instances=config.total_instances,
            frame_queue=config.frame_queue,
        )
        self._is_quick = False
        inner = undelayed(self._envs)
        self._serial = inner if isinstance(inner, SerialRunner) else None  # Or a vector env.
        self._ticks_ahead = bool(self._serial and spec.action_delay and not spec.is_multi_agent)
        self._resizer = None  # A thread that shrinks one tick's images during the next.
        if self._serial:
            # A single agent's episode end is reported first, since the reset may be slow.
            self._serial.autoreset = spec.is_multi_agent
            self._serial.recycle_after(config.recycle_episodes)
            if config.lock_step:
                self._serial.separate_global_generators()
        # An expert may read the env, which must then stand still.
        if self._ticks_ahead and any(f.resize for f in spec.images) and not spec.has_expert:
            self._resizer = ThreadPoolExecutor(1, "outpace-sensors")

    def handle(self, kind: int, payload: bytes) -> None:
        if kind == protocol.CALL:
            answer_calls(self._connection, self._envs, self._first, payload)
            return
        with numbered_from(self._first):
            if kind == protocol.STEP:
                self._step(np.frombuffer(payload, np.int64) - self._first)
            elif kind == protocol.RESET:
                self._reset(*pickle.loads(payload))
            elif kind == protocol.RECYCLE and self._serial:
                self._serial.recycle_after(1)

    def _reset(self, seed: int, is_silent: bool) -> None:
        """A silent reset is not reported. It gives replayed calls an episode to act on."""
        if self._serial is None:
            reported = self._envs.reset(seed)
            if not is_silent:
                self._report(reported.tolist())
            return
        for trajectory in range(len(self._serial.instances)):
            self._begin(trajectory, instance_seed(seed, self._first + trajectory), is_silent)

    def _step(self, ids: np.ndarray[Any, Any]) -> None:
        if self._serial is None:
            self._step_and_report(ids, self._actions[ids])
            return
        if self._ticks_ahead:
            for trajectory in ids.tolist():
                self._report_and_tick(self._serial, trajectory)
        else:
            began = perf_counter()
            for group in [ids] if self._is_quick else ids[:, None]:
                self._step_and_report(group, self._actions[group])
            self._is_quick = perf_counter() - began < _QUICK_STEP * len(ids)
        for trajectory, status in zip(ids.tolist(), self._slots.status[ids].tolist()):
            if status & ENDED and not status & PARKED:
                self._begin(trajectory, None)

    def _report_and_tick(self, instances: SerialRunner, trajectory: int) -> None:
        """Report the tick that has already been made, and start the next one at once."""
        ids = np.array([trajectory], np.int64)
        rows = self._actions[ids]
        continues = not instances.has_ended_ahead(trajectory)
        if self._resizer and continues:
            reporting = self._resizer.submit(self._step_and_report, ids, rows)
            instances.tick_ahead(trajectory, rows[0])
            reporting.result()
        else:
            self._step_and_report(ids, rows)
            if continues:
                instances.tick_ahead(trajectory, rows[0])

    def _step_and_report(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> None:
        self._report(self._envs.step(ids, rows).tolist())

    def _begin(self, trajectory: int, seed: int | None, is_silent: bool = False) -> None:
        assert self._serial is not None
        self._envs.begin(trajectory, seed)
        if is_silent:
            self._connection.send(protocol.ALIVE)
            return
        self._report([trajectory])
        if self._ticks_ahead:
            self._serial.tick_ahead(trajectory, idle_action(self._envs.spec))

    def _report(self, ids: list[int]) -> None:
        statuses, codes = self._slots.status.data, array("q")
        for trajectory in ids:
            status, number = statuses[trajectory], self._first + trajectory
            if status & ENDED:
                self._send_info(trajectory, number)
            codes.append(number << STATUS_BITS | status)
        self._connection.send(protocol.REPORT, codes.tobytes())

    def _send_info(self, trajectory: int, number: int) -> None:
        if self._slots.final_info[trajectory]:
            self._connection.send(
                protocol.INFO, json.dumps([number, self._slots.final_info[trajectory]]).encode()
            )


class MultiAgentStepServer(StepServer):
    """It reports env instances as `StepServer` does, and sends each agent's status as well."""

    _serial: MultiAgentRunner

    def _step(self, ids: np.ndarray[Any, Any]) -> None:
        for instance in ids.tolist():
            trajectories = self._serial.trajectories_of(instance)
            ready = trajectories.start + np.flatnonzero(self._slots.status[trajectories] & READY)
            self._envs.step(ready, self._actions[ready])
            self._report([instance])

    def _report(self, ids: list[int]) -> None:
        (instance,) = ids
        trajectories, number = self._serial.trajectories_of(instance), self._first + instance
        statuses = self._slots.status[trajectories]
        for slot in np.flatnonzero(statuses & ENDED).tolist():
            self._send_info(trajectories.start + slot, number * len(statuses) + slot)
        self._connection.send(
            protocol.AGENT_STATUS, number.to_bytes(8, "little") + statuses.tobytes()
        )
        status = PARKED if self._serial.is_parked(instance) else READY
        self._connection.send(
            protocol.REPORT, array("q", [number << STATUS_BITS | status]).tobytes()
        )


def make_step_server(
    connection: Connection, env_factory: EnvFactory, instances: range, config: WorkerConfig
) -> StepServer:
    return (MultiAgentStepServer if env_factory.spec.is_multi_agent else StepServer)(
        connection, env_factory, instances, config
    )

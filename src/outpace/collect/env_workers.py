"""Workers that hold env instances: give each its job, and restart one that fails."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from outpace.collect.env_calls import EnvCalls
from outpace.processes import faults, serialization
from outpace.processes.restart_policy import RestartPolicy
from outpace.processes.supervisor import Exit, Supervisor, Worker
from outpace.processes.transport import Transport
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.errors import Fault
from outpace_worker.ipc import protocol
from outpace_worker.ipc.serve import EnvConfig, EnvInfo
from outpace_worker.ipc.waiting import AwakeClock
from outpace_worker.spec import Spec

MIN_START_SECONDS = 120.0  # For imports and a simulator's launch.
STOPPED = -1  # The kind of message that the listener gets when a worker's process is gone.

T = TypeVar("T", bound=Transport)


@dataclass(eq=False)
class EnvWorker(Worker):
    instances: range
    generation: int = -1  # How many processes came before the current one.
    stage: bytes = protocol.MAKING
    instances_made: int = 0  # Before it had a job.
    steps: int = 0  # Since the process started. The pool counts them.
    pending: int = 0  # Requests that it has not answered. The pool counts them.
    is_recycled: bool = False  # It was stopped on purpose, so that is no fault.
    restart_policy: RestartPolicy = field(default_factory=RestartPolicy)

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.stage == protocol.RUNNING


Listener = Callable[[EnvWorker, int, bytes], None]


class EnvWorkers(Generic[T]):
    """A restarted worker gets the same job, the callback's earlier calls and a new seed.

    `WorkerHost` adds what is needed on this machine, and `RayHost` what is needed on a cluster.
    """

    spec: Spec
    steps_as_batch = False
    is_native = False

    def __init__(self, transport: T, env_config: EnvConfig, step_timeout: float | None) -> None:
        self.transport = transport
        self.step_timeout = step_timeout or faults.STEP_TIMEOUT
        self.faults = faults.FaultLog()
        self.restarts = 0
        self._supervisor = Supervisor(transport, self, AwakeClock(self.step_timeout))
        self.workers: list[EnvWorker] = self._supervisor.workers
        self.send = self._supervisor.send
        self._uses_other_python = False  # Whether the workers run under another interpreter.
        self._env_config = env_config
        self._packed_env_config: bytes | None = None
        self._min_start_seconds = MIN_START_SECONDS
        self._job: Callable[[EnvWorker], bytes] | None = None
        self._listener: Listener = lambda *_: None
        self._seed: int | None = None
        self._calls = EnvCalls()
        self._running: list[EnvWorker] | None = None

    def running(self) -> list[EnvWorker]:
        """It returns the same list object until a worker starts, stops or is reset."""
        if self._running is None:
            self._running = [worker for worker in self.workers if worker.is_running]
        return self._running

    def start_jobs(self, job: Callable[[EnvWorker], bytes], listener: Listener) -> None:
        """Give each worker its job, and wait until the workers have made their envs."""
        self._job, self._listener = job, listener
        for worker in self.workers:
            self._set_stage(worker, protocol.MAKING)
            worker.exit_due = 0.0
            self._supervisor.restart_timer(worker)
            self.send(worker, protocol.START, job(worker))
        while any(map(self._is_starting, self.workers)):
            self.poll()

    def poll(self, deadline: float = math.inf) -> None:
        """Pass the workers' messages to the listener. It waits a tenth of a second at most."""
        self._supervisor.poll(deadline)

    def reset(self, seed: int) -> None:
        self._seed = seed
        for worker in self.workers:
            self._supervisor.restart_timer(worker)
            self._send_reset(worker)

    def recycle(self, worker: EnvWorker) -> None:
        worker.is_recycled, worker.restart_policy = True, RestartPolicy()
        self._supervisor.stop(worker)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method on every env instance, and later on every instance that is started."""
        call = serialization.pack(
            (name, args, kwargs), "the call's arguments", self._uses_other_python
        )
        message = self._calls.open(call)
        try:
            for worker in self.workers:
                self.send(worker, protocol.CALL, message)
            while any(map(self._must_answer_call, self.workers)):
                self.poll()
            return self._calls.results()
        finally:
            self._calls.close()

    def report_last_faults(self) -> None:
        """Report the faults that came too near the end of the run for a restart."""
        for worker in self.workers:
            if worker.exit and not worker.is_recycled:
                self._report(worker, worker.exit.result().fault, "The run was ending.")

    def close(self) -> None:
        self._supervisor.close()

    # What follows is the supervisor's `Owner`.

    def on_message(self, worker: EnvWorker, kind: int, payload: bytes) -> None:
        if kind == protocol.ALIVE:
            if payload:
                self._set_stage(worker, payload)
        elif kind == protocol.REPLY:
            self._calls.add_reply(worker.instances, *pickle.loads(payload))
        elif kind == protocol.ENV_INFO:
            self._on_env_info(worker, pickle.loads(payload))
        elif kind == protocol.RESTARTED:  # One of an actor's own workers.
            self.restarts += 1
            self.faults.record(payload.decode())
        else:
            self._listener(worker, kind, payload)

    def time_limit(self, worker: EnvWorker) -> float:
        first_reset = protocol.FIRST_RESET_TIMEOUTS * self.step_timeout
        if worker.stage == protocol.MAKING:
            return max(first_reset, self._min_start_seconds)
        is_asked = worker.pending or self._calls.is_waiting_for(worker.instances)
        if worker.stage == protocol.FIRST_RESET:
            # Until there is a seed, it is only waiting for the other workers.
            return first_reset if is_asked or self._seed is not None else math.inf
        return self.step_timeout if is_asked else math.inf

    def on_stop(self, worker: EnvWorker, fault: Fault | None) -> float:
        worker.pending, self._running = 0, None
        self._listener(worker, STOPPED, b"")
        if fault and fault.kind in (Fault.USAGE, Fault.INVALID):  # It would only happen again.
            self._give_up(worker, fault)
        if worker.is_recycled:
            return 0.0
        if self._env_config.evaluates:  # Evaluation has its own limit for endless episodes.
            worker.restart_policy.note_episode_end(0)
        return worker.restart_policy.add_fault(worker.steps, len(worker.instances))

    def on_exit(self, worker: EnvWorker, exit: Exit) -> None:
        """Count the fault after the delay, so that a signal to the whole job is not counted."""
        if not worker.is_recycled:
            never_started = worker.generation == 0 and worker.stage == protocol.MAKING
            reason = worker.restart_policy.reason_to_give_up(exit.fault)
            if reason or (never_started and not faults.came_from_outside(exit.fault)):
                self._give_up(worker, faults.with_instance(exit.fault, worker.instances), reason)
                return
            self.restarts += 1
            self._report(worker, exit.fault, "Restarting its worker.")
        worker.is_recycled = False
        self._start(worker)

    def _start(self, worker: EnvWorker) -> None:
        if self._packed_env_config is None:
            config = self._env_config
            self._packed_env_config = serialization.pack(
                config, "the env", self._uses_other_python, (config.env, config.expert)
            )
        self._supervisor.start(worker)
        worker.generation += 1
        worker.steps = 0
        self._set_stage(worker, protocol.MAKING)
        opening = self._packed_env_config, worker.instances.start
        self.send(worker, protocol.OPEN, protocol.pack_portably(opening))
        if self._job:
            self.send(worker, protocol.START, self._job(worker))
        if self._calls.log:  # The calls may need an episode, and must affect the first real one.
            self._send_reset(worker, is_silent=True)
            self.send(worker, protocol.CALL, self._calls.replay_message(worker.instances))
        self._send_reset(worker)

    def _send_reset(self, worker: EnvWorker, is_silent: bool = False) -> None:
        if self._seed is None:
            return
        # With the same seed, a restarted env could run into the same fault.
        seed = instance_seed(self._seed, worker.generation) if worker.generation else self._seed
        self.send(worker, protocol.RESET, protocol.pack_portably((seed, is_silent)))
        if not is_silent:
            self.send(worker, protocol.ALIVE, protocol.RUNNING)  # It is echoed after the reset.
        if worker.stage == protocol.RUNNING:
            self._set_stage(worker, protocol.FIRST_RESET)

    def _set_stage(self, worker: EnvWorker, stage: bytes) -> None:
        worker.stage, self._running = stage, None

    def _report(self, worker: EnvWorker, fault: Fault, outcome: str) -> None:
        offset, instances = self._env_config.offset, worker.instances
        if fault.instance is not None:
            fault = replace(fault, instance=fault.instance + offset)
        in_the_run = range(instances.start + offset, instances.stop + offset)
        self.faults.report(faults.with_instance(fault, in_the_run), outcome)

    def _on_env_info(self, worker: EnvWorker, info: EnvInfo) -> None:
        self.spec.require_same_spaces(Spec.from_json(info.spec), worker.instances.start)

    def _is_starting(self, worker: EnvWorker) -> bool:
        return worker.process is None or worker.stage == protocol.MAKING

    def _must_answer_call(self, worker: EnvWorker) -> bool:
        return self._calls.is_waiting_for(worker.instances)

    def _give_up(self, worker: EnvWorker, fault: Fault, reason: str = "") -> None:
        raise fault.error(reason)

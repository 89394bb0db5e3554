"""The host of the `central` and `actors` plans: the env instances are in local workers."""

from __future__ import annotations

import math
import pickle
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

from outpace.collect.actor import ActorConfig
from outpace.collect.actor_pool import ActorPool
from outpace.collect.collector import Collector, RolloutSource
from outpace.collect.env_workers import MIN_START_SECONDS, EnvWorker, EnvWorkers
from outpace.collect.host import CollectorConfig
from outpace.collect.worker_pool import WorkerPool
from outpace.processes import faults
from outpace.processes.group import WorkerGroup, split_evenly
from outpace.processes.process_usage import ProcessUsage
from outpace.processes.supervisor import Exit
from outpace.utils.machine import usable_cores
from outpace_worker import boot
from outpace_worker.errors import Fault, OutpaceError, UsageError
from outpace_worker.ipc import protocol
from outpace_worker.ipc.serve import EnvConfig, EnvInfo
from outpace_worker.spec import Spec

_MEMORY_CHECK_SECONDS = 1.0


class WorkerHost(EnvWorkers[WorkerGroup]):
    """It starts with one worker and one env instance, which training goes on to use.

    Until `start_jobs`, workers answer probes, and one that fails is not restarted.
    """

    fixed_num_envs: int | None
    is_atari: bool
    resolved_env_args: dict[str, Any]

    def __init__(
        self,
        env_config: EnvConfig,
        python: str | None = None,
        threads: int = 1,
        step_timeout: float | None = None,
        memory_limit: int | None = None,
        min_start_seconds: float = MIN_START_SECONDS,
    ) -> None:
        group = WorkerGroup("outpace_worker.ipc.serve:serve", python, threads)
        super().__init__(group, env_config, step_timeout)
        self.max_wait = math.inf  # Lowers every other time limit.
        self.is_cancelled = False
        self._uses_other_python = python is not None
        self._min_start_seconds = min_start_seconds
        self._memory_limit = memory_limit
        self._memory_checked_at = 0.0
        self._has_env_info = False
        try:
            self.spawn([range(1)])
            while not self._has_env_info:
                self.poll()
        except BaseException:
            self.close()
            raise

    def ask_first(self, *question: Any) -> Any:
        return self.ask([self._first_worker()], *question)[0]

    def ask(self, workers: Sequence[EnvWorker], *question: Any) -> list[Any]:
        """Put one question to these workers' probes. A worker that fails answers with a Fault."""
        return self.ask_each(dict.fromkeys(workers, question))

    def ask_each(self, questions: Mapping[EnvWorker, tuple[Any, ...]]) -> list[Any]:
        answers: dict[EnvWorker, Any] = {}

        def on_answer(worker: EnvWorker, kind: int, payload: bytes) -> None:
            worker.pending, worker.stage = 0, protocol.RUNNING
            if kind == protocol.ANSWER:
                answers[worker], worker.instances_made = pickle.loads(payload)

        self._listener = on_answer
        for worker, question in questions.items():
            self._supervisor.restart_timer(worker)
            self.send(worker, protocol.PROBE, protocol.pack_portably(question))
            worker.pending = 1
        while any(worker.process and worker.pending for worker in questions):
            self.poll()
        for worker in questions:
            if worker.exit:
                answers[worker] = faults.with_instance(worker.exit.result().fault, worker.instances)
        return [answers[worker] for worker in questions]

    def process_usage(self) -> ProcessUsage:
        process = self.transport.running[self._first_worker()]
        address = process.socket.getsockname()
        return ProcessUsage(process.pid, address[1] if address else None)

    def place(self, envs: int, workers: int, threaded: bool = False) -> None:
        self.spawn(split_evenly(envs, workers), threaded)

    def spawn(self, shares: Sequence[range], threaded: bool = False) -> None:
        """Have one worker for each share of the env instances.

        A worker with too many instances is replaced, since closing one might break the others.
        """
        wanted = {share.start: share for share in shares}
        for worker in self.workers:
            share = wanted.get(worker.instances.start)
            if share is None or worker.instances_made > (1 if threaded else len(share)):
                self.stop(worker)
        for worker in self.workers:
            if worker.exit:  # It may hold a port that a new instance needs.
                worker.exit.result()
        kept = {worker.instances.start: worker for worker in self.workers if worker.process}
        self.workers[:] = [kept.get(share.start) or EnvWorker(share) for share in shares]
        for worker, share in zip(self.workers, shares, strict=True):
            worker.instances = share
            if not worker.process:
                self._start(worker)

    def stop(self, worker: EnvWorker) -> None:
        """Stop a worker that has no job yet. `spawn` replaces it."""
        if worker.process:
            self._supervisor.stop(worker)

    def collector(self, setup: CollectorConfig) -> RolloutSource:
        config, plan = setup.config, setup.plan
        if plan.kind == "actors":
            max_fragment = config.rollout_steps // plan.workers + plan.envs * self.spec.agents
            actor_config = ActorConfig.of(setup, max_fragment)
            return ActorPool(
                self, actor_config, setup.capacity, plan.overlap, setup.max_steps,
                memory=self.transport.memory,
            )  # fmt: skip
        policy = setup.make_policy()
        pool = WorkerPool(
            self,
            lock_step=config.deterministic,
            threaded=plan.env_threads,
            may_spin=plan.workers + 1 + plan.overlap <= usable_cores(),
            recycle_episodes=config.recycle_episodes,
            frame_queue=setup.frame_queue,
        )
        return Collector(pool, policy, setup.capacity, plan.overlap)

    def evaluation_pool(self, instances: int, frame_queue: str | None) -> WorkerPool:
        self.spawn([range(instances)])
        return WorkerPool(self, lock_step=True, frame_queue=frame_queue)

    def worker_pids(self) -> list[int]:
        return [process.pid for process in list(self.transport.running.values())]

    def report_probe_faults(self, probe_faults: Sequence[Fault]) -> None:
        """Report and count the faults that probes met, as if they had come in training."""
        for fault in probe_faults:
            self.faults.report(fault, "This happened while it was measured, and it was replaced.")
        self.restarts += len(probe_faults)

    def cancel(self) -> None:
        """Make the thread that is waiting for these workers raise. Any thread may call it."""
        self.is_cancelled = True

    def poll(self, deadline: float = math.inf) -> None:
        if self.is_cancelled:
            raise OutpaceError("The workers were cancelled.")
        self._supervisor.poll(deadline)
        if self._memory_limit and perf_counter() - self._memory_checked_at > _MEMORY_CHECK_SECONDS:
            self._memory_checked_at = perf_counter()
            for worker, process in self.transport.running.items():
                if self._job and worker.is_running and process.tree.memory() > self._memory_limit:
                    self.send(worker, protocol.RECYCLE)

    def time_limit(self, worker: EnvWorker) -> float:
        limit = super().time_limit(worker)
        return limit if limit == math.inf else min(limit, self.max_wait)

    def on_stop(self, worker: EnvWorker, fault: Fault | None) -> float:
        if self._job or not self._has_env_info:
            return super().on_stop(worker, fault)
        worker.pending = 0
        return math.inf  # `ask` returns the fault.

    def on_exit(self, worker: EnvWorker, exit: Exit) -> None:
        if exit.status == boot.UNSUPPORTED_PYTHON and not self._has_env_info:
            python = self.transport.python
            raise UsageError(
                f"{python} cannot run an env: that takes Python 3.7 or newer, with NumPy. "
                f"If it is new enough, run: {python} -m pip install numpy"
            )
        super().on_exit(worker, exit)

    def _on_env_info(self, worker: EnvWorker, info: EnvInfo) -> None:
        self.transport.running[worker].note_pid(info.pid)
        if self._has_env_info:
            super()._on_env_info(worker, info)
            return
        self._has_env_info = True
        self.spec = Spec.from_json(info.spec)
        self.fixed_num_envs = info.fixed_num_envs
        self.steps_as_batch = info.steps_as_batch
        self.is_atari = info.is_atari
        self.resolved_env_args = info.resolved_env_args
        if info.resolved_env_args:
            self._env_config = self._env_config.with_args(info.resolved_env_args)
            self._packed_env_config = None

    def _first_worker(self) -> EnvWorker:
        if not self.workers[0].process:
            self.spawn([range(1)])
        return self.workers[0]

"""The host of a run on Ray. Training goes on while an actor is away, and new nodes get actors."""

from __future__ import annotations

import logging
import math
import pickle
from collections.abc import Callable
from typing import Any

from outpace.collect.actor import ActorConfig
from outpace.collect.actor_pool import ActorPool, ActorTotals, Scheduling
from outpace.collect.env_workers import EnvWorker, EnvWorkers, Listener
from outpace.collect.host import CollectorConfig
from outpace.collect.ray.layout import ClusterLayout
from outpace.collect.ray.transport import UNREACHABLE, RayTransport
from outpace.processes.faults import LOST_ACTOR
from outpace.processes.supervisor import Exit
from outpace.utils.format import counted
from outpace_worker.errors import Fault, UsageError
from outpace_worker.ipc import protocol
from outpace_worker.ipc.serve import EnvConfig, EnvInfo
from outpace_worker.spec import Spec

MIN_STEPS_PER_TRAJECTORY = 16  # In a rollout, so that no fragment is just a step or two.
_FRAGMENTS_PER_ACTOR = 2
_FRAGMENT_SECONDS = 0.5
_MAX_FRAGMENTS_A_SECOND = 200  # With many slow actors, fragments get longer instead.

log = logging.getLogger("outpace")


class RayHost(EnvWorkers[RayTransport]):
    def __init__(
        self,
        transport: RayTransport,
        env_config: EnvConfig,
        spec: Spec,
        resolved_env_args: dict[str, Any],
        layout: ClusterLayout,
        reserved_instances: int,
        grows_rollouts: bool,
    ) -> None:
        """`reserved_instances` indices after the layout's are left free, for evaluation."""
        super().__init__(transport, env_config.with_args(resolved_env_args), step_timeout=None)
        self.spec, self.resolved_env_args = spec, resolved_env_args
        self.totals = ActorTotals()
        self._layout, self._max_actors = layout, layout.max_actors
        self._next_instance = layout.shares[-1].stop + reserved_instances
        self._grows_rollouts = grows_rollouts
        self._is_training = False
        for share in layout.shares:
            self._add_actor(share)

    def collector(self, setup: CollectorConfig) -> ActorPool:
        seconds = max(_FRAGMENT_SECONDS, len(self.workers) / _MAX_FRAGMENTS_A_SECOND)
        config = ActorConfig.of(setup, setup.config.rollout_steps)
        pool = ActorPool(
            self,
            config._replace(fragment_seconds=seconds),
            setup.capacity,
            setup.plan.overlap,
            setup.max_steps,
            Scheduling(
                _FRAGMENTS_PER_ACTOR, True, MIN_STEPS_PER_TRAJECTORY if self._grows_rollouts else 0
            ),
        )
        self.totals = pool.totals
        return pool

    def running_actors(self) -> list[tuple[str, range]]:
        """The node and the env instances of each. Any thread may call it."""
        running = list(self.transport.running.items())
        return [(process.node, w.instances) for w, process in running if w.is_running]

    def start_jobs(self, job: Callable[[EnvWorker], bytes], listener: Listener) -> None:
        super().start_jobs(lambda worker: pickle.dumps((self._layout.actor, job(worker))), listener)
        self._is_training = True

    def poll(self, deadline: float = math.inf) -> None:
        super().poll(deadline)
        added = min(self.transport.cluster.usable_cpus, self._max_actors) - len(self.workers)
        if self._is_training and added > 0 and all(w.is_running for w in self.workers):
            log.info("The cluster has room: adding %s.", counted(added, "actor"))
            for _ in range(added):
                first = self._next_instance
                self._next_instance += len(self._layout.shares[0])
                self._add_actor(range(first, self._next_instance))

    def time_limit(self, worker: EnvWorker) -> float:
        return super().time_limit(worker) if self.transport.running[worker].node else math.inf

    def on_exit(self, worker: EnvWorker, exit: Exit) -> None:
        # The step timeout may pass before Ray gives up on a node, and then no env is to blame.
        is_lost = exit.status == UNREACHABLE and exit.fault.kind in (Fault.HUNG, Fault.DIED)
        super().on_exit(worker, exit._replace(fault=LOST_ACTOR) if is_lost else exit)

    def _add_actor(self, instances: range) -> None:
        self.workers.append(worker := EnvWorker(instances))
        self._start(worker)

    def _is_starting(self, worker: EnvWorker) -> bool:
        process = self.transport.running.get(worker)
        return super()._is_starting(worker) and not (process and process.is_waiting_for_cpu)

    def _must_answer_call(self, worker: EnvWorker) -> bool:
        return worker.is_running and super()._must_answer_call(worker)

    def _on_env_info(self, worker: EnvWorker, info: EnvInfo) -> None:
        try:
            super()._on_env_info(worker, info)
        except UsageError as error:  # Its node has another version of the env.
            self._supervisor.stop(worker, Fault.of(error))

    def _give_up(self, worker: EnvWorker, fault: Fault, reason: str = "") -> None:
        """A node that cannot start the env does not end a run that can go on without it."""
        is_optional = self._layout.can_grow and worker is not self.workers[0]
        others_run = self._is_training and any(other.is_running for other in self.workers)
        if worker.stage == protocol.RUNNING or not (is_optional or others_run):
            raise fault.error(reason)
        self._report(worker, fault, "No more actors will be added.")
        self.workers.remove(worker)
        self._max_actors = 0

"""The env instances that the planner measures, and that training then takes over."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from outpace.collect import factory
from outpace.collect.host import LocalHost
from outpace.collect.worker_host import WorkerHost
from outpace.config import simulators
from outpace.config.plan import Plan, allowed_kinds
from outpace.config.schema import Settings
from outpace.planner.measurements import EnvMeasurements
from outpace.processes.group import split_evenly
from outpace.processes.process_usage import ProcessUsage
from outpace_worker.errors import Fault, OutpaceError, UsageError

_MIN_TIMEOUT = 6.0
_TIMEOUT_FACTOR = 5  # Times what the first instance took.


class EnvProbe:
    """The first instance is made in a worker if possible, where a crash or a hang is survived."""

    host: LocalHost

    def __init__(
        self,
        settings: Settings,
        expects_inline: bool = False,
        default_timeout: float | None = None,
        has_crashed: bool = False,
    ) -> None:
        """If the trainer `has_crashed`, even an `inline` plan's env is tested in a worker."""
        self.kinds = allowed_kinds(settings)
        self.worker_problem = ""  # Why the env cannot run in a worker.
        self.launch_seconds = 0.0
        self.faults: list[Fault] = []  # The instance was replaced after each.
        self._workers: WorkerHost | None = None  # The host, unless the envs are in this process.
        self._is_open = False
        self._settings, self._default_timeout = settings, default_timeout
        simulator = simulators.prefix_of(settings.env)
        expects_inline |= simulator == "habitat" and settings.envs == 1
        kind = "inline" if expects_inline and "inline" in self.kinds else self.kinds[-1]
        if kind == "inline" and has_crashed and settings.check_copies and settings.envs != 1:
            kind = "central"
        try:
            self._open(kind)
        except OutpaceError as error:
            # An object may rely on what its script has set up, or hold what cannot be pickled.
            may_need_script = error.kind == Fault.RAISED and not isinstance(settings.env, str)
            may_work_inline = may_need_script or (isinstance(error, UsageError) and not simulator)
            if not (may_work_inline and len(self.kinds) > 1 and "inline" in self.kinds):
                raise
            self.kinds, self.worker_problem = ("inline",), str(error)
        if self.worker_problem:
            self._open("inline")

    @property
    def has_workers(self) -> bool:
        return self._workers is not None

    def ask(self, *question: Any) -> Any:
        """The first instance's answer. A worker that fails gives a Fault, and is replaced."""
        return self._noting_fault(self.host.ask_first(*question))

    def ask_with_retry(self, *question: Any) -> Any:
        """Ask again after a Fault, since simulators often fail once as they start."""
        answer = self.ask(*question)
        return self.ask(*question) if isinstance(answer, Fault) else answer

    def ask_worker(self, index: int, *question: Any) -> Any:
        workers = self._open_workers("central")
        return self._noting_fault(workers.ask([workers.workers[index]], *question)[0])

    def ask_all(self, *question: Any) -> list[Any]:
        workers = self._open_workers("central")
        return workers.ask(workers.workers, *question)

    def process_usage(self) -> ProcessUsage:
        return self.host.process_usage()

    def replace_first_instance(self) -> None:
        """Drop a first instance that has shared its process. Closing the other might break it."""
        if self._workers:
            self._workers.stop(self._workers.workers[0])
        else:
            self._reopen("inline")

    def stop_workers(self) -> None:
        """`place` then starts new ones, whose envs have taken no steps."""
        if self._workers:
            for worker in self._workers.workers:
                self._workers.stop(worker)

    def place(self, plan: Plan) -> None:
        """Move the env to where the plan wants it, and start the plan's workers."""
        if (plan.kind == "inline") == self.has_workers:
            self._reopen(plan.kind)
        self.host.place(plan.envs, plan.workers, plan.env_threads)

    def try_second_instance(self, plan: Plan) -> Fault | None:
        """Take a step in a second worker. A simulator may connect only at its first reset."""
        host, shares = self._open_workers(plan.kind), split_evenly(plan.envs, plan.workers)
        for count in (1, 2):
            host.spawn(shares[:count], plan.env_threads)
            (answer,) = host.ask(host.workers[-1:], "time_random_steps", 0.0, 1, 1)
            if isinstance(answer, Fault):
                return answer if count == 2 else None
        return None

    @contextmanager
    def short_timeout(self, env: EnvMeasurements) -> Iterator[None]:
        """Shorten the timeout, since a second instance may block until the first one closes."""
        workers, first_took = self._workers, self.launch_seconds + env.reset_tail + env.step_tail
        if workers:
            workers.max_wait = round(_MIN_TIMEOUT + _TIMEOUT_FACTOR * first_took)
        try:
            yield
        finally:
            if workers:
                workers.max_wait = math.inf

    def make(self, plan: Plan, is_native: bool) -> tuple[int, Fault] | None:
        """Make the plan's instances. If one fails, return how many started, and its fault."""
        if plan.kind != "inline":
            return self._make_in_workers(plan)
        try:
            self.place(plan)
        except OutpaceError as error:
            return 0, Fault.of(error)
        made, _, problem = self.ask("make_instances", 1 if is_native else plan.envs)
        return (made, Fault(Fault.RAISED, problem, made)) if problem else None

    def report_faults(self) -> None:
        if self._workers:
            self._workers.report_probe_faults(self.faults)

    def close(self) -> None:
        if self._is_open:
            self._is_open, self._workers = False, None
            self.host.close()

    def _make_in_workers(self, plan: Plan) -> tuple[int, Fault] | None:
        host, shares = self._open_workers(plan.kind), split_evenly(plan.envs, plan.workers)
        counts = [1 if plan.env_threads else len(share) for share in shares]
        first = host.workers[0]
        if len(shares) > 1 and not (first.process and first.instances_made <= counts[0]):
            # Before the others, so that it gets whatever only one instance can have.
            host.spawn(shares[:1], plan.env_threads)
            if isinstance(fault := host.ask_first("ping"), Fault):
                return 0, fault
        tries_two_first = len(host.workers) == 1 and len(shares) > 2  # One failure is enough.
        for batch in [shares[:2], shares] if tries_two_first else [shares]:
            host.spawn(batch, plan.env_threads)
            questions = {
                w: ("make_instances", count) for w, count in zip(host.workers, counts, strict=False)
            }
            for share, answer in zip(batch, host.ask_each(questions), strict=True):
                if isinstance(answer, Fault):
                    return answer.instance or share.start, answer
                made, _, problem = answer
                if problem:
                    return share.start + made, Fault(Fault.RAISED, problem, share.start + made)
        return None

    def _noting_fault(self, answer: Any) -> Any:
        if isinstance(answer, Fault):
            self.faults.append(answer)
        return answer

    def _open_workers(self, kind: str) -> WorkerHost:
        if self._workers is None:
            self._reopen(kind)
        assert self._workers is not None
        return self._workers

    def _open(self, kind: str) -> None:
        began, settings = perf_counter(), self._settings
        if kind == "inline":
            self.host = factory.open_host(settings, kind)
        else:
            self.host = self._workers = factory.open_workers(settings, kind, self._default_timeout)
        self.launch_seconds, self._is_open = perf_counter() - began, True
        self._settings = settings.updated(env_args=settings.env_args | self.host.resolved_env_args)

    def _reopen(self, kind: str) -> None:
        spec = self.host.spec
        self.close()  # First, so that there is never one instance too many.
        self._open(kind)
        spec.require_same_spaces(self.host.spec, 0)

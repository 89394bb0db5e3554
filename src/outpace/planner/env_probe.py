"""The env's copies from before there is a plan until training takes them over."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from outpace.collect import factory
from outpace.collect.env_workers import EnvWorkers
from outpace.config import simulators
from outpace.config.plan import Plan, allowed_kinds
from outpace.config.schema import Settings
from outpace.planner.process_usage import ProcessUsage
from outpace.processes.group import share_out
from outpace_worker.checks.probe import Probe
from outpace_worker.envs.factory import Preprocessing
from outpace_worker.errors import Fault, OutpaceError, UsageError
from outpace_worker.spec import Spec

_LEAST_PATIENCE, _PATIENCE = 6.0, 5  # Seconds, and times what the first copy took.


class EnvProbe:
    """The first is made in a worker if it can be, where a crash or a hang can be told of."""

    host: factory.Host

    def __init__(
        self,
        settings: Settings,
        expects_inline: bool = False,
        usual_timeout: float | None = None,
        has_crashed: bool = False,
    ) -> None:
        """After a crash of the trainer, even an `inline` plan's copies are tested in a worker."""
        self.kinds = allowed_kinds(settings)
        self.why_stuck = ""  # In this process, though workers were allowed.
        self.launch_seconds = 0.0
        self.faults: list[Fault] = []  # Of the first copy, which was replaced after each.
        self._is_open = False
        self._settings, self._usual_timeout = settings, usual_timeout
        prefix = simulators.prefix_of(settings.env)
        expects_inline |= prefix == "habitat" and settings.envs == 1
        kind = "inline" if expects_inline and "inline" in self.kinds else self.kinds[-1]
        will_be_tested = settings.check_copies and settings.envs != 1
        try:
            self._open("central" if has_crashed and will_be_tested and kind == "inline" else kind)
        except OutpaceError as error:
            # An object may rely on what its script had set up, or hold what cannot be sent.
            may_need_us = error.kind == Fault.RAISED and not isinstance(settings.env, str)
            is_refused = (isinstance(error, UsageError) and not prefix) or may_need_us
            if not (is_refused and len(self.kinds) > 1 and "inline" in self.kinds):
                raise
            self.kinds, self.why_stuck = ("inline",), str(error)
        if self.why_stuck:
            self._open("inline")

    def ask(self, *question: Any) -> Any:
        """The first copy's answer. In a worker it may be a Fault, and then the copy is replaced."""
        if not isinstance(self.host, EnvWorkers):
            return self._probe.answer(*question)
        self._ensure_a_first(self.host)
        return self.ask_one(0, *question)

    def ask_one(self, worker: int, *question: Any) -> Any:
        assert isinstance(self.host, EnvWorkers)
        (answer,) = self.host.ask([self.host.workers[worker]], *question)
        self.faults += [answer] if isinstance(answer, Fault) else []
        return answer

    def ask_all(self, *question: Any) -> list[Any]:
        assert isinstance(self.host, EnvWorkers)
        return self.host.ask(self.host.workers, *question)

    def footprint(self) -> ProcessUsage:
        if not isinstance(self.host, EnvWorkers):
            return self._footprint
        self._ensure_a_first(self.host)
        process = self.host.workers[0].process
        assert process is not None
        address = process.socket.getsockname()
        return ProcessUsage(process.family.worker.pid, address[1] if address else None)

    def resize(self, image_size: tuple[int, int] | None) -> None:
        """While there is only the first copy, which stays."""
        self._settings = self._settings.updated(image_size=image_size)
        spec = self.ask("resize", image_size)
        if isinstance(spec, Fault):
            raise spec.error()
        if isinstance(crew := self.host, EnvWorkers):
            crew.spec = Spec.from_json(spec)
            crew.use(
                crew.env_config._replace(
                    preprocessing=Preprocessing.among(self._settings.set_values())
                )
            )

    def keep_apart(self) -> None:
        """Drop a first copy that another has been beside. Closing that one might break it."""
        if isinstance(self.host, EnvWorkers):
            self.host.let_go(self.host.workers[0])
        else:
            self._reopen("inline")

    def start_afresh(self) -> None:
        """Drop every worker, since its copy has played. `place` starts new ones."""
        if isinstance(self.host, EnvWorkers):
            for worker in self.host.workers:
                self.host.let_go(worker)

    def place(self, plan: Plan) -> None:
        """Move to where the plan wants the copies, and start its workers."""
        if (plan.kind == "inline") == isinstance(self.host, EnvWorkers):
            self._reopen(plan.kind)
        if isinstance(self.host, EnvWorkers):
            self.host.spawn(share_out(plan.envs, plan.workers), plan.env_threads)

    def try_a_second(self, plan: Plan) -> Fault | None:
        """Step one in a worker of its own. A simulator may connect only at its first reset."""
        crew, shares = self._crew_for(plan), share_out(plan.envs, plan.workers)
        for hired in (1, 2):
            crew.spawn(shares[:hired], plan.env_threads)
            (answer,) = crew.ask(crew.workers[-1:], "play", 0.0, 1, 1)
            if isinstance(answer, Fault):
                return answer if hired == 2 else None
        return None

    @contextmanager
    def hurried(self, first_took: float) -> Iterator[None]:
        """A second copy that takes far longer than the first is waiting for that one to go."""
        if isinstance(crew := self.host, EnvWorkers):
            crew.patience = round(_LEAST_PATIENCE + _PATIENCE * (self.launch_seconds + first_took))
        try:
            yield
        finally:
            if isinstance(crew, EnvWorkers):
                crew.patience = math.inf

    def make(self, plan: Plan, is_native: bool) -> tuple[int, Fault] | None:
        """Make the plan's copies. If one fails, gives how many come before it, and its fault."""
        shares = share_out(plan.envs, max(1, plan.workers))
        if plan.kind == "inline":
            try:
                self.place(plan)
            except OutpaceError as error:
                return 0, Fault.of(error)
            made, _, problem = self.ask("grow", 1 if is_native else plan.envs)
            return (made, Fault(Fault.RAISED, problem, made)) if problem else None
        crew = self._crew_for(plan)
        counts = [1 if plan.env_threads else len(share) for share in shares]
        first = crew.workers[0]
        if len(shares) > 1 and not (first.process and first.instances_made <= counts[0]):
            # Before any other, so that it is the one to get what only one copy can have.
            crew.spawn(shares[:1], plan.env_threads)
            if isinstance(fault := crew.ask(crew.workers, "ping")[0], Fault):
                return 0, fault
        is_unsure = len(crew.workers) == 1 and len(shares) > 2  # One failure says as much as ten.
        for hired in [shares[:2], shares] if is_unsure else [shares]:
            crew.spawn(hired, plan.env_threads)
            answers = crew.ask_each("grow", counts[: len(hired)])
            for share, answer in zip(hired, answers, strict=True):
                if isinstance(answer, Fault):
                    return answer.instance or share.start, answer
                if answer[2]:
                    failed = share.start + answer[0]
                    return failed, Fault(Fault.RAISED, answer[2], failed)
        return None

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.host.close()

    def _crew_for(self, plan: Plan) -> EnvWorkers:
        if not (self._is_open and isinstance(self.host, EnvWorkers)):
            self._reopen(plan.kind)
        assert isinstance(self.host, EnvWorkers)
        return self.host

    def _open(self, kind: str) -> None:
        began = perf_counter()
        if kind == "inline":
            self._footprint = ProcessUsage()
        self.host = factory.open_host(self._settings, kind, self._usual_timeout)
        self.launch_seconds, self._is_open = perf_counter() - began, True
        self._settings = self._settings.updated(
            env_args=self._settings.env_args | self.host.resolved_env_args
        )
        if not isinstance(self.host, EnvWorkers):
            self._probe = Probe(self.host, lambda _: None)

    def _reopen(self, kind: str) -> None:
        spec = self.host.spec
        self.close()  # First, so that there is never one copy too many.
        self._open(kind)
        spec.require_alike(self.host.spec, 0)

    @staticmethod
    def _ensure_a_first(crew: EnvWorkers) -> None:
        if not crew.workers[0].process:
            crew.spawn([range(1)])

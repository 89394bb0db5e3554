"""What runs in each of Ray's actors: a whole collector, with workers of its own where need be."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from outpace.collect import factory
from outpace.collect.collector import Collector
from outpace.collect.env_workers import EnvWorkers
from outpace.collect.fragments import Fragment
from outpace.collect.ray.connection import this_node
from outpace.collect.ray.runtime_env import UserFiles
from outpace.config import stored
from outpace.config.plan import Plan
from outpace.config.schema import Config, Settings
from outpace.data.rollout import rows_needed
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.processes import serialization
from outpace.processes.group import share_out
from outpace_worker.errors import Fault, OutpaceError
from outpace_worker.ipc.main import register_ids
from outpace_worker.ipc.serve import numbered_from, unpack


@dataclass(frozen=True)
class JobPayload:
    """What every actor of a run is given first."""

    user_files: UserFiles
    settings: bytes  # Packed, since it may hold code that only the luggage makes importable.
    ids: dict[str, bytes]
    variables: dict[str, str]
    argv: list[str]  # The user's script's, since some envs parse it.


@dataclass(frozen=True)
class RayActorConfig:
    first_instance: int
    plan: Plan  # For this actor's own copies.
    config: Config  # With no code in it: that comes with the baggage.
    network: NetworkSpec  # Likewise.
    resolved_env_args: dict[str, Any]
    largest_fragment: int
    total_instances: int
    seed: int
    frame_queue: str | None


class Reply(NamedTuple):
    value: Any
    fault: Fault | None  # After it, the actor has no copies.
    seconds: float
    restarts: int  # Of its own workers, since its last reply,
    told: list[str]  # and why.
    warnings: list[str]


LOST = Fault(Fault.DIED, "its actor was lost, with its process or its node")
_RESTARTED = Reply(None, LOST, 0.0, 0, [], [])  # Ray did so while nothing was asked of it.


class RayActor:
    def __init__(self) -> None:
        self._settings: Settings | None = None
        self._host: factory.Host | None = None
        self._collector: Collector | None = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._first = self._restarts = 0
        self._is_fresh = True
        self._log = BufferingHandler(sys.maxsize)
        self._log.setLevel(logging.WARNING)
        log = logging.getLogger("outpace")
        log.handlers, log.propagate = [self._log], False

    def report(self) -> str:
        """Once Ray has placed it, it says on which node."""
        return this_node()

    def inspect(self, payload: JobPayload, look: Callable[[Settings], Any]) -> Reply:
        return self._replying(lambda: look(self._unpacked(payload)))

    def open(
        self, payload: JobPayload, duty: RayActorConfig, weights: bytes, calls: list[bytes]
    ) -> Reply:
        self.close()
        self._first, self._restarts, self._is_fresh = duty.first_instance, 0, True
        return self._replying(lambda: self._open(payload, duty, pickle.loads(weights), calls))

    def collect(self, steps: int, seconds: float, weights: bytes | None) -> Reply:
        if (collector := self._collector) is None:
            return _RESTARTED
        before = collector.steps

        def work() -> None:
            if weights:
                collector.load(pickle.loads(weights))
            collector.collect(steps, perf_counter() + seconds)

        reply = self._replying(work)  # The steps before a fault are good.
        fragment = Fragment.of(collector, collector.steps - before, self._is_fresh)
        self._is_fresh = False
        return reply._replace(value=fragment)

    def call(self, packed: bytes) -> Reply:
        """A fault of the call's own is its value, and the copies go on."""

        def work() -> bytes:
            try:
                with numbered_from(self._first):
                    return serialization.pack(self._call(packed), "the call's result")
            except OutpaceError as error:
                return pickle.dumps(Fault.of(error))

        return self._replying(work) if self._collector else _RESTARTED

    def close(self) -> None:
        host, self._host, self._collector = self._host, None, None
        if host:
            with contextlib.suppress(Exception):  # It may be why the copies are being replaced.
                host.close()

    def leave(self) -> None:
        self.close()
        if self._scratch:
            self._scratch.cleanup()

    def _unpacked(self, payload: JobPayload) -> Settings:
        if self._settings is None:
            os.environ.update(payload.variables)
            sys.argv[:] = payload.argv
            folder = None
            if not payload.user_files.is_in_place():
                self._scratch = tempfile.TemporaryDirectory(prefix="outpace-")
                folder = Path(self._scratch.name)
            payload.user_files.settle(folder)
            register_ids(payload.ids)
            settings = unpack(payload.settings, "the env and its arguments")
            self._settings = payload.user_files.with_new_paths(settings, folder)
        return self._settings

    def _open(
        self, payload: JobPayload, duty: RayActorConfig, snapshot: Snapshot, calls: list[bytes]
    ) -> None:
        settings, plan = self._unpacked(payload), duty.plan
        settings = settings.updated(
            env_args=settings.env_args | duty.resolved_env_args,
            plan=plan.kind,
            envs=plan.envs,
            workers=plan.workers,
            image_size=duty.config.image_size,
        )
        host = self._host = factory.open_host(
            settings, plan.kind, first_instance=duty.first_instance
        )
        duty.network.spec.require_alike(host.spec, duty.first_instance)
        if isinstance(host, EnvWorkers):
            host.spawn(share_out(plan.envs, plan.workers), plan.env_threads)
        encoder = stored.loaded(settings.encoder, "encoder")
        most, spec = duty.largest_fragment, host.spec
        self._collector = collector = factory.local_collector(
            host, duty.config, plan, replace(duty.network, encoder=encoder), snapshot,
            capacity=rows_needed(most, plan.envs * spec.agents, spec.frame_stack, endings=most),
            seed=duty.seed, frame_queue=duty.frame_queue, total_instances=duty.total_instances,
        )  # fmt: skip
        collector.reset(duty.seed)
        if calls:  # As in a crew: calls may need an episode, and must shape the first that counts.
            for packed in calls:
                self._call(packed)
            collector.reset(duty.seed)

    def _call(self, packed: bytes) -> list[Any]:
        assert self._collector is not None
        name, args, kwargs = unpack(packed, "the call's arguments")
        return self._collector.call(name, *args, **kwargs)

    def _replying(self, work: Callable[[], Any]) -> Reply:
        began, value, fault = perf_counter(), None, None
        try:
            with numbered_from(self._first):
                value = work()
        except Exception as error:
            fault = Fault.of(error)
        told, restarts = [], 0
        if isinstance(crew := self._host, EnvWorkers):
            told = [crew.verdicts.told.popleft() for _ in range(len(crew.verdicts.told))]
            restarts, self._restarts = crew.restarts - self._restarts, crew.restarts
        warnings = [record.getMessage() for record in self._log.buffer]
        self._log.flush()
        if fault:
            self._collector = None  # Its host is closed later, since a broken env may hang in that.
        return Reply(value, fault, perf_counter() - began, restarts, told, warnings)

"""Envs in workers that all step at once: what both libraries' vector envs are built on."""

from __future__ import annotations

import math
import pickle
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from outpace.config import files
from outpace.config.schema import parse
from outpace.machine import usable_cores
from outpace.vectors.layout import Layout, mapped_tree
from outpace.vectors.worker import Note
from outpace.workers import faults, shipping
from outpace.workers.site import Site, count_workers, share_out, threads_each
from outpace_worker import wire
from outpace_worker.errors import Fault, OutpaceError, UsageError, WorkerTraceback
from outpace_worker.source import is_instance
from outpace_worker.waiting import AwakeClock


class Batch:
    def __init__(
        self,
        env: Any,
        count: int | None,
        workers: int | None,
        env_arg: Mapping[str, Any] | Iterable[str] | None,
        step_timeout: float | str | None,
        mode: AutoresetMode,
    ) -> None:
        given = parse({"envs": count, "workers": workers, "step_timeout": step_timeout})
        targets = _targets(env, given.get("envs"))
        args = shipping.pack(files.pairs(env_arg, "env_arg"), "the env's arguments")
        packed = {id(t): shipping.pack(t, "the env", code=t) for t in targets}
        self.count, cores = len(targets), usable_cores()
        workers = min(count_workers(self.count, given["workers"], cores), self.count)
        self._shares = share_out(self.count, workers)
        self._timeout = math.inf  # Until the envs are made.
        self._clock = AwakeClock(given["step_timeout"] or math.inf)
        self._owing: set[int] = set()
        self._site = Site("outpace.vectors.worker:serve", None, threads_each(workers, cores))
        self._finalizer = weakref.finalize(self, self._site.close)
        try:
            self._processes = [self._site.start(worker) for worker in range(workers)]
            for worker, share in enumerate(self._shares):
                recipes = {index: (packed[id(targets[index])], args) for index in share}
                self._send(worker, wire.OPEN, pickle.dumps(recipes))
            facts = self.wait()
            self.observation_space, self.action_space, self.metadata, self.render_mode = facts[0]
            _require_alike(facts)
            build = partial(Layout, self.observation_space, self.action_space, self.count)
            self.layout = self._site.memory.lay_out(build)
        except BaseException:
            self.close()
            raise
        self._timeout = given["step_timeout"] or math.inf
        self._loose: list[Any] = [None] * self.count  # Observations that have no fixed size.
        # The caller sleeps while the workers step, so it needs no core of its own.
        self._site.waiter.may_spin = workers < cores
        start = pickle.dumps((self._site.memory.handle, self.count, mode, workers <= cores))
        for process in self._processes:
            process.send(wire.START, start)

    def start_step(self, actions: Any, split: Callable[[Any], Iterable[Any]]) -> None:
        """`split` gives each env's action, for a batch that is not one plain array."""
        self._settle()
        is_plain = type(actions) is np.ndarray and actions.shape == self.layout.action_shape
        if is_plain and actions.dtype.kind in "biuf" and actions.itemsize <= 8:
            dtype = actions.dtype.str.encode()
            self.layout.actions(dtype)[...] = actions
            for worker in range(len(self._shares)):
                self._send(worker, wire.STEP, dtype)
            return
        each = list(split(actions))
        if len(each) != self.count:
            raise UsageError(f"step() got {len(each)} actions for {self.count} envs.")
        for worker, share in enumerate(self._shares):
            self._send(worker, wire.STEP, pickle.dumps(each[share.start : share.stop]))

    def start_reset(self, requests: dict[int, dict[str, Any]]) -> None:
        """The keywords of `reset`, for each env that is to be reset."""
        self._settle()
        packed = shipping.pack(requests, "the options")
        for worker in range(len(self._shares)):
            self._send(worker, wire.RESET, packed)

    def finish(self, copy: bool) -> tuple[Any, list[Note]]:
        """The observations after a step or a reset, and what else there is to say."""
        if not self._owing:
            raise UsageError("There is no step or reset to wait for. Start one first.")
        notes, observations = self.wait(), self.layout.observations
        if observations is not None:
            return mapped_tree(np.ndarray.copy if copy else np.ndarray.view, observations), notes
        for note in notes:
            self._loose[note.env] = note.observation
        space = self.observation_space
        empty: Any = create_empty_array(space, self.count)
        return concatenate(space, self._loose, empty), notes

    def apply(
        self, function: Callable[[Any, Any], Any], values: Iterable[tuple[int, Any]]
    ) -> list[Any]:
        """`function(env, value)` in the workers, for each pair of an env's index and a value."""
        self._settle()
        everyone = range(self.count)
        asked = [(place, everyone[index], value) for place, (index, value) in enumerate(values)]
        shares = [[item for item in asked if item[1] in share] for share in self._shares]
        packed = [shipping.pack((function, own), "the call's arguments") for own in shares]
        for worker, payload in enumerate(packed):
            self._send(worker, wire.CALL, payload)
        return [result for _, result in sorted(self.wait(), key=lambda pair: pair[0])]

    def wait(self) -> list[Any]:
        """Every worker's answers, in order. An env's exception is raised here as itself."""
        answers: dict[int, wire.Message] = {}
        began = self._clock.read()
        while self._owing:
            senders = self._site.wait(self._clock.tick)
            for worker in senders:
                messages = self._processes[worker].receive()
                if messages is None:
                    self._fail(worker, None)
                if messages:
                    answers[worker] = messages[0]
                    self._owing.remove(worker)
            if not senders:
                self._check_on_workers(self._clock.read() - began)
        results = []
        for _, (kind, payload) in sorted(answers.items()):
            if kind == wire.FAULT:
                error, stack = pickle.loads(payload)
                raise error from WorkerTraceback(stack)
            if payload:
                results += pickle.loads(payload)
        return results

    def close(self) -> None:
        self._owing.clear()
        self._finalizer()

    def _send(self, worker: int, kind: int, payload: bytes) -> None:
        self._owing.add(worker)
        self._processes[worker].send(kind, payload)

    def _settle(self) -> None:
        if not self._finalizer.alive:
            raise OutpaceError("This vector env is closed. Make a new one.")
        if self._owing:  # Ctrl-C broke into the last wait.
            self.wait()

    def _check_on_workers(self, waited: float) -> None:
        for worker in self._owing:
            if self._processes[worker].status is not None:
                self._fail(worker, None)
            if waited > self._timeout:
                self._fail(worker, Fault(Fault.HUNG, wire.overdue(self._timeout)))

    def _fail(self, worker: int, fault: Fault | None) -> NoReturn:
        """The caller's trainer has no way to hear of a restart, so there is none."""
        process = self._processes[worker]
        self._site.dismiss(process)
        fault = faults.completed(fault, *self._site.bury(process, is_hung=fault is not None))
        self.close()
        raise faults.located(fault, self._shares[worker]).error("The vector env is now closed.")


def _targets(env: Any, count: int | None) -> Sequence[Any]:
    if isinstance(env, list | tuple):
        if not env or count not in (None, len(env)):
            raise UsageError(f"The list has {len(env)} envs. Give one for each copy.")
        targets = env
    elif count is None:
        raise UsageError("Say how many copies to make, or give a list of functions.")
    else:
        targets = [env] * count
    if any(map(is_instance, targets)):
        raise UsageError(faults.ALREADY_MADE)
    return targets


def _require_alike(facts: list[Any]) -> None:
    for index, (before, after) in enumerate(pairwise(facts), 1):
        if before[:2] != after[:2]:
            raise UsageError(
                f"Env {index} has other spaces than env 0: {after[0]} and {after[1]}. "
                "Give every copy the same."
            )

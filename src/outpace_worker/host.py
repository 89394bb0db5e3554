"""A training worker's start: make one copy, say what it is like, and take the job that follows."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import time
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from . import wire
from .actions import idle_action
from .errors import EnvError, Fault, UsageError
from .launch import Envs, Launcher, Preprocessing
from .link import Link
from .source import EnvSource

_PROBE_STEPS = 3
_STEP_WAIT, _RESET_WAIT = 0.001, 0.1  # Seconds off the CPU that make a thread worth its cost.


class Recipe(NamedTuple):
    """All that it takes to make a copy."""

    env: Any
    args: dict[str, Any]
    preprocessing: dict[str, Any]  # Only what the user set.
    seed: int

    def launch(self, first: int = 0) -> Launcher:
        source = EnvSource(self.env, self.args)
        steps = Preprocessing.of(self.preprocessing, source.is_atari)
        return Launcher(source, steps, self.seed, first)


def serve(link: Link) -> None:
    packed, first = link.expect(wire.OPEN)
    recipe = unpack(packed, "the env and its arguments")
    with contextlib.closing(recipe.launch(first)) as launcher, link.reporting_faults():
        facts = launcher.fixed_count, launcher.ticks_together, launcher.is_atari
        link.tell(wire.FACTS, (launcher.spec.to_json(), *facts))
        kind, payload = link.next()
        if kind == wire.PROBE:
            link.send(wire.ALIVE, wire.FIRST_RESET)
            link.tell(wire.WAITS, _mostly_waits(launcher.start(1, try_native=False)))
            kind, payload = link.next()
        link.send(wire.ALIVE, wire.MAKING)
        module, order = pickle.loads(payload)
        importlib.import_module(module).serve(link, recipe, launcher, order)


def unpack(packed: bytes, what: str) -> Any:
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise UsageError(
            f"Cannot pass {what} between processes: {type(error).__name__}: {error}. "
            "Use plain values and arrays, or code that both sides can import."
        ) from None


def answer_calls(link: Link, envs: Envs, first: int, payload: bytes) -> None:
    """Replay the calls that a callback has made, and reply to the one that it waits for, if any."""
    number, replayed, asked = pickle.loads(payload)

    def make(packed: bytes) -> list[Any]:
        name, args, kwargs = unpack(packed, "the call's arguments")
        with numbered_from(first):
            return envs.call(name, *args, **kwargs)

    for packed in replayed:
        make(packed)
        link.send(wire.ALIVE)
    if asked is None:
        return
    try:
        reply = link.pack(make(asked))
    except (EnvError, UsageError) as error:
        reply = link.pack(Fault.of(error))
    except Exception as error:
        problem = f"The call's result cannot leave its worker: {error}. Return plain values."
        reply = link.pack(Fault.of(UsageError(problem)))
    link.tell(wire.REPLY, (number, first, reply))


@contextlib.contextmanager
def numbered_from(first: int) -> Iterator[None]:
    """Name a copy by its number in the run, not by its place in this worker."""
    try:
        yield
    except EnvError as error:
        if error.copy is not None:
            error.copy += first
        raise


def _mostly_waits(envs: Envs) -> bool:
    """Whether a reset or a step spends its time off the CPU, as the client of a server does."""

    def waits(work: Callable[[], Any], least: float) -> bool:
        began, cpu_began = time.perf_counter(), time.process_time()
        work()
        computing = time.process_time() - cpu_began
        return time.perf_counter() - began - computing > max(least, 2 * computing)

    ids, rows = np.zeros(1, np.int64), idle_action(envs.spec)[None]
    return waits(lambda: envs.reset(0), _RESET_WAIT) or all(
        waits(lambda: envs.step(ids, rows), _STEP_WAIT) for _ in range(_PROBE_STEPS)
    )

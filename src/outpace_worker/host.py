"""A training worker's start: make one copy, say what it is like, and take the job that follows."""

from __future__ import annotations

import contextlib
import importlib
import pickle
from functools import partial
from typing import Any, Iterator, NamedTuple

from . import wire
from .errors import EnvError, Fault, UsageError
from .launch import Envs, Launcher, Preprocessing
from .link import Link
from .probe import Probe
from .source import EnvSource


class Recipe(NamedTuple):
    """All that it takes to make a copy."""

    env: Any
    args: dict[str, Any]
    preprocessing: dict[str, Any]  # Only what the user set.
    seed: int
    offset: int = 0  # Added to each copy's number, for copies that come after training's.
    evaluates: bool = False

    def given(self, args: dict[str, Any]) -> Recipe:
        return self._replace(args={**self.args, **args})

    def launch(self, first: int = 0) -> Launcher:
        source = EnvSource(self.env, self.args)
        steps = Preprocessing.of(self.preprocessing, source.is_atari)
        launcher = Launcher(source, steps, self.seed, self.offset + first)
        if self.evaluates and launcher.adapter:
            launcher.adapter.sample_widely()
        return launcher


def serve(link: Link) -> None:
    packed, first = link.expect(wire.OPEN)
    recipe = unpack(packed, "the env and its arguments")
    with contextlib.closing(recipe.launch(first)) as launcher, link.reporting_faults():
        facts = launcher.fixed_count, launcher.ticks_together, launcher.is_atari, launcher.settled
        link.tell(wire.FACTS, (launcher.spec.to_json(), *facts))
        probe = Probe(launcher, partial(link.send, wire.ALIVE))
        kind, payload = link.next()
        while kind == wire.PROBE:
            with numbered_from(first):
                answer = probe.answer(*pickle.loads(payload))
            link.tell(wire.ANSWER, (answer, len(launcher.made)))
            kind, payload = link.next()
        link.send(wire.ALIVE, wire.MAKING)
        recipe = recipe._replace(preprocessing=launcher.preprocessing)  # A probe may have resized.
        recipe = recipe.given(launcher.settled)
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

"""Test whether two copies of an env can share a process.

Two new copies each play alone, and then two more play in turn in this process. They are
independent only if every step comes out the same. Each play gets the same random numbers, so an
env that ignores its seed can still pass.
"""

from __future__ import annotations

import logging
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from time import perf_counter
from typing import Any, Callable, Generator, Iterator, Tuple

from outpace_worker.checks.determinism import step_all
from outpace_worker.checks.randomness import Randomness, repeatable_randomness
from outpace_worker.envs.actions import random_rows
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.slots import ENDED
from outpace_worker.errors import EnvError
from outpace_worker.ipc import protocol

APART, SHARED, UNREPEATABLE, TOO_SLOW_TO_TEST = "apart", "shared", "unrepeatable", "too slow"
NEEDS_MAIN_THREAD = "needs the main thread"  # But copies that take turns there are independent.
QUICK_TEST, LONG_TEST = 2.0, 20.0  # Seconds: if a process each would do as well, and if not.
PLAYS, LEAST_STEPS = 4, 64
_ENOUGH_EPISODES, _ENOUGH_STEPS = 8, 256
_MOST_STEPS, _SPARE_SECONDS = 2048, 0.05  # A quick env with long episodes plays on, to end two.
_HEAD_START = 3  # So that one copy resets in the middle of the other's episode.
_ACTIONS = 97

Step = Tuple[Any, bool]  # A checksum of what the env gave, or its error; whether an episode ended.
Steps = Generator[Step, None, None]
Play = Callable[[int], Steps]  # Makes the copy with this number, resets it, and steps it for ever.


def verdict(
    play: Play, seed: int, seconds: float, threads: bool, show_life: Callable[[bytes], None]
) -> str:
    """It gives up if it would take over `seconds`. With `threads` it also tries a thread each."""
    with _without_warnings(), repeatable_randomness(seed) as randomness:
        test = _Test(play, randomness, show_life)
        first = test.first_alone(seconds / PLAYS)
        if first and randomness.add_used_generators():
            first = test.first_alone(seconds / PLAYS)
        if not first:
            return TOO_SLOW_TO_TEST
        alone = first, test.alone(1, len(first))
        differing = test.differing_in_turn(alone)
        if differing is not None:
            return SHARED if test.alone(differing, len(first)) == alone[differing] else UNREPEATABLE
        return NEEDS_MAIN_THREAD if threads and not test.is_same_on_threads(alone) else APART


def random_play(env_factory: EnvFactory, number: int) -> Steps:
    """A `Play` of new copies like the launcher's."""
    with closing(env_factory.another(number)) as own:
        envs, rows = own.over(slice(1)), random_rows(own.spec.actions, _ACTIONS, seed=number)
        slots, must_reset = envs.slots, True
        for step in count():
            try:
                if must_reset:
                    envs.reset(step)
                else:
                    step_all(envs, rows[step % _ACTIONS])
            except EnvError as error:  # If it also fails when alone, the other is not the cause.
                if step <= 1:  # But plays of nothing but errors would show nothing.
                    raise
                must_reset = True
                yield error.problem, True
                continue
            must_reset, has_ended = False, any(status & ENDED for status in slots.status.data)
            arrays = [slots.reward, slots.status, *slots.current.arrays]
            arrays += slots.final.arrays if has_ended else []
            yield [zlib.crc32(array.data) for array in arrays], has_ended


class _Test:
    def __init__(
        self, play: Play, randomness: Randomness, show_life: Callable[[bytes], None]
    ) -> None:
        self._play, self._randomness, self._show_life = play, randomness, show_life
        self._shown_at = 0.0

    def first_alone(self, seconds: float) -> list[Step] | None:
        """It sets the length of every play. None if it is too slow."""
        with self._started(0) as steps:
            seen, episodes = [next(steps), next(steps)], 0  # A first step may compile something.
            began = perf_counter()
            while True:
                seen.append(next(steps))
                episodes += seen[-1][1]
                spent, played = perf_counter() - began, len(seen)
                if played >= LEAST_STEPS and episodes >= _ENOUGH_EPISODES:
                    return seen
                if played >= _ENOUGH_STEPS:
                    if episodes > 1 or spent > _SPARE_SECONDS or played >= _MOST_STEPS:
                        return seen
                elif spent > seconds * min(1.0, 2 * played / LEAST_STEPS):
                    return None

    def alone(self, number: int, length: int) -> list[Step]:
        with self._started(number) as steps:
            return [next(steps) for _ in range(length)]

    def differing_in_turn(self, alone: tuple[list[Step], list[Step]]) -> int | None:
        """The number of the first copy that plays otherwise than it did alone."""
        with self._started(0) as first, self._started(1) as second:
            for turn in range(len(alone[0]) + _HEAD_START):
                for number, steps, step in ((0, first, turn), (1, second, turn - _HEAD_START)):
                    if 0 <= step < len(alone[number]) and next(steps) != alone[number][step]:
                        return number
        return None

    def is_same_on_threads(self, alone: tuple[list[Step], list[Step]]) -> bool:
        """As in training: one copy on the main thread, and one on its own, both at once."""

        def is_same(steps: Steps, expected: list[Step]) -> bool:
            return all(step == next(steps) for step in expected)

        with ThreadPoolExecutor(1) as thread, self._started(0) as first, ExitStack() as stack:
            second = self._steps(1)
            stack.callback(lambda: thread.submit(second.close).result())
            try:
                if not is_same(first, alone[0][:1]):
                    return False
                if not thread.submit(is_same, second, alone[1][:1]).result():
                    return False
                other = thread.submit(is_same, second, alone[1][1:])
                return is_same(first, alone[0][1:]) and other.result()
            except EnvError:  # It cannot start there.
                return False

    def _started(self, number: int) -> closing[Steps]:
        return closing(self._steps(number))

    def _steps(self, number: int) -> Steps:
        with closing(self._play(number)) as steps:
            for step in count():
                if step <= 1 or perf_counter() - self._shown_at > protocol.SILENT_SECONDS:
                    self._shown_at = perf_counter()
                    self._show_life(protocol.RUNNING if step else protocol.MAKING)
                self._randomness.seed(2 * step + number)
                yield next(steps)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Training's copies will give the same ones."""
    log = logging.getLogger("outpace")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled

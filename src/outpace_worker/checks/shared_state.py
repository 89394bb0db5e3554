"""Test whether two instances of an env can share a process.

Two new instances each run alone, and then two more run interleaved. They are independent only if
every step gives the same result. Each rollout gets the same random numbers, so an env that ignores
its seed can still pass.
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
from outpace_worker.checks.randomness import RepeatableRandomness, repeatable_randomness
from outpace_worker.envs.actions import random_rows
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.slots import ENDED
from outpace_worker.errors import EnvError
from outpace_worker.ipc import protocol

INDEPENDENT, SHARED, UNREPEATABLE, TOO_SLOW_TO_TEST = (
    "independent",
    "shared",
    "unrepeatable",
    "too slow",
)
# The instances are independent, but only on the main thread.
NEEDS_MAIN_THREAD = "needs the main thread"
# The time limits in seconds. The quick one is for when a process per instance would be as fast.
QUICK_TEST, LONG_TEST = 2.0, 20.0
ROLLOUTS, MIN_STEPS = 4, 64
_ENOUGH_EPISODES, _ENOUGH_STEPS = 8, 256
# A fast env with long episodes runs on, up to these limits, until two episodes have ended.
_MAX_STEPS, _EXTRA_SECONDS = 2048, 0.05
_HEAD_START = 3  # One instance then resets in the middle of the other's episode.
_ACTION_ROWS = 97

# A checksum of a step's results or its error, and whether an episode ended.
StepDigest = Tuple[Any, bool]
Steps = Generator[StepDigest, None, None]
# Makes the instance with this index, resets it, and steps it for ever.
MakeRollout = Callable[[int], Steps]


def verdict(
    rollout: MakeRollout,
    seed: int,
    seconds: float,
    threads: bool,
    heartbeat: Callable[[bytes], None],
) -> str:
    """Run the test, unless it would take over `seconds`. With `threads`, also try a thread each."""
    with _without_warnings(), repeatable_randomness(seed) as randomness:
        test = _Comparison(rollout, randomness, heartbeat)
        first = test.run_first_alone(seconds / ROLLOUTS)
        if first and randomness.find_used_generators():
            first = test.run_first_alone(seconds / ROLLOUTS)
        if not first:
            return TOO_SLOW_TO_TEST
        alone = first, test.run_alone(1, len(first))
        differing = test.find_differing_interleaved(alone)
        if differing is not None:
            is_repeatable = test.run_alone(differing, len(first)) == alone[differing]
            return SHARED if is_repeatable else UNREPEATABLE
        return NEEDS_MAIN_THREAD if threads and not test.is_same_on_threads(alone) else INDEPENDENT


def random_rollout(env_factory: EnvFactory, instance: int) -> Steps:
    """Make a new instance of the factory's env, and step it with random actions."""
    with closing(env_factory.clone(instance)) as clone:
        envs = clone.first_runner()
        rows = random_rows(clone.spec.actions, _ACTION_ROWS, seed=instance)
        slots, must_reset = envs.slots, True
        for step in count():
            try:
                if must_reset:
                    envs.reset(step)
                else:
                    step_all(envs, rows[step % _ACTION_ROWS])
            # An error is a result too: it may not happen when the env runs alone.
            except EnvError as error:
                if step <= 1:  # A rollout of nothing but errors would show nothing.
                    raise
                must_reset = True
                yield error.problem, True
                continue
            must_reset, has_ended = False, any(status & ENDED for status in slots.status.data)
            arrays = [slots.reward, slots.status, *slots.current.arrays]
            arrays += slots.final.arrays if has_ended else []
            yield [zlib.crc32(array.data) for array in arrays], has_ended


class _Comparison:
    def __init__(
        self,
        rollout: MakeRollout,
        randomness: RepeatableRandomness,
        heartbeat: Callable[[bytes], None],
    ) -> None:
        self._rollout, self._randomness, self._heartbeat = rollout, randomness, heartbeat
        self._last_heartbeat = 0.0

    def run_first_alone(self, seconds: float) -> list[StepDigest] | None:
        """Run the rollout whose length the others will have. Return None if it is too slow."""
        with self._started(0) as steps:
            # The first step may compile something.
            results, episodes = [next(steps), next(steps)], 0
            start = perf_counter()
            while True:
                results.append(next(steps))
                episodes += results[-1][1]
                spent, length = perf_counter() - start, len(results)
                if length >= MIN_STEPS and episodes >= _ENOUGH_EPISODES:
                    return results
                if length >= _ENOUGH_STEPS:
                    if episodes > 1 or spent > _EXTRA_SECONDS or length >= _MAX_STEPS:
                        return results
                elif spent > seconds * min(1.0, 2 * length / MIN_STEPS):
                    return None

    def run_alone(self, instance: int, length: int) -> list[StepDigest]:
        with self._started(instance) as steps:
            return [next(steps) for _ in range(length)]

    def find_differing_interleaved(
        self, alone: tuple[list[StepDigest], list[StepDigest]]
    ) -> int | None:
        """Return the first instance whose results differ from those that it gave alone."""
        with self._started(0) as first, self._started(1) as second:
            for position in range(len(alone[0]) + _HEAD_START):
                for instance, steps, delay in ((0, first, 0), (1, second, _HEAD_START)):
                    step = position - delay
                    if 0 <= step < len(alone[instance]) and next(steps) != alone[instance][step]:
                        return instance
        return None

    def is_same_on_threads(self, alone: tuple[list[StepDigest], list[StepDigest]]) -> bool:
        """Run both at once as training does: one on the main thread, and one on another."""

        def is_same(steps: Steps, expected: list[StepDigest]) -> bool:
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
            except EnvError:  # The env cannot start on another thread.
                return False

    def _started(self, instance: int) -> closing[Steps]:
        return closing(self._steps(instance))

    def _steps(self, instance: int) -> Steps:
        with closing(self._rollout(instance)) as steps:
            for step in count():
                if step <= 1 or perf_counter() - self._last_heartbeat > protocol.HEARTBEAT_SECONDS:
                    self._last_heartbeat = perf_counter()
                    self._heartbeat(protocol.RUNNING if step else protocol.MAKING)
                self._randomness.seed(2 * step + instance)
                yield next(steps)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Silence the warnings that the training instances will repeat."""
    log = logging.getLogger("outpace")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled

"""How many threads to use. It is found by trial as the work goes on, since a machine's load varies.

Threads wait for each other. Beside other programs, two can be ten times slower than one, and a
small network is slower on 64 than on 4.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

_WINDOW_SECONDS = 0.04  # Of work. It spans several of the scheduler's time slices.
# In windows. Each time that a count loses, it waits longer for its next trial, the more so if it
# was over twice as slow.
_FIRST_WAIT, _WAIT_GROWTH, _LONGEST_WAIT = 4, 4, 128
_LONGEST_WAIT_OF_THE_LAST_BEST = 16


@dataclass
class _Count:
    threads: int
    seconds: float = float("inf")  # For each unit of work, in its latest window.
    due: int = 0  # The window from which it may be tried again.
    wait: int = _FIRST_WAIT


class ThreadTuner:
    """Uses the count that was quickest lately, and now and then tries half or twice as many."""

    def __init__(self, most: int) -> None:
        halves = sorted({max(1, most >> shift) for shift in range(most.bit_length())})
        self._counts = [_Count(threads) for threads in halves]
        self._best = self._current = self._counts[-1]
        self._windows, self._seconds, self._units = 0, 0.0, 0

    @property
    def threads(self) -> int:
        return self._current.threads

    @property
    def best_threads(self) -> int:
        return self._best.threads

    def add(self, seconds: float, units: int) -> None:
        """Record work that was done with `threads` threads."""
        self._seconds, self._units = self._seconds + seconds, self._units + units
        if self._seconds < _WINDOW_SECONDS:
            return
        current, was_best = self._current, self._best
        current.seconds, self._seconds, self._units = self._seconds / self._units, 0.0, 0
        self._windows += 1
        self._best = min(self._near_the_best(), key=lambda count: count.seconds)
        if self._best is not was_best:  # That may have been noise, so it is soon tried again.
            times_slower = was_best.seconds / self._best.seconds
            was_best.due = self._windows + round(min(times_slower, _LONGEST_WAIT_OF_THE_LAST_BEST))
            was_best.wait = _FIRST_WAIT
        elif current is not was_best:
            growth = _WAIT_GROWTH * max(1.0, current.seconds / was_best.seconds / 2)
            current.wait = min(round(growth * current.wait), _LONGEST_WAIT)
            current.due = self._windows + current.wait
        due = (c for c in self._near_the_best() if c is not self._best and c.due <= self._windows)
        self._current = next(due, self._best)

    def _near_the_best(self) -> list[_Count]:
        index = self._counts.index(self._best)
        return self._counts[max(0, index - 1) : index + 2]


@dataclass
class Cores:
    """How many cores the learner may use. This changes as collection starts and stops."""

    total: int
    beside_collection: int  # The learner's cores while collection is running.
    are_all_free: bool = True  # Whether collection is waiting for the learner.
    is_tuned: bool = False  # If not, the learner uses all that it may.
    _tuners: dict[tuple[object, int], ThreadTuner] = field(default_factory=dict)

    @property
    def for_learning(self) -> int:
        return self.total if self.are_all_free else self.beside_collection

    @contextmanager
    def threads_for(self, work: object, rows: int, most: int) -> Iterator[int]:
        """Time the block, and yield its threads. `work` tells apart what has other timings.

        With no `rows`, the block is not timed, and gets the best count so far.
        """
        most = min(most, self.for_learning)
        if most == 1 or not self.is_tuned:
            yield most
            return
        if (work, most) not in self._tuners:
            self._tuners[work, most] = ThreadTuner(most)
        tuner, began = self._tuners[work, most], perf_counter()
        yield tuner.threads if rows else tuner.best_threads
        if rows:
            tuner.add(perf_counter() - began, rows)

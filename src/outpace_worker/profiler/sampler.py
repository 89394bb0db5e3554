"""A thread that looks at the script's stacks, and hands what it saw over in small files.

To trace every call would slow Python code far more than compiled code, and a timer's signal would
interrupt simulators' system calls.
"""

from __future__ import annotations

import _thread
import contextlib
import gc
import marshal
import os
import sys
import time
from itertools import chain, starmap
from operator import attrgetter, itemgetter, methodcaller
from time import perf_counter
from typing import Any, Callable

from . import libraries, stacks
from .counters import FIRST_STEP, Ledger
from .networks import forward_in

FLUSH_SECONDS = 0.25
_EARLY_FILES = 200  # A process that is no worker by then is not asked again.
_MOST_UNREAD = 2400  # Files. Past this, nobody is reading them.
# Seconds between looks, by the seconds since the first step. A short run needs them closer.
_PAUSES = ((1.0, 0.004), (6.0, 0.01), (15.0, 0.04), (float("inf"), 0.1))
_USUAL_PAUSE, _IDLE_PAUSE = 0.025, 0.05  # For workers and a long start; for a script at rest.
_IDLE_AFTER, _LONG_START = 1.0, 30.0
# A forward pass is dear to read: all are at first, and then one in so many.
_FIRST_FORWARDS, _LATER_FORWARDS = 30, 7
# With the usual 5 ms, every look would fall where the script next lets go of the GIL.
QUICK_SWITCH, _SLOWEST_SWITCH = 2e-5, 5e-4
_MOST_OWN_CPU, _BUSY = 0.15, 0.05  # Of a core.
_GOLDEN = 0.618034  # Its multiples spread the pauses, so that looks never keep time with a loop.
_SECTION, _SITE = attrgetter("section"), itemgetter(1)
_SERVERS = tuple(
    each.modules for each in libraries.LIBRARIES if libraries.SERVING in each.functions
)
_their_switch = _last_switch = sys.getswitchinterval()  # A forked child inherits these.


class Sampler:
    def __init__(
        self, path: str, clock_zero: float, ledgers: dict[int, Ledger], discover: Callable[[], None]
    ) -> None:
        self._path, self._clock_zero, self._ledgers = path, clock_zero, ledgers
        self._discover = discover
        self._main = _thread.get_ident()
        self._is_first = os.environ.get("OUTPACE_PROFILER") == str(os.getppid())
        self._born = self._looked_at = self._flushed_at = self._changed_at = perf_counter()
        self._samples: list[Any] = []
        self._stack: stacks.Stack = ()  # The main thread's latest.
        self._flushed_cpu: dict[int, float] = {}
        self._switch = QUICK_SWITCH
        self._has_busy_threads = self._mostly_waits = self._is_worker = self._is_done = False
        self._is_settled = False  # Whether the pause can stay as it is until the next flush.
        self._own_cpu = 0.0
        self._clocks: dict[int, int] = {}
        self._files = self._looks = self._forwards = 0
        self._cpu = {self._main: self._cpu_of(self._main)}  # At the last look.
        self._flushing = _thread.allocate_lock()
        self._set_switch()
        # `threading` does not list it, so a script that joins all its threads still ends.
        _thread.start_new_thread(self._run, ())

    def finish(self) -> None:
        if not self._is_done:
            self._is_done = True
            self._flush(is_last=True)

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # Whatever happens, the script must not hear of it.
            _sharpen_timers()
            spread, pause = 0.0, self._pause()
            while not self._is_done:
                spread = (spread + _GOLDEN) % 1
                time.sleep(pause * (0.5 + spread))
                self._look()
                if self._looked_at - self._flushed_at > FLUSH_SECONDS:
                    self._review()
                    self._flush()
                elif self._is_settled:
                    continue
                self._discover()
                pause = self._pause()

    def _pause(self) -> float:
        now, ledgers = self._looked_at, list(self._ledgers.values())
        self._is_settled = any(ledger.has_stepped for ledger in ledgers)
        if now - self._changed_at > _IDLE_AFTER:
            self._is_settled = False
            return _IDLE_PAUSE
        if self._is_worker and not any(ledger.gradients for ledger in ledgers):
            return _USUAL_PAUSE
        began = [ledger.numbers[FIRST_STEP] for ledger in ledgers if ledger.has_stepped]
        if not began:
            # The first process may be a trainer whose envs are all in workers.
            is_early = self._is_first and now - self._born < _LONG_START
            return _PAUSES[1][1] if is_early else _USUAL_PAUSE
        pause = next(pause for until, pause in _PAUSES if now - min(began) < until)
        # To look at a thread that waits does not hold it up.
        return pause / 2 if self._mostly_waits else pause

    def _set_switch(self) -> None:
        """Busy threads get the script's own interval, or they would run differently."""
        global _their_switch, _last_switch
        if sys.getswitchinterval() != _last_switch:
            _their_switch = sys.getswitchinterval()
        wanted = _their_switch if self._has_busy_threads else self._switch
        sys.setswitchinterval(wanted + 1e-9)  # It is rounded down to microseconds.
        _last_switch = sys.getswitchinterval()

    def _look(self) -> None:
        # A collection here would run the script's finalisers on the wrong thread.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            now = perf_counter()
            for thread in {self._main, *self._ledgers}:
                self._sample(thread, now)
            self._looked_at, self._looks = now, self._looks + 1
        finally:
            if was_collecting:
                gc.enable()

    def _sample(self, thread: int, now: float) -> None:
        # The section and the frames are read in one go.
        ledger = self._ledgers.get(thread)
        sections: Any = map(_SECTION, [ledger]) if ledger else [0]
        innermost = map(methodcaller("get", thread), starmap(sys._current_frames, [()]))
        found: list[Any] = list(chain(sections, stacks.walk(innermost)))
        section, walked = found[0], found[1:]
        if not walked:  # It has ended.
            self._clocks.pop(thread, None)
            return
        cpu, seconds = self._cpu_of(thread), now - self._looked_at
        used = min(max(cpu - self._cpu.get(thread, cpu), 0.0), seconds)
        self._cpu[thread], stack, forward = cpu, tuple(map(_SITE, walked)), None
        if used:
            self._changed_at = now
        if thread == self._main:
            self._stack = stack
        if self._forwards < _FIRST_FORWARDS or not self._looks % _LATER_FORWARDS:
            forward = forward_in(walked)
            self._forwards += forward is not None
        at = now - self._clock_zero
        self._samples.append(
            (thread, at, seconds, used, section, stack, forward and tuple(forward))
        )

    def _cpu_of(self, thread: int) -> float:
        if not hasattr(time, "pthread_getcpuclockid"):
            return time.process_time() if thread == self._main else 0.0
        try:
            if thread not in self._clocks:
                # In one go again: to ask for the clock of a thread that has ended can crash.
                threads = chain.from_iterable(starmap(sys._current_frames, [()]))
                alive = filter(thread.__eq__, threads)
                self._clocks[thread] = next(map(time.pthread_getcpuclockid, alive))
            return time.clock_gettime(self._clocks[thread])
        except (OSError, StopIteration):
            self._clocks.pop(thread, None)
            return 0.0

    def _review(self) -> None:
        for ledger in list(self._ledgers.values()):
            ledger.review()
        self._is_worker = self._is_worker or any(
            function in library.functions.get(libraries.SERVING, "").split("|")
            for module, _, function, _ in (self._stack if self._files < _EARLY_FILES else ())
            if module.startswith(_SERVERS)
            for library in libraries.covering(module)
        )
        seconds, before = self._looked_at - self._flushed_at, self._flushed_cpu
        threads = sys._current_frames().keys() - {_thread.get_ident()}
        cpu = self._flushed_cpu = {thread: self._cpu_of(thread) for thread in threads}
        self._clocks = {key: clock for key, clock in self._clocks.items() if key in threads}
        used = [(cpu[each] - before.get(each, cpu[each])) / seconds for each in threads]
        self._has_busy_threads = sum(share > _BUSY for share in used) > 1
        self._mostly_waits = sum(used) < 0.5
        # While compiled code keeps the GIL, this thread asks for it at every switch interval.
        earlier, self._own_cpu = self._own_cpu, time.thread_time()
        factor = 3 if self._own_cpu - earlier > _MOST_OWN_CPU * seconds else 0.5
        self._switch = min(max(self._switch * factor, QUICK_SWITCH), _SLOWEST_SWITCH)
        self._set_switch()

    def _flush(self, is_last: bool = False) -> None:
        if not self._flushing.acquire(timeout=1):
            return
        try:
            self._write(self._batch(is_last))
        except (OSError, ValueError):
            self._is_done = True
        finally:
            self._flushed_at = self._looked_at
            self._flushing.release()

    def _batch(self, is_last: bool) -> dict[str, Any]:
        samples, self._samples = self._samples, []
        return {
            "born": self._born - self._clock_zero,
            "ended": perf_counter() - self._clock_zero if is_last else None,
            "main": self._main,
            "samples": samples,
            "threads": {thread: _news(ledger) for thread, ledger in list(self._ledgers.items())},
            "imported": [name for name in libraries.PACKAGES if name in sys.modules],
        }

    def _write(self, batch: dict[str, Any]) -> None:
        if os.path.exists(f"{self._path}.{self._files - _MOST_UNREAD}.batch"):
            raise OSError("Nobody is reading.")
        with open(f"{self._path}.partial", "wb") as file:
            file.write(marshal.dumps(batch, 4))  # Every Python from 3.4 on reads this version.
        os.replace(f"{self._path}.partial", f"{self._path}.{self._files}.batch")
        self._files += 1


def _sharpen_timers() -> None:
    """Linux lets a thread's timers fire 50 us late, which is several lines of Python."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            thread = os.readlink("/proc/thread-self").split("/")[-1]
            with open(f"/proc/{thread}/timerslack_ns", "w") as file:
                file.write("1")


def _news(ledger: Ledger) -> dict[str, Any]:
    return {
        "spans": [ledger.spans.popleft() for _ in range(len(ledger.spans))],
        "callers": [ledger.callers.pop() for _ in range(len(ledger.callers))],
        "gradients": [each[:3] for each in list(ledger.gradients.values())],
    }

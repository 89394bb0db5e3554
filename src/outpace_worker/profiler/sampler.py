"""A background thread that samples the script's stacks, and writes them to small batch files.

Tracing every call would slow Python code far more than compiled code, and so distort the shares.
A timer signal would interrupt a simulator's system calls.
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
from typing import Any

from . import libraries, stacks
from .counters import FIRST_STEP, SCRIPT, ThreadCounters
from .networks import forward_pass_in

FLUSH_SECONDS = 0.25
THREAD_NAME = "outpace-sampler"
_MAX_UNREAD_BATCHES = 2400  # With more than this, `outpace profile` must have died.

# (Seconds since the first step, seconds between samples until then). Short runs need more samples.
_INTERVALS = ((1.0, 0.004), (6.0, 0.01), (15.0, 0.04), (float("inf"), 0.1))
_START_INTERVAL, _WORKER_INTERVAL, _IDLE_INTERVAL = 0.01, 0.025, 0.05
_IDLE_AFTER_SECONDS, _LONG_START_SECONDS = 1.0, 30.0
_GOLDEN_RATIO = 0.618034  # It varies the intervals, so that samples never align with a loop.
_WORKER_CHECKS = 200  # A process that is not a worker after this many flushes never becomes one.
# A forward pass is expensive to read. The first ones are all read, and later one in a few.
_FIRST_FORWARDS, _FORWARD_EVERY = 30, 7

# With Python's default switch interval of 5 ms, samples would land where the GIL is released.
QUICK_SWITCH, _MAX_SWITCH = 2e-5, 5e-4
_MAX_OWN_CPU, _BUSY_THREAD = 0.15, 0.05  # Shares of a core.
# These are globals so that a forked child inherits them.
_script_switch = _last_set_switch = sys.getswitchinterval()

_SECTION, _RAW_FRAME = attrgetter("section"), itemgetter(1)
_WORKER_MODULES = tuple(
    each.modules for each in libraries.LIBRARIES if libraries.SERVING in each.functions
)


class StackSampler:
    def __init__(self, prefix: str, launch: float, threads: dict[int, ThreadCounters]) -> None:
        self._prefix, self._launch, self._threads = prefix, launch, threads
        self._main = _thread.get_ident()
        self._is_root_process = os.environ.get("OUTPACE_PROFILER") == str(os.getppid())
        self._started_at = self._sampled_at = self._flushed_at = self._active_at = perf_counter()
        self._samples: list[Any] = []
        self._main_stack: stacks.RawStack = ()
        self._batches = self._rounds = self._forwards = 0
        self._mostly_waits = self._is_worker = self._is_done = False
        self._is_interval_fixed = False  # If so, it is not computed again until the next flush.
        self._clocks = _CpuClocks(self._main)
        self._cpu_at_sample = {self._main: self._clocks.read(self._main)}
        self._cpu_at_flush: dict[int, float] = {}
        self._own_cpu = 0.0
        self._switch = QUICK_SWITCH
        self._flush_lock = _thread.allocate_lock()
        _set_switch_interval(self._switch)
        # `threading` does not list this thread, so a script that joins all its threads still ends.
        _thread.start_new_thread(self._run, ())

    def finish(self) -> None:
        if not self._is_done:
            self._is_done = True
            self._flush(is_last=True)

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # A profiler's error must not disturb the script.
            _set_up_thread()
            jitter, interval = 0.0, self._choose_interval()
            while not self._is_done:
                jitter = (jitter + _GOLDEN_RATIO) % 1
                time.sleep(interval * (0.5 + jitter))
                self._sample_threads()
                if self._sampled_at - self._flushed_at > FLUSH_SECONDS:
                    self._adapt()
                    self._flush()
                elif self._is_interval_fixed:
                    continue
                interval = self._choose_interval()

    def _choose_interval(self) -> float:
        now, threads = self._sampled_at, list(self._threads.values())
        first_steps = [counters.values[FIRST_STEP] for counters in threads if counters.has_stepped]
        is_idle = now - self._active_at > _IDLE_AFTER_SECONDS
        self._is_interval_fixed = bool(first_steps) and not is_idle
        if is_idle:
            return _IDLE_INTERVAL
        if self._is_worker and not any(counters.gradients for counters in threads):
            return _WORKER_INTERVAL
        if not first_steps:
            # The root process may be a trainer whose envs are all in workers.
            is_early = self._is_root_process and now - self._started_at < _LONG_START_SECONDS
            return _START_INTERVAL if is_early else _WORKER_INTERVAL
        interval = next(each for until, each in _INTERVALS if now - min(first_steps) < until)
        # Sampling a waiting thread does not slow it down.
        return interval / 2 if self._mostly_waits else interval

    def _sample_threads(self) -> None:
        # A garbage collection here would run the script's finalisers on the wrong thread.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            now = perf_counter()
            for thread in {self._main, *self._threads}:
                self._sample(thread, now)
            self._sampled_at, self._rounds = now, self._rounds + 1
        finally:
            if was_collecting:
                gc.enable()

    def _sample(self, thread: int, now: float) -> None:
        # One list() over compiled iterators reads both section and frames while it holds the GIL.
        counters = self._threads.get(thread)
        sections: Any = map(_SECTION, [counters]) if counters else [SCRIPT]
        innermost = map(methodcaller("get", thread), starmap(sys._current_frames, [()]))
        found: list[Any] = list(chain(sections, stacks.walk(innermost)))
        section, frames = found[0], found[1:]
        if not frames:  # The thread has ended.
            self._clocks.ids.pop(thread, None)
            return
        total_cpu, seconds = self._clocks.read(thread), now - self._sampled_at
        cpu = min(max(total_cpu - self._cpu_at_sample.get(thread, total_cpu), 0.0), seconds)
        self._cpu_at_sample[thread] = total_cpu
        if cpu:
            self._active_at = now
        stack, forward = tuple(map(_RAW_FRAME, frames)), None
        if thread == self._main:
            self._main_stack = stack
        if self._forwards < _FIRST_FORWARDS or not self._rounds % _FORWARD_EVERY:
            forward = forward_pass_in(frames)
            if forward:
                self._forwards += 1
        sample = thread, now - self._launch, seconds, cpu, section, stack
        self._samples.append((*sample, forward and tuple(forward)))

    def _adapt(self) -> None:
        """Adjust the probe's own cost to what the script has done since the last flush."""
        for counters in list(self._threads.values()):
            counters.review_timing()
        if not self._is_worker and self._batches < _WORKER_CHECKS:
            self._is_worker = _is_in_worker_loop(self._main_stack)
        seconds, before = self._sampled_at - self._flushed_at, self._cpu_at_flush
        cpu = self._cpu_at_flush = self._clocks.read_other_threads()
        loads = [(total - before.get(thread, total)) / seconds for thread, total in cpu.items()]
        self._mostly_waits = sum(loads) < 0.5
        # While compiled code holds the GIL, this thread wakes at every switch interval to ask.
        own_before, self._own_cpu = self._own_cpu, time.thread_time()
        factor = 3 if self._own_cpu - own_before > _MAX_OWN_CPU * seconds else 0.5
        self._switch = min(max(self._switch * factor, QUICK_SWITCH), _MAX_SWITCH)
        # Threads that compete for the GIL would behave differently under a short interval.
        threads_compete = sum(load > _BUSY_THREAD for load in loads) > 1
        _set_switch_interval(None if threads_compete else self._switch)

    def _flush(self, is_last: bool = False) -> None:
        if not self._flush_lock.acquire(timeout=1):
            return
        try:
            samples, self._samples = self._samples, []
            batch = {
                "started": self._started_at - self._launch,
                "ended": perf_counter() - self._launch if is_last else None,
                "main": self._main,
                "samples": samples,
                "threads": {key: drain(each) for key, each in list(self._threads.items())},
                "imported": [name for name in libraries.PACKAGES if name in sys.modules],
            }
            self._write(batch)
        except (OSError, ValueError):
            self._is_done = True
        finally:
            self._flushed_at = self._sampled_at
            self._flush_lock.release()

    def _write(self, batch: dict[str, Any]) -> None:
        if os.path.exists(f"{self._prefix}.{self._batches - _MAX_UNREAD_BATCHES}.batch"):
            raise OSError("The batches are no longer being read.")
        with open(f"{self._prefix}.partial", "wb") as file:
            file.write(marshal.dumps(batch, 4))  # Every Python from 3.4 on reads this version.
        os.replace(f"{self._prefix}.partial", f"{self._prefix}.{self._batches}.batch")
        self._batches += 1


class _CpuClocks:
    """Reads the CPU time of other threads."""

    def __init__(self, main_thread: int) -> None:
        self._main = main_thread
        self.ids: dict[int, int] = {}  # The clock of each thread.

    def read(self, thread: int) -> float:
        if not hasattr(time, "pthread_getcpuclockid"):
            return time.process_time() if thread == self._main else 0.0
        try:
            if thread not in self.ids:
                # Asking for a dead thread's clock can crash, so check and ask under one GIL hold.
                threads = chain.from_iterable(starmap(sys._current_frames, [()]))
                alive = filter(thread.__eq__, threads)
                self.ids[thread] = next(map(time.pthread_getcpuclockid, alive))
            return time.clock_gettime(self.ids[thread])
        except (OSError, StopIteration):
            self.ids.pop(thread, None)
            return 0.0

    def read_other_threads(self) -> dict[int, float]:
        threads = sys._current_frames().keys() - {_thread.get_ident()}
        self.ids = {thread: clock for thread, clock in self.ids.items() if thread in threads}
        return {thread: self.read(thread) for thread in threads}


def drain(counters: ThreadCounters) -> dict[str, Any]:
    """Take the data that the counters' file does not hold. Their thread may be adding more."""
    return {
        "spans": [counters.spans.popleft() for _ in range(len(counters.spans))],
        "step_stacks": [counters.step_stacks.pop() for _ in range(len(counters.step_stacks))],
        "gradients": [each[:3] for each in list(counters.gradients.values())],
    }


def _is_in_worker_loop(stack: stacks.RawStack) -> bool:
    return any(
        function in library.functions.get(libraries.SERVING, "").split("|")
        for module, _, function, _ in stack
        if module.startswith(_WORKER_MODULES)
        for library in libraries.libraries_of(module)
    )


def _set_switch_interval(seconds: float | None) -> None:
    """Set the GIL's switch interval. None restores the value that the script last set."""
    global _script_switch, _last_set_switch
    if sys.getswitchinterval() != _last_set_switch:
        _script_switch = sys.getswitchinterval()
    sys.setswitchinterval((seconds or _script_switch) + 1e-9)  # Python rounds down to microseconds.
    _last_set_switch = sys.getswitchinterval()


def _set_up_thread() -> None:
    """Name this thread, and stop Linux from waking it up to 50 us late, which is several lines."""
    if sys.platform == "linux":
        for setting, value in (("comm", THREAD_NAME), ("timerslack_ns", "1")):
            with contextlib.suppress(OSError):
                thread = os.readlink("/proc/thread-self").split("/")[-1]
                with open(f"/proc/{thread}/{setting}", "w") as file:
                    file.write(value)

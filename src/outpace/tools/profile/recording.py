"""Read the probes' files as they come, and delete them."""

from __future__ import annotations

import contextlib
import marshal
import math
import time
from array import array
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil

from outpace.tools.profile.samples import Sample, Sight, Span, Track
from outpace_worker.profiler import counters
from outpace_worker.profiler.networks import Forward
from outpace_worker.profiler.probe import LAUNCHED
from outpace_worker.profiler.stacks import tidied

_MOST_ENDED = 32  # Threads of processes that have ended. Later ones are only added up.
_SILENCE = 2.0
_tidied = lru_cache(maxsize=2048)(tidied)


class Recording:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tracks: dict[tuple[str, int], Track] = {}
        self.imported: set[str] = set()
        self.begin = math.inf  # The first step of any env.
        self.end = math.inf
        (folder / LAUNCHED).write_text(repr(time.time()))
        self._launched = time.perf_counter()

    @property
    def tracks(self) -> list[Track]:
        return list(self._tracks.values())

    @property
    def steps(self) -> int:
        """Some may be counted twice: it only tells whether there are new ones."""
        return sum(int(numbers[counters.STEPS]) for _, numbers in self._ledgers())

    def now(self) -> float:
        return time.perf_counter() - self._launched

    def stop(self) -> None:
        """What happens from now on is not part of the run. What is on its way still is."""
        if self.end == math.inf:
            self.read()
            self.end = self.now()

    def read(self) -> None:
        # Batches are listed first, so the ledgers that are read next are at least as new.
        batches = sorted(self._folder.glob("*.batch"), key=lambda path: int(path.suffixes[0][1:]))
        if self.end == math.inf:
            for path, numbers in self._ledgers():
                track = self._track(path.name.split(".")[0], int(path.suffixes[0][1:]))
                track.note_numbers(numbers, self.now())
                self.begin = min(self.begin, track.time_of(counters.FIRST_STEP) or math.inf)
        for path in batches:
            with contextlib.suppress(OSError, EOFError):
                self._take(path.name.split(".")[0], marshal.loads(path.read_bytes()))
                path.unlink()
        if self.end == math.inf:
            self._forget_the_ended()

    def _ledgers(self) -> list[tuple[Path, list[float]]]:
        found = []
        for path in self._folder.glob("*.ledger"):
            with contextlib.suppress(OSError, ValueError):
                found.append((path, array("d", path.read_bytes()).tolist()))
        return [(path, numbers) for path, numbers in found if len(numbers) == counters.FIELDS]

    def _track(self, process: str, thread: int) -> Track:
        if (process, thread) not in self._tracks:
            self._tracks[process, thread] = Track(process, thread, born=self.now())
        return self._tracks[process, thread]

    def _take(self, process: str, batch: dict[str, Any]) -> None:
        self.imported.update(batch["imported"])
        for thread in {batch["main"], *batch["threads"]}:
            track = self._track(process, thread)
            track.born, track.ended = batch["born"], batch["ended"]
            track.is_main_thread = thread == batch["main"]
        for thread, at, seconds, cpu, section, stack, forward in batch["samples"]:
            if (kept := min(at, self.end) - (at - seconds)) > 0:
                sight = Sight(section, _tidied(stack, not section), forward and Forward(*forward))
                sample = Sample(min(at, self.end), kept, cpu * kept / seconds, sight)
                self._track(process, thread).note_sample(sample, self.begin)
        for thread, news in batch["threads"].items():
            track = self._track(process, thread)
            for span in map(Span._make, news["spans"]):
                if span.start + span.seconds <= self.end:
                    track.note_span(span)
            for stack in news["callers"]:
                track.note_caller(tidied(stack))
            track.gradients |= {
                tidied(stack): (n, bursts) for stack, n, bursts in news["gradients"]
            }

    def _forget_the_ended(self) -> None:
        silent = [t for t in self.tracks if self.now() - max(t.last_seen, t.born) > _SILENCE]
        ended = [track for track in silent if track.pid and not psutil.pid_exists(track.pid)]
        for track in ended[_MOST_ENDED:]:
            self._track("0", 0).absorb(self._tracks.pop((track.process, track.thread)))
            (self._folder / f"{track.process}.{track.thread}.ledger").unlink(missing_ok=True)

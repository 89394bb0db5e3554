"""The trainer's side of the live page: choose what is shown, and estimate each frame's value.

A slow env is shown by training's own steps. A fast one would be a blur, so an extra instance plays
the newest policy in real time.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import psutil

from outpace.collect.collector import RolloutSource
from outpace.collect.worker_host import WorkerHost
from outpace.config import simulators
from outpace.data.snapshot import Snapshot
from outpace.planner.extra_env import open_extra_env
from outpace.planner.planned_run import PlannedRun
from outpace.run.budget import Budget
from outpace.run.progress import Progress
from outpace.viewer.mailbox import NICENESS, Mailbox
from outpace.viewer.values import ValueEstimator
from outpace_worker.capture.clips import MAX_LIVE_FPS
from outpace_worker.capture.queue import LIVE, CaptureRequests, read_batch
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.errors import OutpaceError, printable

_KEEP_BATCH_SECONDS = 1.5
_MIN_TIMED_SECONDS = 1.0  # Of training, before its steps are called fast or slow.
_MAX_TIME_SHARE = 0.5
_STEPS_AT_A_TIME, _WEIGHTS_SECONDS = 8, 1.0
_SEED = 2**41  # Neither a session's nor the evaluation's.

log = logging.getLogger("outpace")


class WatchedLoop(Protocol):
    """What the viewer reads of the training loop."""

    budget: Budget
    progress: Progress
    collector: RolloutSource
    is_waiting_for_envs: bool
    calls: list[tuple[str, Any, Any]]

    def position(self) -> tuple[int, float]: ...

    def snapshot(self) -> Snapshot: ...


class LiveFrames:
    def __init__(
        self,
        mailbox: Mailbox,
        planned: PlannedRun,
        loop: WatchedLoop,
        estimator: Callable[[], ValueEstimator],
    ) -> None:
        self._mailbox, self._planned, self._loop = mailbox, planned, loop
        self._estimator = estimator
        self._estimated_at: dict[Path, float] = {}  # For each batch that has its values.
        self._index = _index_of_extra_env(planned)
        self._has_chosen = False
        self._extra: _RealTimeEnv | None = None

    @property
    def extra_instance(self) -> int | None:
        """The index of the instance that plays in real time, if that is what is shown."""
        return self._index if self._extra and not self._extra.has_failed else None

    def poll(self) -> CaptureRequests:
        """Add values to new frames, and return the capture requests for the current viewers."""
        self._estimate_and_delete()
        watched, planned = self._mailbox.watched_trajectories(), self._planned
        if watched and not self._has_chosen:
            if self._loop.position()[1] < _MIN_TIMED_SECONDS:
                return CaptureRequests()
            self._has_chosen = True
            if self._index is not None and self._seconds_per_step() < 1 / MAX_LIVE_FPS:
                self._extra = _RealTimeEnv(planned, self._loop, self._index, self._mailbox.folder)
        if self._extra and (index := self.extra_instance) is not None:
            self._extra.is_watched = bool(watched)
            agents = planned.network.spec.agents
            trajectories = sorted({index * agents + each % agents for each in watched})
            return CaptureRequests(trajectories, _MAX_TIME_SHARE, is_real_time=True)
        # A frame holds up only the process that has its env instance.
        share = planned.config.watch_share * max(1, planned.plan.workers)
        return CaptureRequests(watched, min(share, _MAX_TIME_SHARE))

    def close(self) -> None:
        if self._extra:
            self._extra.close()

    def _seconds_per_step(self) -> float:
        """Of one env instance, with its acting."""
        plan, (steps, seconds) = self._planned.plan, self._loop.position()
        at_once = plan.envs if plan.env_threads else max(1, plan.workers)
        collecting = seconds - self._loop.progress.phase_seconds["learning"]
        return at_once * self._planned.network.spec.usual_agents * collecting / max(steps, 1)

    def _estimate_and_delete(self) -> None:
        for path in self._mailbox.batch_paths(LIVE):
            if path not in self._estimated_at:
                batch = read_batch(path, with_rendered=False)
                self._mailbox.write_values(path, self._estimator().estimate(batch))
                self._estimated_at[path] = time.monotonic()
            elif time.monotonic() - self._estimated_at[path] > _KEEP_BATCH_SECONDS:
                self._mailbox.delete_batch(path)
                del self._estimated_at[path]


def _index_of_extra_env(planned: PlannedRun) -> int | None:
    """It follows the evaluation's. A simulator is too heavy to start only for a viewer."""
    config = planned.config
    index = planned.plan.envs + bool(config.eval_every)
    is_a_simulator = config.python or config.ray or simulators.prefix_of(config.env)
    has_room = planned.allows_another_instance and index < (config.max_copies or index + 1)
    return index if has_room and not is_a_simulator else None


class _RealTimeEnv:
    """A thread asks for steps while someone watches. The env's capture hook sets their pace."""

    def __init__(self, planned: PlannedRun, loop: WatchedLoop, index: int, queue: Path) -> None:
        self.is_watched = self.has_failed = False
        self._planned, self._loop = planned, loop
        self._host: WorkerHost | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(index, str(queue)), name="outpace-viewer", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        if self._host:
            self._host.cancel()
        self._thread.join()

    def _run(self, index: int, queue: str) -> None:
        planned = self._planned
        try:
            self._host, source = open_extra_env(
                planned.config, planned.network, self._loop.snapshot(),
                planned.host.resolved_env_args, index, frame_queue=queue,
            )  # fmt: skip
            with contextlib.closing(self._host):
                for pid in self._host.worker_pids() if hasattr(os, "nice") else ():
                    with contextlib.suppress(psutil.Error):
                        psutil.Process(pid).nice(os.nice(0) + NICENESS)
                self._play(source)
        except OutpaceError as error:
            self.has_failed = True
            if not self._stop.is_set():
                log.warning(
                    "The live page shows training's own steps, since it cannot have an env "
                    "instance. %s", printable(str(error)),
                )  # fmt: skip

    def _play(self, source: RolloutSource) -> None:
        loop, repeated, loaded_at = self._loop, 0, 0.0
        seed = instance_seed(self._planned.config.seed, _SEED)
        source.reset(seed)
        while not self._stop.wait(0 if self.is_watched else 0.1):
            if not self.is_watched:
                continue
            calls = loop.calls[repeated:]
            for method, args, kwargs in calls:
                source.call(method, *args, **kwargs)
            if calls and not loaded_at:  # They must affect the first episode too.
                source.reset(seed)
            repeated += len(calls)
            if time.monotonic() - loaded_at > _WEIGHTS_SECONDS:
                source.load(loop.snapshot())
                loaded_at = time.monotonic()
            source.collect(_STEPS_AT_A_TIME)
            source.take_episodes()

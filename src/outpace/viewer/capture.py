"""Look after a run's viewers and videos, on threads that never hold training up."""

from __future__ import annotations

import contextlib
import logging
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

from threadpoolctl import threadpool_limits

from outpace.collect.collector import RolloutSource
from outpace.config.schema import Config
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.run.budget import Every
from outpace.run.folder import RunFolder
from outpace.run.progress import Progress
from outpace.viewer.live import Live
from outpace.viewer.mailbox import Mailbox
from outpace.viewer.periodic_video import PeriodicVideo
from outpace.viewer.values import ValueEstimator
from outpace_worker.capture.queue import CaptureRequests
from outpace_worker.errors import printable

_IDLE_SECONDS, _BUSY_SECONDS, _PULSE_SECONDS = 0.5, 0.25, 0.9

log = logging.getLogger("outpace")


class Loop(Protocol):
    """What capture reads of the training loop."""

    config: Config
    progress: Progress
    collector: RolloutSource

    def position(self) -> tuple[int, float]: ...

    def snapshot(self) -> Snapshot: ...


@contextlib.contextmanager
def capturing(
    folder: RunFolder,
    loop: Loop,
    network: NetworkSpec,
    worker_pids: Callable[[], list[int]],
    is_a_restart: bool,
) -> Iterator[None]:
    director = _Director(folder, loop, network, worker_pids)
    try:
        director.begin(is_a_restart)
        yield
    finally:
        director.end()


class _Director:
    def __init__(
        self,
        folder: RunFolder,
        loop: Loop,
        network: NetworkSpec,
        worker_pids: Callable[[], list[int]],
    ) -> None:
        self._folder, self._loop, self._network = folder, loop, network
        self._mailbox = Mailbox(folder.live)
        self._live = Live(
            self._mailbox, loop.config.watch_share, _Critics(network, loop), worker_pids
        )
        self._episodes: PeriodicVideo | None = None
        if interval := loop.config.video_every:
            every, critic = Every(interval, loop.progress.steps), _Critics(network, loop)
            self._episodes = PeriodicVideo(
                self._mailbox, folder.videos, network.spec, every, critic
            )
        self._orders = CaptureRequests()
        self._beat_at = 0.0
        self._has_moved = False
        self._is_over = threading.Event()
        self._threads: list[threading.Thread] = []

    def begin(self, is_a_restart: bool) -> None:
        folder = self._folder
        marker = self._mailbox.render_marker(0)
        with _excused("The run cannot be watched"):
            has_render_crashed = is_a_restart and marker.exists() and marker.read_bytes() == b"\1"
            shutil.rmtree(folder.live, ignore_errors=True)  # What a crash has left.
            folder.live.mkdir(exist_ok=True)
            if has_render_crashed:
                marker.write_bytes(b"\1")
                log.warning("render() crashed or hung the trainer, so it is no longer called.")
            self._mailbox.put_spec(self._network.spec)
            self._start(self._tend)
            if self._episodes:
                self._start(partial(self._record, self._episodes))

    def end(self) -> None:
        self._is_over.set()
        try:
            for thread in self._threads:
                thread.join()
        finally:
            for _ in range(2):  # A last reel may arrive as the folder is emptied.
                shutil.rmtree(self._folder.live, ignore_errors=True)

    def _start(self, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, name="outpace-director", daemon=True))
        self._threads[-1].start()

    def _tend(self) -> None:
        with _excused("The run can no longer be watched"):
            while not self._is_over.is_set():
                with contextlib.suppress(OSError):  # A full disk is the recorder's to tell of.
                    if self._is_in_place():
                        self._beat()
                        self._order(self._live.tend())
                self._is_over.wait(_BUSY_SECONDS if self._orders.live else _IDLE_SECONDS)
        with contextlib.suppress(OSError):
            self._mailbox.order(CaptureRequests())

    def _is_in_place(self) -> bool:
        """The envs know the spool by its path, so they cannot follow a folder that is moved."""
        if not self._has_moved and self._folder.live != self._mailbox.folder:
            self._has_moved = True
            log.warning("Until the run is resumed, it records no videos and shows no live frames.")
        return not self._has_moved

    def _record(self, episodes: PeriodicVideo) -> None:
        with _excused("No more videos will be recorded"):
            while not self._is_over.wait(_BUSY_SECONDS if episodes.wanted else _IDLE_SECONDS):
                episodes.tend(self._loop.position()[0], lambda: self._loop.collector.halt)
            episodes.tend(self._loop.position()[0], lambda: self._loop.collector.halt)
            episodes.finish()
        episodes.wanted = 0
        episodes.discard()

    def _order(self, orders: CaptureRequests) -> None:
        orders = orders._replace(episode=self._episodes.wanted if self._episodes else 0)
        if orders != self._orders:
            self._mailbox.order(orders._replace(keeps_generators=self._loop.config.deterministic))
            self._orders = orders

    def _beat(self) -> None:
        if time.monotonic() - self._beat_at > _PULSE_SECONDS:
            self._beat_at = time.monotonic()
            self._mailbox.beat(*self._loop.position())


class _Critics:
    """Gives one thread a critic with the newest weights. It is built when it is first needed."""

    def __init__(self, network: NetworkSpec, loop: Loop) -> None:
        self._network, self._loop = network, loop
        self._is_limited = network.is_plain
        # Building a PyTorch network borrows the global generator and the default dtype, which an
        # env may be using.
        torch = sys.modules.get("torch")
        has_own_dtype = torch is not None and torch.get_default_dtype() != torch.float32
        is_urgent = (loop.config.deterministic or has_own_dtype) and not network.is_plain
        self._critic = ValueEstimator(network, loop.snapshot()) if is_urgent else None

    def __call__(self) -> ValueEstimator:
        if not self._is_limited:
            self._is_limited = True
            sys.modules["torch"].get_num_threads()  # Or its first use would undo the limit.
            threadpool_limits(1, "openmp")  # For this thread alone.
        self._critic = self._critic or ValueEstimator(self._network, self._loop.snapshot())
        self._critic.load(self._loop.snapshot())
        return self._critic


@contextlib.contextmanager
def _excused(outcome: str) -> Iterator[None]:
    """Nothing here is worth a run."""
    try:
        yield
    except Exception as error:
        log.warning("%s", printable(f"{outcome}: {type(error).__name__}: {error}"))

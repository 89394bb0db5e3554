"""Run the server: for `outpace watch`, or beside a run that trains."""

from __future__ import annotations

import os
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

import cv2
import uvicorn

from outpace.run.folder import RunFolder
from outpace.viewer.address import USUAL_PORT, Place, listen
from outpace.viewer.app import Site
from outpace.viewer.auth import Guard
from outpace.viewer.status import WatchedRun
from outpace_worker.errors import UsageError, printable

_NICENESS = 5  # Where cores are short, training comes first.
_MOST_TRIALS = 24
_LAST_LOOK_SECONDS = 1.5  # For an open page to learn how the run ended.


def watch(paths: list[str], host: str, port: str | None) -> NoReturn:
    """Until it is interrupted."""
    if port is not None and not (port.isdecimal() and len(port) < 6 and int(port) < 1 << 16):
        raise UsageError(f"--port must be a number from 0 to 65535, not {port!r}.")
    site, wanted = Site(_runs(paths)), USUAL_PORT if port is None else int(port)
    place = listen(host, wanted)
    if wanted not in (0, place.port):
        print(f"Port {wanted} is not free, so it is {place.port}.", file=sys.stderr)
    print(printable(f"Watch at {place.url}"), flush=True)
    serve(site, place)
    raise KeyboardInterrupt  # Only a signal ends it.


def serve(site: Site, place: Place) -> None:
    cv2.setNumThreads(0)
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    config = uvicorn.Config(
        Guard(site.app, place.host, place.token),
        log_level="error",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=1,
    )
    uvicorn.Server(config).run([place.listener])


def serve_until_input_ends(place: Place, path: str) -> None:
    """It ends with the trainer, which holds the other end of standard input, however that ends."""
    site = Site(_runs([path]))
    threading.Thread(target=serve, args=(site, place), daemon=True).start()
    sys.stdin.buffer.read()
    if time.monotonic() - site.asked_at < 2 * _LAST_LOOK_SECONDS:
        time.sleep(_LAST_LOOK_SECONDS)
    os._exit(0)


def _runs(paths: list[str]) -> list[WatchedRun]:
    named = [run for path in paths for run in _within(RunFolder(path))]
    folders = list({folder.path: folder for folder in named}.values())
    for folder in folders:
        if not folder.holds_a_run() and any(folder.path.glob("*/config.yaml")):
            raise UsageError(f"{folder.path} holds runs. To see them all, name {folder.path}/*")
        folder.settings()
    # As much of each path as tells them apart.
    depth = next(
        depth
        for depth in range(1, 2 + max(len(folder.path.parts) for folder in folders))
        if len({folder.path.parts[-depth:] for folder in folders}) == len(folders)
    )
    return [WatchedRun(f, Path(*f.path.parts[-depth:]).as_posix()) for f in folders]


def _within(folder: RunFolder) -> list[RunFolder]:
    """Of a study, the first trial and the latest, which are those of its best settings."""
    if not folder.holds_a_study():
        return [folder]
    trials = [config.parent for config in folder.trials.glob("[0-9]*/config.yaml")]
    if not trials:
        raise UsageError(f"The study in {folder.path} has no trial yet. Try again in a moment.")
    trials.sort(key=lambda path: path.name.partition("-")[0].zfill(9))
    if len(trials) > _MOST_TRIALS:
        print(
            f"These are the first and the latest. Name others from {folder.trials}", file=sys.stderr
        )
    return [RunFolder(path) for path in trials[:1] + trials[1:][1 - _MOST_TRIALS :]]

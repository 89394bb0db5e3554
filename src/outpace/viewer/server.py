"""Run the page's server, for `outpace watch` and for `train --watch`."""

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
from outpace.viewer.address import DEFAULT_PORT, Endpoint, listen
from outpace.viewer.app import ViewerApp
from outpace.viewer.auth import AuthMiddleware
from outpace.viewer.status import WatchedRun
from outpace_worker.errors import UsageError, printable

_NICENESS = 5  # Training gets the CPU first.
_MAX_TRIALS = 24
_LINGER_SECONDS = 1.5  # Time for an open page to fetch how the run ended.


def watch(paths: list[str], host: str, port: str | None) -> NoReturn:
    """Serve the page for these runs or studies, until a signal arrives."""
    if port is not None and not (port.isdecimal() and len(port) < 6 and int(port) < 1 << 16):
        raise UsageError(f"--port must be a number from 0 to 65535, not {port!r}.")
    app, requested_port = ViewerApp(_open_runs(paths)), DEFAULT_PORT if port is None else int(port)
    endpoint = listen(host, requested_port)
    if requested_port not in (0, endpoint.port):
        print(
            f"Port {requested_port} is not free, so the page is on {endpoint.port}.",
            file=sys.stderr,
        )
    print(printable(f"Watch at {endpoint.url}"), flush=True)
    serve(app, endpoint)
    raise KeyboardInterrupt  # Only a signal makes `serve` return.


def serve(app: ViewerApp, endpoint: Endpoint) -> None:
    cv2.setNumThreads(0)
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    config = uvicorn.Config(
        AuthMiddleware(app.asgi, endpoint.host, endpoint.token),
        log_level="error",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=1,
    )
    uvicorn.Server(config).run([endpoint.listener])


def serve_until_stdin_closes(endpoint: Endpoint, path: str) -> None:
    """Serve until the trainer closes our standard input, which happens even if it is killed."""
    app = ViewerApp(_open_runs([path]))
    threading.Thread(target=serve, args=(app, endpoint), daemon=True).start()
    sys.stdin.buffer.read()
    if time.monotonic() - app.last_polled_at < 2 * _LINGER_SECONDS:
        time.sleep(_LINGER_SECONDS)
    os._exit(0)


def _open_runs(paths: list[str]) -> list[WatchedRun]:
    named = [run for path in paths for run in _expand_study(RunFolder(path))]
    folders = list({folder.path: folder for folder in named}.values())
    for folder in folders:
        if not folder.holds_a_run() and any(folder.path.glob("*/config.yaml")):
            raise UsageError(f"{folder.path} holds runs. To see them all, name {folder.path}/*")
        folder.settings()  # Raises if the folder is not a run.
    # Name the runs by the shortest ends of their paths that are all different.
    depth = next(
        depth
        for depth in range(1, 2 + max(len(folder.path.parts) for folder in folders))
        if len({folder.path.parts[-depth:] for folder in folders}) == len(folders)
    )
    return [WatchedRun(f, Path(*f.path.parts[-depth:]).as_posix()) for f in folders]


def _expand_study(folder: RunFolder) -> list[RunFolder]:
    """Replace a study with its first trial and its latest ones, which have its best settings."""
    if not folder.holds_a_study():
        return [folder]
    trials = [config.parent for config in folder.trials.glob("[0-9]*/config.yaml")]
    if not trials:
        raise UsageError(f"The study in {folder.path} has no trial yet. Try again in a moment.")
    trials.sort(key=lambda path: path.name.partition("-")[0].zfill(9))
    if len(trials) > _MAX_TRIALS:
        print(f"Showing the first and latest trials. All are in {folder.trials}", file=sys.stderr)
        del trials[1 : 1 - _MAX_TRIALS]
    return [RunFolder(path) for path in trials]

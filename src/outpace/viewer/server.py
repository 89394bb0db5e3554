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
from outpace.viewer.mailbox import NICENESS
from outpace_worker.errors import UsageError, printable

_MAX_TRIALS = 24
_LINGER_SECONDS = 0.3  # For the last answers to leave.


def watch(paths: list[str], host: str, port: str | None) -> NoReturn:
    """Serve the page for these runs or studies, until a signal arrives."""
    if port is not None and not (port.isdecimal() and len(port) < 6 and int(port) < 1 << 16):
        raise UsageError(f"--port must be a number from 0 to 65535, not {port!r}.")
    app = ViewerApp([str(run) for path in paths for run in _expand_study(RunFolder(path))])
    requested_port = DEFAULT_PORT if port is None else int(port)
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
        os.nice(NICENESS)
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
    app = ViewerApp([path], ends_with_the_run=True)
    threading.Thread(target=serve, args=(app, endpoint), daemon=True).start()
    sys.stdin.buffer.read()
    assert app.is_ending is not None
    has_pages = app.waiting_pages
    app.is_ending.set()
    while app.waiting_pages:  # The trainer ends this process if it takes too long.
        time.sleep(0.05)
    time.sleep(_LINGER_SECONDS if has_pages else 0)
    os._exit(0)


def _expand_study(folder: RunFolder) -> list[Path]:
    """Replace a study with its first trial and its latest ones, which have its best settings."""
    if not folder.holds_a_study():
        return [folder.path]
    trials = [config.parent for config in folder.trials.glob("[0-9]*/config.yaml")]
    if not trials:
        raise UsageError(f"The study in {folder.path} has no trial yet. Try again in a moment.")
    trials.sort(key=lambda path: path.name.partition("-")[0].zfill(9))
    if len(trials) > _MAX_TRIALS:
        print(f"Showing the first and latest trials. All are in {folder.trials}", file=sys.stderr)
        del trials[1 : 1 - _MAX_TRIALS]
    return trials

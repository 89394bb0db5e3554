"""The page's routes. A request names a run by its index, so no folder comes from outside."""

from __future__ import annotations

import json
import math
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from outpace.viewer.feed import Feed
from outpace.viewer.status import WatchedRun
from outpace_worker.errors import UsageError

_STATIC = Path(__file__).with_name("static")
_MAX_TRAJECTORIES = 1 << 20  # A trajectory's number becomes part of a file name.
# The system's own table on Windows may serve a script as plain text.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class ViewerApp:
    def __init__(self, runs: list[WatchedRun]) -> None:
        self.last_polled_at = -math.inf  # When a page last asked for the runs' status.
        self._runs = runs
        self._feeds: dict[WatchedRun, tuple[int, Feed]] = {}
        self._files = {path.name: path for path in (*_STATIC.iterdir(), *_bokeh_scripts())}
        self.asgi = Starlette(
            routes=[
                Route("/", self._file),
                Route("/static/{name}", self._file),
                Route("/runs", self._statuses),
                Route("/runs/{run:int}/frames/{trajectory:int}", self._frames, methods=["POST"]),
                Route("/runs/{run:int}/videos/{name}", self._video),
            ]
        )

    def _file(self, request: Request) -> Response:
        path = self._files.get(request.path_params.get("name", "index.html"))
        if path is None:
            raise HTTPException(404)
        return FileResponse(path, media_type=_MEDIA_TYPES.get(path.suffix))

    def _statuses(self, request: Request) -> Response:
        self.last_polled_at = time.monotonic()
        revisions = dict(enumerate(request.query_params.getlist("revision")))
        return _json([run.status(revisions.get(i, "")) for i, run in enumerate(self._runs)])

    def _frames(self, request: Request) -> Response:
        run, trajectory = self._run(request), request.path_params["trajectory"]
        feed = self._feed(run) if run.mailbox.read_heartbeat() else None
        if feed is None or trajectory >= _MAX_TRAJECTORIES:
            return Response(status_code=204)
        return _json(feed.frames_after(trajectory, request.query_params.get("cursor", "")))

    def _video(self, request: Request) -> Response:
        run, name = self._run(request), request.path_params["name"]
        if name not in run.videos():
            raise HTTPException(404)
        return FileResponse(run.folder.videos / name, media_type="video/mp4")

    def _run(self, request: Request) -> WatchedRun:
        index: int = request.path_params["run"]
        if index >= len(self._runs):
            raise HTTPException(404)
        return self._runs[index]

    def _feed(self, run: WatchedRun) -> Feed | None:
        """Make a new feed for each session, since another run may have replaced the folder."""
        session_id = run.mailbox.session_id()
        if run not in self._feeds or self._feeds[run][0] != session_id:
            if (spec := run.mailbox.read_spec()) is None:
                return None
            self._feeds[run] = session_id, Feed(run.mailbox, spec)
        return self._feeds[run][1]


def _json(data: Any) -> Response:
    return Response(json.dumps(_null_if_not_finite(data)), media_type="application/json")


def _null_if_not_finite(value: Any) -> Any:
    """Replace NaN and infinity at any depth, since a browser's JSON parser refuses them."""
    if isinstance(value, dict):
        return {key: _null_if_not_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_null_if_not_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _bokeh_scripts() -> list[Path]:
    """Find Bokeh's JavaScript without importing Bokeh, which takes a second."""
    found = find_spec("bokeh")
    folder = Path(found.origin).parent / "server/static/js" if found and found.origin else Path()
    paths = [folder / "bokeh.min.js", folder / "bokeh-api.min.js"]
    if not all(path.is_file() for path in paths):
        raise UsageError("The charts need Bokeh. Run: pip install bokeh")
    return paths

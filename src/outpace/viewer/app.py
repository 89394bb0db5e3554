"""The page's routes. A run is named by its place in the list, so no path is taken from outside."""

from __future__ import annotations

import time
from importlib.util import find_spec
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from outpace.viewer.feed import Feed, as_json
from outpace.viewer.status import WatchedRun
from outpace_worker.errors import UsageError

_STATIC = Path(__file__).with_name("static")
_MOST_TRAJECTORIES = 1 << 20  # A stream's number becomes part of a file's name.
# Not left to the system, whose table on Windows may call a script plain text.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class Site:
    def __init__(self, runs: list[WatchedRun]) -> None:
        self.asked_at = -float("inf")
        self._runs = runs
        self._feeds: dict[int, tuple[int, Feed]] = {}
        self._files = {path.name: path for path in (*_STATIC.iterdir(), *_chart_library())}
        self.app = Starlette(
            routes=[
                Route("/", self._file),
                Route("/static/{name}", self._file),
                Route("/runs", self._statuses),
                Route("/runs/{run:int}/frames/{stream:int}", self._frames, methods=["POST"]),
                Route("/runs/{run:int}/videos/{name}", self._video),
            ]
        )

    def _file(self, request: Request) -> Response:
        path = self._files.get(request.path_params.get("name", "index.html"))
        if path is None:
            raise HTTPException(404)
        return FileResponse(path, media_type=_TYPES.get(path.suffix))

    def _statuses(self, request: Request) -> Response:
        self.asked_at = time.monotonic()
        seen = dict(enumerate(request.query_params.getlist("seen")))
        statuses = [run.status(seen.get(at, "")) for at, run in enumerate(self._runs)]
        return Response(as_json(statuses), media_type="application/json")

    def _frames(self, request: Request) -> Response:
        run, trajectory = self._run(request), request.path_params["stream"]
        feed = self._feed(request.path_params["run"]) if run.mailbox.pulse() else None
        if feed is None or trajectory >= _MOST_TRAJECTORIES:
            return Response(status_code=204)
        packed = feed.since(trajectory, request.query_params.get("after", ""))
        return Response(packed, media_type="application/octet-stream")

    def _video(self, request: Request) -> Response:
        run, name = self._run(request), request.path_params["name"]
        if name not in run.videos():
            raise HTTPException(404)
        return FileResponse(run.folder.videos / name, media_type="video/mp4")

    def _run(self, request: Request) -> WatchedRun:
        if request.path_params["run"] >= len(self._runs):
            raise HTTPException(404)
        return self._runs[int(request.path_params["run"])]

    def _feed(self, number: int) -> Feed | None:
        """A new one for each session, since another run may have taken the folder."""
        mailbox = self._runs[number].mailbox
        began = mailbox.began()
        if number not in self._feeds or self._feeds[number][0] != began:
            if (spec := mailbox.spec()) is None:
                return None
            self._feeds[number] = began, Feed(mailbox, spec)
        return self._feeds[number][1]


def _chart_library() -> list[Path]:
    """Found without importing it, which takes a second."""
    found = find_spec("bokeh")
    folder = Path(found.origin).parent / "server/static/js" if found and found.origin else Path()
    paths = [folder / "bokeh.min.js", folder / "bokeh-api.min.js"]
    if not all(path.is_file() for path in paths):
        raise UsageError("The charts need Bokeh. Run: pip install bokeh")
    return paths

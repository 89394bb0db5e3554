"""The page's routes. A request names a run by its index, so no folder comes from outside."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from outpace.run.groups import find_groups
from outpace.run.seeds import differing_keys
from outpace.viewer.curves import charts_for, curves
from outpace.viewer.feed import Feed
from outpace.viewer.status import WatchedRun
from outpace_worker.errors import OutpaceError, UsageError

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
    def __init__(self, paths: list[str], ends_with_the_run: bool = False) -> None:
        self.is_ending = threading.Event() if ends_with_the_run else None
        self.waiting_pages = 0  # For how the run ended.
        self._paths, self._groups = paths, find_groups(paths)
        self._known: dict[Path, WatchedRun] = {}
        self._runs: list[WatchedRun] = []
        self._list_runs()
        self._feeds: dict[WatchedRun, tuple[int, Feed]] = {}
        self._files = {path.name: path for path in (*_STATIC.iterdir(), *_bokeh_scripts())}
        self.asgi = Starlette(
            routes=[
                Route("/", self._file),
                Route("/static/{name}", self._file),
                Route("/runs", self._statuses),
                Route("/last", self._last_statuses),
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
        """A group's curves are left out if the page has their revision."""
        members = self._list_runs()
        statuses = [run.status() for run in self._runs]
        charts = charts_for(list(dict.fromkeys(p for each in statuses for p in each["policies"])))
        groups = []
        for name, indices in members.items():
            rows = [self._runs[index].rows for index in indices]
            have_ended = [statuses[index]["state"] == "finished" for index in indices]
            revision = str(
                hash((name, str([each[-1:] for each in rows]), len(charts), *have_ended))
            )
            is_known = revision in request.query_params.getlist("revision")
            own = None if is_known else curves(charts, rows, have_ended)
            groups.append({"name": name, "runs": indices, "revision": revision, "curves": own})
            for index in indices:
                path = self._runs[index].folder.path
                is_a_seed = len(indices) > 1 or path.name != Path(name).name
                statuses[index]["name"] = f"{name}/{path.name}" if is_a_seed else name
        differing = differing_keys([each["settings"] for each in statuses])
        return _json({"runs": statuses, "groups": groups, "charts": charts, "differing": differing})

    async def _last_statuses(self, request: Request) -> Response:
        """Answer as the run ends. A hidden tab's timers are too slow to ask in time."""
        if self.is_ending is None:
            return Response(status_code=204)
        self.waiting_pages += 1
        try:
            while not (self.is_ending.is_set() or await request.is_disconnected()):
                await asyncio.sleep(0.2)
            return self._statuses(request)
        finally:
            self.waiting_pages -= 1

    def _list_runs(self) -> dict[str, range]:
        """Return the indices of each group's runs. A group gets more runs as its seeds begin."""
        with contextlib.suppress(OutpaceError):  # A run has been moved, or is being edited.
            self._groups = find_groups(self._paths)
        runs: list[WatchedRun] = []
        members = {}
        for name, folders in self._groups.items():
            members[name] = range(len(runs), len(runs) + len(folders))
            runs += [self._known.setdefault(each.path, WatchedRun(each)) for each in folders]
        self._runs = runs
        return members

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
    if isinstance(value, list | tuple | range):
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

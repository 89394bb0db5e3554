"""The live page in Chromium, and what it costs the run that it shows."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from benchmarks import watch_trials
from benchmarks.harness import alternating, main, rate_ratio, spread, trial

_WATCHED_SECONDS, _UNWATCHED_SECONDS = 30, 10
_LISTEN = """document.getElementById("live").addEventListener("frame", ({ detail }) =>
    (window.shown ??= []).push({ at: performance.now() / 1000, ...detail }))"""


@contextmanager
def _started(*command):
    """Run a command until the block ends, and yield the page's address."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *map(str, command)], **pipes) as process:
        try:
            yield next(line.split()[-1] for line in process.stdout if "Watch at" in line)
        finally:
            process.terminate()
            process.communicate()


@contextmanager
def _page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": 1440, "height": 1250})  # Every chart in view.
        browser.close()


def _window(folder: Path, seconds: float) -> dict[str, float]:
    """Measure the run's steps, and capture's share of its CPU time, over `seconds`."""

    def reading():
        pulse = json.loads((folder / "run/.live/heartbeat.json").read_text())
        meters = [json.loads(path.read_text()) for path in folder.glob("*.meter")]
        return pulse | {key: sum(meter[key] for meter in meters) for key in ("capture", "all")}

    before = reading()
    time.sleep(seconds)
    after = reading()
    change = {key: after[key] - before[key] for key in ("steps", "seconds", "capture", "all")}
    return change | {"share": change["capture"] / change["all"]}


def _view_once(workload: str, seed: int) -> dict:
    code = f"from benchmarks.watch_trials import metered; metered({workload!r}, {seed}, r'%s')"
    with tempfile.TemporaryDirectory() as folder, _started("-c", code % folder) as address:
        time.sleep(4)
        unwatched = _window(Path(folder), _UNWATCHED_SECONDS)
        with _page() as page:
            page.goto(address)
            page.evaluate(_LISTEN)
            while not page.evaluate("Boolean(window.shown)"):
                time.sleep(0.1)
            watched = _window(Path(folder), _WATCHED_SECONDS)
            shown, end = page.evaluate("[shown, performance.now() / 1000]")
    times = [frame["at"] for frame in shown]
    return {
        "unwatched": unwatched,
        "watched": watched,
        "fps": (len(times) - 1) / (times[-1] - times[0]),
        "freeze": max(later - earlier for earlier, later in pairwise([*times, end])),
        "new": len({frame["time"] for frame in shown}) / len(shown),
        "age": median(frame["age"] for frame in shown),
        "oldest": max(frame["age"] for frame in shown),
    }


def viewed(workload: str) -> dict:
    runs = [_view_once(workload, seed) for seed in range(3)]
    watched, unwatched = ([run[side] for run in runs] for side in ("watched", "unwatched"))
    figures = {
        "frames/s": spread(run["fps"] for run in runs),
        "longest freeze, ms": spread(1000 * run["freeze"] for run in runs),
        "new frames": spread(run["new"] for run in runs),
        "oldest frame, s": spread(run["oldest"] for run in runs),
        "age, s": spread(run["age"] for run in runs),
        "capture's share of CPU, one viewer": spread(each["share"] for each in watched),
        "the same, no viewer": spread(each["share"] for each in unwatched),
        "steps/s with the browser, to without": rate_ratio(watched, unwatched),
    }
    return {"figures": figures, "trials": runs}


def unviewed(workload: str) -> dict:
    side = partial(trial, watch_trials.unviewed, workload=workload)
    bare = partial(side, is_watchable=False)
    runs = alternating(10, served=partial(side, is_watchable=True), bare=bare, control=bare)
    figures = {
        "steps/s with --watch, to bare": rate_ratio(runs["served"], runs["bare"]),
        "control": rate_ratio(runs["control"], runs["bare"]),
    }
    return {"figures": figures, "trials": runs}


def opening() -> dict:
    def opened(run: Path, seed: int) -> dict:
        with _page() as page, _started("-m", "outpace", "watch", run, "--port", 0) as address:
            page.request.get(f"{address}static/icon.svg")  # The server is up, and has read nothing.
            page.goto(address)
            page.wait_for_selector("#charts[aria-busy=false]")
            return {"seconds": page.evaluate("performance.now() / 1000")}

    with tempfile.TemporaryDirectory() as folder:
        sides = {}
        for steps in ("10M", "10k"):
            trial(watch_trials.finished, steps=steps, out=f"{folder}/{steps}")
            sides[steps] = partial(opened, Path(folder, steps))
        runs = alternating(10, **sides, control=sides["10k"])
    seconds = {side: [run["seconds"] for run in each] for side, each in runs.items()}
    figures = {f"{side}, seconds": spread(seconds[side]) for side in sides}
    for side in ("10M", "control"):
        pairs = zip(seconds[side], seconds["10k"], strict=True)
        figures[f"{side} to 10k"] = spread(a / b for a, b in pairs)
    return {"figures": figures, "trials": runs}


ROWS = {
    **{name: partial(viewed, name) for name in watch_trials.PLANS},
    **{f"{name}-unwatched": partial(unviewed, name) for name in watch_trials.PLANS},
    "opening": opening,
}

if __name__ == "__main__":
    main(ROWS, "watching", __doc__)

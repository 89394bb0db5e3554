"""The page's server: what it serves, and when it stops."""

import json
import shutil
import socket
from pathlib import Path

import psutil
import pytest

from helpers import living, wait_for
from outpace import UsageError
from outpace.viewer.server import watch
from viewing import NUMBERED_ENVS, request, serving


def test_only_the_named_runs_are_served_and_a_busy_port_is_skipped(train):
    train("CartPole-v1", steps=600, out="other")
    for name in ("a/run", "b/run"):
        shutil.copytree("other", name)
    Path("a/run/videos").mkdir()
    Path("a/run/videos/step-1.mp4").write_text("video")
    Path("a/run/videos/step-2.mp4").symlink_to(Path("other/config.yaml").absolute())
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with serving("watch", "a/run", "b/run", "--port", port) as (address, _):
            assert address.startswith("http://127.0.0.1:")
            assert f"Port {port} is not free" in Path("server-0.log").read_text()
            runs = json.loads(request(address, "/runs")[1])["runs"]
            assert [(run["name"], run["state"]) for run in runs] == [
                ("a/run", "finished"),
                ("b/run", "finished"),
            ]
            assert request(address, "/runs/0/videos/step-1.mp4") == (200, b"video")
            for path in (
                "/runs/0/videos/step-2.mp4",
                "/runs/0/videos/..%2Fconfig.yaml",
                "/runs/2/videos/step-1.mp4",
                "/static/../app.py",
                "/static/..%2Fapp.py",
            ):
                assert request(address, path)[0] == 404
            assert request(address, "/runs/0/frames/0", "POST")[0] == 204
            assert request(address, "/runs", Host="other.example")[0] == 403


def test_bad_usage_is_explained(train):
    train("CartPole-v1", steps=32)
    for path, port, advice in [
        ("nowhere", "0", "nowhere"),
        (".", "0", "holds runs"),
        ("run0", "http", "0 to 65535"),
    ]:
        with pytest.raises(UsageError, match=advice):
            watch([path], "127.0.0.1", port)


def test_train_watch_serves_frames_from_a_process_that_never_outlives_it():
    options = "--plan=inline", "--time=10m", "--out=run", "--watch"
    with serving("train", f"{NUMBERED_ENVS}:Numbered", *options) as (address, trainer):

        def has_frames():
            status, body = request(address, "/runs/0/frames/0", "POST")
            return status == 200 and json.loads(body)["frames"]

        wait_for(has_frames)
        assert json.loads(request(address, "/runs")[1])["runs"][0]["state"] == "training"
        children = [child.pid for child in psutil.Process(trainer.pid).children()]
        assert children
        trainer.kill()
        wait_for(lambda: not living(children))

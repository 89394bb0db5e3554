"""The page's server: what it says of a run, and whom it refuses."""

import asyncio
import json
import socket
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import Response

from helpers import cli, living, metrics, wait_for
from numbered_envs import MARKUP, Numbered
from outpace.run import journal
from outpace.run.folder import RunFolder
from outpace.viewer.address import token_for
from outpace.viewer.auth import Guard
from outpace.viewer.history import read_history
from outpace.viewer.status import WatchedRun
from viewing import NUMBERED_ENVS, ask, serving, unpacked


def status_of(run):
    return WatchedRun(RunFolder(run), "run").status("")


def guarded(token, query="", **headers):
    """The guard's answer, with no socket: nothing here listens beyond loopback."""
    sent, pairs = [], [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "path": "/", "query_string": query.encode(), "headers": pairs}

    async def send(message):
        sent.append(message)

    asyncio.run(GUARDS[token](scope, None, send))
    return sent[0]["status"], {name.decode(): value.decode() for name, value in sent[0]["headers"]}


GUARDS = {token: Guard(Response(), "127.0.0.1", token) for token in (None, "secret")}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "127.0.0.1:8765"}, 200),
        ({"host": "localhost:9000", "origin": "http://localhost:9000"}, 200),
        ({"host": "[::1]:8765"}, 200),
        ({}, 403),
        ({"host": "rebound.example:8765"}, 403),
        ({"host": "localhost.example"}, 403),
        ({"host": "a@localhost"}, 403),
        ({"host": "localhost:8765", "origin": "http://other.example"}, 403),
        ({"host": "localhost:8765", "origin": "http://localhost:3000"}, 403),
        ({"host": "localhost:8765", "origin": "null"}, 403),
    ],
)
def test_host_and_origin_must_be_ours(headers, status):
    assert guarded(None, **headers)[0] == status


def test_beyond_loopback_it_needs_the_token():
    assert token_for("127.0.0.1") is token_for("::1") is None
    assert len({token_for("0.0.0.0"), token_for("0.0.0.0"), None}) == 3
    host = "192.0.2.1:8765"
    for query in ("", "token=", "token=wrong", "token=%ff"):
        assert guarded("secret", query, host=host)[0] == 401
    status, headers = guarded("secret", "token=secret", host=host)
    cookie = headers["set-cookie"].split(";")[0]
    assert (status, guarded("secret", host=host, cookie=cookie)[0]) == (307, 200)
    assert guarded("secret", host="rebound.example", cookie=cookie)[0] == 403


def test_it_serves_only_the_runs_named_and_moves_off_a_busy_port(train):
    for name in ("a/run", "b/run", "other"):
        train("CartPole-v1", steps=600, out=name)
    Path("a/run/videos").mkdir()
    Path("a/run/videos/step-1.mp4").write_text("film")
    Path("a/run/videos/step-2.mp4").symlink_to(Path("other/config.yaml").absolute())
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with serving("watch", "a/run", "b/run", "--port", port) as (address, _):
            assert address.startswith("http://127.0.0.1:")
            assert f"Port {port} is not free" in Path("server-0.log").read_text()
            runs = json.loads(ask(address, "/runs")[1])
            assert [(run["name"], run["state"]) for run in runs] == [
                ("a/run", "finished"),
                ("b/run", "finished"),
            ]
            assert ask(address, "/runs/0/videos/step-1.mp4") == (200, b"film")
            for path in (
                "/runs/0/videos/step-2.mp4",
                "/runs/0/videos/..%2Fconfig.yaml",
                "/runs/2/videos/step-1.mp4",
                "/static/../app.py",
                "/static/..%2Fapp.py",
            ):
                assert ask(address, path)[0] == 404
            assert ask(address, "/runs/0/frames/0", "POST")[0] == 204
            assert ask(address, "/runs", Host="other.example")[0] == 403


@pytest.mark.parametrize(
    ("args", "advice"),
    [(["nowhere"], "nowhere"), (["."], "name "), (["run0", "--port=http"], "0 to 65535")],
)
def test_bad_usage_is_explained(train, args, advice):
    train("CartPole-v1", steps=32)
    done = cli("watch", *args)
    assert (done.returncode, advice in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_train_watch_serves_frames_from_a_process_that_never_outlives_it():
    options = "--plan=inline", "--time=100s", "--out=run", "--watch"
    with serving("train", f"{NUMBERED_ENVS}:Numbered", *options) as (address, trainer):

        def has_frames():
            status, body = ask(address, "/runs/0/frames/0", "POST")
            return status == 200 and unpacked(body)["frames"]

        wait_for(has_frames)
        assert json.loads(ask(address, "/runs")[1])[0]["state"] == "training"
        children = [child.pid for child in psutil.Process(trainer.pid).children()]
        assert children
        trainer.kill()
        wait_for(lambda: not living(children), 20)


def test_a_status_has_the_runs_own_numbers_its_plan_and_its_faults(train):
    args = {"fails_at": 150, "delay": 0.002}
    run = train(Numbered, plan="central", envs=1, env_arg=args, steps=256, rollout_steps=64)
    status, rows = status_of(run.path), metrics(run.path)
    assert status["series"]["steps"] == [float(row["steps"]) for row in rows]
    assert status["series"]["value_loss"] == [float(row["value_loss"]) for row in rows]
    assert status["now"]["steps_per_second"] == run.steps_per_second
    assert status["plan"][0].startswith("PPO, 1 env in 1 worker")
    assert "stepping the env" in status["bottleneck"]
    assert [MARKUP in fault["cause"] for fault in status["faults"]] == [True] * run.restarts != []


@pytest.mark.parametrize("name", ["metrics.csv", "journal.jsonl", "summary.json", "config.yaml"])
def test_a_run_opens_with_any_file_torn_or_gone(train, name):
    path = train("CartPole-v1", steps=600).path / name
    whole = path.read_bytes()
    for left in (whole[:-9], whole[:30], b"", b"\xff\x00[1]\n"):
        path.write_bytes(left)
        assert status_of(path.parent)["name"] == "run"
    path.unlink()
    assert status_of(path.parent)["name"] == "run"


def test_a_journal_goes_on_after_a_torn_line():
    Path("journal").write_text('{"format": 1, "ev')
    journal.append(Path("journal"), journal.FAULT, 7, cause="why")
    assert [(e["steps"], e["cause"]) for e in journal.read(Path("journal"))] == [(7, "why")]


@given(rows=st.integers(1, 60_000), torn=st.sampled_from(["", "9", "9,9,"]))
def test_a_history_is_a_bounded_even_sample_with_both_ends(rows, torn, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "history.csv"
    lines = (f"{n + 100_000},{n},{n % 7}\r\n" for n in range(rows))
    path.write_text("steps,seconds,other\r\n" + "".join(lines) + torn, newline="")
    seconds = [row["seconds"] for row in read_history(path, {"steps", "seconds"}).sample]
    assert (seconds[0], seconds[-1]) == (0, rows - 1)
    assert len(seconds) <= 515 or path.stat().st_size < 1 << 17
    assert all(0 < b - a <= 1 + rows / 150 for a, b in pairwise(seconds))

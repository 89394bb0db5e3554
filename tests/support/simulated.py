"""Helpers for the tests of the four adapters, which run a real client against a stand-in."""

import contextlib
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import outpace
import standins
from helpers import cli, living
from outpace.collect import factory
from outpace.config.schema import Settings


def real_client(name, monkeypatch):
    """Return the client's interpreter. If OUTPACE_CLIENTS is set, a missing one is a failure."""
    if "OUTPACE_CLIENTS" not in os.environ:
        pytest.skip(f"{name}'s client is absent: run .ci/clients DIR, and set OUTPACE_CLIENTS=DIR")
    assert standins.python_of(name), f"OUTPACE_CLIENTS has no {name}"
    monkeypatch.setenv("STANDIN_LOG", os.path.abspath("standin.log"))
    return standins.python_of(name)


def logged(key):
    """Return the stand-ins' log entries that have this key."""
    entries = map(json.loads, Path("standin.log").read_text().splitlines())
    return [entry for entry in entries if key in entry]


def assert_none_is_left():
    assert not living({entry["pid"] for entry in logged("pid")})


def killing_at(steps):
    """Return a callback that kills the latest stand-in, once."""
    killed = []

    def callback(update):
        if update.steps >= steps and not killed:
            killed.append(logged("pid")[-1]["pid"])
            os.kill(killed[0], signal.SIGKILL)

    return callback


def assert_conforms_and_is_examined(env, python, args):
    options = [f"--env-arg={key}={value}" for key, value in args.items()]
    checked = cli("check", env, "--python", python, *options)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    report = json.loads(outpace.doctor(env, python=python, env_arg=args).to_json())
    assert report["predicted_steps_per_second"] > 0
    assert all(finding["predicted_speedup"] for finding in report["findings"]), report["findings"]


@contextlib.contextmanager
def open_workers(env, python, image_size=None, **args):
    """Start one worker with one env instance, for a test to step directly."""
    settings = {"env": env, "env_args": args, "python": python, "seed": 0, "image_size": image_size}
    with contextlib.closing(factory.open_host(Settings.of(settings), "central")) as workers:
        workers.spawn([range(1)])
        yield workers


def stepped(pool, action):
    """Step a pool's only trajectory, and return its status."""
    pool.send(np.zeros(1, int), np.array([action]))
    while not len(pool.recv(np.inf)):
        pass
    return pool.slots.status[0]

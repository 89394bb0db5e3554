"""`--python`: the env runs under an interpreter that has NumPy and no Outpace."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import outpace
from helpers import ENVS, cli

SIM = str(Path(__file__).parents[1] / "support/bare_sim.py") + ":Old"


@pytest.fixture(
    params=[
        "this version",
        pytest.param("OUTPACE_TEST_PYTHON37", marks=pytest.mark.integration),
        pytest.param("OUTPACE_TEST_PYTHON314", marks=pytest.mark.integration),
    ]
)
def python(request, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if request.param.startswith("OUTPACE"):
        return os.environ.get(request.param) or pytest.skip(f"{request.param} is unset")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "sim"], check=True)
    (packages,) = Path("sim").glob("lib/*/site-packages")
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    return os.path.abspath("sim/bin/python")


def version_of(python):
    code = "import sys; print(100 * sys.version_info[0] + sys.version_info[1])"
    return int(subprocess.check_output([python, "-c", code]))


@pytest.mark.integration
def test_it_trains_resumes_and_evaluates_there(python):
    options = "--envs=4", "--workers=2", "--set=image_size=16", "--env-arg=pay=2", "--seed=0"
    trained = cli("train", SIM, "--python", python, "--steps=300", "--out=run", *options)
    assert trained.returncode == 0, trained.stderr
    resumed = json.loads(cli("resume", "run", "--steps=1500", "--json").stdout)
    assert (resumed["steps"], resumed["info"]["python"]) == (1500, version_of(python))
    result = json.loads(cli("eval", "run", "--json").stdout)
    assert (result["mean_return"], result["rows"][0]["info"]["python"]) == (2, version_of(python))


@pytest.mark.integration
def test_episodes_are_recorded_there(python, train):
    outpace.evaluate(train(SIM, python=python, envs=1, steps=64), episodes=8, record="steps")
    episodes = [np.load(path) for path in Path("steps").iterdir()]
    assert len(episodes) == 8
    assert all(e["scene"][0, 0, 0, 0] == 200 * e["observation/hint"][0, 1] for e in episodes)


def test_arrays_cross_between_versions_of_numpy_and_nothing_else_is_there(python, train, transport):
    seen = {}

    def callback(update):
        seen.update(update.call("twice", np.arange(3, dtype=np.int16))[1])
        seen["found"] = [update.call("finds", name)[0] for name in ("outpace", "gymnasium", "cv2")]
        update.stop()

    args = {"pay": np.float32(2)}
    train(SIM, python=python, envs=2, workers=1, env_threads=True, env_arg=args, callback=callback)
    assert (seen["array"].tolist(), seen["array"].dtype) == ([0, 2, 4], np.int16)
    assert (seen["scalar"], type(seen["scalar"])) == (3, np.float32)
    assert seen["found"] == [False] * 3


def test_a_fault_there_is_shown_with_its_traceback_and_restarted(python, train, capsys):
    run = train(SIM, python=python, envs=1, env_arg={"crash_at": 40}, action_delay=1, steps=100)
    assert run.restarts == 2
    assert capsys.readouterr().err.count('raise ValueError("out of petrol")') == 1


def test_a_run_loads_and_evaluates_where_its_interpreter_is_missing(train):
    Path("python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    Path("python").chmod(0o755)
    run = train(f"{ENVS}:Counter", python="python", envs=1, steps=50)
    Path("python").unlink()
    assert outpace.load(run).act(np.zeros(4)) in (-1, 0, 1)
    with pytest.raises(outpace.UsageError, match="There is no interpreter at"):
        outpace.evaluate(run)
    assert outpace.evaluate(run, python=sys.executable).mean_return == 6


def test_an_interpreter_with_no_numpy_is_a_clear_error():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "empty"], check=True)
    done = cli("train", SIM, "--python=empty")
    assert done.returncode == 2
    assert "-m pip install numpy" in done.stderr
    assert "Traceback" not in done.stderr

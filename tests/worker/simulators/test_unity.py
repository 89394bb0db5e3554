"""The real client of Unity ML-Agents, against a stand-in player."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

import outpace
import standins
from helpers import cli, metrics
from simulated import (
    assert_conforms_and_is_examined,
    assert_none_is_left,
    killing_at,
    logged,
    open_workers,
    real_client,
)

pytestmark = pytest.mark.integration
TRAINER = """\
default: {trainer: ppo, batch_size: 64, buffer_size: 1024, num_epoch: 8, max_steps: 9}
Hallway: {use_recurrent: true}
Roller: {max_steps: 1.6e4, learning_rate: 1e-3, normalize: true, time_horizon: 8}
"""


@pytest.fixture
def python(monkeypatch):
    return real_client("unity", monkeypatch)


def player(*args):
    return "unity:" + standins.program("Game.x86_64", "unity", "unity_player.py", *args)


def test_one_command_with_a_trainer_file_learns_evaluates_and_exports(python):
    Path("trainer.yaml").write_text(TRAINER)
    env = player("--agents=8").removesuffix(".x86_64")
    done = cli("train", env, "--python", python, "--config=trainer.yaml", "--out=run", "--json")
    run = json.loads(done.stdout)
    assert (run["steps"] // 100, run["mean_return"] > 0.8) == (160, True), done.stderr
    assert "time_horizon: advantages look ahead to the rollout's end" in done.stderr
    assert all("-nographics" in entry["args"] for entry in logged("args"))
    assert {entry["time_scale"] for entry in logged("time_scale")} == {20}
    assert outpace.evaluate("run", episodes=40).mean_return > 0.8
    assert "obs_0, float32 [batch, 8]" in str(outpace.export("run", "run.onnx", format="unity"))
    assert_none_is_left()


def test_asynchronous_agents_learn_from_cameras_with_masks_despite_a_crash(python, train):
    env = player("--matchers", "--camera", "--strict", "--agents=6", "--rival", "--latecomers=3")
    run = train(
        env, python=python, steps=6000, envs=1, callback=killing_at(1000), eval_every=3000,
        env_arg={"behavior": "Matcher", "parameters": {"pay": 2}}, learning_rate=1e-3,
    )  # fmt: skip
    assert run.restarts == 1
    rows = outpace.evaluate(run, episodes=12, record="steps").rows
    rewards = [np.load(path)["reward"].sum() for path in sorted(Path("steps").iterdir())]
    assert rewards == pytest.approx([row["return"] for row in rows])
    assert sum(row["return"] for row in rows) / sum(row["length"] for row in rows) > 2 * 1.8
    assert sorted(row["length"] for row in rows)[-1] == 7
    assert float(metrics(run)[-1]["info/span"]) > 2
    assert not logged("broke_the_rules")
    assert "-nographics" not in logged("args")[-1]["args"]
    assert_none_is_left()


def test_messages_may_exceed_grpcs_default_limit_and_the_port_is_on_loopback(python, train):
    listening = set()

    def record_listeners(update):
        update.call("set_parameter", "pay", 0)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                listening.update(
                    c.laddr.ip for c in child.net_connections() if c.status == "LISTEN"
                )

    env = player("--matchers", "--camera", "--noise", "--resolution=320", "--agents=24")
    sampler = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 1, "max_value": 3}}
    args = {"graphics": True, "agents": 24, "parameters": {"pay": sampler}}
    train(
        env,
        python=python,
        env_arg=args,
        steps=96,
        rollout_steps=32,
        envs=1,
        image_size=16,
        callback=record_listeners,
    )
    assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
    assert [entry["values"] for entry in logged("values")][:2] == [[1, 3], [0]]


def test_each_statistic_is_aggregated_as_the_scene_asks(python, train):
    run = train(player("--hallway", "--agents=3"), python=python, steps=300, envs=1)
    assert run.info == pytest.approx({"correct": 1, "age": 3, "ages": 3, "last_age": 5})


@pytest.mark.parametrize(
    ("flags", "has_graphics"),
    [
        (["--grid=Cells"], False),
        (["--grid=StackingSensor_size2_GridSensor-OneHot", "--empty"], False),
        (["--camera"], True),
    ],
)
def test_only_a_camera_needs_graphics(flags, has_graphics, python):
    with open_workers(player("--matchers", *flags), python) as workers:
        assert workers.resolved_env_args["graphics"] == has_graphics
    assert len(logged("args")) == 1 + has_graphics


def test_a_camera_without_graphics_gives_a_warning(python, train, capfd):
    env, args = player("--matchers", "--camera"), {"graphics": False}
    train(env, python=python, env_arg=args, steps=8, envs=1)
    assert "the policy sees nothing through Eye" in capfd.readouterr().err


def test_channels_last_images_name_the_minimum_version(python, train):
    with pytest.raises(outpace.UsageError, match=r"channels last.*com.unity.ml-agents 3.0"):
        train(player("--matchers", "--camera", "--channels-last"), python=python, envs=1)


def test_the_editor_is_waited_for_and_a_busy_port_is_named(python, train):
    with socket.create_server(("127.0.0.1", 0)) as other:
        args = {"port": other.getsockname()[1]}
        with pytest.raises(outpace.UsageError, match=r"Port \d+ is in use.*port=N"):
            train("unity:editor", python=python, env_arg=args)
    command = [player().removeprefix("unity:"), f"--mlagents-port={args['port']}"]
    with subprocess.Popen(command):
        run = train("unity:editor", python=python, env_arg=args, steps=300, plan="auto")
    assert (run.steps, run.plan["envs"], len(logged("args"))) == (300, 1, 1)


@pytest.mark.parametrize(
    ("flag", "args", "message"),
    [
        ("--rival", {"behavior": "Roler"}, "no 'Roler'. Did you mean 'Roller'"),
        ("--api=2.0.0", {}, "Unity API: 2.0.0. Install the client of the release"),
        ("--crash", {}, "did not start.*return code 7.*log_folder=DIR"),
        ("--agents=1", {"parameters": {"mass": "heavy"}}, "mass is 'heavy'. Give a number"),
        ("--agents=1", {"port": 99999}, "port must be a whole number from 1 to 65535"),
        ("--agents=1", {"behavior": 7}, "The scene has no '7'"),
        ("--agents=1", {"timescale": 5}, "Did you mean 'time_scale'"),
    ],
)
def test_a_failed_start_names_the_fix(flag, args, message, python, train):
    with pytest.raises(outpace.OutpaceError, match=message):
        train(player(flag), python=python, env_arg=args, envs=1)


def test_a_behaviour_with_no_section_of_its_own_takes_the_default(python, train):
    Path("trainer.yaml").write_text("default: {max_steps: 40}\nHallway: {max_steps: 9}")
    assert train(player(), python=python, config="trainer.yaml", envs=1).steps == 40


def test_a_wrong_path_or_interpreter_names_the_fix(python, train, monkeypatch):
    env = player()
    with pytest.raises(outpace.UsageError, match=r"no Unity player .* Did you mean 'Game.x86_64'"):
        train("unity:Gane.x86_64", python=python)
    with pytest.raises(outpace.UsageError, match=r"Python 3.14.*needs Python 3.10.1"):
        train(env, python=real_client("animalai", monkeypatch))
    os.chmod("Game.x86_64", 0o644)
    with pytest.raises(outpace.UsageError, match=r"chmod \+x"):
        train(env, python=python)


def test_unity_passes_check_and_the_doctor(python):
    assert_conforms_and_is_examined(player("--matchers", "--agents=3"), python, {})

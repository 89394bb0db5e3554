"""Unity ML-Agents and Animal-AI: their real clients, against a stand-in player."""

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
from outpace.collect.worker_pool import WorkerPool
from outpace_worker.envs.slots import ENDED
from simulated import (
    assert_conforms_and_is_examined,
    assert_none_is_left,
    killing_at,
    logged,
    open_crew,
    real_client,
    stepped,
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


def player(*args, client="unity"):
    return f"{client}:" + standins.program("Game.x86_64", client, "unity_player.py", *args)


def test_one_command_with_a_trainer_file_learns_evaluates_and_exports(python):
    Path("trainer.yaml").write_text(TRAINER)
    env = player("--agents=8").removesuffix(".x86_64")
    done = cli("train", env, "--python", python, "--config=trainer.yaml", "--out=run", "--json")
    run = json.loads(done.stdout)
    assert (run["steps"] // 100, run["mean_return"] > 0.8) == (160, True), done.stderr
    assert "Not honoured in trainer.yaml: time_horizon." in done.stderr
    assert all("-nographics" in note["args"] for note in logged("args"))
    assert {note["time_scale"] for note in logged("time_scale")} == {20}
    assert outpace.evaluate("run", episodes=40).mean_return > 0.8
    assert "obs_0, float32 [batch, 8]" in str(outpace.export("run", "run.onnx", format="unity"))
    assert_none_is_left()


def test_agents_at_their_own_pace_learn_from_cameras_with_masks_and_outlive_a_crash(python, train):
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


def test_many_agents_images_pass_the_limit_of_grpc_and_the_port_is_on_loopback(python, train):
    listening = set()

    def look(update):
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
        callback=look,
    )
    assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
    assert [note["values"] for note in logged("values")][:2] == [[1, 3], [0]]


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
    with open_crew(player("--matchers", *flags), python) as crew:
        assert crew.resolved_env_args["graphics"] == has_graphics
    assert len(logged("args")) == 1 + has_graphics


def test_a_camera_with_graphics_turned_off_is_pointed_out(python, train, capfd):
    env, args = player("--matchers", "--camera"), {"graphics": False}
    train(env, python=python, env_arg=args, steps=8, envs=1)
    assert "the policy sees nothing through Eye" in capfd.readouterr().err


def test_images_with_their_channels_last_get_the_least_version(python, train):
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
        ("--rival", {}, "behaviours are Rival, Roller. Pick one with --env-arg behavior=NAME"),
        ("--rival", {"behavior": "Roler"}, "no 'Roler'. Did you mean 'Roller'"),
        ("--api=2.0.0", {}, "Unity API: 2.0.0. Install the client of the release"),
        ("--crash", {}, "did not start.*return code 7.*log_folder=DIR"),
        ("--agents=1", {"parameters": {"mass": "heavy"}}, "mass is 'heavy'. Give a number"),
        ("--agents=1", {"port": 99999}, "port must be a whole number from 1 to 65535"),
        ("--agents=1", {"behavior": 7}, "The scene has no '7'"),
        ("--agents=1", {"timescale": 5}, "Did you mean 'time_scale'"),
    ],
)
def test_what_goes_wrong_at_the_start_gets_the_fix(flag, args, message, python, train):
    with pytest.raises(outpace.OutpaceError, match=message):
        train(player(flag), python=python, env_arg=args, envs=1)


def test_a_behaviour_with_no_section_of_its_own_takes_the_default(python, train):
    Path("trainer.yaml").write_text("default: {max_steps: 40}\nHallway: {max_steps: 9}")
    assert train(player(), python=python, config="trainer.yaml", envs=1).steps == 40


def test_a_wrong_path_and_a_wrong_interpreter_get_the_fix(python, train, monkeypatch):
    env = player()
    with pytest.raises(outpace.UsageError, match=r"no Unity player .* Did you mean 'Game.x86_64'"):
        train("unity:Gane.x86_64", python=python)
    with pytest.raises(outpace.UsageError, match=r"Python 3.14.*needs Python 3.10.1"):
        train(env, python=real_client("animalai", monkeypatch))
    os.chmod("Game.x86_64", 0o644)
    with pytest.raises(outpace.UsageError, match=r"chmod \+x"):
        train(env, python=python)


def test_unity_conforms_and_the_doctor_examines_it(python):
    assert_conforms_and_is_examined(player("--matchers", "--agents=3"), python, {})


@pytest.fixture
def animal(monkeypatch):
    python = real_client("animalai", monkeypatch)
    Path("arena.yml").write_text(standins.ARENA, "utf-16")
    return player(client="animalai"), python, {"arena": "arena.yml"}


def test_an_animal_learns_to_find_food_and_outlives_a_crash(animal, train):
    env, python, args = animal
    args |= {"camera": False}
    run = train(env, python=python, env_arg=args, steps=20_000, envs=2, callback=killing_at(2000))
    assert (run.restarts, run.info["passed"] > 0.9) == (1, True)
    assert outpace.evaluate(run).mean_return > 0.6
    assert {note["target_frame_rate"] for note in logged("target_frame_rate")} == {-1}
    assert_none_is_left()


def test_an_animals_view_from_above_is_of_the_arena_and_the_step_that_it_sees(animal):
    env, python, _ = animal
    second = standins.ARENA.partition("arenas:\n")[2].replace("0: !", "1: !").replace("20", "8")
    Path("arena.yml").write_text(standins.ARENA + second)
    with open_crew(env, python, arena="arena.yml", rays=3) as crew:
        sensed = {field.path[0]: field.shape for field in crew.spec.observations}
        assert sensed == {"camera": (3, 84, 84), "rays": (14,), "state": (7,)}
        pool, foods = WorkerPool(crew, lock_step=True), set()
        pool.reset(0)
        for _ in range(100):
            (frame,), (x, _, z) = pool.call("render"), pool.slots.current.vector[0, -3:]
            rows, columns = np.nonzero(frame[:, :, 2] > 200)
            assert (columns.mean() / 6, 40 - rows.mean() / 6) == pytest.approx((x, z), abs=0.3)
            if stepped(pool, [1, 1]) & ENDED:  # In both arenas the food is north of the start.
                food = np.nonzero(pool.call("render")[0][:, :, 1] == 180)[1].mean() / 6
                assert round(food) == pool.slots.current.vector[0, -3]
                foods.add(round(food))
    assert foods == {8, 20}


def arena_file(*arenas, header=""):
    """Each is a number and its keys. All start alike, and each has its food in its own place."""
    text = f"!ArenaConfig\n{header}\narenas:\n"
    for at, (number, keys) in enumerate(arenas):
        text += f"""  {number}: !Arena
    {{t: 40, {keys}, items: [
      !Item {{name: Agent, positions: [!Vector3 {{x: 20, y: 0, z: 20}}]}},
      !Item {{name: GoodGoal, positions: [!Vector3 {{x: {19 + at / 2}, y: 0, z: 26}}]}}]}}
"""
    return text


EASY, HARD, MERGED = "passMark: 0", "passMark: 5", "passMark: 0, mergeNextArena: true"


@pytest.mark.parametrize(
    ("arenas", "header"),
    [
        ([(0, EASY), (1, HARD), (2, EASY), (3, HARD)], "randomizeArenas: true"),
        ([(0, HARD), (-1, EASY), (-2, HARD)], ""),
        ([(0, MERGED), (1, MERGED), (2, HARD), (3, EASY)], ""),
        ([(0, MERGED), (1, HARD), (2, EASY), (3, EASY)], "randomizeArenas: true"),
    ],
    ids=["random", "negative", "merged", "merged and random"],
)
def test_the_view_and_the_pass_mark_are_of_the_arena_being_played(arenas, header, animal):
    env, python, _ = animal
    Path("arena.yml").write_text(arena_file(*arenas, header=header))
    with open_crew(env, python, arena="arena.yml", camera=False, args="--aimed") as crew:
        pool, played = WorkerPool(crew, lock_step=True), set()
        pool.reset(0)
        for _ in range(80):
            food = 100 * pool.slots.current.vector[0, -2]
            columns = np.nonzero(pool.call("render")[0][:, :, 1] == 180)[1]
            assert (columns.mean() + 0.5) / 6 == pytest.approx(food, abs=0.2)
            played.add(at := round(2 * (food - 19)))
            if stepped(pool, [1, 0]) & ENDED:
                assert pool.slots.final_info[0]["passed"] == (arenas[at][1] == EASY)
    assert len(played) == len(arenas)


def test_the_players_own_log_is_discarded_unless_it_is_asked_for(animal, train):
    env, python, args = animal
    others = Path("ObservationLogs/Observations_of_another_player.csv")
    others.parent.mkdir()
    others.write_text("kept")
    blocks = []

    def measure(_):
        descriptors = Path(f"/proc/{logged('pid')[-1]['pid']}/fd").iterdir()
        blocks.extend(d.stat().st_blocks for d in descriptors if "Observations" in os.readlink(d))

    args |= {"camera": False}
    with others.open():
        train(env, python=python, env_arg=args, steps=3000, envs=1, callback=measure, overlap=False)
    assert 0 < max(blocks) * 512 < 1100 * 601
    assert (list(others.parent.iterdir()), others.read_text()) == ([others], "kept")
    train(env, python=python, env_arg=args | {"csv_log": True}, steps=8, envs=1, out="kept")
    assert len(list(others.parent.iterdir())) == 2


def test_an_old_player_gets_the_least_version(animal, train):
    env, python, args = animal
    with pytest.raises(outpace.UsageError, match=r"channels last.*player 4.3.0 or later"):
        train(env, python=python, env_arg=args | {"args": "--channels-last"}, envs=1)


def test_animal_ai_conforms_and_the_doctor_examines_it(animal):
    assert_conforms_and_is_examined(*animal)

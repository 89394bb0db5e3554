"""CARLA's real client, against a stand-in server."""

import contextlib
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import outpace
import standins
from helpers import command, wait_for
from outpace.collect.worker_pool import WorkerPool
from outpace_worker.envs.slots import ENDED, TERMINATED
from outpace_worker.simulators.carla_server import free_ports
from simulated import (
    assert_conforms_and_is_examined,
    assert_none_is_left,
    killing_at,
    logged,
    open_workers,
    real_client,
    stepped,
)
from standins import carla_facts, carla_server

pytestmark = pytest.mark.integration
EXPERT = "outpace_worker.simulators.lane_following:expert"
ORIGINAL_STATE = {"actors": [], "settings": [False, False, [], 10]}
TASK = """
import numpy as np

SENSORS = {"far": {"type": "sensor.camera.depth", "image_size_x": 40}, "own": {
    "type": "sensor.camera.rgb", "at": [0, 0, 9], "read": lambda image: np.float32([image.frame])}}

def pay(drive):
    return 100 * drive.steer, drive.speed > 1
"""


@pytest.fixture
def python(monkeypatch):
    return real_client("carla", monkeypatch)


def name_of(*servers):
    return "carla:" + ",".join(f"127.0.0.1:{server.port}" for server in servers)


def is_restored(server):
    return carla_facts(server.port).items() >= ORIGINAL_STATE.items()


def test_the_expert_keeps_its_lane_and_is_cloned_under_the_clients_interpreter(python, train):
    with carla_server() as server:
        settings = {"python": python, "env_arg": {"sensors": {}}, "max_episode_steps": 300}
        run = train(name_of(server), expert=EXPERT, steps=3000, **settings)
        assert run.expert_return > 240
        assert outpace.evaluate(run, episodes=3).mean_return > 0.9 * run.expert_return


def test_lane_following_is_learnt_and_a_crashed_server_is_relaunched(python, train):
    env = "carla:" + standins.program("CarlaUE4.sh", "carla", "carla_server.py")
    args = {"sensors": {}, "timeout": 3, "tick_seconds": 0.1}
    run = train(
        env,
        python=python,
        env_arg=args,
        steps=20_000,
        max_episode_steps=100,
        callback=killing_at(2000),
    )
    assert run.restarts == 1
    assert outpace.evaluate(run, episodes=3).mean_return > 60
    assert "-RenderOffScreen" in logged("args")[0]["args"]
    assert_none_is_left()


def test_each_frame_has_the_right_tick_and_size_and_a_collision_ends_the_episode(python):
    with (
        carla_server("--jitter=0.02") as server,
        open_workers(name_of(server), python, image_size=(18, 32)) as workers,
    ):
        pool = WorkerPool(workers, lock_step=True)
        pool.reset(0)
        assert (workers.spec.images[0].shape, workers.spec.images[0].resize) == ((18, 32, 3), ())
        while not (status := stepped(pool, [0.6, 1.0]) & ENDED):
            frame, speed = carla_facts(server.port)["frame"], pool.slots.current.vector[0, 0]
            red, green, blue = pool.slots.current.images[0][0, 0, 0]
            assert (red, blue, green >= round(10 * speed) - 1) == (frame % 256, 10, True)
        assert (status, pool.slots.reward[0]) == (TERMINATED, -10)
        assert pool.slots.final.vector[0, 1] > 1.5  # The car is off to the right.
        assert pool.slots.final_info[0]["crossings"] > 0
        assert pool.slots.final_info[0]["collided"]
        assert pool.slots.current.vector[0, :3] == pytest.approx([0, 0, 0], abs=0.01)
        stepped(pool, [0, 1.0])
        assert pool.slots.reward[0] > 0  # No event is left from the episode before.
        facts = carla_facts(server.port)
    assert (facts["spawns"], facts["loads"], facts["settings"]) == (4, 0, [True, False, [0.05], 10])


def test_drifting_into_the_next_lane_ends_the_episode(python):
    with carla_server() as server, open_workers(name_of(server), python, sensors={}) as workers:
        pool = WorkerPool(workers, lock_step=True)
        pool.reset(0)
        next(step for step in range(200) if stepped(pool, [-0.15, 0.5]) & ENDED)
        speed, offset = pool.slots.final.vector[0, :2]
        assert (speed > 3, offset) == (True, pytest.approx(-2.4, abs=0.15))
        assert (pool.slots.reward[0], pool.slots.final_info[0]["collided"]) == (-10, False)


def test_a_large_map_has_ground_under_the_car(python):
    args = {"sensors": {}, "town": "Town12"}
    with carla_server() as server, open_workers(name_of(server), python, **args) as workers:
        pool = WorkerPool(workers, lock_step=True)
        pool.reset(0)
        stepped(pool, [0, 1.0])
        assert pool.slots.current.vector[0, 0] > 0


def test_a_server_that_answers_before_its_world_runs_is_waited_for(python):
    env = "carla:" + standins.program("CarlaUE4.sh", "carla", "carla_server.py", "--loading=6")
    with open_workers(env, python, sensors={}, timeout=2) as workers:
        assert workers.spec.observations[0].shape == (6,)


def test_the_reward_and_the_sensors_can_be_replaced(python):
    Path("task.py").write_text(TASK)
    args = {"sensors": "task.py:SENSORS", "reward": "task.py:pay", "town": "Loop"}
    with carla_server() as server, open_workers(name_of(server), python, **args) as workers:
        shapes = {field.path[0]: field.shape for field in workers.spec.observations}
        assert shapes == {"far": (84, 40, 1), "own": (1,), "state": (6,)}
        pool = WorkerPool(workers, lock_step=True)
        pool.reset(0)
        assert [stepped(pool, [0.25, 1.0]) & ENDED for _ in range(3)] == [0, 0, TERMINATED]
        assert (pool.slots.reward[0], carla_facts(server.port)["loads"]) == (25, 1)


@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL", "worker killed"])
def test_servers_are_restored_however_the_run_ends(ending, python):
    with carla_server() as first, carla_server() as second:
        options = (
            "--env-arg=sensors={}",
            "--env-arg=tick_seconds=0.15",
            "--plan=central",
            "--out=run",
        )
        with subprocess.Popen(
            command("train", name_of(first, second), "--python", python, *options)
        ) as trainer:
            try:
                wait_for(Path("run/metrics.csv").exists)
                for server in (first, second):
                    assert carla_facts(server.port)["settings"] == [True, True, [0.15], 15]
                if ending == "worker killed":
                    workers = psutil.Process(trainer.pid).children(recursive=True)
                    for worker in (w for w in workers if w.cmdline()[0] == python):
                        worker.kill()
                    wait_for(
                        lambda: all(carla_facts(s.port)["spawns"] == 6 for s in (first, second))
                    )
                    assert len(carla_facts(first.port)["actors"]) == 3
            finally:
                trainer.send_signal(getattr(signal, ending, signal.SIGTERM))
        wait_for(lambda: is_restored(first) and is_restored(second), seconds=20)


def test_training_goes_on_when_a_listed_server_comes_back(python, train):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(carla_server())]

        def replace_server(update):
            if len(servers) == 1:
                servers[0].kill()
                servers[0].wait()
                servers.append(stack.enter_context(carla_server(port=servers[0].port)))

        args = {"sensors": {}, "timeout": 2}
        run = train(
            name_of(*servers), python=python, env_arg=args, steps=1500, callback=replace_server
        )
        assert (run.steps, run.restarts, is_restored(servers[1])) == (1500, 1, True)


def test_a_failed_start_names_the_fix_and_leaves_the_server_unchanged(python, train):
    def error_from(env, **args):
        with pytest.raises(outpace.OutpaceError) as caught:
            train(env, python=python, env_arg=args)
        return str(caught.value)

    assert "Start one with: CarlaUE4.sh" in error_from(f"carla:127.0.0.1:{free_ports()}", timeout=1)
    assert "no CARLA server at" in error_from("carla:CarlaUE4.sh")
    with carla_server("--version=0.9.13") as server:
        assert "pip install carla==0.9.13" in error_from(name_of(server))
    with carla_server() as server:
        env = name_of(server)
        assert "Did you mean 'sensor.camera.rgb'" in error_from(
            env, sensors={"a": "sensor.camera.rbg"}
        )
        assert "only Loop, Ring" in error_from(env, town="Town03")
        assert "Use --set action_repeat" in error_from(env, tick_seconds=0.5)
        assert "Give a function" in error_from(env, reward=5)
        bad_position = {"a": {"type": "sensor.camera.rgb", "at": [1, 2]}}
        assert "Give 3 numbers" in error_from(env, sensors=bad_position)
        assert is_restored(server)
        with open_workers(env, python):
            assert "Another client is driving" in error_from(env)
            assert len(carla_facts(server.port)["actors"]) == 4


def test_carla_passes_check_and_the_doctor(python):
    env = "carla:" + standins.program("CarlaUE4.sh", "carla", "carla_server.py")
    assert_conforms_and_is_examined(env, python, {})

"""Habitat-Lab's real task, measures and datasets, over a stand-in for its simulator."""

import json
import os
import subprocess
import sysconfig
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import outpace
import standins
from outpace.collect.worker_pool import WorkerPool
from outpace_worker.envs.slots import ENDED, TERMINATED, TRUNCATED
from simulated import (
    assert_conforms_and_is_examined,
    killing_at,
    logged,
    open_workers,
    real_client,
    stepped,
)

pytestmark = pytest.mark.integration
ENV = f"habitat:{standins.POINTNAV}"
STOP, FORWARD, LEFT = 0, 1, 2
BLIND = "habitat.gym.obs_keys=[pointgoal_with_gps_compass]"
OWN_ENV = """
import habitat

class Walk(habitat.RLEnv):
    def get_reward_range(self): return 0, 7
    def get_reward(self, observations): return 7
    def get_done(self, observations): return False
    def get_info(self, observations): return {}
"""


@pytest.fixture
def python(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", standins.HABITAT_PATH)
    return real_client("habitat", monkeypatch)


def test_pointnav_is_learnt_with_split_scenes_despite_a_crash(python, train):
    blind = [*standins.habitat_overrides("."), BLIND]
    run = train(
        ENV,
        python=python,
        env_arg={"overrides": blind},
        steps=8000,
        envs=2,
        callback=killing_at(2000),
    )
    assert (run.restarts, run.info["success"] > 0.9, run.info["spl"] > 0.8) == (1, True, True)
    scenes = defaultdict(set)
    for entry in logged("scene"):
        scenes[entry["pid"]].add(int(Path(entry["scene"]).stem[-1]))
    assert {tuple(sorted(own)) for own in scenes.values()} == {(0, 2), (1, 3)}


def test_a_short_evaluation_visits_several_scenes(python, train):
    args = {"overrides": standins.habitat_overrides(".", episodes_each=60)}
    run = train(ENV, python=python, env_arg=args, steps=16, envs=1)
    Path("standin.log").unlink()
    outpace.evaluate(run, episodes=10)
    assert len({entry["scene"] for entry in logged("scene")}) >= 3


def test_stop_terminates_and_the_time_limit_truncates_in_the_users_own_env(python):
    Path("walk.py").write_text(OWN_ENV)
    args = {"config": standins.POINTNAV, "overrides": standins.habitat_overrides(".")}
    with open_workers("walk.py:Walk", python, **args) as workers:
        kinds = {field.path[0]: field.kind for field in workers.spec.observations}
        assert kinds == {"rgb": "image", "depth": "image", "pointgoal_with_gps_compass": "numbers"}
        pool = WorkerPool(workers, lock_step=True)
        pool.reset(0)
        endings = [stepped(pool, [LEFT]) & ENDED for _ in range(12)]
        assert endings == [0] * 11 + [TRUNCATED]
        for _ in range(round(4 * pool.slots.current.vector[0, 0])):
            stepped(pool, [FORWARD])
        assert (stepped(pool, [STOP]) & ENDED, pool.slots.reward[0]) == (TERMINATED, 7)
        assert [pool.slots.final_info[0][key] for key in ("success", "spl")] == pytest.approx(
            [1, 1]
        )
        assert np.shape(pool.call("render")[0]) == (16, 32, 3)


@pytest.mark.parametrize(
    ("env", "pinned", "gpus"), [(ENV, [], {0, 1}), ("walk.py:Walk", [], {0, 1}), (ENV, [0], {0})]
)
def test_instances_render_on_every_gpu_unless_one_is_named(
    env, pinned, gpus, python, train, monkeypatch
):
    Path("walk.py").write_text(OWN_ENV)
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A'; echo '  MIG 1g'; echo 'GPU 1: A'")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd(), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    overrides = [*standins.habitat_overrides("."), BLIND]
    overrides += [f"habitat.simulator.habitat_sim_v0.gpu_device_id={gpu}" for gpu in pinned]
    args = {"overrides": overrides} | ({} if env == ENV else {"config": standins.POINTNAV})
    train(env, python=python, env_arg=args, steps=16, envs=2, device="cpu")
    assert {entry["gpu"] for entry in logged("gpu")} == gpus


def test_the_configs_action_keys_and_goal_keys_are_honoured(python):
    keys = [
        "habitat.gym.obs_keys=[depth]",
        "habitat.gym.desired_goal_keys=[pointgoal_with_gps_compass]",
        "habitat.gym.action_keys=[turn_left,move_forward]",
    ]
    with open_workers(ENV, python, overrides=[*standins.habitat_overrides("."), *keys]) as workers:
        observed = {field.path[0] for field in workers.spec.observations}
        assert (observed, workers.spec.branches) == ({"depth", "pointgoal_with_gps_compass"}, [2])
        pool = WorkerPool(workers, lock_step=True)
        pool.reset(0)
        distance = pool.slots.current.vector[0, 0]
        assert not stepped(pool, [0]) & ENDED  # The first choice is forward, and not STOP.
        assert pool.slots.current.vector[0, 0] == pytest.approx(distance - 0.25)


def test_an_unknown_action_gets_a_suggestion(python, train):
    overrides = [*standins.habitat_overrides("."), "habitat.gym.action_keys=[turn_lft]"]
    with pytest.raises(outpace.UsageError, match="Did you mean 'turn_left'"):
        train(ENV, python=python, env_arg={"overrides": overrides}, steps=16, envs=1)


def test_one_env_under_the_trainers_own_interpreter_needs_no_worker(python):
    """Habitat's interpreter imports the packages that it lacks from this one."""
    code = f"""
import site; site.addsitedir({sysconfig.get_path("purelib")!r})
import outpace
args = dict(overrides={standins.habitat_overrides(".", side=64)!r})
print(outpace.train({ENV!r}, env_arg=args, envs=1, steps=64, plan="inline").to_json())
"""
    run = json.loads(subprocess.check_output([python, "-c", code]))
    assert (run["plan"]["workers"], len({entry["pid"] for entry in logged("scene")})) == (0, 1)
    two_instances = code.replace("envs=1", "envs=2")  # A process holds only one simulator.
    run = json.loads(subprocess.check_output([python, "-c", two_instances]))
    assert run["plan"]["workers"] == 2


def test_a_missing_dataset_names_the_fix(python, train):
    with pytest.raises(outpace.UsageError, match=r"its data_path .* or its scenes_dir .* Download"):
        train(ENV, python=python)


def test_habitat_passes_check_and_the_doctor(python):
    assert_conforms_and_is_examined(ENV, python, {"overrides": standins.habitat_overrides(".")})

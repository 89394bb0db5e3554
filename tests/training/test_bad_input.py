"""Each message names the cause and the fix, and nothing is lost."""

import os
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import outpace
from envs import Endless, Faulty, Quiz, picture_quiz
from helpers import ENVS, latest, metrics
from outpace import OutpaceError, UsageError


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("NaN", r"observation\['arm'\]\['angles'\]\[2\] is nan.*finite number"),
        ("infinity", r"observation\['arm'\]\['angles'\]\[1\] is -inf"),
        ("shape", r"\['angles'\] has shape \(1,\), but the observation space says \(3,\)"),
        ("text", r"\['angles'\] is \['a', 'b', 'c'\], not numbers"),
        ("missing", r"observation\['gear'\] is missing"),
        ("reward", "the reward is nan"),
        ("rewards", r"the reward is array.*one number"),
        ("short", r"step\(\) returned 3 values"),
    ],
)
@pytest.mark.parametrize("at", [23, 24], ids=["mid-episode", "final-observation"])
def test_a_fault_names_its_instance_step_and_field_and_is_never_trained_on(
    train, fault, message, at
):
    with pytest.raises(OutpaceError, match=rf"Env 1, at its step {at} .*{message}"):
        train(partial(Faulty, fault, at), envs=2, rollout_steps=20, out="run")
    saved = latest("run")
    assert saved.steps == int(metrics("run")[-1]["steps"]) == 40
    arrays = saved.snapshot.weights | saved.snapshot.normalizer.to_tensors() | saved.optimizer
    assert all(np.isfinite(array).all() for array in arrays.values())
    assert outpace.resume("run", env=partial(Faulty, None), steps=80, quiet=True).steps == 80


def test_a_nan_in_a_vector_env_or_an_image_is_found_too(train):
    with pytest.raises(OutpaceError, match=r"Env 1, at its step 3 .*\[2\] is nan"):
        train(VectorWrapper(SyncVectorEnv([partial(Faulty, "NaN", 3, i) for i in range(3)])))
    with pytest.raises(
        OutpaceError, match="Env 0, at its first reset: a pixel of observation is nan"
    ):
        train(lambda: Quiz(Box(0, 1, (20, 20, 1)), lambda _: np.full((20, 20, 1), np.nan)))


def test_values_out_of_bounds_get_one_warning_and_a_later_nan_is_still_caught(train, capsys):
    def poison(update):
        if update.steps >= 200:
            update.call("__setattr__", "fault", "NaN")

    with pytest.raises(OutpaceError, match="is nan"):
        train(partial(Faulty, "large"), envs=2, rollout_steps=50, callback=poison)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "['angles'][1] is 7, outside its declared bounds [-1, 1]" in warning


def needs_an_extra():
    raise gymnasium.error.DependencyNotInstalled('run `pip install "gymnasium[box2d]"`')


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPol-v1", {}, "no env 'CartPol-v1'. Did you mean 'CartPole-v1'"),
        (f"{ENVS}:Countr", {}, "Did you mean 'Counter'"),
        (ENVS, {}, r"which class or function.*envs.py:\w+$"),
        (ENVS.replace("envs.py", "env.py") + ":Counter", {}, "no file.*Did you mean 'envs.py'"),
        ("no_such_module:Env", {}, "No module named 'no_such_module'.*Install"),
        (f"{ENVS}:MIXED_ACTIONS", {}, "is not an env"),
        (lambda: None, {}, "NoneType with no step"),
        (None, {}, "which env"),
        (needs_an_extra, {}, r"gymnasium\[box2d\]"),
        (Endless, {"env_arg": {"rewrd": 1}}, "no argument 'rewrd'. Did you mean 'reward'"),
        ("CartPole-v1", {"env_arg": ["g=1"]}, "no argument 'g'.*render_mode"),
        (Faulty, {}, "--env-arg fault=VALUE"),
        (Endless, {"learning_rat": 1}, "Did you mean 'learning_rate'"),
        (Endless, {"ent_coef": 1}, "Did you mean 'entropy'"),
        (Endless, {"set": ["gamma"]}, "KEY=VALUE"),
        (Endless, {"gamma": 1.5}, "gamma must be a number from 0 to 1, not 1.5"),
        (Endless, {"algo": "pop"}, "must be auto, ppo"),
        (Endless, {"device": "cuda:99"}, "no device 'cuda:99'"),
        (Endless, {"minibatch": 64, "rollout_steps": 32}, "more than rollout_steps"),
        (Endless, {"envs": 4, "max_copies": 2}, "max_copies"),
        (Endless(), {"envs": 4}, "ready-made as 1"),
        (Endless, {"rollout_steps": "900000M"}, "GB of memory.*Lower rollout_steps"),
        (Endless, {"hidden": [10**6, 10**6]}, "GB for the network"),
        (picture_quiz, {"rollout_steps": "9000M"}, "image_size"),
        (picture_quiz, {"backend": "compiled", "cnn": "nature"}, "Nature CNN"),
        (Endless, {"init_from": "nowhere"}, "not a run folder"),
        (Endless, {"callback": "stop"}, "file.py:Name"),
        (Endless, {"set": ["gama=1"]}, "Did you mean 'gamma'"),
        (Endless, {"config": "nothing.yaml"}, "Cannot read the config"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_written(train, env, settings, message):
    with pytest.raises(UsageError, match=message):
        train(env, **settings, out="run")
    assert not Path("run").exists()


def test_train_with_resume_needs_a_folder(train):
    with pytest.raises(UsageError, match="needs --out"):
        train(Endless, resume=True, out=None)


def test_an_occupied_folder_is_refused_and_left_alone(train):
    Path("notes").mkdir()
    Path("notes/thesis.txt").write_text("mine")
    for out in ("notes", "notes/thesis.txt"):
        for resume in (False, True):
            with pytest.raises(UsageError, match="another --out"):
                train(Endless, out=out, resume=resume)
    assert [path.read_text() for path in Path("notes").iterdir()] == ["mine"]
    train(Endless, steps=100, out="run")
    with pytest.raises(UsageError, match=r"already holds a run.*--resume"):
        train(Endless, steps=200, out="run")
    assert latest("run").steps == 104


def test_a_file_given_with_no_name_gets_a_list_of_its_env_classes():
    Path("boats.py").write_text("from envs import Quiz\nclass Boat(Quiz): pass\nclass Oar: pass")
    with pytest.raises(UsageError, match=r"to use: \S*boats.py:Boat$"):
        outpace.train("boats.py", plan="inline")


def test_a_folder_of_runs_gets_the_newest_run_suggested():
    for age, name in enumerate(("runs/new", "runs/old")):
        Path(name).mkdir(parents=True)
        Path(name, "config.yaml").touch()
        os.utime(Path(name, "config.yaml"), (0, 100 - age))
    with pytest.raises(UsageError, match=r"holds runs.*runs/new$"):
        outpace.load("runs")

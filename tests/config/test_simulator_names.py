"""What a simulator's name means for paths and for the number of env instances."""

import os
from pathlib import Path

import pytest

import outpace
from outpace.config import defaults, stored
from outpace.training.user_settings import merge_settings


def test_an_envs_config_file_is_found_again_from_another_folder():
    Path("task.yaml").touch()
    for name, kept in (("task.yaml", str(Path("task.yaml").absolute())), ("easy", "easy")):
        given = merge_settings(None, None, {"config": name}, {"env": "task.py:Walk"})
        assert given["env_args"] == {"config": kept}


def test_paths_are_stored_so_that_a_run_resumes_from_any_folder():
    here = os.getcwd()
    assert stored.name_of("unity:builds/Game") == f"unity:{here}/builds/Game"
    for name in ("unity:editor", "carla:a:2000,b:2000", "habitat:benchmark/nav/x.yaml"):
        assert stored.name_of(name) == name
    args = merge_settings(None, None, ["arena=a.yml", "reward=r.py:pay"], {"env": "animalai:p"})[
        "env_args"
    ]
    assert args == {"arena": f"{here}/a.yml", "reward": f"{here}/r.py:pay"}


def test_each_listed_server_gets_one_instance_and_no_more():
    assert defaults.before_launch({"env": "carla:a:2000, b:2000"}).envs == 2
    assert defaults.before_launch({"env": "carla:a:2000,b:2000", "eval_every": 9}).envs == 1
    for env, message in (("unity:editor", "Build a player"), ("carla:a:1,a:1", "a server twice")):
        with pytest.raises(outpace.UsageError, match=message):
            outpace.train(env, envs=2)


@pytest.mark.parametrize(
    ("env", "package"),
    [("unity:x", "mlagents-envs==1.1.0"), ("habitat:x", "habitat-lab"), ("carla:x:1", "carla==")],
)
def test_a_missing_client_gets_what_to_install_and_where(env, package, train):
    with pytest.raises(outpace.UsageError, match=f"Python 3.* cannot import .*{package}.*--python"):
        train(env)

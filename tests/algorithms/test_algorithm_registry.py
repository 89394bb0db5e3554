"""An algorithm is one unit: one file and one line in the registry are enough to add it."""

import ast
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Discrete

import outpace
from envs import Anything, Quiz
from outpace.config import algorithms, defaults
from outpace.config.schema import Settings
from outpace.tools.tune.space import Space
from outpace_worker.envs.spaces import read_spec

SOURCE = Path(__file__).parents[2] / "src"
QUIZ = partial(Quiz, Box(0, 1, (1,)), np.atleast_1d)  # It pays 1 for naming the bit that it shows.


@pytest.fixture
def _toys(monkeypatch):
    for name in ("toy_reinforce", "toy_dqn"):
        monkeypatch.setitem(algorithms.REGISTRY, name, name)


@pytest.mark.usefixtures("_toys")
@pytest.mark.parametrize(
    ("algo", "plan", "backend"),
    [
        ("toy_reinforce", "inline", "auto"),
        ("toy_dqn", "inline", "torch"),
        ("toy_dqn", "actors", "auto"),
    ],
)
def test_an_algorithm_in_one_file_trains_resumes_and_exports(train, algo, plan, backend):
    workers = {"workers": 1} if plan == "actors" else {}
    settings = {"plan": plan, "backend": backend, "lr_schedule": "constant", **workers}
    run = train(QUIZ, algo=algo, steps=64, envs=4, **settings)
    run = outpace.resume(run, steps=2000, env=QUIZ, quiet=True)
    assert (run.steps, run.plan["kind"]) == (2000, plan)
    assert run.mean_return > 0.9  # These actions were chosen where the plan acts.

    policy = outpace.load(run, sample=False)
    assert [policy.act([bit]) for bit in (0, 1)] == [0, 1]
    assert policy.value([1]) == pytest.approx(1, abs=0.2)

    outpace.export(policy, "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    assert session.run(None, {"observation": np.float32([[0], [1]])})[0].tolist() == [0, 1]


@pytest.mark.usefixtures("_toys")
def test_an_algorithm_brings_its_own_settings_checks_and_search_space(train):
    keys = {setting.key for setting in outpace.settings("toy_dqn")}
    assert keys & {"target_rate", "n_step", "clip"} == {"target_rate"}
    with pytest.raises(outpace.UsageError, match="Toy DQN has no use for n_step"):
        train(QUIZ, algo="toy_dqn", n_step=2)
    with pytest.raises(outpace.UsageError, match=r"one Discrete action.*ppo, impala or"):
        train(Anything, algo="toy_dqn")
    spec = read_spec(Box(0, 1, (1,)), Discrete(2))
    config = defaults.resolve(Settings.of({"algo": "toy_dqn"}), spec, None, False)
    searched = Space({}, config, config, {}, False).dimensions
    assert set(searched) == {"learning_rate", "gamma", "hidden", "target_rate"}


@pytest.mark.parametrize("is_only_own", [False, True])
def test_a_search_leaves_no_trials_network_to_the_planner(is_only_own):
    spec = read_spec(Box(0, 1, (1,)), Discrete(2))
    config = defaults.resolve(Settings.of({"algo": "sac"}), spec, None, False)
    space = Space({"algo": "sac"}, config, config, {}, is_only_own)
    for _, settings in (space.first(), space.defaults()):
        assert space.all_settings(settings)["hidden"] == config.hidden


def test_an_unknown_name_is_an_error():
    with pytest.raises(outpace.UsageError, match=r"no algo .toy_dqn.*--algo ppo, "):
        _ = Settings(algo="toy_dqn").algorithm


def test_only_the_registry_names_an_algorithm_by_string():
    found = set()
    for path in SOURCE.rglob("*.py"):
        for statement in ast.parse(path.read_bytes()).body:
            parts = statement.body if isinstance(statement, ast.ClassDef) else [statement]
            for part in parts:
                strings = {n.value for n in ast.walk(part) if isinstance(n, ast.Constant)}
                if strings & algorithms.REGISTRY.keys():
                    first_name = ast.unparse(part).removeprefix("def ").replace("(", " ").split()[0]
                    found.add((path.relative_to(SOURCE).as_posix(), first_name.rstrip(":")))
    assert found == {
        ("outpace/config/algorithms.py", "REGISTRY"),
        ("outpace/config/algorithms.py", "AUTO_CHOICES"),
        ("outpace/config/stored.py", "_IN_FORMAT_1"),
        ("outpace/run/format_1.py", "upgrade"),
        ("outpace/config/schema.py", "_NEAREST_ALGO"),  # Hints for other libraries' names.
        ("outpace/config/mlagents_behavior.py", "__init__"),
    }


def test_listing_the_settings_imports_neither_numba_nor_pytorch():
    script = (
        "import sys, outpace\n"
        "from outpace.config.algorithms import REGISTRY\n"
        "for name in REGISTRY: outpace.settings(name)\n"
        "assert not {'numba', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

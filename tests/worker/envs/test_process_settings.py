"""An env in the trainer's process may change that process, and training does not mind."""

import os
import random
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import outpace
from envs import Endless, Quiz, picture
from helpers import latest, same_arrays


def settings():
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        np.geterr(),
        os.getcwd(),
    )


def meddle():
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    np.seterr(all="raise")
    os.chdir(Path(__file__).parent)


@pytest.fixture(autouse=True)
def _put_back():
    errors = np.geterr()
    yield
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    torch.set_grad_enabled(True)
    np.seterr(**errors)


class Physics(Quiz):
    """It relies on its own settings at every step, and seeds the global generators anew."""

    def __init__(self, algo, meddles):
        super().__init__(
            Dict(image=Box(0, 255, (20, 24, 3), np.uint8), tiny=Box(0, 1, (1,), np.float64)),
            lambda bit: {"image": picture(bit), "tiny": [1e-200 * bit]},
            Box(-1, 1, (1,)) if algo == "sac" else None,
            lambda bit, action: float(bit * np.sum(action)),
        )
        self.meddles = meddles
        if meddles:
            meddle()
        self.settings = settings()

    def step(self, action):
        assert settings() == self.settings
        if self.meddles:
            random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return super().step(action)


@pytest.mark.parametrize(
    "given",
    [
        {"algo": "ppo", "recurrent": True, "rollout_steps": 16},
        {"algo": "sac", "learning_starts": 16, "update_ratio": 0.25},
        {"algo": "rainbow", "learning_starts": 16, "update_ratio": 0.25},
    ],
    ids=lambda given: given["algo"],
)
def test_an_envs_settings_change_neither_what_is_learnt_nor_the_callers_process(train, given):
    def trained(meddles, out):
        env = partial(Physics, given["algo"], meddles)
        train(env, steps=32, envs=2, minibatch=8, hidden=[8], deterministic=True, out=out, **given)
        return latest(out).snapshot.weights

    before = settings()
    assert same_arrays(trained(False, "plain"), trained(True, "meddled"))
    assert settings() == before


def test_a_policy_acts_and_is_exported_alike_under_the_callers_settings(train, tmp_path):
    run = train(partial(Physics, "sac", False), steps=8, recurrent=True)
    observation = {"image": picture(1), "tiny": [0.0]}

    def results():
        outpace.export(run, tmp_path / "policy.onnx")
        return outpace.load(run).act(observation).tolist(), (
            tmp_path / "policy.onnx"
        ).stat().st_size

    plain = results()
    meddle()
    assert results() == plain


def test_what_an_envs_first_import_sets_is_there_for_its_next_run(train, monkeypatch, tmp_path):
    Path("double_sim.py").write_text("import torch; torch.set_default_dtype(torch.float64)")
    monkeypatch.syspath_prepend(tmp_path)

    def make():
        __import__("double_sim")
        assert torch.get_default_dtype() == torch.float64
        return Endless()

    assert train(make, steps=8, recurrent=True).steps == train(make, steps=8).steps


@pytest.mark.parametrize("how", [sys.exit, partial(sys.exit, 3), partial(sys.exit, "bye")])
def test_an_env_may_quit_as_it_closes(train, how):
    closed = []

    class Quits(Endless):
        def close(self):
            closed.append(self)
            how()

    assert train(Quits, steps=8, envs=2).stopped_by == "steps"
    assert len(closed) >= 2

"""An env may change the settings of the trainer's process without affecting training."""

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


def change_settings():
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    np.seterr(all="raise")
    os.chdir(Path(__file__).parent)


@pytest.fixture(autouse=True)
def _restore_settings():
    errors = np.geterr()
    yield
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    torch.set_grad_enabled(True)
    np.seterr(**errors)


class Physics(Quiz):
    """Needs its own process settings at every step, and reseeds the global generators."""

    def __init__(self, algo, changes_settings):
        super().__init__(
            Dict(image=Box(0, 255, (20, 24, 3), np.uint8), tiny=Box(0, 1, (1,), np.float64)),
            lambda bit: {"image": picture(bit), "tiny": [1e-200 * bit]},
            Box(-1, 1, (1,)) if algo == "sac" else None,
            lambda bit, action: float(bit * np.sum(action)),
        )
        self.changes_settings = changes_settings
        if changes_settings:
            change_settings()
        self.settings = settings()

    def step(self, action):
        assert settings() == self.settings
        if self.changes_settings:
            random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return super().step(action)


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "ppo", "recurrent": True, "rollout_steps": 16},
        {"algo": "sac", "learning_starts": 16, "update_ratio": 0.25},
        {"algo": "rainbow", "learning_starts": 16, "update_ratio": 0.25},
    ],
    ids=lambda options: options["algo"],
)
def test_an_envs_settings_change_neither_what_is_learnt_nor_the_callers_process(train, options):
    def trained(changes_settings, out):
        env = partial(Physics, options["algo"], changes_settings)
        train(
            env, steps=32, envs=2, minibatch=8, hidden=[8], deterministic=True, out=out, **options
        )
        return latest(out).snapshot.weights

    before = settings()
    assert same_arrays(trained(False, "plain"), trained(True, "changed"))
    assert settings() == before


def test_acting_and_export_do_not_depend_on_the_callers_settings(train, tmp_path):
    run = train(partial(Physics, "sac", False), steps=8, recurrent=True)
    observation = {"image": picture(1), "tiny": [0.0]}

    def results():
        outpace.export(run, tmp_path / "policy.onnx")
        return outpace.load(run).act(observation).tolist(), (
            tmp_path / "policy.onnx"
        ).stat().st_size

    plain = results()
    change_settings()
    assert results() == plain


def test_a_setting_that_an_import_changed_is_kept_for_the_next_run(train, monkeypatch, tmp_path):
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

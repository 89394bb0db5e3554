"""Calling an env's `render()`."""

from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from outpace_worker.capture.render import Renderer


def renderer_for(env):
    return Renderer([env], is_vector=False, is_native=False, marker=Path("marker"))


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (SimpleNamespace(), "no render() method"),
        (gymnasium.Env(), "no render() method"),
        (SimpleNamespace(render=lambda: None), "returned None"),
        (SimpleNamespace(render=lambda: np.zeros(5)), "shape (5,)"),
        (SimpleNamespace(render=lambda: 1 / 0), "raised ZeroDivisionError"),
        (SimpleNamespace(render=print, render_mode="human"), "render_mode is 'human'"),
        (SimpleNamespace(render=print, metadata={"render_modes": ["ansi"]}), "only as ansi"),
    ],
)
def test_a_failed_render_gives_its_reason(env, reason):
    renderer = renderer_for(env)
    assert renderer.render(0, preserve_rng=False) is None
    assert reason in renderer.render_problem


def test_an_env_with_no_render_mode_gets_one_only_for_the_call():
    env = gymnasium.make("CartPole-v1")
    env.reset()
    assert renderer_for(env).render(0, preserve_rng=False).shape == (400, 600, 3)
    assert env.render_mode is None

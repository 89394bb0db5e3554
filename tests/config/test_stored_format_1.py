from pathlib import Path

import pytest
from gymnasium.spaces import Box

from envs import Anything
from helpers import open_pool
from outpace.config import defaults, stored
from outpace.config.schema import Settings


def test_a_run_of_the_first_release_gets_none_of_the_later_defaults():
    """Its rollout sizes were planned, so a resumed run fills them in again."""
    Path("config.yaml").write_text("format: 1\nenv: My-v0\nalgo: ppo\nseed: 0\ngamma: 0.99\n")
    spec = open_pool(lambda: Anything(Box(-1, 1, (100,)), Box(-1, 1, (2,)))).spec
    config = defaults.resolve(Settings.of(stored.read(Path("config.yaml"))), spec, None, False)
    assert (config.first_rollout_steps, config.kept_rollouts, config.input_decay) == (256, 1, 0)
    assert (config.target_kl, config.stall_recovery) == (None, False)
    assert config.initial_std == pytest.approx(0.61, abs=0.01)

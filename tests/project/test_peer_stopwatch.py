"""The stopwatch that times every library in `benchmarks.peers`."""

import gymnasium
import pytest
from gymnasium.spaces import Discrete

from benchmarks.peers import stopwatch
from benchmarks.peers.stopwatch import StepLog, Stopwatch


class RewardIsAction(gymnasium.Env):
    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, float(action), self.steps == 2, False, {}


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Two env instances take turns at steps of one second, with a pause after each rollout."""
    now = [500.0]
    monkeypatch.setattr(stopwatch, "monotonic", lambda: now[0])

    def play(actions, rollout_steps=10, pauses=()):
        envs, pauses = [Stopwatch(RewardIsAction(), tmp_path) for _ in range(2)], list(pauses)
        for env in envs:
            env.reset()
        for done, action in enumerate(actions, 1):
            if envs[done % 2].step(action)[2]:
                envs[done % 2].reset()
            now[0] += 1 + (pauses.pop(0) if pauses and done % rollout_steps == 0 else 0)
        return StepLog(tmp_path)

    return play


def test_a_rate_counts_each_update_once_and_leaves_out_the_first(play):
    assert play([0] * 45, pauses=[1000, 30, 30, 30]).whole_cycles(10) == (20, 20 + 2 * 30)


def test_there_is_no_rate_before_the_second_update_is_over(play):
    assert play([0] * 22).whole_cycles(10) is None


def test_a_goal_is_the_mean_of_the_last_hundred_episodes_of_all_instances(play):
    log = play([1] * 100 + [0] * 200 + [1] * 300)  # Fifty good episodes are not enough.
    assert log.steps[log.first_at(1.5)] == 300 + 2 * 75 + 1
    assert log.first_at(2.1) is None

"""An env may return PyTorch tensors in place of arrays."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import outpace
from envs import Counter, ScriptedEnv, TwoEnvVector, picture
from helpers import collector_for, open_pool
from outpace import OutpaceError


class OnDevice(torch.Tensor):
    """Acts like a GPU tensor, which NumPy cannot read until it is moved to the CPU."""

    def numpy(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def __array__(self, *args, **kwargs):
        self.numpy()

    def cpu(self):
        return self.as_subclass(torch.Tensor)


TENSORS = {
    "gradient": lambda x: torch.tensor(x, dtype=torch.float32, requires_grad=True) * 1,
    "bfloat16": lambda x: torch.tensor(x, dtype=torch.bfloat16),
    "device": lambda x: torch.tensor(x, dtype=torch.float32).as_subclass(OnDevice),
}


class TensorEnv(Counter):
    def __init__(self, kind):
        super().__init__()
        self.tensor = TENSORS[kind]

    def reset(self, *, seed=None, options=None):
        return [self.tensor(x) for x in super().reset()[0]], {}

    def step(self, action):
        *parts, info = super().step(action)
        info = {"success": self.tensor(1.0), "action_mask": self.tensor([0, 1, 1])}
        return *(self.tensor(np.float64(part)) for part in parts), info


@pytest.mark.parametrize("kind", TENSORS)
def test_tensors_are_read_wherever_an_env_returns_them(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        collector = collector_for(open_pool(partial(TensorEnv, kind)))
        rollout = collector.collect(6)
    assert [(e.reward, e.info) for e in collector.take_episodes()] == [(6, {"success": 1})] * 2
    assert rollout.observations.vector[:4, 2].tolist() == [0, 1, 2, 3]
    assert (rollout["terminated"].sum(), rollout["truncated"].sum()) == (1, 1)
    assert rollout.invalid_actions[1].tolist() == [True, False, False]


@pytest.mark.parametrize("kind", TENSORS)
def test_a_vector_env_may_return_tensors(kind):
    make = partial(
        ScriptedEnv, Box(0, 255, (20, 24, 3), np.uint8), lambda t: picture(0, bright=t, dtype=float)
    )
    env = TwoEnvVector(make, lambda parts: TENSORS[kind](np.stack(parts)))
    rollout = collector_for(open_pool(env)).collect(8)
    assert rollout.observations.images[0][:10, 0, 0, 0].tolist() == [t // 2 for t in range(10)]
    assert rollout["reward"].sum() == 8


def test_tensors_with_a_gradient_survive_a_delayed_action_and_outpace_vector(train):
    def make():
        return ScriptedEnv(Box(0, 9, (1,)), lambda _: TENSORS["gradient"]([3]))

    assert train(make, steps=8, envs=1, action_delay=1).steps >= 8
    envs = outpace.vector(make, 1)
    try:
        assert envs.reset()[0].tolist() == envs.step([0])[0].tolist() == [[3]]
    finally:
        envs.close()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((torch.zeros(1, device="meta"), 0.0, False, False, {}), r"cannot read what step\(\)"),
        (([0], 0.0, np.zeros(2, bool), False, {}), "terminated or truncated is.*one bool"),
    ],
)
def test_an_unreadable_result_is_not_reported_as_an_exception_of_the_env(result, message):
    env = ScriptedEnv(Box(0, 9, (1,)), lambda _: [0])
    env.step = lambda _: result
    with pytest.raises(OutpaceError, match=message) as caught:
        collector_for(open_pool(env)).collect(8)
    assert "raised" not in str(caught.value)

"""`critic_only`: the critic sees more than the actor does."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import outpace
from off_policy_cases import SMALL

IMAGE = Box(0, 255, (16, 16, 1), np.uint8)


class Peek(gymnasium.Env):
    """Pays 1 for repeating the cue, and 2 more for repeating the secret or if the luck is 1."""

    action_space = Discrete(2)
    observation_space = Dict(
        cue=Box(0, 1, (1,)), hidden=Dict(secret=Discrete(2, start=1), luck=Box(0, 1, (1,)))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = self.np_random.integers(2, size=3)
        return self.show(*self.bits), {}

    @staticmethod
    def show(cue, secret, luck):
        return {
            "cue": np.float32([cue]),
            "hidden": {"secret": secret + 1, "luck": np.float32([luck])},
        }

    def step(self, action):
        cue, secret, luck = self.bits
        reward = (action == cue) + 2 * (action == secret) + 2 * luck
        return self.show(*self.bits), float(reward), True, False, {}


class PeekAtImages(Peek):
    observation_space = Dict(cue=IMAGE, hidden=Dict(image=IMAGE, grid=Box(0, 1, (5, 5), np.int8)))

    @staticmethod
    def show(cue, secret, luck):
        cue, secret = (np.full(IMAGE.shape, 200 * bit, np.uint8) for bit in (cue, secret))
        return {"cue": cue, "hidden": {"image": secret, "grid": np.full((5, 5), luck, np.int8)}}


class OnlyTheCue(torch.nn.Module):
    def forward(self, parts):
        (cue,) = parts.values()
        return cue


CASES = {
    "ppo": (Peek, {"algo": "ppo", "steps": 6000}),
    "ppo-torch-gru": (Peek, {"algo": "ppo", "steps": 6000, "recurrent": True, "frame_stack": 2}),
    "ppo-encoder": (Peek, {"algo": "ppo", "steps": 6000, "encoder": OnlyTheCue}),
    "ppo-images": (PeekAtImages, {"algo": "ppo", "steps": 4000}),
    "ppo-images-torch": (PeekAtImages, {"algo": "ppo", "steps": 2000, "backend": "torch"}),
    "impala": (Peek, {"algo": "impala", "steps": 30_000}),
    "sac": (Peek, {"algo": "sac", "steps": 2500, "update_ratio": 0.5, **SMALL}),
    "sac-images": (PeekAtImages, {"algo": "sac", "steps": 2500, "update_ratio": 0.5, **SMALL}),
    "rainbow": (Peek, {"algo": "rainbow", "steps": 2500, "update_ratio": 0.25, **SMALL}),
}


@pytest.mark.parametrize(("env", "settings"), CASES.values(), ids=CASES)
def test_the_actor_neither_sees_nor_needs_what_the_critic_uses(train, env, settings):
    run = train(env, critic_only=["hidden"], **settings)
    policy = outpace.load(run, sample=False, encoder=settings.get("encoder"))

    def fresh(method, *args):
        policy.reset()
        return method(*args)

    # Evaluation gives the policy every part. With the secret, it would earn 3.5.
    rows = outpace.evaluate(policy, env, episodes=60, record="steps").rows
    assert len(rows) == 60
    for number in range(60):
        with np.load(f"steps/episode-{number:03}.npz") as record:
            assert record["action"][0] == record["observation/cue"].any()
    cues = [{"cue": env.show(cue, 0, 0)["cue"]} for cue in (0, 1)]
    assert [fresh(policy.act, obs) for obs in cues] == [0, 1]
    assert fresh(policy.act, cues[1] | {"hidden": np.nan}) == 1
    if settings["algo"] != "rainbow":
        unlucky, lucky = (fresh(policy.value, env.show(1, 1, luck)) for luck in (0, 1))
        assert lucky - unlucky == pytest.approx(2, abs=0.7)

    outpace.export(policy, "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    inputs = {
        each.name: np.zeros((2, *each.shape[1:]), np.float32) for each in session.get_inputs()
    }
    assert inputs.keys() - {"state"} == {"observation.cue"}
    inputs["observation.cue"] = np.stack([obs["cue"] for obs in cues])
    assert session.run(["action"], inputs)[0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("env", "settings", "problem"),
    [
        (Peek, {"critic_only": "hiden.luck"}, "Did you mean 'hidden.luck'"),
        (Peek, {"critic_only": "[cue, hidden]"}, "leaves the actor nothing"),
        ("CartPole-v1", {"critic_only": "state"}, "Make it a Dict"),
        (PeekAtImages, {"critic_only": "hidden", "cnn": "nature"}, "with cnn=small or cnn=large"),
    ],
)
def test_keys_that_cannot_work_are_refused(train, env, settings, problem):
    with pytest.raises(outpace.UsageError, match=problem):
        train(env, **settings)


def test_a_policy_cannot_start_from_one_that_saw_other_parts(train):
    parent = train(Peek, steps=256)
    with pytest.raises(outpace.UsageError, match=r"the policy has critic_only=\[\]"):
        train(Peek, init_from=parent, critic_only="hidden")

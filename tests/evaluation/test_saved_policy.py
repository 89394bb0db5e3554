"""A saved policy plays as well as it trained, and `best` is not worse than `latest`."""

import json
import math
import os
import signal

import gymnasium
import numpy as np
import onnxruntime
import pytest
from aliased_env import ALIKE, Aliased
from gymnasium.spaces import Box, Discrete

import outpace
from helpers import cli, latest
from outpace.data.episode import Episode
from outpace.run.budget import Budget
from outpace.run.folder import RunFolder
from outpace.run.progress import Progress
from outpace.utils.format import actions


@pytest.fixture(autouse=True)
def _never_skip_the_final_check(monkeypatch):
    """A busy machine makes every env look expensive."""
    monkeypatch.setattr("outpace.evaluation.best._MAX_SECONDS", math.inf)


class RepeatBit(gymnasium.Env):
    """Repeat a bit, 10 times. Any answer earns `bonus` in an instance's first `easy` steps."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, easy=0, bonus=1.5, masks=False):
        self.easy, self.bonus, self.steps, self.flipped, self.reward_scale = (
            easy,
            bonus,
            0,
            False,
            1.0,
        )
        self.info = {"action_mask": np.array([True, False])} if masks else {}

    def flip(self, reward_scale):
        self.flipped, self.reward_scale = True, reward_scale

    def observe(self):
        self.bit = int(self.np_random.integers(2))
        return np.array([self.bit], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), self.info

    def step(self, action):
        self.steps += 1
        reward = self.reward_scale * ((action == self.bit) != self.flipped)
        reward = self.bonus if self.steps <= self.easy else reward
        return self.observe(), reward, False, self.steps % 10 == 0, self.info


def exported_actions(policy, count=4000, **options):
    outpace.export(policy, "policy.onnx", **options)
    session = onnxruntime.InferenceSession("policy.onnx")
    inputs = {"action_masks": np.ones((count, 2), np.float32)}
    inputs["observation"] = inputs["obs_0"] = np.ones((count, 1), np.float32)
    names = [port.name for port in session.get_outputs()]
    outputs = session.run(None, {port.name: inputs[port.name] for port in session.get_inputs()})
    return dict(zip(names, outputs, strict=True))


def interrupt_at(steps):
    return lambda update: update.steps >= steps and os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize(("plan", "continuous"), [("inline", True), ("actors", False)])
def test_a_policy_that_needs_its_randomness_keeps_it(train, continuous, plan):
    run = train(Aliased, env_arg={"continuous": continuous}, steps=10_000, plan=plan)
    assert run.sample
    assert "samples its actions" in str(run)
    for checkpoint in ("latest", "best"):
        evaluation = outpace.evaluate(run, episodes=100, checkpoint=checkpoint)
        assert evaluation.mean_return > -20
        assert "with sampled actions" in str(evaluation)
    assert outpace.evaluate(run, sample=False).mean_return == -200


def test_a_policy_that_needs_no_randomness_is_greedy(train):
    run = train(RepeatBit, steps=2000)
    policy = outpace.load(run)
    assert not run.sample
    assert actions(False) in repr(policy)
    assert {policy.act(ALIKE) for _ in range(200)} == {1}
    assert run.mean_return < outpace.evaluate(run).mean_return == 10


def test_an_interrupted_run_samples_since_it_could_not_check(train):
    with pytest.raises(KeyboardInterrupt):
        train(Aliased, callback=interrupt_at(3000), out="run")
    assert outpace.evaluate("run", episodes=100).mean_return > -20


def test_evaluations_during_training_sample_where_that_is_better(train):
    run = train(Aliased, steps=6000, eval_every=2000, eval_episodes=30, max_copies=1)
    assert run.best["mean_return"] > -20
    assert outpace.load(run).sample
    assert outpace.load(run, checkpoint="best").sample


@pytest.mark.parametrize(
    ("algo", "continuous"), [("ppo", False), ("ppo", True), ("sac", True), ("rainbow", False)]
)
def test_act_and_an_exported_file_sample_alike(train, algo, continuous):
    more = {} if algo == "ppo" else {"learning_starts": 250}  # So that much noise is left.
    run = train(Aliased, env_arg={"continuous": continuous}, algo=algo, steps=300, **more)
    policy = outpace.load(run, sample=False)
    greedy = policy.act(ALIKE)
    sampled = np.array([policy.act(ALIKE, sample=True) for _ in range(4000)])
    assert policy.act(ALIKE) == greedy
    assert sampled.std() > 0.2
    exported = exported_actions(policy, sample=True)["action"]
    assert (exported.mean(), exported.std()) == pytest.approx(
        (sampled.mean(), sampled.std()), abs=0.08
    )
    assert exported_actions(policy)["action"] == pytest.approx(np.ravel(greedy)[0], abs=1e-5)


def test_unity_gets_sampled_actions_beside_deterministic_ones(train):
    outputs = exported_actions(train(Aliased, steps=3000), format="unity")
    assert outputs["discrete_actions"].std() > 0.3
    assert outputs["deterministic_discrete_actions"].std() == 0


def test_the_command_line_can_force_greedy_or_sampled_actions(train):
    run = train(Aliased, steps=3000)
    evaluation = json.loads(cli("eval", run.path, "--no-sample", "--json").stdout)
    assert (evaluation["sample"], evaluation["mean_return"]) == (False, -200)
    assert "takes sampled actions" in cli("export", run.path, "--out", "p.onnx", "--sample").stdout


def test_the_final_check_is_skipped_when_it_would_be_expensive(train, monkeypatch):
    monkeypatch.setattr(
        "outpace.evaluation.best._MAX_SECONDS", 0.0
    )  # As if each step were expensive.
    env = RepeatBit()
    assert train(env, steps=1024).sample
    assert env.steps == 1024


def test_best_is_not_an_early_policy_that_had_an_easy_task(train):
    run = train(RepeatBit, env_arg={"easy": 20}, envs=64, steps=20_000)
    assert outpace.evaluate(run, RepeatBit, checkpoint="best", sample=False).mean_return == 10


def test_best_is_not_an_early_policy_after_an_interruption_either(train):
    with pytest.raises(KeyboardInterrupt):
        train(RepeatBit, env_arg={"easy": 20}, envs=64, callback=interrupt_at(20_000), out="run")
    assert outpace.evaluate("run", RepeatBit, checkpoint="best").mean_return > 9.5


def flip_at(steps, reward_scale):
    def callback(update):
        if not callback.is_done and update.steps >= steps:
            callback.is_done = update.call("flip", reward_scale)

    callback.is_done = False
    return callback


def flipped():
    env = RepeatBit()
    env.flip(1.0)
    return env


@pytest.mark.parametrize(
    "settings",
    [{}, {"eval_every": 1000, "max_copies": 9}, {"eval_every": 1000, "max_copies": 1}],
    ids=["no evaluation", "its own env", "training's envs"],
)
def test_best_follows_a_callback_that_changes_the_reward(train, settings):
    run = train(
        RepeatBit, steps=16_000, callback=flip_at(1500, reward_scale=0.5), entropy=0.1, **settings
    )
    assert outpace.evaluate(run, flipped, checkpoint="best", sample=False).mean_return == 10
    assert run.best["mean_return"] <= 5


def test_best_keeps_a_policy_that_really_was_better(train):
    def mislead(update):  # Training ends on the opposite task, and the check is on the first.
        is_flipped = 3000 <= update.steps < 12_000
        update.call("__setattr__", "flipped", is_flipped)
        update.call("__setattr__", "reward_scale", 0.5 if is_flipped else 1.0)

    run = train(RepeatBit, steps=12_000, callback=mislead, entropy=0.1)
    assert outpace.evaluate(run).mean_return == 0
    assert outpace.evaluate(run, checkpoint="best", sample=False).mean_return == 10
    assert RunFolder(run).checkpoints.best().steps < latest(run).steps


@pytest.mark.parametrize("checkpoint", ["latest", "best"])
def test_a_policy_that_trained_with_masks_does_not_act_without_one(train, checkpoint):
    run = train(RepeatBit, env_arg={"masks": True}, steps=1000)
    policy = outpace.load(run, checkpoint=checkpoint)
    with pytest.raises(outpace.UsageError, match="mask="):
        policy.act(ALIKE)
    assert policy.act(ALIKE, mask=[False, True]) == 1
    assert "action_mask" in [
        port["name"] for port in outpace.export(policy, "p.onnx").note["inputs"]
    ]


def test_until_return_ignores_the_first_and_shortest_episodes_of_many_instances():
    budget, progress = Budget(math.inf, math.inf, until_return=-7), Progress(plan={"envs": 512})
    short = Episode(trajectory=0, reward=-3.0, length=3, info={}, is_last=True)
    progress.add_episodes([short] * 512)
    assert budget.spent(progress) is None
    progress.add_episodes([short] * 1024)
    assert budget.spent(progress) == "return"

"""No masked action reaches an env, under any plan, and learning takes the masks into account."""

import re
import time
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import outpace
from helpers import metrics
from tasks import Dials, Shelf

slow = partial(pytest.param, marks=pytest.mark.integration)
OFF_POLICY = {"minibatch": 32, "learning_starts": 100, "deterministic": True}
BEST = 4 * (4 / 2 + 3 / 4 + 2 / 8 + 1 / 8)


def vector_of(mask_in, mode):
    return VectorWrapper(SyncVectorEnv([partial(Shelf, mask_in)] * 3, autoreset_mode=mode))


def regret(run, env):
    return np.mean([row["info"]["regret"] for row in outpace.evaluate(run, env, episodes=50).rows])


@pytest.mark.parametrize("mask_in", ["info", "method", "observation"])
@pytest.mark.parametrize("kind", ["single", *AutoresetMode])
def test_a_mask_is_found_wherever_the_env_puts_it(train, mask_in, kind):
    env = partial(Shelf, mask_in) if kind == "single" else partial(vector_of, mask_in, kind)
    assert regret(train(env, steps=8000), env) == 0


@pytest.mark.parametrize(
    ("algo", "plan"),
    [
        ("ppo", "auto"),
        slow("impala", "central"),
        ("impala", "inline"),
        slow("ppo", "actors"),
        ("rainbow", "inline"),
    ],
)
def test_every_plan_and_algorithm_obeys_the_mask(train, algo, plan):
    settings = OFF_POLICY | {"steps": 4000} if algo == "rainbow" else {"steps": 8000}
    run = train(Shelf, algo=algo, plan=plan, gamma=0.5, **settings)
    assert (regret(run, Shelf), run.restarts) == (0, 0)
    policy = outpace.load(run)
    assert [policy.act([0], mask=np.arange(4) <= i) for i in range(4)] == [1, 2, 3, 4]


def test_without_masks_the_same_task_is_not_solved(train):
    env = partial(Shelf, lenient=True)
    assert train(env, steps=8000).mean_return > 0.9 * BEST
    run = train(env, steps=8000, action_masks=False)
    assert run.mean_return < 0.5 * BEST > outpace.evaluate(run, env).mean_return


def test_the_learner_scores_an_action_under_its_mask(train):
    run = train(Shelf, steps=1024, rollout_steps=256, minibatch=256, epochs=1, clip=1e-4)
    assert [row["clip_fraction"] for row in metrics(run)] == ["0"] * 4


def test_a_loaded_policy_reads_a_mask_that_is_observed(train):
    policy = outpace.load(train(partial(Shelf, "observation"), steps=16))
    actions = [policy.act({"action_mask": mask, "x": [0]}) for mask in np.eye(4)]
    assert actions == [1, 2, 3, 4]


def test_the_doctor_obeys_the_masks():
    class Slow(Shelf):
        def step(self, action):
            time.sleep(0.005)
            return super().step(action)

    report = outpace.doctor(Slow)
    assert report.plan
    assert not re.search("not there|action_repeat|action_delay", str(report))


@pytest.mark.parametrize(
    "mask", [[0, 1, 0, 0, 1], ([False, True], np.int8([0, 0, 1])), np.float32([[0, 1, 0, 0, 1]])]
)
def test_several_choices_take_one_mask_or_one_each(train, mask):
    assert train(partial(Dials, mask), steps=50).mean_return == 12


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1], "needs 5 values"),
        ("yes", "needs 5 values"),
        ({"gear": [1, 1]}, "needs 5 values"),
        ([0, -np.inf, 0, 0, 0], "true or false"),
        ([1, 1, 0, 0, 0], "forbids every choice"),
    ],
)
def test_a_mask_that_cannot_be_right_is_refused(train, mask, message):
    with pytest.raises(outpace.OutpaceError, match=f"Env 0.*{message}"):
        train(partial(Dials, mask), steps=50)
    assert train(partial(Dials, mask), steps=8, action_masks=False).steps == 8


@pytest.mark.parametrize(("key", "plain"), [("action_delay", 0), ("action_repeat", 1)])
def test_a_delayed_or_repeated_action_cannot_be_masked(train, key, plain):
    with pytest.raises(outpace.OutpaceError, match=f"Use {key}={plain}"):
        train(Shelf, **{key: plain + 1})

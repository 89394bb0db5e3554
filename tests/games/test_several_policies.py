"""Several policies in one run."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import outpace
from games import Zoo
from helpers import cli, latest, metrics, same_arrays
from outpace import UsageError
from outpace.run.folder import RunFolder
from outpace.viewer.curves import charts_for, curves
from outpace.viewer.status import WatchedRun
from outpace_worker.envs.pettingzoo import pettingzoo_spec

MASK = [True] * 4


def returns(result):
    return {name: own["mean_return"] for name, own in result.policies.items()}


@pytest.mark.parametrize("plan", ["inline", "central", "actors"])
def test_each_kind_of_agent_learns_its_own_task(train, plan):
    run = train(Zoo, plan=plan, steps=20_000)
    assert min(returns(run).values()) > 3.4
    assert sum(own["steps"] for own in run.policies.values()) == run.steps
    assert run.policies["cat"]["steps"] == 2 * run.policies["bird"]["steps"]
    result = outpace.evaluate(run, episodes=5, sample=False)
    assert returns(result) == {"cat": 4, "bird": 4}
    assert {(row["agent"], row["policy"]) for row in result.rows} == {
        ("cat_0", "cat"), ("cat_1", "cat"), ("bird_0", "bird"),
    }  # fmt: skip


def test_a_policy_is_loaded_evaluated_recorded_and_exported_by_name(train):
    run = train(Zoo, env_arg={"image": True}, steps=9000)
    cat, bird = (outpace.load(run, policy=name, sample=False) for name in ("cat", "bird"))
    assert [cat.act(cue, mask=MASK) for cue in range(4)] == [0, 1, 2, 3]
    obs = {"side": np.float32([12]), "view": np.full((16, 16, 3), 200, np.uint8)}
    assert bird.act(obs)[0] > 3
    assert {row["policy"] for row in outpace.evaluate(bird, record="bird", video="a.gif").rows} == {
        "bird"
    }
    record = np.load("bird/episode-000.npz")
    assert (record["observation/view"].shape, record["action"].shape) == ((4, 16, 16, 3), (4, 1))
    assert 0 < record["value"][0] < 6
    outpace.export(run, "bird.onnx", policy="bird", sample=False)
    inputs = {f"observation.{key}": value[None] for key, value in obs.items()}
    (action,) = onnxruntime.InferenceSession("bird.onnx").run(None, inputs)
    assert action[0] == pytest.approx(bird.act(obs), abs=1e-3)
    with pytest.raises(UsageError, match=r"has the policies cat, bird\. Name one with --policy"):
        outpace.load(run)
    with pytest.raises(UsageError, match=r"no policy 'cats'\. Did you mean 'cat'"):
        outpace.evaluate(run, policy="cats")


def test_each_policy_has_its_own_defaults_and_settings_and_keeps_them(train):
    own = {"bird": {"algo": "sac", "learning_starts": 100}, "cat": {"hidden": [16]}}
    run = train(Zoo, steps=1500, policy_settings=own, out="run")
    before = latest(run)
    assert before.snapshot.policies["cat"].weights["actor.0.weight"].shape[0] == 16
    again = train(Zoo, steps=3000, policy_settings=own, out="run", resume=True)
    last = metrics(again)[-1]
    assert float(last["policies/bird/replay_size"]) > again.policies["bird"]["steps"] > 990
    assert "policies/cat/approx_kl" in last
    assert latest(again).snapshot.policies["cat"].version == len(metrics(again))
    assert not same_arrays(*(c.snapshot.policies["cat"].weights for c in (before, latest(again))))
    warm = train(Zoo, steps=1, init_from="run", learning_rate=0)
    assert same_arrays(*(latest(r).snapshot.policies["cat"].weights for r in (again, warm)))


@pytest.mark.parametrize(
    "settings", [{"frame_stack": 4}, {"policy_settings": {"cat": {"recurrent": True}}}]
)
def test_a_policy_remembers_its_own_agents_past(train, settings):
    run = train(Zoo, env_arg={"memory": True}, steps=24_000, **settings)
    assert returns(outpace.evaluate(run, sample=False)) == {"cat": 4, "bird": 4}


def test_each_policy_has_its_own_best_checkpoint(train):
    class Fickle(Zoo):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, rewards | {"bird_0": rewards["bird_0"] - self.tax}, *rest

        tax = 0

    def tax_the_bird(update):
        update.call("set_parameter", "tax", 5 * (update.steps > 6000))

    run = train(
        Fickle, steps=12_000, callback=tax_the_bird, keep_checkpoints=99, checkpoint_every=1
    )
    best, store = {n: own["best"] for n, own in run.policies.items()}, RunFolder(run).checkpoints
    assert best["bird"]["steps"] < 7000 < best["cat"]["steps"]
    acted = max(
        int(row["steps"]) for row in metrics(run) if int(row["steps"]) < best["bird"]["steps"]
    )
    saved = store.best().snapshot.policies["bird"].weights
    assert same_arrays(saved, store.pick(acted).snapshot.policies["bird"].weights)


def test_periodic_evaluation_and_the_page_show_each_policy(train):
    run = train(Zoo, steps=3000, eval_every=1000)
    header = Path(run, "evaluations.csv").read_text().splitlines()[0]
    assert "policies/cat/mean_return,policies/bird/mean_return" in header
    watched = WatchedRun(RunFolder(run))
    status = watched.status()
    expected = {name: own["mean_return"] for name, own in run.policies.items()}
    assert status["returns"] == pytest.approx(expected)
    charts = charts_for(status["policies"])
    drawn = zip(charts, curves(charts, [watched.rows], [True]), strict=True)
    assert {chart.title for chart, curve in drawn if curve} >= {
        "Return of cat",
        "Value loss of bird",
    }


def test_the_command_plans_by_itself_and_names_each_return():
    env = f"{Path(__file__).parents[1]}/support/games.py:Zoo"
    done = cli("train", env, "--steps=3000", "--json", "--set", "policies={tom: [cat_1]}")
    assert list(json.loads(done.stdout)["policies"]) == ["cat", "bird", "tom"]
    assert "policy tom, for cat_1: PPO, 64x64 MLP" in done.stderr


@pytest.mark.parametrize(
    ("agents", "names"),
    [
        ({"red_0": 2, "red_1": 2, "blue_0": 3}, ["red", "blue"]),
        ({"fox": 2, "hen": 2, "dog": 3}, ["fox", "dog"]),
        ({"agent_0": 2, "agent_1": 3}, ["agent_0", "agent_1"]),
        ({0: 2, 1: 3}, ["0", "1"]),
    ],
)
def test_a_policy_is_named_by_its_agents_common_prefix(agents, names):
    env = Zoo()
    env.possible_agents = list(agents)
    env.observation_space = env.action_space = lambda agent: type(Zoo().action_space(""))(
        agents[agent]
    )
    assert pettingzoo_spec(env, None, None, None, None).policy_names == names


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policies": {"all": ["*"]}}, "'cat_0' and 'bird_0' have different spaces"),
        ({"policies": {"dogs": ["dog*"]}}, r"'dog\*' matches no agent. The agents are cat_0"),
        ({"policies": ["cat"]}, "policies must be a list of agents' names for each name"),
        ({"policy_settings": {"cats": {}}}, "the policy 'cats'. Did you mean 'cat'"),
        ({"policy_settings": {"cat": {"envs": 2}}}, "envs is for the whole run"),
        ({"policy_settings": {"cat": {"n_step": 2}}}, "PPO has no use for n_step"),
        ({"algo": "sac", "policy_settings": {"cat": {"algo": "ppo"}}}, "Use --algo ppo, and give"),
        ({"expert": "random"}, "can teach only one policy"),
    ],
)
def test_a_wrong_setting_names_the_fix(train, settings, message):
    with pytest.raises(UsageError, match=message):
        train(Zoo, steps=10, **settings)

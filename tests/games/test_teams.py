"""Teams: credit for an agent that leaves early, and a critic that sees its teammates."""

import numpy as np
import onnxruntime
import pytest

import outpace
from games import Dungeon
from helpers import collector_for, metrics, open_pool
from outpace_worker.envs.agent_step import ABSENT, AgentStep
from outpace_worker.envs.slots import TERMINATED, TRUNCATED
from outpace_worker.envs.teams import Teams
from outpace_worker.spec import Spec

TEAM = {"party": ["*"]}
START = np.float32([0, 0, 0])


def test_an_agent_learns_to_leave_for_its_team_only_if_it_has_one(train):
    alone, together = (train(Dungeon, steps=20_000, teams=teams) for teams in (None, TEAM))
    assert outpace.evaluate(alone, sample=False).mean_return == 0
    rows = outpace.evaluate(together, sample=False).rows
    scouts, knights = ([r["return"] for r in rows if r["agent"] == a] for a in ("scout", "knight"))
    assert min(knights) >= 0.5
    assert scouts == pytest.approx([paid - 0.1 for paid in knights])
    # The scout cannot see what it will be paid, but its critic can.
    assert float(metrics(together)[-1]["explained_variance"]) > 0.9
    outpace.export(together, "a.onnx", sample=False)
    (action,) = onnxruntime.InferenceSession("a.onnx").run(None, {"observation": START[None]})
    assert action[0] == outpace.load(together).act(START, sample=False)


def test_the_critic_sees_who_is_present_and_the_teammates_mean_observation():
    rollout = collector_for(open_pool(Dungeon, teams=TEAM)).collect(400)
    vectors = rollout.observations.vector[rollout.steps()]
    scout, knight = vectors[0::2], vectors[1::2]
    assert np.array_equal(scout[:, 5:], knight[:, :3])
    assert np.array_equal(knight[:, 5:], scout[:, :3])
    assert np.array_equal(scout[:, 3], knight[:, 4])
    assert set(scout[:, 3]) == {0, 1}


def test_a_new_member_takes_the_place_of_one_that_left():
    teams = Teams(Spec((), (), 0, team_inputs=3, is_endless=True), {})

    def step(**results):
        steps = {a: AgentStep(a, 9.0, end, None, "", 7, paid) for a, (end, paid) in results.items()}
        return {a: s[:3] for a, s in teams.with_the_absent(steps).items()}

    step(a=(0, 0), b=(0, 0), c=(0, 0))
    assert step(c=(TERMINATED, 5)) == {"c": (ABSENT, 9, 0)}
    assert step(b=(0, 7)) == {"b": ("b", 9, 0)}  # The same reward will come with a's next step.
    assert step(a=(0, 7))["c"] == (ABSENT, 2, 0)  # It has had the other 5.
    assert step(a=(0, 3), d=(0, 0)) == {
        "a": ("a", 9, 0),
        "c": (None, 3, TRUNCATED),
        "d": ("d", 9, 0),
    }

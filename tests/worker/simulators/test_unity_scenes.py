"""Scenes with several behaviours, teams, groups or special sensors, through the real client."""

from pathlib import Path

import pytest

import outpace
import standins
from simulated import logged, real_client

pytestmark = pytest.mark.integration
TWO_BEHAVIOURS = """\
behaviors:
  Big: {trainer_type: ppo, max_steps: 6000, network_settings: {hidden_units: 32}}
  Small: {trainer_type: sac, max_steps: 6000, hyperparameters: {steps_per_update: 4}}
environment_parameters:
  pay:
    curriculum:
      - name: First
        completion_criteria: {measure: reward, behavior: Big, threshold: 0.8, min_lesson_length: 50}
        value: 1.0
      - {name: Second, value: 2.0}
"""


@pytest.fixture
def in_scene(monkeypatch, train):
    python = real_client("unity", monkeypatch)

    def in_scene(name, **settings):
        args = f"--scene={name}", "--agents=8"
        env = "unity:" + standins.program("Game.x86_64", "unity", "unity_player.py", *args)
        return train(env, python=python, **{"envs": 1} | settings)

    return in_scene


def test_two_behaviours_learn_while_agents_change_between_them(in_scene):
    Path("trainer.yaml").write_text(TWO_BEHAVIOURS)
    run = in_scene("jump", config="trainer.yaml", envs=2, plan="central")
    assert (run.steps // 100, run.lessons) == (120, {"pay": 1})
    result = outpace.evaluate(run, sample=False)
    assert [own["mean_return"] for own in result.policies.values()] == pytest.approx([2, 2])
    assert (len(result.rows), logged("parameter")[-1]["values"]) == (20, [2])
    assert "continuous_actions" in str(outpace.export(run, "a.onnx", policy="Big", format="unity"))


def test_two_teams_play_against_past_snapshots(in_scene):
    run = in_scene("duel", steps=12_000)
    assert run.learning["decisions"][0]["kind"] == "self_play"
    result = outpace.evaluate(run, opponent="random", episodes=100, sample=False)
    assert (result.won > 0.5, result.lost) == (True, 0)


def test_an_agent_that_leaves_its_group_is_paid_with_it(in_scene):
    run = in_scene("dungeon", steps=12_000)
    rows = outpace.evaluate(run, sample=False).rows
    assert {round(row["return"], 3) for row in rows} == {0.9, 1.0}


def test_a_buffer_sensor_is_a_set_and_a_goal_sensor_a_goal(in_scene):
    run = in_scene("sorter", steps=20_000)
    fields = outpace.load(run)._network.spec.observations
    assert [(each.is_entities, each.is_goal) for each in fields] == [(True, False), (False, True)]
    assert outpace.evaluate(run, episodes=200, sample=False).mean_return > 0.85

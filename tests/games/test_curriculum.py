"""Curricula, and the settings that follow the learning rate."""

import gymnasium
import numpy as np
import pytest

import outpace
from games import Zoo
from helpers import metrics
from outpace import UsageError


class Levels(gymnasium.Env):
    """One step, which pays the level for the action 1."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)
    level = 0

    def set_parameter(self, name, value):
        setattr(self, name, value)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(self.level * action), True, False, {"level": self.level}


LESSONS = [{"value": 1, "until_return": 0.9}, {"value": 2, "until_progress": 0.8}, {"value": 3}]


@pytest.mark.parametrize("plan", ["inline", "central", "actors"])
def test_lessons_advance_by_themselves_and_survive_resume(train, plan):
    def stop(update):
        if update.metrics["lesson/level"] == 1 and update.steps < 12_000:
            update.stop()

    run = train(Levels, plan=plan, steps=20_000, curriculum={"level": LESSONS}, callback=stop)
    assert (run.lessons, float(metrics(run)[0]["info/level"])) == ({"level": 1}, 1)
    assert outpace.evaluate(run, sample=False).mean_return == 2
    first_session = len(metrics(run))
    run = outpace.resume(run, callback=lambda update: None, quiet=True)
    assert float(metrics(run)[first_session]["info/level"]) == 2
    changes = [each["steps"] for each in run.learning["decisions"] if each["kind"] == "lesson"]
    assert (len(changes), run.info["level"]) == (2, 3)
    assert 16_000 < changes[1] < 17_000


def test_a_lesson_waits_for_its_policy_and_for_enough_episodes(train):
    first = {"value": 1, "until_return": -1, "policy": "bird", "min_episodes": 200, "reset": True}
    run = train(Zoo, steps=4000, curriculum={"pay": [first, {"value": 0}]})
    row = next(row for row in metrics(run) if row["lesson/pay"] == "1")
    assert 200 <= int(row["policies/bird/episodes"]) < 270


@pytest.mark.parametrize(
    ("lessons", "message"),
    [
        ([1, 2], "curriculum must be a list of lessons for each parameter"),
        ([{"value": 1}, {"value": 2}], "give lesson 0 of level either until_return or"),
        ([{"value": 1, "until_retrun": 1}], "Did you mean 'until_return'"),
        ([{"until_return": 1}], "lesson 0 of level has no value"),
        ([{"value": 1, "until_progress": 50}], "until_progress in lesson 0 of level must be"),
    ],
)
def test_a_wrong_lesson_names_the_fix(train, lessons, message):
    with pytest.raises(UsageError, match=message):
        train(Levels, steps=10, curriculum={"level": lessons})


@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_the_entropy_bonus_falls_with_the_learning_rate(train, backend):
    def last_entropy(**settings):
        lessons = {"level": [{"value": 1}]}
        run = train(
            Levels, steps=10_000, entropy=5, backend=backend, curriculum=lessons, **settings
        )
        return float(metrics(run)[-1]["entropy"])

    assert last_entropy(final_entropy=0, learning_rate=0.01) < 0.8 * last_entropy() < np.log(2)


def test_a_lesson_averages_all_the_episodes_that_it_asks_for(train):
    lessons = [{"value": 1, "until_return": 0.9, "min_episodes": 3000}, {"value": 2}]
    rows = metrics(train(Levels, steps=8000, curriculum={"level": lessons}))
    first = next(row for row in rows if row["lesson/level"] == "1")
    assert int(first["steps"]) > 3000 + 256  # The first 3,000 include the poor early ones.


def test_the_target_the_best_and_a_baseline_are_of_the_last_lesson(train):
    lessons = [{"value": 5, "until_progress": 0.5}, {"value": 1}]
    run = train(Zoo, steps=8000, until_return=4.5, curriculum={"pay": lessons})
    assert run.stopped_by == "steps"
    assert min(own["best"]["steps"] for own in run.policies.values()) > 4000
    assert outpace.evaluate(run, expert="random").mean_return < 4


def test_a_curriculum_needs_an_env_that_takes_parameters(train):
    with pytest.raises(UsageError, match="A curriculum calls the env's set_parameter"):
        train("CartPole-v1", steps=10, curriculum={"a": [{"value": 1}]})

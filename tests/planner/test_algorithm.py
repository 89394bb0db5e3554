"""`--algo auto`: which algorithm the planner picks, and how large a network it gives it."""

import json
from dataclasses import replace
from functools import partial

import pytest
import yaml
from gymnasium.spaces import Box, Discrete

import outpace
from envs import Endless
from outpace.config import defaults
from outpace.config.plan import allowed_kinds
from outpace.planner.algorithm import choose_algorithm
from outpace.planner.measurements import (
    Acting,
    Device,
    EnvMeasurements,
    Learning,
    Machine,
    PlanRequest,
)
from outpace_worker.checks.shared_state import INDEPENDENT
from outpace_worker.envs.spaces import read_spec
from tasks import Reach

VECTORS = read_spec(Box(-1, 1, (17,)), Box(-1, 1, (6,)))
UNBOUNDED = read_spec(Box(-1, 1, (17,)), Box(0, float("inf"), (6,)))
CHOICES = read_spec(Box(-1, 1, (17,)), Discrete(4))
PIXELS = read_spec(Box(0, 255, (64, 64, 3), "uint8"), Discrete(4))


def one_server(step):
    return EnvMeasurements(step=step, step_cpu=1e-5, waits=True, episode_steps=500)


def computing(step):
    return EnvMeasurements(step=step, step_cpu=step, sharing=INDEPENDENT, episode_steps=500)


def choice_for(env, spec=VECTORS, timed=None, **settings):
    def machine_for(job):
        config = job.config()
        if timed is not None:
            timed.append(config.algo)
        seconds = 2e-10 * config.minibatch * sum(width**2 for width in config.hidden) / 2
        seconds += 6e-11 * config.minibatch * sum(c.multiply_adds for c in job.network.cnns)
        both, alone, acting = Learning(seconds, 0), Learning(1.8 * seconds, 0), Acting(2e-5, 2e-6)
        cpu = Device(
            name="cpu", backend="compiled", act_backend="compiled", acting=acting,
            acting_alone=acting, learning=both, learning_alone=alone, minibatch=config.minibatch,
        )  # fmt: skip
        return Machine(cores=2, free_bytes=8e9, round_trip=6e-5, devices=(cpu,))

    settings = defaults.before_launch({"env": "an id", "seed": 0, **settings})
    job = PlanRequest.of(settings, None, spec, allowed_kinds(settings), None, False)
    return choose_algorithm(job, env, machine_for)


def algo_for(env, spec=VECTORS, **settings):
    return choice_for(env, spec, **settings).decision.chosen.config.algo


@pytest.mark.parametrize("spec", [VECTORS, CHOICES])
@pytest.mark.parametrize("env", [one_server(2e-3), one_server(0.5), computing(0.02)])
def test_expensive_steps_get_sac(env, spec):
    choice = choice_for(env, spec)
    assert choice.decision.chosen.config.algo == "sac"
    assert choice.reason.startswith("SAC, since")


@pytest.mark.parametrize("env", [one_server(2e-5), computing(3e-6), computing(5e-4)])
def test_cheap_steps_get_ppo_and_sac_is_not_even_timed(env):
    timed = []
    assert choice_for(env, timed=timed).reason.startswith("PPO, since")
    assert set(timed) == {"ppo"}


@pytest.mark.parametrize(
    "settings",
    [
        {"clip": 0.1},
        {"epochs": 3},
        {"algo": "ppo"},
        {"deterministic": True},
        {"plan": "central"},
        {"overlap": False},
        {"steps": 1500},
        {"time": 10},
    ],
    ids=str,
)
def test_ppo_stays_where_the_settings_or_the_budget_call_for_it(settings):
    assert algo_for(one_server(0.01), **settings) == "ppo"


@pytest.mark.parametrize(
    ("step", "settings", "expected"),
    [
        (2e-4, {}, ("ppo", "small")),
        (0.01, {}, ("sac", "small")),
        (0.5, {}, ("sac", "large")),
        (0.5, {"algo": "ppo"}, ("ppo", "large")),
        (0.5, {"cnn": "small"}, ("sac", "small")),
        (0.5, {"deterministic": True}, ("ppo", "small")),
    ],
)
def test_slow_images_get_sac_and_then_the_large_cnn(step, settings, expected):
    config = choice_for(one_server(step), PIXELS, **settings).decision.chosen.config
    assert (config.algo, config.cnn) == expected


def test_only_an_algorithm_that_takes_the_actions_and_every_setting_is_chosen():
    assert algo_for(one_server(0.01), UNBOUNDED) == "ppo"
    assert algo_for(computing(3e-6), replay_size=5000) == "sac"
    assert algo_for(one_server(0.01), recurrent=False, hidden=(32,), gamma=0.9) == "sac"
    with pytest.raises(outpace.UsageError, match=r"n_step is for sac or rainbow, and clip for ppo"):
        algo_for(one_server(0.01), clip=0.1, n_step=2)


def test_the_network_grows_with_the_step_and_the_env_never_waits_for_it():
    widths = []
    for step in (1e-3, 8e-3, 0.5):
        chosen = choice_for(one_server(step)).decision.chosen
        assert chosen.prediction.rate > 0.9 / step
        widths.append(chosen.config.hidden[0])
    assert widths[0] < widths[1] < widths[2]
    assert choice_for(one_server(0.5), hidden=(32,)).decision.chosen.config.hidden == (32,)
    repeatable = partial(choice_for, algo="sac", deterministic=True)
    assert repeatable(one_server(0.5)).job.network == repeatable(computing(3e-6)).job.network


@pytest.mark.parametrize("step", [0.004, 0.008, 0.016, 0.024, 0.032, 0.064])
def test_a_wider_network_must_get_more_gradient_steps(step):
    chosen = choice_for(one_server(step)).decision.chosen
    assert chosen.prediction.update_ratio >= chosen.config.hidden[0] // 256


def test_a_given_update_ratio_does_not_get_a_network_that_slows_the_env():
    assert choice_for(one_server(0.002), update_ratio=4).decision.chosen.config.hidden == (128, 128)
    assert choice_for(one_server(0.5), update_ratio=4).decision.chosen.config.hidden == (512, 512)


def test_images_that_are_too_large_for_a_replay_get_ppo():
    large = read_spec(Box(0, 255, (320, 480, 3), "uint8"), Discrete(4))
    assert choice_for(one_server(0.5), large).reason.startswith("PPO, since a replay would not fit")
    assert algo_for(one_server(0.5), large, steps=8000) == "sac"


def test_many_instances_make_a_slow_env_cheap():
    env = replace(one_server(1e-3), takes_index=True, sharing=INDEPENDENT)
    assert (algo_for(env), algo_for(env, envs=1)) == ("ppo", "sac")


@pytest.mark.parametrize("plan", ["auto", "inline"])
def test_goals_are_relabelled_by_default(train, plan, capsys):
    assert train(Reach, plan=plan, steps=30, quiet=False).algo == "sac"
    assert "goals are relabelled" in capsys.readouterr().err
    for settings in ({"hindsight": False}, {"recurrent": True}, {"algo": "ppo"}):
        assert train(Reach, plan=plan, steps=30, quiet=False, **settings).algo == "ppo"
        assert "goals are relabelled" not in capsys.readouterr().err


def test_a_run_keeps_its_algorithm_and_network_when_its_env_gets_faster(train):
    def stop(update):
        update.stop()

    slow = partial(Endless, delay=0.01)
    run = train(slow, plan="auto", algo="auto", steps=10**6, callback=stop, out="run")
    assert json.loads(run.to_json())["algo"] == "sac"
    before = yaml.safe_load((run.path / "config.yaml").read_text())
    again = train(Endless, plan="auto", algo="auto", steps=300, callback=id, out="run", resume=True)
    after = yaml.safe_load((run.path / "config.yaml").read_text())
    assert (again.algo, again.stopped_by, after["hidden"]) == ("sac", "steps", before["hidden"])
    assert train(Endless, plan="auto", algo="auto", init_from=run, steps=9).algo == "sac"

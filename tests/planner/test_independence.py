"""Env instances share a process, a thread or a server only when they do not disturb each other."""

import random
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import outpace
from outpace.planner.inspection import inspect_env
from outpace.training.session import prepare_settings
from outpace_worker.checks.probe import Probe
from outpace_worker.ipc.serve import EnvConfig
from shared_state_envs import (
    MODULES_GENERATOR,
    Client,
    Curriculum,
    GlobalGoal,
    Guess,
    Waiting,
    server,
)

SHARES = {"shares": True, "randomness": "module"}
REACHABLE = ["seeded", "random", "np.random", "module", "instance", "new"]
slow = pytest.mark.integration


def verdict(env, threads=False, seconds=600, **args):
    with closing(EnvConfig(env, args, {}, seed=0).launch()) as env_factory:
        return Probe(env_factory, lambda _: None).sharing(seconds, threads)


@pytest.mark.parametrize("randomness", REACHABLE)
def test_shared_state_is_distinguished_from_randomness(randomness):
    assert verdict(Guess, randomness=randomness) == "independent"
    assert verdict(Guess, randomness=randomness, shares=True) == "shared"


def test_an_env_that_cannot_be_repeated_or_is_too_slow_never_passes():
    assert verdict(Guess, randomness="system") == "unrepeatable"
    assert verdict(Waiting, seconds=0.01) == "too slow"


def test_an_instance_may_remember_its_own_episodes():
    assert verdict(Curriculum) == "independent"


def test_state_that_shows_only_at_the_end_of_a_long_episode_is_found():
    assert verdict(GlobalGoal, length=200) == "shared"


def test_the_callers_generators_are_left_as_they_were():
    before = MODULES_GENERATOR.bit_generator.state, random.getstate()
    verdict(Guess, randomness="module")
    assert (MODULES_GENERATOR.bit_generator.state, random.getstate()) == before
    assert np.random.default_rng(None).bit_generator.seed_seq.entropy > 2**64


@pytest.mark.parametrize("needs", ["event loop", "signals", "sqlite", "turns"])
def test_what_a_thread_would_break_is_found(needs):
    assert verdict(Waiting, threads=True, needs=needs) == "needs the main thread"


def test_a_client_that_only_waits_may_have_a_thread():
    assert verdict(Waiting, threads=True) == "independent"


@pytest.mark.parametrize(
    ("settings", "envs", "workers"),
    [
        ({"plan": "inline"}, 1, 0),
        ({"plan": "inline", "envs": 2}, 2, 2),
        ({"plan": "central", "workers": 1}, 1, 1),
        pytest.param({"plan": "actors", "workers": 1, "envs": 2}, 2, 2, marks=slow),
        pytest.param({"plan": "auto", "workers": 1, "envs": 3}, 3, 3, marks=slow),
        pytest.param({"plan": "auto", "workers": 2}, 2, 2, marks=slow),
        pytest.param({"plan": "auto", "workers": 0}, 1, 0, marks=slow),
    ],
)
def test_instances_that_share_state_get_a_process_each(train, settings, envs, workers):
    run = train(Guess, env_arg=SHARES, steps=300, **settings)
    assert run.info["mixed"] == 0
    assert (run.plan["envs"], run.plan["workers"]) == (envs, workers)
    assert "share state" in "".join(run.plan["reasons"])


def test_instances_that_can_have_no_process_each_are_refused(train):
    with pytest.raises(outpace.UsageError, match=r"share state.*Leave --envs unset"):
        train(Guess, env_arg=SHARES, steps=10, envs=2, workers=0)


def test_an_env_that_does_not_repeat_shares_a_process_only_if_the_user_says_so(train):
    settings = {"env_arg": {"randomness": "system"}, "steps": 10}
    run = train(Guess, **settings)
    assert run.plan["envs"] == 1
    assert "check_copies=false" in run.plan["reasons"][0]
    assert train(Guess, check_copies=False, **settings).plan["envs"] == 8


@slow
def test_no_verdict_is_remembered(train):
    for answer in ("no", "yes"):
        Path("shares").write_text(answer)
        run = train(Guess, env_arg={"shares_if": "shares"}, steps=300, plan="auto", workers=0)
        assert run.info["mixed"] == 0


@slow
@pytest.mark.parametrize("plan", ["auto", "central"])
@pytest.mark.parametrize("needs", ["event loop", "signals"])
def test_an_env_that_needs_the_main_thread_trains(train, plan, needs):
    settings = {"envs": 3, "workers": 1, "env_threads": True, "steps": 60}
    run = train(Waiting, env_arg={"needs": needs}, plan=plan, **settings)
    assert (run.restarts, run.plan["envs"], run.plan["env_threads"]) == (0, 3, False)


@slow
@pytest.mark.parametrize("plan", ["auto", "central", "inline"])
@pytest.mark.parametrize("randomness", ["seeded", "system"])
def test_instances_of_one_servers_world_are_refused(train, plan, randomness):
    with server(True, randomness) as port, pytest.raises(outpace.UsageError, match="one server"):
        train(Client, env_arg={"port": port}, envs=2, steps=50, plan=plan)


@slow
@pytest.mark.parametrize("randomness", ["seeded", "system"])
def test_a_server_with_a_world_for_each_client_may_have_many(train, randomness):
    with server(False, randomness) as port:
        run = train(Client, env_arg={"port": port}, envs=2, steps=50, plan="central")
    assert run.plan["envs"] == 2


@slow
def test_a_named_plan_gives_one_server_one_client(train):
    with server(True, "seeded") as port:
        run = train(Client, env_arg={"port": port}, steps=50, plan="central")
    assert run.plan["envs"] == 1


@slow
def test_inspecting_an_env_for_a_cluster_or_a_study_runs_the_same_tests():
    def inspected(env, args, **settings):
        return inspect_env(prepare_settings({"env": env, "env_args": args, **settings})[0]).env

    assert inspected(Guess, SHARES).sharing == "shared"
    with server(True, "seeded") as port, pytest.raises(outpace.UsageError, match="one server"):
        inspected(Client, {"port": port}, envs=4)


def test_a_vector_envs_instances_that_share_state_get_a_process_each(caplog):
    with closing(outpace.vector(Guess, 2, workers=1, env_arg=SHARES)) as envs:
        envs.reset(seed=0)
        for _ in range(40):
            info = envs.step(envs.action_space.sample())[-1]
            assert not np.any(info.get("mixed"))
    assert "share state" in caplog.text

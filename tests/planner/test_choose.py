"""The planner's choice, on machines and envs that are only described."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from outpace import UsageError
from outpace.config import defaults
from outpace.config.plan import allowed_kinds
from outpace.nn.policy import NetworkSpec
from outpace.planner import rules
from outpace.planner.choose import choose
from outpace.planner.explain import reasons
from outpace.planner.measurements import (
    Acting,
    CrashRisk,
    Device,
    EnvMeasurements,
    Learning,
    Machine,
    PlanRequest,
)
from outpace_worker.checks.shared_state import INDEPENDENT, SHARED
from outpace_worker.envs.spaces import read_spec

VECTORS = read_spec(Box(-1, 1, (17,)), Discrete(6))
PIXELS = read_spec(Box(0, 255, (84, 84, 3), np.uint8), Discrete(4))


def device(name, backend, acting, gradient_step, minibatch, threads_gain=1.0):
    learning = Learning(gradient_step, gradient_step / minibatch / 3)
    alone = Learning(learning.gradient_step * threads_gain, learning.each * threads_gain)
    times = {"acting": acting, "acting_alone": acting, "learning": learning}
    backends = {"backend": backend, "act_backend": backend}
    return Device(name=name, **backends, learning_alone=alone, minibatch=minibatch, **times)


MLP_ON_CPU = device("cpu", "compiled", Acting(8e-6, 1e-6), 5e-5, 64, threads_gain=1.7)
MLP_ON_GPU = device("cuda:0", "torch", Acting(9e-5, 1e-7), 5e-4, 64)
CNN_ON_CPU = device("cpu", "torch", Acting(3e-4, 2e-4), 2e-2, 64, threads_gain=4)
CNN_ON_GPU = device("cuda:0", "torch", Acting(2e-4, 5e-6), 8e-4, 64)

CHEAP = EnvMeasurements(step=3e-6, step_cpu=3e-6, sharing=INDEPENDENT)
PHYSICS = EnvMeasurements(step=2e-3, step_cpu=2e-3, sharing=INDEPENDENT)
WAITING = EnvMeasurements(
    step=0.02, step_cpu=1e-4, waits=True, takes_index=True, sharing=INDEPENDENT
)


def machine(cores, *devices, free=64e9):
    return Machine(cores=cores, free_bytes=free, round_trip=6e-5, devices=devices or (MLP_ON_CPU,))


def job(spec=VECTORS, **settings):
    settings = defaults.before_launch({"env": "an id", "seed": 0, **settings})
    hidden = defaults.resolve(settings, spec, None, False).hidden
    return PlanRequest(settings, NetworkSpec(spec, hidden), allowed_kinds(settings))


def chosen(env, on, spec=VECTORS, **settings):
    return choose(job(spec, **settings), env, on).chosen


def explanation(env, on, **settings):
    return "\n".join(reasons(job(**settings), env, on, choose(job(**settings), env, on)))


def test_where_a_crash_would_end_the_run_inline_must_be_clearly_faster():
    def kind(env, risk, **limit):
        return choose(replace(job(**limit), risk=risk), env, machine(1)).chosen.plan.kind

    in_a_script, crashed = CrashRisk(ends_the_run=True), CrashRisk(has_happened=True)
    assert kind(CHEAP, CrashRisk(), time=60) == "inline"
    assert kind(CHEAP, in_a_script, time=60) == "actors"
    assert kind(CHEAP, in_a_script, until_return=1) == "inline"  # It should last seconds.
    native = replace(CHEAP, native_step=3e-7)
    assert (kind(native, in_a_script, time=60), kind(native, crashed)) == ("inline", "actors")


@pytest.mark.parametrize(("overlap", "act_device"), [(True, "cpu"), (False, "mps")])
def test_two_threads_never_use_mps_at_once(monkeypatch, overlap, act_device):
    settings = {"device": "mps", "overlap": overlap, "action_delay": 1}  # So it is `central`.
    mac = machine(8, CNN_ON_CPU, replace(CNN_ON_GPU, name="mps"))
    assert chosen(PHYSICS, mac, PIXELS, **settings).plan.act_device == act_device
    monkeypatch.setattr(rules, "found_device", lambda name: name)
    named = job(PIXELS, **settings)
    plan = rules.plan_by_rule(named.config(), named.network, "central", False, 8)
    assert plan.act_device == act_device


def test_steps_cheaper_than_a_message_are_never_sent_one_by_one():
    assert chosen(CHEAP, machine(1)).plan.kind == chosen(CHEAP, machine(2)).plan.kind == "inline"
    roomy = chosen(CHEAP, machine(64)).plan
    assert roomy.kind != "central"
    assert roomy.workers <= 4  # The learner could keep up with no more.


def test_a_native_vector_env_gets_more_instances_if_they_are_nearly_free():
    cost_per_instance = replace(CHEAP, step=2e-5, step_cpu=2e-5, native_step=1e-5)
    cost_per_tick = replace(
        cost_per_instance, native_step=1e-6, native_tick=72e-6
    )  # The same for 8.
    assert (
        chosen(cost_per_instance, machine(1)).plan.envs
        < chosen(cost_per_tick, machine(1)).plan.envs
    )


def test_a_computing_env_gets_nearly_all_of_64_cores_and_no_more():
    best = chosen(PHYSICS, machine(64), steps=10_000_000)
    assert 48 <= best.plan.workers <= 64
    assert best.prediction.rate > 0.6 * 64 / PHYSICS.step


def test_a_short_run_does_not_start_workers_that_cost_more_than_they_save():
    env = replace(PHYSICS, step=5e-5, step_cpu=5e-5, launch=2.0)
    assert chosen(env, machine(8), steps=2000).plan.workers <= 1
    assert chosen(replace(CHEAP, launch=2.0), machine(8), until_return=1).plan.kind == "inline"
    assert chosen(env, machine(8), steps=10_000_000).plan.workers > 2


@pytest.mark.parametrize("env", [CHEAP, PHYSICS, WAITING])
def test_a_small_mlp_leaves_the_gpu_alone(env):
    plan = chosen(env, machine(16, MLP_ON_CPU, MLP_ON_GPU)).plan
    assert (plan.device, plan.act_device, plan.backend) == ("cpu", "cpu", "compiled")


def test_a_cnn_learns_and_acts_on_the_gpu_while_workers_step():
    plan = chosen(PHYSICS, machine(16, CNN_ON_CPU, CNN_ON_GPU), PIXELS).plan
    assert (plan.kind, plan.device, plan.act_device) == ("central", "cuda:0", "cuda:0")
    assert plan.overlap


def test_a_wide_mlp_learns_on_the_gpu_and_acts_on_the_cpu():
    cpu = device("cpu", "compiled", Acting(8e-6, 8e-6), 1e-2, 256)
    env = replace(CHEAP, step=2e-5, step_cpu=2e-5)
    plan = chosen(env, machine(8, cpu, MLP_ON_GPU), envs=1).plan
    assert (plan.device, plan.act_device) == ("cuda:0", "cpu")


def test_waiting_instances_outnumber_the_cores():
    best = chosen(WAITING, machine(2))
    assert (best.plan.kind, best.plan.envs) == ("central", 16)
    assert best.prediction.rate == pytest.approx(16 / WAITING.step, rel=0.1)


def test_what_may_be_one_server_gets_one_instance_and_a_hint():
    server = replace(WAITING, takes_index=False)
    assert chosen(server, machine(64)).plan.envs == 1
    assert "--envs 16 would give about 7" in explanation(server, machine(2))
    assert chosen(server, machine(2), envs=4).plan.envs == 4


@pytest.mark.parametrize("settings", [{}, {"envs": 6}, {"deterministic": True}])
def test_instances_that_share_state_get_a_process_each(settings):
    plan = chosen(replace(CHEAP, sharing=SHARED), machine(4), **settings).plan
    assert plan.instances_per_process == 1


def test_memory_limits_the_instances_and_says_so():
    heavy, small = replace(WAITING, process_bytes=2e9, instance_bytes=2e9), machine(16, free=8e9)
    assert 2 <= chosen(heavy, small).plan.envs <= 4
    assert "limits their number" in explanation(heavy, small)
    with pytest.raises(UsageError, match="Lower --envs"):
        chosen(heavy, small, envs=8)


def test_instances_that_do_not_scale_are_not_multiplied():
    locked = replace(WAITING, scaling=(16, 1.0), max_rate=50.0)
    assert chosen(locked, machine(16)).plan.envs <= 2


def test_expensive_steps_get_smaller_rollouts_and_more_epochs_within_the_limits():
    usual = job().config()
    assert choose(job(), CHEAP, machine(2)).changes == {}
    config = chosen(WAITING, machine(2), envs=1).config
    assert config.rollout_steps == usual.rollout_steps // 4
    assert (config.epochs, config.minibatch) == (2 * usual.epochs, 64)


def test_a_busy_learner_is_given_no_more_work():
    slow = machine(2, device("cpu", "torch", Acting(3e-4, 2e-4), 0.5, 64))
    assert "epochs" not in choose(job(PIXELS, envs=1), WAITING, slow).changes


def test_no_timing_changes_a_deterministic_runs_learning():
    def learning(env, on):
        best = chosen(env, on, deterministic=True)
        return best.config, best.plan.kind, best.plan.overlap

    assert learning(CHEAP, machine(2)) == learning(PHYSICS, machine(64))


SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "envs": st.integers(4, 40),
        "workers": st.integers(1, 4),
        "overlap": st.booleans(),
        "epochs": st.integers(1, 20),
        "minibatch": st.sampled_from([32, 100, 512]),
        "rollout_steps": st.sampled_from([512, 5000]),
        "device": st.sampled_from(["cpu", "cuda:0"]),
        "max_copies": st.integers(40, 50),
    },
)


@given(SETTINGS, st.floats(-6, 0), st.floats(0, 1), st.integers(1, 96), st.booleans())
def test_any_plan_keeps_what_the_user_set_and_stays_under_the_ceiling(
    settings, exponent, computing, cores, has_index
):
    step = 10**exponent
    env = EnvMeasurements(
        step=step, step_cpu=computing * step, waits=computing < 0.7, sharing=INDEPENDENT
    )
    env = replace(env, takes_index=has_index, reset=3 * step)
    best = chosen(env, machine(cores, MLP_ON_CPU, MLP_ON_GPU), **settings)
    for key, value in settings.items():
        assert getattr(best.config, key) == getattr(best.plan, key, value) == value
    assert best.plan.workers <= best.plan.envs <= settings.get("max_copies", 256)
    assert best.config.minibatch <= best.config.rollout_steps
    assert 0 < best.prediction.rate <= best.prediction.ceiling * 1.0001
    assert sum(best.prediction.phases.values()) == pytest.approx(1 / best.prediction.rate)


def test_where_threads_slow_the_learner_no_plan_wins_by_wasting_cores():
    crowded = device("cpu", "compiled", Acting(1.35e-5, 0.0), 7.4e-4, 64, threads_gain=0.23)
    env = EnvMeasurements(step=2.8e-5, step_cpu=2.8e-5)
    plan = chosen(env, machine(2, crowded), read_spec(Box(-1, 1, (6,)), Box(-1, 1)), time=2).plan
    assert (plan.kind, plan.workers, plan.learn_threads) == ("actors", 1, 1)


def test_a_busy_machine_does_not_make_many_actions_learn_with_policy_lag():
    crowded = device("cpu", "compiled", Acting(2e-5, 2e-5), 6.6e-3, 256, threads_gain=0.3)
    env = EnvMeasurements(step=7e-6, step_cpu=7e-6, sharing=INDEPENDENT)
    spec = read_spec(Box(0, 1, (100,)), Box(0, 1, (1000,)))
    candidate = chosen(env, machine(2, crowded), spec, steps=25_000)
    assert not candidate.plan.overlap
    # Training finds that one thread is quicker, so the prediction is that of one core.
    assert (
        candidate.prediction.updating == chosen(env, machine(1, crowded), spec).prediction.updating
    )


def test_a_plan_that_is_not_the_fastest_says_why():
    env = replace(PHYSICS, step=5e-5, step_cpu=5e-5, launch=2.0)
    assert "The faster plan" in explanation(env, machine(8), steps=60_000)
    assert "The faster plan" not in explanation(env, machine(8), steps=10_000_000)

"""Training through workers, when nothing goes wrong."""

import errno
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box, Dict
from hypothesis import given
from hypothesis import strategies as st

import outpace
from envs import Anything, Counter, Endless, Faulty, Quiz, picture_quiz
from helpers import (
    ENVS,
    cli,
    collector_for,
    command,
    latest,
    metrics,
    open_workers,
    same_arrays,
    wait_for,
)
from outpace.algorithms.on_policy import OnPolicyLearner
from outpace.collect.worker_pool import WorkerPool
from outpace.data.env_weights import EnvWeights
from outpace.data.rollout import NO_ROW, Rollout
from outpace.utils.machine import usable_cores
from outpace_worker.envs.spaces import read_spec
from outpace_worker.ipc import protocol
from sims import Disagreeing, GlobalDice, Sim, events

any_plan = pytest.mark.parametrize("plan", ["central", "actors"])


@pytest.mark.parametrize(
    ("plan", "transport"), [("central", "portable"), ("actors", "native")], indirect=["transport"]
)
def test_it_learns_while_it_collects_and_logs_a_bounded_lag(train, plan, transport):
    run = train("CartPole-v1", plan=plan, workers=2, steps=30_000)
    assert run.mean_return > 60  # At random it is 22.
    assert 30_000 <= run.steps < 30_008
    assert run.restarts == 0
    assert (run.plan["kind"], run.plan["workers"], run.plan["overlap"]) == (plan, 2, True)
    assert np.mean([float(row["policy_lag"]) for row in metrics(run)]) < 3
    assert sum(run.shares.values()) == pytest.approx(1, abs=0.02)


@any_plan
def test_envs_step_during_an_update_and_those_steps_count_as_lag(
    train, monkeypatch, plan, transport
):
    step = OnPolicyLearner.step

    def step_after_two_rollouts(learner, rate_scale):
        if rate_scale:  # The warm-up has a rate of 0, and comes before any rollout.
            wait_for(lambda: len(events(what="episode")) >= 20)
        return step(learner, rate_scale)

    monkeypatch.setattr(OnPolicyLearner, "step", step_after_two_rollouts)
    run = train(Sim, plan=plan, envs=1, rollout_steps=200, steps=600)
    assert [float(row["policy_lag"]) for row in metrics(run)[:2]] == [0, 1]


@any_plan
@pytest.mark.integration
def test_images_are_resized_in_the_worker_and_learnt_from(train, plan):
    run = train(picture_quiz, plan=plan, workers=2, image_size=16, frame_stack=2, steps=2500)
    assert outpace.evaluate(run, picture_quiz).mean_return == 1


@any_plan
def test_every_kind_of_space_crosses_and_a_run_resumes(train, plan):
    run = train(Anything, plan=plan, envs=3, steps=600)
    assert 1200 <= outpace.resume(run, steps=1200, quiet=True).steps < 1203


def test_acting_leaves_the_update_its_cores(train, monkeypatch):
    import torch

    monkeypatch.setattr("outpace.algorithms.factory.usable_cores", lambda: 2)
    before, seen = torch.get_num_threads(), set()
    torch.set_num_threads(2)
    try:
        train(
            picture_quiz, workers=1, steps=300, backend="torch",
            callback=lambda _: seen.add(torch.get_num_threads()),
        )  # fmt: skip
    finally:
        torch.set_num_threads(before)
    assert seen == {1}


def test_an_inline_run_can_overlap_too(train):
    run = train("CartPole-v1", overlap=True, steps=30_000)
    assert run.mean_return > 60  # At random it is 22.
    assert any(float(row["policy_lag"]) for row in metrics(run))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.integration
def test_deterministic_weights_do_not_depend_on_the_number_of_workers(train, overlap):
    settings = {"plan": "central", "deterministic": True, "envs": 4, "steps": 1200}
    settings["callback"] = lambda update: update.call("roll")
    runs = [train(GlobalDice, workers=n, overlap=overlap, **settings) for n in (1, 3, 4)]
    first, *others = (latest(run).snapshot.weights for run in runs)
    assert all(same_arrays(first, other) for other in others)
    assert {row["policy_lag"] for row in metrics(runs[0])[1:]} == {"1" if overlap else "0"}


def test_deterministic_workers_give_the_weights_of_an_inline_run(train):
    settings = {"envs": 3, "deterministic": True, "native_vector": False, "steps": 900}
    runs = [train("CartPole-v1", plan=plan, **settings) for plan in ("inline", "central")]
    assert same_arrays(*(latest(run).snapshot.weights for run in runs))


@pytest.mark.integration
def test_deterministic_actors_repeat(train):
    runs = [train(GlobalDice, plan="actors", deterministic=True, steps=1500) for _ in range(2)]
    assert same_arrays(*(latest(run).snapshot.weights for run in runs))


class SlowToReset(Sim):
    """The second reset of instance 0 lasts until instance 1 has played three more episodes."""

    def reset(self, **options):
        if self.index == 0 and self.steps == 20:
            before = len(events(what="episode"))
            wait_for(lambda: len(events(what="episode")) >= before + 3)
            self.note("reset ended")
        return super().reset(**options)


@pytest.mark.parametrize(("plan", "workers"), [("central", 2), ("central", 1), ("actors", 2)])
def test_a_slow_reset_stalls_only_its_own_env(train, plan, workers):
    run = train(
        SlowToReset, plan=plan, envs=2, workers=workers, env_threads=True, check_copies=False,
        rollout_steps=200, callback=lambda update: events(what="reset ended") and update.stop(),
    )  # fmt: skip
    assert (run.stopped_by, run.restarts) == ("callback", 0)


@pytest.mark.integration
def test_a_fast_env_gives_more_steps_but_does_not_outvote_a_slow_one(train):
    run = train(Disagreeing, plan="central", envs=2, steps=4000, entropy=0)
    assert run.info["slow"] < 0.3
    assert outpace.load(run).act(np.ones(1)) == 1


@given(st.lists(st.integers(10, 60), min_size=1, max_size=5))
def test_balanced_trajectories_weigh_the_same_in_total_and_steps_weigh_one_on_average(counts):
    rollout = Rollout(read_spec(Box(0, 1, (1,)), Box(0, 1, (1,))), sum(counts))
    rollout.size = sum(counts)
    rollout["trajectory"][:] = np.repeat(range(len(counts)), counts)
    EnvWeights(len(counts)).weigh(rollout)
    assert np.bincount(rollout["trajectory"], rollout["weight"]) == pytest.approx(
        np.mean(counts), 1e-4
    )


def test_one_short_rollout_does_not_make_a_trajectory_a_slow_one():
    rollout, weights = Rollout(read_spec(Box(0, 1, (1,)), Box(0, 1, (1,))), 100), EnvWeights(2)
    rollout.size = 100
    rollout["trajectory"][50:] = 1
    for _ in range(30):
        weights.weigh(rollout)
    rollout["successor"][52:] = NO_ROW
    weights.weigh(rollout)
    assert rollout["weight"].max() < 1.1


def test_with_action_delay_the_simulator_ticks_before_the_next_action_is_chosen():
    with open_workers(Sim, 1, 1, action_delay=1) as host:
        pool = WorkerPool(host, lock_step=False)
        assert collector_for(pool).collect(5).observations.vector[5, 0] == 5
        assert pool.call("steps") == [6]


def test_a_policy_trained_with_action_delay_plays_the_same_loaded_as_in_evaluation(train):
    def make():
        image = Box(0, 255, (32, 32, 1), np.uint8)
        return gymnasium.wrappers.TransformObservation(
            cartpole := gymnasium.make("CartPole-v1"),
            lambda state: {"state": state, "image": np.zeros(image.shape, np.uint8)},
            Dict(state=cartpole.observation_space, image=image),
        )

    run = train(make, plan="auto", action_delay=1, image_size=8, envs=2, steps=1500)
    assert run.plan["kind"] == "central"
    played = []
    recording = gymnasium.wrappers.TransformAction(make(), lambda a: played.append(a) or a, None)
    policy, env = outpace.load(run), make()
    [row] = outpace.evaluate(policy, recording, episodes=1).rows
    observation, _ = env.reset(seed=row["seed"])
    for action in played:
        assert policy.act(observation) == action
        observation = env.step(action)[0]
    assert len(set(played)) == 2


def test_an_episode_with_no_final_info_does_not_get_the_previous_episodes():
    class Sometimes(Counter):
        def step(self, action):
            return *super().step(action)[:4], {} if self.now[1] else {"first": 1}

    with open_workers(Sometimes, 1, 1) as host:
        collector = collector_for(WorkerPool(host, lock_step=False))
        collector.collect(9)
    first = {"first": 1, "first.episode_mean": 1}
    assert [episode.info for episode in collector.take_episodes()] == [first, {}, {}]


def test_waiting_workers_use_no_cpu(transport):
    with open_workers(Endless, 1, 1, {"delay": 0.5}) as host:
        collector = collector_for(WorkerPool(host, lock_step=False, may_spin=True))
        worker = host.workers[0].process.tree.worker
        before = time.thread_time(), sum(worker.cpu_times()[:2])
        collector.collect(1)
        time.sleep(0.5)
        assert time.thread_time() - before[0] < 0.2
        assert sum(worker.cpu_times()[:2]) - before[1] < 0.2


def test_only_indices_cross_the_socket_at_a_step(monkeypatch):
    make = lambda: Quiz(Box(0, 255, (64, 64, 3), np.uint8), lambda _: np.ones((64, 64, 3), "u1"))  # noqa: E731
    with open_workers(make, 1, 1) as host:
        collector, feed, sizes = (
            collector_for(WorkerPool(host, lock_step=False)),
            protocol.Inbox.feed,
            [],
        )
        monkeypatch.setattr(protocol.Inbox, "feed", lambda s, d: sizes.append(len(d)) or feed(s, d))
        assert collector.collect(100).observations.images[0][:200].all()
    assert sum(sizes) < 100 * 100


@given(st.lists(st.tuples(st.integers(0, 255), st.binary(max_size=30))), st.integers(1, 40))
def test_messages_come_out_whole_however_the_bytes_arrive(messages, size):
    data, inbox = b"".join(protocol.frame(*message) for message in messages), protocol.Inbox()
    parts = (data[start : start + size] for start in range(0, len(data), size))
    assert [message for part in parts for message in inbox.feed(part)] == messages


def test_thread_pools_in_workers_share_the_usable_cores(train, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "512")
    train(Sim, envs=2, workers=2, steps=10)
    assert {e["threads"] for e in events(what="made")} == {str(max(1, (usable_cores() - 1) // 2))}


@any_plan
def test_a_callback_reaches_every_instance_and_can_stop_the_run(train, plan):
    seen = []

    def callback(update):
        seen.append((update.call("index"), update.call("raise_level", by=np.ones(2))))
        with pytest.raises(outpace.UsageError, match="Did you mean 'raise_level'"):
            update.call("rise_level")
        with pytest.raises(outpace.OutpaceError, match=r"raise_level\(\) raised TypeError"):
            update.call("raise_level")
        if len(seen) == 2:
            update.stop()

    run = train(Sim, plan=plan, envs=3, workers=2, callback=callback)
    assert seen == [([0, 1, 2], [3, 3, 3]), ([0, 1, 2], [5, 5, 5])]
    assert (run.stopped_by, run.restarts) == ("callback", 0)


@any_plan
def test_bad_data_ends_the_run_at_once_and_names_the_instance(train, plan):
    for fault, words in [("NaN", r"\['angles'\]\[2\] is nan"), ("shape", r"has shape \(1,\)")]:
        with pytest.raises(outpace.OutpaceError, match=f"Env 1.*{words}"):
            train(Faulty, env_arg={"fault": fault}, plan=plan, envs=2, workers=2)


@any_plan
def test_a_value_out_of_bounds_gets_one_warning_from_all_workers(train, plan, capsys):
    train(lambda: Quiz(Box(0, 1, (1,)), lambda bit: [2 + bit]), plan=plan, envs=2, steps=600)
    assert capsys.readouterr().err.count("outside its declared bounds") == 1


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("CartPol-v1", {"plan": "central"}, "Did you mean 'CartPole-v1'"),
        (Counter, {"plan": "inline", "workers": 2}, "workers needs workers"),
        (Counter, {"plan": "central", "workers": 0}, "at least one worker"),
        (Counter, {"envs": 2, "workers": 3}, "3 workers is more than the 2 envs"),
        (Counter(), {"plan": "central"}, "Give a function"),
        (Counter, {"python": "nowhere/python"}, "path of a Python interpreter"),
        (Counter, {"python": sys.executable, "plan": "actors"}, "Use --plan central"),
        (lambda: Counter(), {"python": sys.executable}, "name it as file.py:Name"),
        (Counter, {"recycle_memory": 500}, "such as 500MB"),
        (Counter, {"action_delay": 2}, "0 or 1"),
        (Counter, {"workers": 1, "env_arg": {"length": threading.Lock()}}, "Cannot send the env"),
        (lambda index: Anything(Box(0, 1, (1 + index,))), {"workers": 2}, "other spaces"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_nothing(train, env, settings, words):
    before = psutil.Process().children()
    with pytest.raises(outpace.UsageError, match=words):
        train(env, **settings)
    assert not Path("run0").exists()
    assert psutil.Process().children() == before


@pytest.mark.integration
def test_a_script_with_no_main_guard_runs_once_with_its_own_classes_lambdas_and_ids():
    script = """
        import gymnasium, numpy as np, outpace
        print("ran")
        class Mine(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(2)
            def reset(self, seed=None, options=None): return 0, {"me": Mine}
            def step(self, action): return 0, PAY, True, False, {}
        PAY = 7.0
        gymnasium.register("Mine-v0", Mine)
        for env, plan in [(lambda: Mine(), "central"), ("Mine-v0", "actors")]:
            print(outpace.train(env, plan=plan, envs=2, steps=50, quiet=True).mean_return)
        envs = outpace.vector(lambda: gymnasium.make("Mine-v0"), 2)
        print(envs.reset()[1]["me"][1] is Mine)
    """
    Path("script.py").write_text(textwrap.dedent(script))
    # The second is how a notebook runs a cell: in a __main__ that has no file.
    for args in (["script.py"], ["-c", textwrap.dedent(script)]):
        done = subprocess.run([sys.executable, *args], capture_output=True, text=True, timeout=200)
        assert (done.stdout.split(), done.stderr) == (["ran", "7.0", "7.0", "True"], "")


def test_json_stays_alone_on_standard_output_when_a_worker_prints():
    done = cli("train", f"{ENVS}:Noisy", "--workers=2", "--steps=300", "--json")
    assert json.loads(done.stdout)["plan"]["kind"] == "central"
    assert "low-level chatter" in done.stderr


def test_a_system_with_no_memfd_shares_a_nameless_temporary_file(train, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert train(Counter, workers=2, steps=300).episodes > 20


def test_no_room_for_shared_memory_is_a_message_with_the_size(train, monkeypatch, transport):
    def full(descriptor, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tempfile.gettempdir()  # It writes too.
    monkeypatch.setattr(os, "write", full)
    with pytest.raises(outpace.UsageError, match="need 16 MB of shared memory: No space left"):
        outpace.vector(lambda: Anything(Box(0, 1, (2000, 1000))), 2)


@pytest.mark.integration
def test_a_small_dev_shm_is_no_limit():
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    jail = ["unshare", "--mount", "--map-root-user", "sh", "-c", f'{mount} && exec "$@"', "sh"]
    if subprocess.run([*jail, "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    rgbd = Path(ENVS).parents[2] / "benchmarks/workloads/rgbd.py"
    options = (
        "--workers=2",
        "--envs=20",
        "--steps=20",
        "--set=rollout_steps=20",
        "--set=minibatch=4",
    )
    subprocess.run([*jail, *command("train", f"{rgbd}:Rgbd", *options)], check=True)

"""The replay gives back what happened, stores it once, and survives a restart."""

import math
import os
import signal
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import outpace
from envs import Counter, Endless, Quiz, picture_quiz
from helpers import actor_pool_for, collector_for, latest, metrics, open_pool, open_workers
from outpace.data import ring_buffer
from outpace.data.priorities import Priorities
from outpace.data.replay import Replay, Returns, StackedObs
from outpace.training import learner_setup
from outpace_worker.envs.hindsight import goal_spans
from outpace_worker.envs.spaces import read_spec
from ragged import COPY, EPISODE, LAST_ACTION, STEP, RaggedPool
from tasks import Reach

GAMMA = 0.5
slow = partial(pytest.param, marks=pytest.mark.integration)


def filled(source, spec, capacity, rollouts=40, steps=5):
    replay = Replay(spec, capacity)
    for _ in range(rollouts):
        replay.add(source.collect(steps))
    return replay


def counting(capacity, stack=1, steps=5):
    pool = RaggedPool(open_pool(Counter, 3, frame_stack=stack)._envs)
    collector = collector_for(pool)
    return filled(collector, pool.spec, capacity, steps=steps), collector


def sampled(replay, n_step=3):
    return replay.sample(4000, np.random.default_rng(0), Returns(n_step, GAMMA, math.inf))


def distinct_steps(sample):
    return {tuple(row) for row in sample.obs.vectors[:, -1, :LAST_ACTION].tolist()}


def assert_true_to_the_counter(sample, n_step=3):
    for stacked in (sample.obs, sample.next_obs):
        newest, ages = stacked.vectors[:, -1:], np.arange(stacked.vectors.shape[1])[::-1]
        assert (stacked.vectors[..., :STEP] == newest[..., :STEP]).all()
        assert (stacked.vectors[..., STEP] == np.maximum(0, newest[..., STEP] - ages)).all()
    obs, next_obs = sample.obs.vectors[:, -1], sample.next_obs.vectors[:, -1]
    assert (obs[:, :STEP] == next_obs[:, :STEP]).all()
    taken = next_obs[:, STEP] - obs[:, STEP]
    assert 1 <= taken.min() <= taken.max() <= n_step
    rewards = sum((k < taken) * GAMMA**k * (obs[:, STEP] + k + 1) for k in range(n_step))
    assert sample.reward == pytest.approx(rewards)
    terminated = (next_obs[:, STEP] == 3 + next_obs[:, COPY]) & (next_obs[:, EPISODE] % 2 == 0)
    assert sample.discount == pytest.approx(GAMMA**taken * ~terminated)
    assert (sample.action[taken == 1, 0] - 1 == next_obs[taken == 1, LAST_ACTION]).all()


@settings(max_examples=20)
@given(st.integers(40, 400), st.integers(1, 4), st.integers(1, 4), st.integers(1, 9))
def test_samples_are_true_across_rollouts_episodes_and_the_rings_end(room, stack, n_step, steps):
    replay, _ = counting(room, stack, steps)
    assert_true_to_the_counter(sampled(replay, n_step), n_step)


@settings(max_examples=20)
@given(st.integers(40, 400), st.integers(1, 3), st.integers(1, 4), st.integers(1, 5))
def test_a_sequence_stays_in_its_episode_and_leads_up_to_its_samples(room, stack, n_step, length):
    replay, _ = counting(room, stack)
    returns = Returns(n_step, GAMMA, math.inf)
    sample = replay.sample_sequences(2000, np.random.default_rng(0), returns, length)
    obs, next_obs = (StackedObs(sample.obs.vectors[at.ravel()], []) for at in sample.positions)
    assert_true_to_the_counter(sample._replace(obs=obs, next_obs=next_obs), n_step)
    assert distinct_steps(sample._replace(obs=obs)) == distinct_steps(sampled(replay))
    sequences = sample.obs.vectors[:, -1].reshape(
        -1, sample.positions.shape[2], obs.vectors.shape[2]
    )
    assert (sequences[..., :STEP] == sequences[0, :, :STEP]).all()
    assert set(np.diff(sequences[..., STEP], axis=0).ravel()) <= {0, 1}  # 0 after its last step.


@pytest.mark.parametrize("plan", ["inline", "actors"])
def test_every_step_is_kept_and_every_observation_once(plan):
    if plan == "inline":
        replay, source = counting(1000, stack=4)
    else:
        with open_workers(Counter, 3, 2, frame_stack=4) as host:
            replay = filled(source := actor_pool_for(host), host.spec, 1000)
    sample = sampled(replay)
    assert_true_to_the_counter(sample)
    steps = distinct_steps(sample)
    assert len(steps) == source.steps
    assert len(replay) == source.steps + len({step[:STEP] for step in steps})
    whole = (sample.next_obs.vectors - sample.obs.vectors)[:, -1, STEP] == 3
    assert whole.mean() > 0.4  # Though a rollout has about two steps of each instance.


def test_100_000_stacked_atari_steps_take_under_a_gigabyte():
    pytest.importorskip("ale_py")
    from outpace_worker.ipc.serve import EnvConfig

    spec = EnvConfig("ale_py:ALE/Pong-v5", {}, {}, 0).launch().spec
    replay = Replay(spec, 101_000)  # With each episode's last frame.
    arrays = [replay._successors, replay._priorities._sums, *replay._columns.values()]
    assert spec.frame_stack == 4
    assert sum(a.nbytes for a in arrays) <= 101_000 * Replay.row_bytes(spec) < 0.75e9


@pytest.mark.parametrize(
    ("space", "size"),
    [(Box(0, 1, (8,), bool), 1), (Discrete(300), 4), (Dict(a=Box(0, 1, (1,), np.float64)), 8)],
)
def test_vectors_are_kept_in_the_smallest_type_that_holds_them(space, size):
    assert Replay(read_spec(space, Discrete(2)), 1)._columns["vector"].itemsize == size


@given(st.lists(st.sampled_from([0.0, 0.0, 1e-3, 1.0, 7.0]), min_size=1, max_size=40).filter(any))
def test_indices_are_sampled_in_proportion_to_their_priorities(wanted):
    priorities, indices = Priorities(len(wanted)), np.arange(len(wanted))
    priorities[indices] = 1e9
    priorities[indices] = np.array(wanted)
    counts = np.bincount(priorities.sample(10_000, np.random.default_rng(0)), minlength=len(wanted))
    assert counts == pytest.approx(10_000 * np.array(wanted) / sum(wanted), abs=2)
    assert not counts[np.array(wanted) == 0].any()


def test_a_saved_replay_gives_the_same_samples_and_old_parts_are_deleted(monkeypatch):
    monkeypatch.setattr(ring_buffer, "_PART_BYTES", 2000)
    (replay, collector), folder = counting(150, stack=3), Path("replay")
    for _ in range(30):
        replay.add(collector.collect(20))
        indices = sampled(replay).indices[::500]
        replay.prioritize(indices, 1 + indices / 4)
        replay.save(folder)
    again = Replay(replay.spec, 150)
    again.load(folder)
    assert (sampled(again).indices == sampled(replay).indices).all()
    assert (sampled(again).next_obs.vectors == sampled(replay).next_obs.vectors).all()
    assert len(list(folder.iterdir())) < 12


def test_a_part_that_a_kill_left_half_written_does_not_stay_on_disk():
    (replay, _), folder = counting(150, stack=1), Path("replay")
    folder.mkdir()
    (torn := folder / "rows-000000000001-000000000007.safetensors.partial").write_bytes(b"torn")
    replay.save(folder)
    assert not torn.exists()


@pytest.mark.parametrize("damage", ["cut", "flipped", "deleted", "less room"])
def test_a_damaged_replay_loses_only_the_damaged_part(damage, monkeypatch, caplog):
    monkeypatch.setattr(ring_buffer, "_PART_BYTES", 2000)
    (replay, _), folder = counting(1000, stack=3), Path("replay")
    replay.save(folder)
    part = sorted(folder.glob("rows-*"))[2]
    data = part.read_bytes()
    if damage == "deleted":
        part.unlink()
    elif damage != "less room":
        part.write_bytes(data[:-9] if damage == "cut" else data[:-9] + b"x" + data[-8:])
    again = Replay(replay.spec, len(replay) - 30 if damage == "less room" else 1000)
    again.load(folder)
    assert_true_to_the_counter(sampled(again))
    assert 10 < len(distinct_steps(sampled(replay)) - distinct_steps(sampled(again))) < 45
    assert {"deleted": "", "less room": "the oldest go"}.get(damage, "damaged") in caplog.text


@pytest.mark.parametrize("plan", ["inline", slow("central")])
def test_resume_loses_no_samples_even_after_a_signal(train, plan):
    class Interrupted(Endless):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 500 and interrupt:
                psutil.Process(trainer).send_signal(signal.SIGINT)
            return super().step(action)

    interrupt, trainer = True, os.getpid()
    options = {"algo": "rainbow", "hidden": [8], "envs": 1, "out": "run", "plan": plan}
    with pytest.raises(KeyboardInterrupt):
        train(Interrupted, steps=50_000, **options)
    interrupt = False
    run = outpace.resume("run", steps=1200, env=Interrupted, quiet=True)
    assert int(metrics(run)[-1]["replay_size"]) == run.steps + 2  # Each session's first row.


def test_the_replay_is_sized_to_the_free_memory_before_the_run_starts(train, monkeypatch, capsys):
    with pytest.raises(outpace.UsageError, match=r"needs .*GB of memory.*Lower replay_size"):
        train(picture_quiz, algo="rainbow", replay_size="10B", out="run")
    assert not Path("run").exists()
    monkeypatch.setattr(learner_setup, "free_memory", lambda: 150_000_000)
    train(picture_quiz, algo="rainbow", steps=10, quiet=False)
    assert "observations (75 MB)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("plan", "repeat", "batches"), [("inline", 2, False), slow("actors", 1, True)]
)
def test_a_relabelled_step_has_a_goal_from_later_on_and_the_envs_reward(plan, repeat, batches):
    options = {"args": {"axes": 2, "batches": batches}, "hindsight": True, "action_repeat": repeat}
    if plan == "inline":
        pool = open_pool(Reach, 3, **options)
        replay = filled(collector_for(pool), pool.spec, 150)
    else:
        with open_workers(Reach, 3, 2, **options) as host:
            replay = filled(actor_pool_for(host), host.spec, 150)
    sample, (achieved, desired) = sampled(replay, n_step=1), goal_spans(replay.spec)
    obs, next_obs = sample.obs.vectors[:, 0], sample.next_obs.vectors[:, 0]
    assert (obs[:, desired] == next_obs[:, desired]).all()
    ticks = np.linspace(obs[:, achieved], next_obs[:, achieved], repeat + 1)[1:]
    rewards = Reach().compute_reward(ticks, next_obs[:, desired], {}).sum(axis=0)
    assert np.mean(sample.reward == rewards) > 0.99  # Rounding and the walls change a few.
    assert 0.1 < (next_obs[:, desired] == next_obs[:, achieved]).all(axis=1).mean() < 0.5


def test_fractions_in_a_space_of_bytes_are_refused_and_not_rounded(train):
    env = Quiz(Dict(a=Discrete(2), b=Box(0, 9, (2,), np.uint8)), lambda _: {"a": 1, "b": [3, 0.7]})
    with pytest.raises(outpace.OutpaceError, match=r"\['b'\]\[1\] is 0.7.*Declare a float32"):
        train(env, algo="rainbow", steps=2000)


def test_a_resume_with_less_free_memory_keeps_every_saved_row(train, monkeypatch):
    run = train("CartPole-v1", algo="rainbow", steps=3000, learning_starts=3000)
    saved = Replay(latest(run).snapshot.normalizer.spec, 10_000)
    saved.load(run.path / "replay")
    monkeypatch.setattr("outpace.planner.memory._REPLAY_SHARE", 0.0)
    monkeypatch.setattr("outpace.planner.memory._MIN_REPLAY", 100)
    outpace.resume(run, steps=3008, quiet=True)
    assert int(metrics(run)[-1]["replay_size"]) >= len(saved) > 3000

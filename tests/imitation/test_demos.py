"""`--demos`: records, Minari's data sets and ML-Agents' files become what live steps would be."""

import itertools
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiDiscrete

import experts
import outpace
import standins
from experts import Aim, Dot, Lock
from helpers import collector_for, latest, open_pool
from off_policy_cases import SMALL
from outpace.config import defaults
from outpace.data.recent_rollouts import joined
from outpace.demos import convert, load
from outpace.nn.policy import NetworkSpec
from outpace_worker.envs.spaces import read_spec
from simulated import real_client
from tasks import Shelf

RELEASED = Path(__file__).parents[1] / "release/stored/records"


def loaded(spec, demos, free_bytes=2**34, **given):
    settings = defaults.before_launch({"demos": (str(Path(demos).absolute()),), **given})
    config = defaults.resolve(settings, spec, None, False)
    return load.load_demonstrations(config, NetworkSpec(spec, ()), free_bytes)


def recorded(env, expert, episodes=10, folder="demos"):
    outpace.evaluate(env, expert=expert, episodes=episodes, record=folder)
    return folder


def edit(folder, change):
    for file in Path(folder).iterdir():
        with np.load(file) as stored:
            arrays = dict(stored)
        np.savez(file, **change(arrays))


def without(*prefixes):
    return lambda arrays: {k: v for k, v in arrays.items() if not k.startswith(prefixes)}


@pytest.mark.parametrize("has_rewards", [True, False])
@pytest.mark.parametrize("algo", ["ppo", "impala", "sac", "rainbow"])
def test_ten_episodes_teach_what_chance_would_never_find(train, algo, has_rewards):
    demos = recorded(Lock, experts.pick_lock)
    if not has_rewards:
        edit(demos, without("reward"))
    small = {"hidden": SMALL["hidden"], "minibatch": 32} if algo in ("sac", "rainbow") else {}
    run = train(Lock, demos=demos, algo=algo, steps=500, **small)
    assert run.expert_return == (1 if has_rewards else None)
    assert outpace.evaluate(run, seed=1, sample=False).mean_return == 1


def test_a_resumed_run_needs_its_demonstrations_only_while_it_imitates(train):
    run = train(Lock, demos=recorded(Lock, experts.pick_lock), steps=1000)
    assert outpace.resume(run, steps=70_000, quiet=True).mean_return > 0.9
    Path("demos").rename("gone")
    assert outpace.resume(run, steps=71_000, quiet=True).expert_return == 1


@pytest.mark.parametrize(
    ("env", "preprocessing"),
    [
        (Dot, {}),
        (Dot, {"image_size": (16, 24), "frame_stack": 3}),
        (Aim, {"action_repeat": 2}),
        (Aim, {"action_delay": 1}),
        (Shelf, {}),
    ],
)
def test_a_recorded_episode_equals_the_live_one(env, preprocessing, monkeypatch):
    monkeypatch.setattr(convert, "_PIECE_STEPS", 3)
    actions = []

    class Noting(env):
        def step(self, action):
            actions.append(action)
            return super().step(action)

    pool = open_pool(Noting, **preprocessing)
    live = collector_for(pool).collect(12)
    replayed = itertools.chain(actions, itertools.repeat(actions[0]))
    recorded(env, lambda obs: next(replayed), episodes=1)
    demo = joined(loaded(pool.spec, "demos").rollouts)
    ours, theirs = demo.steps(), live.steps()[: live["successor"].tolist().index(-1)]
    for name in ("reward", "terminated"):
        assert demo[name][ours].tolist() == pytest.approx(live[name][theirs].tolist())
    for found, wanted in zip(demo.observations.arrays, live.observations.arrays, strict=True):
        np.testing.assert_allclose(found[demo.frames(ours)], wanted[live.frames(theirs)], 1e-6)
    continuous, labelled = live.actions[:, : pool.spec.continuous_size], len(ours)
    continuous[:], labelled = continuous.clip(-1, 1), labelled - pool.spec.action_delay
    assert np.isfinite(demo.expert_actions[ours, 0]).sum() == labelled
    assert demo.actions[ours[:labelled]] == pytest.approx(live.actions[theirs[:labelled]], abs=1e-6)


def test_an_episode_that_was_cut_off_loses_only_its_last_step():
    outpace.evaluate(Lock, expert=experts.pick_lock, episodes=2, max_steps=5, record="demos")
    found = loaded(open_pool(Lock).spec, "demos")
    assert (found.steps, found.returns) == (8, [])
    assert not any(rollout["terminated"].any() for rollout in found.rollouts)


def test_no_more_is_read_than_memory_should_hold():
    spec = open_pool(Dot).spec
    found = loaded(spec, recorded(Dot, experts.name_the_side, 30), free_bytes=10 * 40 * 3200)
    assert 32 <= found.steps <= 48
    assert "left out, to save memory" in found.description


@pytest.mark.parametrize(
    ("env", "change", "problem"),
    [
        (Aim, dict, "it has no action/push, which the env has. Its own are: action"),
        ("CartPole-v1", dict, r"an action is \[.*\], but the env takes action in Discrete\(2\)"),
        (Lock, without("observation"), "it has no observation"),
        (Lock, lambda a: a | {"observation": np.ones((12, 3))}, r"has shape \(3,\), but the env"),
        (Lock, lambda a: a | {"observation": np.ones(5)}, "but there are 12 actions"),
        (Lock, lambda a: a | {"observation": np.full(12, np.nan)}, "is nan"),
        (Lock, lambda a: a | {"reward": np.ones(2)}, "reward is not a number for each"),
        (Lock, lambda a: a | {"reward": np.full(12, np.inf)}, "reward is not a number for each"),
        (Lock, lambda a: a | {"action_repeat": np.array(4)}, "Set action_repeat=4"),
        (Lock, lambda a: a | {"format": np.array(9)}, "Upgrade Outpace"),
    ],
)
def test_demonstrations_that_do_not_fit_are_refused_with_the_cause(train, env, change, problem):
    edit(recorded(Lock, experts.pick_lock, 2), change)
    with pytest.raises(outpace.UsageError, match=problem):
        train(env, demos="demos", out="run")
    assert not Path("run").exists()


def test_a_path_with_no_demonstrations_is_refused(train):
    Path(recorded(Lock, experts.pick_lock, 1), "episode-000.npz").write_bytes(b"PK\3\4 half a file")
    Path("empty").mkdir()
    for path, problem in {
        "demo": "no demonstrations at .*demo. Did you mean 'demos'",
        "empty": "holds no demonstrations",
        "demos": "Cannot read .*episode-000.npz",
    }.items():
        with pytest.raises(outpace.UsageError, match=problem):
            train(Lock, demos=path)


def test_images_that_were_recorded_smaller_are_refused(train):
    run = train(Dot, image_size=16, steps=64)
    outpace.evaluate(run, expert=experts.name_the_side, episodes=1, record="demos")
    with pytest.raises(outpace.UsageError, match=r"Set image_size=\[16,16\]"):
        train(Dot, demos="demos")


@pytest.mark.parametrize("name", sorted(path.name for path in RELEASED.iterdir()))
def test_the_first_releases_records_can_be_learnt_from(name):
    spec = latest(RELEASED.parent / name).snapshot.normalizer.spec
    lengths = [len(np.load(file)["reward"]) for file in (RELEASED / name).iterdir()]
    assert loaded(spec, RELEASED / name).steps == sum(lengths)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_data_set_is_found_by_its_id_or_its_folder(train, monkeypatch, data_format):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("sets").absolute()))
    env, buffers = Aim(), []
    for seed in range(40):
        seen, actions, rewards = [env.reset(seed=seed)[0]], [], []
        for _ in range(5):
            actions.append(experts.aim(seen[-1]))
            obs, reward, *_ = env.step(actions[-1])
            seen, rewards = [*seen, obs], [*rewards, reward]
        by_key = [{k: np.array([x[k] for x in each]) for k in each[0]} for each in (seen, actions)]
        ends = {"terminations": [False] * 5, "truncations": [False] * 4 + [True]}
        buffers.append(EpisodeBuffer(None, seed, None, *by_key, rewards, **ends))
    spaces = {"observation_space": Aim.observation_space, "action_space": Aim.action_space}
    minari.create_dataset_from_buffers("aim/good-v0", buffers, data_format=data_format, **spaces)
    assert loaded(open_pool(Aim).spec, "sets/aim/good-v0").steps == 200
    run = train(Aim, demos="aim/good-v0", steps=256)
    assert run.expert_return == pytest.approx(1)
    assert outpace.evaluate(run).mean_return > 0.8
    with pytest.raises(outpace.UsageError, match="minari download"):
        train(Aim, demos="aim/other-v0")


@pytest.mark.integration
@pytest.mark.parametrize("ending", ["closed", "cut"])
def test_a_unity_demo_gives_each_observation_the_action_that_followed_it(monkeypatch, ending):
    python = real_client("unity", monkeypatch)
    subprocess.run([python, standins.FOLDER / "unity_demo.py", "a.demo", ending], check=True)
    spec = read_spec(
        Dict(obs_0=Box(0, 255, (3, 20, 24), np.uint8), obs_1=Box(-np.inf, np.inf, (2,))),
        Dict(continuous=Box(-1, 1, (1,)), discrete=MultiDiscrete([3])),
    )
    first, *_, last = loaded(spec, "a.demo", python=python).rollouts
    assert first.observations.vector[:, 1].tolist() == [0, 1, 2, 3]
    assert first.observations.images[0][:, 0, 0, 0].tolist() == [0, 10, 20, 30]
    np.testing.assert_array_equal(first.expert_actions[:3], [[0, 0], [0.25, 1], [np.nan] * 2])
    assert first.invalid_actions[:3].argmax(1).tolist() == [2, 0, 1]
    assert (first["reward"].tolist(), first["terminated"][2]) == ([1, 2, 3, 0], True)
    assert (len(last.steps()), last["terminated"].any()) == (3 if ending == "closed" else 2, False)
    Path("a.demo").write_bytes(b"not a demonstration" * 9)
    with pytest.raises(outpace.UsageError, match="damaged, or no demonstration"):
        loaded(spec, "a.demo", python=python)


def test_a_unity_demo_without_the_client_says_what_it_needs():
    Path("a.demo").write_bytes(b"")
    with pytest.raises(outpace.UsageError, match="--python an interpreter that has mlagents-envs"):
        loaded(open_pool(Lock).spec, "a.demo")


def test_an_expert_that_alternates_does_not_look_like_a_glitch(train, capfd):
    def balance(obs):
        return int(obs[2] + 0.2 * obs[3] > 0)

    outpace.evaluate(balance, "CartPole-v1", episodes=1, record="demos")
    run = train("CartPole-v1", demos="demos", steps=16)
    std = outpace.load(run)._snapshot.normalizer.moments["vector"].std
    assert std == pytest.approx(np.load("demos/episode-000.npz")["observation"].std(0), rel=0.3)
    assert "is usual" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        ("Pendulum-v1", {"action": np.full((5, 1), 50)}, "far outside the env's bounds, up to 50"),
        ("Pendulum-v1", {"reward": np.ones((5, 2))}, "its reward is not a number for each"),
        ("Pendulum-v1", {"format": np.ones(2)}, "Cannot read .* record it again"),
        ("CartPole-v1", {"action": np.ones(5), "action_mask": [[1, 0]] * 5}, "forbid every action"),
    ],
)
def test_a_record_that_cannot_be_meant_is_refused(train, env, changes, message):
    outpace.evaluate("random", env, episodes=1, max_steps=5, record="demos")
    np.savez("demos/episode-000.npz", **dict(np.load("demos/episode-000.npz")) | changes)
    with pytest.raises(outpace.UsageError, match=message):
        train(env, demos="demos", steps=16)

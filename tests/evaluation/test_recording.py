"""`eval --record` and `eval --video`."""

import importlib.util
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from PIL import Image

import outpace
from helpers import command, wait_for
from numbered_envs import MARKUP, Numbered, Tied
from tasks import Lobby, Street
from viewing import NUMBERED_ENVS, read_video


def episodes_in(folder):
    return [dict(np.load(path)) for path in sorted(Path(folder).iterdir())]


def test_a_record_holds_every_step_exactly(train):
    run = train(Numbered, env_arg={"camera": True}, steps=32, envs=1)
    result = outpace.evaluate(run, Numbered, env_arg={"camera": True}, episodes=2, record="steps")
    episodes, steps = episodes_in("steps"), np.arange(12)
    assert [episode["reward"].sum() for episode in episodes] == [r["return"] for r in result.rows]
    for episode in episodes:
        state = episode[f"observation/{MARKUP}"]
        assert state[:, 0].tolist() == steps.tolist()
        assert (episode["scene"] == state[:, None, None]).all()
        assert (episode["observation/camera"] == state[:, None, None]).all()
        depth = np.float32(steps)[:, None] + np.linspace(0, 1, 256, dtype=np.float32)
        assert (episode["observation/depth"].reshape(12, -1) == depth).all()
        assert (episode["reward"] == steps + episode["action"] / 2).all()
        assert (episode["info/t"] == steps + 1).all()
        assert (episode["terminated"] == (steps == 11)).all()
        assert episode["final_scene"][0, 0, 0] == episode["final_observation/camera"][0, 0, 0] == 12
        assert (episode["format"], "info/a_b" in episode) == (2, True)


@pytest.mark.parametrize(
    "settings", [{}, {"frame_stack": 3}, {"recurrent": True}, {"algo": "rainbow"}], ids=str
)
def test_recorded_values_and_actions_are_the_policys(train, settings):
    policy = outpace.load(train("CartPole-v1", steps=600, **settings))
    outpace.evaluate(policy, "CartPole-v1", episodes=2, max_steps=15, record="steps")
    for episode in episodes_in("steps"):
        policy.reset()
        for observation, action, value in zip(
            episode["observation"], episode["action"], episode["value"], strict=True
        ):
            assert policy.value(observation) == pytest.approx(value, rel=1e-3, abs=1e-3)
            assert policy.act(observation) == action


def test_each_row_gets_its_own_episode_when_all_returns_are_equal(train):
    instances = gymnasium.vector.SyncVectorEnv([partial(Tied, index) for index in range(12)])
    result = outpace.evaluate(train(Numbered, steps=32), instances, episodes=24, record="steps")
    assert [(each["info/copy"][0], each["info/episode"][0]) for each in episodes_in("steps")] == [
        (row["info"]["copy"], row["info"]["episode"]) for row in result.rows
    ]


def test_each_agents_episode_is_recorded_and_the_video_continues_when_one_leaves(train):
    run = train(Lobby, steps=100)
    result = outpace.evaluate(run, Lobby, episodes=2, record="steps", video="a.mp4")
    assert [(len(each["reward"]), each["info/agent"][0]) for each in episodes_in("steps")] == [
        (row["length"], row["info"]["agent"]) for row in result.rows
    ]
    assert len(read_video("a.mp4")[0]) == 2 * (8 + 4)  # 8 steps, and 4 agents' final frames.


def test_the_counted_episodes_of_an_endless_env_are_recorded(train):
    result = outpace.evaluate(train(Street, steps=100), Street, episodes=7, record="steps")
    assert [(len(each["reward"]), each["observation"][0, 0]) for each in episodes_in("steps")] == [
        (row["length"], row["info"]["agent"]) for row in result.rows
    ]


@pytest.mark.parametrize("python", [None, sys.executable], ids=["here", "in a worker"])
def test_a_capped_episode_is_recorded_as_truncated(train, python):
    run = train(f"{NUMBERED_ENVS}:Numbered", steps=32)
    outpace.evaluate(run, episodes=3, max_steps=4, record="steps", python=python)
    assert [each["truncated"].tolist() for each in episodes_in("steps")] == [[0, 0, 0, 1]] * 3


def test_a_signal_keeps_the_finished_episodes_and_nothing_else(train):
    run = train(f"{NUMBERED_ENVS}:Numbered", steps=32)
    options = "--episodes=900", "--record=steps", "--video=steps/a.mp4", "--env-arg=delay=0.01"
    with subprocess.Popen(command("eval", run.path, *options)) as process:
        wait_for(Path("steps/episode-001.npz").exists)
        process.terminate()
    assert process.returncode == 130
    assert {len(each["reward"]) for each in episodes_in("steps")} == {12}


def test_recording_does_not_change_an_evaluation(train):
    evaluate = partial(outpace.evaluate, train("CartPole-v1", steps=32), episodes=2, max_steps=15)
    assert evaluate(video="a.gif").rows == evaluate().rows


@pytest.mark.parametrize("name", ["new/a.mp4", "a.GIF", "without av.mp4"])
def test_a_video_shows_the_observation_and_render_of_every_step_at_the_envs_rate(
    train, name, monkeypatch
):
    run, args = train(Numbered, env_arg={"camera": True}, steps=32, envs=1), {"camera": True}
    if "without" in name:
        monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    outpace.evaluate(run, Numbered, env_arg=args | {"length": 30}, episodes=1, video=name)
    images, rate = read_video(name)
    assert len(images) == 31
    for step, image in enumerate(images):
        assert image[[150, 200], [100, 700], 0] == pytest.approx([step, step], abs=10)
    if name.endswith("GIF"):
        with Image.open(name) as gif:
            seconds = sum(gif.seek(n) or gif.info["duration"] for n in range(31)) / 1000
        rate = 31 / seconds
    assert rate == pytest.approx(40, rel=0.02)


def test_a_video_is_written_without_render_and_the_reason_is_logged(train, capsys):
    run = train(f"{NUMBERED_ENVS}:Numbered", env_arg={"scene": "raises"}, steps=32)
    assert outpace.evaluate(run, episodes=1, video="a.mp4").episodes == 1
    printed = capsys.readouterr()
    assert printed.out == ""  # `--json` needs standard output to itself.
    assert "render() raised RuntimeError" in printed.err
    assert len(read_video("a.mp4")[0]) == 13


def test_an_unusable_path_is_refused_and_nothing_is_lost(train):
    run = train(f"{NUMBERED_ENVS}:Numbered", steps=32)
    outpace.evaluate(run, episodes=1, record="steps")
    Path("file").write_text("mine")
    for option, advice in [
        ({"video": "a.avi"}, r"\.mp4 or \.gif"),
        ({"video": "file/a.mp4"}, "another --video"),
        ({"record": "file"}, "another --record"),
        ({"record": "steps"}, "holds episodes already"),
    ]:
        with pytest.raises(outpace.UsageError, match=advice):
            outpace.evaluate(run, episodes=1, **option)
    assert (Path("file").read_text(), len(episodes_in("steps"))) == ("mine", 1)


def test_a_failed_evaluation_removes_the_folders_that_it_created(train):
    run = train("CartPole-v1", steps=32)
    Path("mine").mkdir()
    with pytest.raises(outpace.UsageError, match="does not fit"):
        outpace.evaluate(run, "Pendulum-v1", video="mine/new/a.mp4", record="mine/new/deep/steps")
    assert list(Path("mine").iterdir()) == []

"""`eval --record`, `eval --video` and `video_every`."""

import importlib.util
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import av
import gymnasium
import numpy as np
import pytest
from PIL import Image

import outpace
from helpers import cli, command, wait_for
from numbered_envs import MARKUP, Numbered, Tied
from outpace.viewer.draw import Painter
from outpace_worker.capture.queue import Frame
from outpace_worker.envs.factory import EnvFactory, Preprocessing
from outpace_worker.envs.resolve import EnvSource
from tasks import Lobby, Street
from viewing import NUMBERED_ENVS


def episodes_in(folder):
    return [dict(np.load(path)) for path in sorted(Path(folder).iterdir())]


def pictures_of(path):
    with av.open(str(path)) as file:
        rate = file.trajectories.video[0].average_rate
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)], rate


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
        assert (episode["format"], "info/a_b" in episode) == (1, True)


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


def test_each_row_gets_its_own_episode_though_they_all_tie(train):
    instances = gymnasium.vector.SyncVectorEnv([partial(Tied, index) for index in range(12)])
    result = outpace.evaluate(train(Numbered, steps=32), instances, episodes=24, record="steps")
    assert [(each["info/copy"][0], each["info/episode"][0]) for each in episodes_in("steps")] == [
        (row["info"]["copy"], row["info"]["episode"]) for row in result.rows
    ]


def test_each_agents_life_is_recorded_and_the_video_goes_on_when_one_leaves(train):
    run = train(Lobby, steps=100)
    result = outpace.evaluate(run, Lobby, episodes=2, record="steps", video="a.mp4")
    assert [(len(each["reward"]), each["info/agent"][0]) for each in episodes_in("steps")] == [
        (row["length"], row["info"]["agent"]) for row in result.rows
    ]
    assert len(pictures_of("a.mp4")[0]) == 2 * (8 + 3)  # Its ticks, and 3 agents' last frames.


def test_the_lives_that_count_in_an_endless_scene_are_recorded(train):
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


def test_filming_does_not_change_an_evaluation(train):
    run = train("CartPole-v1", steps=600)
    assert (
        outpace.evaluate(run, episodes=3, video="a.gif").rows
        == outpace.evaluate(run, episodes=3).rows
    )


@pytest.mark.parametrize("name", ["new/a.mp4", "a.GIF", "without av.mp4"])
def test_a_video_has_both_views_of_every_step_at_the_envs_rate(train, name, monkeypatch):
    run, args = train(Numbered, env_arg={"camera": True}, steps=32, envs=1), {"camera": True}
    if "without" in name:
        monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    outpace.evaluate(run, Numbered, env_arg=args | {"length": 60}, episodes=1, video=name)
    pictures, rate = pictures_of(name)
    assert len(pictures) == 61
    for step, picture in enumerate(pictures):
        assert picture[[150, 200], [100, 700], 0] == pytest.approx([step, step], abs=10)
    if name.endswith("GIF"):
        with Image.open(name) as gif:
            seconds = sum(gif.seek(n) or gif.info["duration"] for n in range(61)) / 1000
        rate = 61 / seconds
    assert rate == pytest.approx(40, rel=0.02)


def test_with_no_scene_the_video_has_the_agents_view_and_the_reason_is_told(train):
    run = train(f"{NUMBERED_ENVS}:Numbered", env_arg={"scene": "raises"}, steps=32)
    done = cli("eval", run.path, "--episodes=1", "--video=a.mp4", "--json")
    assert json.loads(done.stdout)["episodes"] == 1
    assert "render() raised RuntimeError" in done.stderr
    assert len(pictures_of("a.mp4")[0]) == 13


def test_a_place_that_will_not_do_is_refused_and_nothing_is_lost(train):
    run = train("CartPole-v1", steps=32)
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


def test_a_failed_evaluation_leaves_no_folder_of_its_making(train):
    run = train("CartPole-v1", steps=32)
    Path("mine").mkdir()
    with pytest.raises(outpace.UsageError, match="does not fit"):
        outpace.evaluate(run, "Pendulum-v1", video="mine/new/a.mp4", record="mine/new/deep/steps")
    assert list(Path("mine").iterdir()) == []


@pytest.mark.parametrize("plan", ["inline", "actors"])
def test_a_run_records_whole_episodes_now_and_then(train, plan):
    def callback(update):
        if len(list(Path("run/videos").glob("step-*.mp4"))) >= 2:
            update.stop()

    train(Numbered, out="run", plan=plan, envs=2, video_every=100, time="60s", callback=callback)
    videos = sorted(Path("run/videos").iterdir())
    assert [len(pictures_of(path)[0]) for path in videos[:2]] == [13, 13]


def test_depth_is_colour_mapped_and_near_is_warm():
    spec = EnvFactory(EnvSource(Numbered, {"camera": True}), Preprocessing(), seed=0).spec
    seen = Numbered(camera=True).reset()[0]
    frame = Frame(0, 0.0, [seen[MARKUP], None, seen["camera"], seen["depth"]], None)
    depth = Painter(spec).views(frame)["depth"].astype(int)
    (near_red, _, near_blue), (far_red, _, far_blue) = depth[1, 8], depth[14, 8]
    assert near_red - near_blue > 100 < far_blue - far_red

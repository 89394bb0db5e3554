"""Live frames and videos from a run that is training."""

import math
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest

from helpers import latest, same_arrays
from numbered_envs import Dicey, Numbered
from outpace_worker.capture.queue import FrameQueue
from viewing import decode_image, read_video, viewer_of


@pytest.fixture(autouse=True)
def _poll_quickly_and_keep_every_batch(monkeypatch):
    for module in ("outpace.viewer.capture", "outpace_worker.capture.thread"):
        monkeypatch.setattr(f"{module}._IDLE_POLL_SECONDS", 0.05)
        monkeypatch.setattr(f"{module}._BUSY_POLL_SECONDS", 0.05)
    monkeypatch.setattr("outpace.viewer.live._KEEP_BATCH_SECONDS", math.inf)
    monkeypatch.setattr("outpace.viewer.feed._MAX_AGE_SECONDS", math.inf)


def train_until(train, env, condition, **settings):
    def callback(update):
        if condition(update):
            update.stop()

    run = train(env, time="5m", callback=callback, rollout_steps=64, watch_share=0.5, **settings)
    assert run.stopped_by == "callback"
    return run


@pytest.mark.parametrize(
    "settings",
    [
        {"plan": "inline"},
        {"plan": "central", "workers": 2},
        {"plan": "actors", "workers": 2},
        {"plan": "central", "workers": 2, "action_delay": 1},
        pytest.param({"workers": 1, "env_threads": True}, marks=pytest.mark.integration),
    ],
    ids=str,
)
def test_a_viewer_gets_trainings_steps_with_the_render_of_each(train, settings):
    frames = []

    def has_enough(_):
        frames[:] = received  # Later frames may be from the final check, which resets the envs.
        return len(frames) > 30

    with viewer_of("run", trajectory=3) as received:
        train_until(train, Numbered, has_enough, out="run", envs=4, max_copies=4, **settings)
    for frame in frames:
        assert frame["obs_numbers"][:3] == decode_image(frame["rendered"])[0, 0].tolist()
        assert frame["obs_numbers"][:2] == [frame["step"], 3]
        if frame["step"] == 12:
            assert (frame["action"], frame["reward"], frame["value"]) == (None, None, None)
        else:
            assert frame["reward"] == frame["step"] + frame["action"][0] / 2
            assert frame["value"] is not None
    assert [frame["time"] for frame in frames] == sorted(frame["time"] for frame in frames)
    assert not Path("run/.live").exists()


def steps_follow(frames):
    return all(b["step"] == (a["step"] + 1) % 13 for a, b in pairwise(frames))


def test_a_slow_env_is_shown_by_every_step_of_training(train):
    with viewer_of("run", trajectory=1) as received:
        frames, settings = [], {"out": "run", "envs": 2, "env_arg": {"delay": 0.015}}
        train_until(train, Numbered, lambda _: len(copied(received, frames)) > 30, **settings)
    assert {frame["obs_numbers"][1] for frame in frames} == {1}
    assert steps_follow(frames)


def copied(frames, into):
    into[:] = frames
    return into


def test_a_fast_env_is_shown_in_real_time_by_an_instance_that_gets_the_calls(train):
    def has_enough(update):
        if update.metrics["updates"] == 1:
            update.call("set_wrapper_attr", "length", 5)
        return len(frames) > 60

    with viewer_of("run") as frames:
        train_until(train, Numbered, has_enough, out="run", envs=2)
    assert {frame["obs_numbers"][1] for frame in frames} == {2}  # Training has 0 and 1.
    assert all(b["step"] == (a["step"] + 1) % 6 for a, b in pairwise(frames))
    steps = [frame for frame in frames if frame["action"] is not None]
    # A busy machine can only make it slower. Late steps may catch up by a tenth of a second.
    assert steps[-1]["time"] - steps[0]["time"] > len(steps) / 40 - 0.5


class OnlyTwo(Numbered):
    def __init__(self, index=0):
        if index > 1:
            raise RuntimeError("no licence")
        super().__init__(index)


def test_training_is_shown_if_no_further_instance_starts(train, capsys):
    with viewer_of("run") as frames:
        run = train_until(train, OnlyTwo, lambda _: frames, out="run", envs=2)
    assert (frames[0]["obs_numbers"][1], run.restarts) == (0, 0)
    assert "no licence" in capsys.readouterr().err


def test_with_no_viewer_nothing_is_rendered(train, monkeypatch):
    render = mock.Mock()
    monkeypatch.setattr(Numbered, "render", render)
    with mock.patch.object(
        FrameQueue, "read_requests", autospec=True, side_effect=FrameQueue.read_requests
    ) as polls:
        train_until(train, Numbered, lambda _: polls.call_count > 8)
    render.assert_not_called()


def test_watching_does_not_change_what_a_deterministic_run_learns(train):
    settings = {"deterministic": True, "envs": 2}
    with viewer_of("run") as frames:
        watched = train_until(train, Dicey, lambda _: frames, out="run", **settings)
    unwatched = train_until(train, Dicey, lambda update: update.steps >= watched.steps, **settings)
    assert same_arrays(latest(watched).snapshot.weights, latest(unwatched).snapshot.weights)


@pytest.mark.parametrize(
    ("fault", "reason", "restarts"),
    [("raises", "render() raised RuntimeError", 0), ("segfault", "render() crashed", 1)],
)
def test_training_and_watching_continue_when_render_fails(train, fault, reason, restarts):
    settings = {"out": "run", "plan": "central", "envs": 1, "env_arg": {"scene": fault}}
    with viewer_of("run") as frames:
        run = train_until(
            train, Numbered, lambda _: frames and frames[-1]["render_problem"], **settings
        )
    assert frames[-1]["rendered"] is None
    assert reason in frames[-1]["render_problem"]
    assert run.restarts == restarts


@pytest.mark.parametrize("plan", ["inline", "actors"])
def test_video_every_records_whole_episodes(train, plan):
    def videos():
        return sorted(Path("run/videos").glob("step-*.mp4"))

    settings = {"out": "run", "plan": plan, "envs": 2, "video_every": 100}
    train_until(train, Numbered, lambda _: len(videos()) >= 2, **settings)
    assert [len(read_video(path)[0]) for path in videos()[:2]] == [13, 13]

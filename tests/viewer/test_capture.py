"""Frames from a run that trains: whole, in step, within their budget, and harmless."""

import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from helpers import collector_for, latest, same_arrays
from numbered_envs import Dicey, Numbered, numbered_vector
from outpace.collect.pool import InlinePool
from outpace_worker.capture import clips
from outpace_worker.capture.queue import EVERYTHING, CaptureRequests, Frame, FrameQueue, read
from outpace_worker.capture.render import Renderer
from outpace_worker.envs.factory import EnvFactory, Preprocessing
from outpace_worker.envs.resolve import EnvSource
from tasks import Lobby
from viewing import viewer_of

MODES = gymnasium.vector.AutoresetMode


def filmed(env, instances, trajectory, native=False, **preprocessing):
    frame_queue = FrameQueue("spool")
    frame_queue.folder.mkdir()
    frame_queue.order(CaptureRequests(every_step_of=trajectory + 1))
    env_factory = EnvFactory(EnvSource(env, {}), Preprocessing(**preprocessing), seed=0)
    collector_for(InlinePool(env_factory.start(instances, native, frame_queue="spool"))).collect(
        150
    )
    return [
        frame
        for path in frame_queue.frame_batches(EVERYTHING, trajectory)
        for frame in read(path).frames
    ]


def watched(train, env, trajectory, enough, **settings):
    with viewer_of("run", trajectory) as frames:
        stop = lambda update: enough(frames) and update.stop()  # noqa: E731
        run = train(env, out="run", time="60s", callback=stop, rollout_steps=64, **settings)
    assert run.stopped_by == "callback"
    return run, frames


@pytest.mark.parametrize(
    "settings",
    [
        {"plan": "inline", "envs": 4},
        {"plan": "central", "envs": 4, "workers": 2},
        {"plan": "actors", "envs": 4, "workers": 2},
        {"plan": "central", "envs": 4, "workers": 2, "action_delay": 1},
        pytest.param({"envs": 4, "workers": 1, "env_threads": True}, marks=pytest.mark.integration),
    ],
    ids=str,
)
def test_a_viewer_gets_runs_of_steps_with_both_views_of_each(train, settings):
    _, frames = watched(train, Numbered, 3, lambda frames: len(frames) > 40, **settings)
    for frame in frames:
        assert frame["numbers"][:3] == frame["scene"][0, 0].tolist()
        assert frame["numbers"][:2] == [frame["step"], 3]
        if frame["step"] == 12:
            assert (frame["action"], frame["reward"], frame["value"]) == (None, None, None)
        else:
            assert frame["reward"] == frame["step"] + frame["action"][0] / 2
            assert frame["value"] is not None
    pairs = [(a["step"], b["step"]) for a, b in pairwise(frames) if a["take"] == b["take"]]
    assert len(pairs) > 30
    assert all(after == (before + 1) % 13 for before, after in pairs)
    assert not Path("run/.live").exists()


def test_with_no_viewer_nothing_is_rendered(train):
    class Shy(Numbered):
        def render(self):
            Path("rendered").touch()

    train(Shy, time="1.5s")
    assert not Path("rendered").exists()


def test_watching_does_not_change_what_a_deterministic_run_learns(train):
    settings = {"deterministic": True, "envs": 2, "steps": 3000, "rollout_steps": 32}
    with viewer_of("run") as frames:
        seen = train(Dicey, out="run", callback=lambda _: frames or time.sleep(0.2), **settings)
    assert frames
    assert same_arrays(
        latest(seen.path).snapshot.weights, latest(train(Dicey, **settings).path).snapshot.weights
    )


@pytest.mark.parametrize(
    ("scene", "reason", "restarts"),
    [("raises", "render() raised RuntimeError", 0), ("segfault", "render() crashed", 1)],
)
def test_a_broken_render_costs_only_the_scene(train, scene, reason, restarts):
    settings = {"plan": "central", "envs": 1, "env_arg": {"scene": scene}}
    run, frames = watched(
        train, Numbered, 0, lambda seen: seen and seen[-1]["why_no_scene"], **settings
    )
    assert frames[-1]["scene"] is None
    assert reason in frames[-1]["why_no_scene"]
    assert run.restarts == restarts


@pytest.mark.parametrize("mode", list(MODES))
def test_a_vector_envs_scene_is_never_that_of_another_step(mode):
    frames = filmed(lambda: numbered_vector(mode), 1, trajectory=2)
    assert [frame.step for frame in frames[:17]] == [*range(8), *range(8), 0]
    for frame in frames:
        assert frame.observation[0][:2].tolist() == [frame.step, 2]
        if frame.scene is not None or frame.action is not None:
            assert frame.scene[0, 0].tolist() == frame.observation[0].tolist()


def test_a_native_vector_env_draws_the_instance_that_is_followed():
    frames = filmed("CartPole-v1", 3, trajectory=2, native=True)
    alone = gymnasium.make_vec("CartPole-v1", 1, render_mode="rgb_array")
    alone.reset()
    for frame in [frame for frame in frames if frame.action is not None][:6]:
        alone.unwrapped.state[:, 0] = frame.observation[0]
        assert (frame.scene != alone.render()[0]).mean() < 1e-4


def test_repeated_actions_are_one_step():
    frames = filmed(Numbered, 1, trajectory=0, action_repeat=3)[:5]
    assert [(frame.step, frame.scene[0, 0, 0]) for frame in frames] == [
        (n, 3 * n) for n in range(5)
    ]


def test_one_of_many_agents_is_followed_through_each_life():
    frames = filmed(Lobby, 1, trajectory=1)
    assert len(frames) > 10
    assert all(frame.step == frame.observation[0][2] for frame in frames)
    assert all(f.reward == (f.action[0] == f.observation[0][3]) for f in frames if f.action)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (SimpleNamespace(), "no render() method"),
        (gymnasium.Env(), "no render() method"),
        (SimpleNamespace(render=lambda: None), "returned None"),
        (SimpleNamespace(render=lambda: np.zeros(5)), "shape (5,)"),
        (SimpleNamespace(render=lambda: 1 / 0), "raised ZeroDivisionError"),
        (SimpleNamespace(render=print, render_mode="human"), "render_mode is 'human'"),
        (SimpleNamespace(render=print, metadata={"render_modes": ["ansi"]}), "only as ansi"),
    ],
)
def test_a_missing_scene_has_a_reason(env, reason):
    renderer = Renderer([env], False, False, Path("marker"))
    assert renderer.picture(0, False) is None
    assert reason in renderer.why_not


def test_an_env_made_without_a_mode_is_lent_one_for_the_call():
    env = gymnasium.make("CartPole-v1")
    env.reset()
    assert Renderer([env], False, False, Path("marker")).picture(0, False).shape == (400, 600, 3)
    assert env.render_mode is None


@pytest.mark.parametrize("cost", [1e-5, 0.004, 0.3])
def test_clips_keep_to_their_share_and_to_what_can_be_played(cost, monkeypatch):
    now = 0.0
    monkeypatch.setattr(clips, "perf_counter", lambda: now)
    pace, lengths = clips.Pace(30.0), []
    pace.orders = CaptureRequests(share=0.04)
    while now < 2000:
        now += 0.25
        clip = clips.Clip(0, pace)
        while (clip.count or pace.is_due) and not clip.is_over:
            now, clip.cost = now + 1e-4 + cost, cost
            clip.add([Frame(0, now, [], None)])
        lengths += [clip.count] * bool(clip.count)
    assert sum(lengths) / now == pytest.approx(min(30, 0.04 / cost), rel=0.1)
    assert min(lengths) >= min(24, 2 / cost)

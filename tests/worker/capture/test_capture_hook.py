"""Captured frames match the steps that each kind of env took."""

import gymnasium
import pytest

from helpers import collector_for
from numbered_envs import Numbered, numbered_vector
from outpace.collect.pool import InlinePool
from outpace_worker.capture.queue import EVERY_STEP, CaptureRequests, FrameQueue, read_batch
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.preprocessing import Preprocessing
from outpace_worker.envs.resolve import EnvSource
from tasks import Lobby


def capture(env, instances, trajectory, steps, native=False, **preprocessing):
    queue = FrameQueue("frames")
    queue.folder.mkdir()
    queue.write_requests(CaptureRequests(every_step_trajectories=trajectory + 1))
    env_factory = EnvFactory(EnvSource(env, {}), Preprocessing(**preprocessing), seed=0)
    pool = InlinePool(env_factory.start(instances, native, frame_queue="frames"))
    collector_for(pool).collect(steps)
    paths = queue.batch_paths(EVERY_STEP, trajectory)
    return [frame for path in paths for frame in read_batch(path).frames]


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_a_vector_envs_rendered_frame_is_never_from_another_step(mode):
    frames = capture(lambda: numbered_vector(mode), 1, trajectory=2, steps=75)
    assert [frame.step for frame in frames[:17]] == [*range(8), *range(8), 0]
    for frame in frames:
        assert frame.obs[0][:2].tolist() == [frame.step, 2]
        if frame.rendered is not None or frame.action is not None:
            assert frame.rendered[0, 0].tolist() == frame.obs[0].tolist()


def test_a_native_vector_env_renders_the_requested_instance():
    frames = capture("CartPole-v1", 3, trajectory=2, steps=18, native=True)
    alone = gymnasium.make_vec("CartPole-v1", 1, render_mode="rgb_array")
    alone.reset()
    for frame in [frame for frame in frames if frame.action is not None][:6]:
        alone.unwrapped.state[:, 0] = frame.obs[0]
        assert (frame.rendered != alone.render()[0]).mean() < 1e-4


def test_repeated_actions_are_one_step():
    frames = capture(Numbered, 1, trajectory=0, steps=10, action_repeat=3)[:5]
    assert [(frame.step, frame.rendered[0, 0, 0]) for frame in frames] == [
        (n, 3 * n) for n in range(5)
    ]


def test_one_of_many_agents_is_followed_through_each_of_its_episodes():
    frames = capture(Lobby, 1, trajectory=1, steps=150)
    assert len(frames) > 10
    assert all(frame.step == frame.obs[0][2] for frame in frames)
    assert all(f.reward == (f.action[0] == f.obs[0][3]) for f in frames if f.action)

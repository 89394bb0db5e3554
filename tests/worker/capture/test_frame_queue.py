"""Batches of frames on disk."""

import numpy as np
import pytest

from outpace_worker.capture.queue import LIVE, Frame, FrameBatch, FrameQueue, read_batch


def frame(step, rendered):
    obs = [np.zeros(0), np.full((2, 3, 1), step, np.uint8)]
    return Frame(step, 1.5, obs, rendered, [1.0], reward=-0.5, info={"t": step})


# The size and the dtype of `render()` may change, and a frame may lack one.
FRAMES = [frame(0, np.ones((4, 5, 3), np.uint8)), frame(1, None), frame(2, np.full((2, 2), 0.5))]


@pytest.mark.parametrize("frames", [FRAMES, []], ids=["three frames", "no frames"])
def test_a_batch_is_read_as_it_was_written(frames):
    queue = FrameQueue(".")
    batch = FrameBatch(LIVE, 3, 2**62 + 1, 30.0, "", True, frames)
    queue.write_batch(batch)
    [path] = queue.batch_paths(LIVE, 3)
    np.testing.assert_equal(read_batch(path), batch)
    without_rendered = [frame._replace(rendered=None) for frame in frames]
    np.testing.assert_equal(read_batch(path, with_rendered=False).frames, without_rendered)

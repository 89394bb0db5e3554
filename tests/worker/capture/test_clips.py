"""The rate limit on live clips, under a simulated clock."""

import pytest

from outpace_worker.capture import clips
from outpace_worker.capture.queue import Frame


@pytest.mark.parametrize(
    ("step", "cost", "fps"),
    [(1 / 60, 1e-4, 60), (1e-3, 1e-5, 75), (0.01, 0.004, 10), (0.01, 0.2, 0.2)],
)
def test_steps_are_skipped_only_beyond_the_screens_rate_or_the_share(step, cost, fps, monkeypatch):
    now = 0.0
    monkeypatch.setattr(clips, "perf_counter", lambda: now)
    clip = clips.LiveClip(0, time_share=0.04)
    while now < 200:
        now += step
        if clip.wants(0):
            clip.pending_seconds = cost if clip.frames else 2.0  # The renderer loads.
            now += clip.pending_seconds
            clip.add_step([Frame(0, now, [], None)])
    assert len(clip.frames) / now == pytest.approx(fps, rel=0.1)

"""The rate limit on live clips, under a simulated clock."""

import pytest

from outpace_worker.capture import clips
from outpace_worker.capture.queue import CaptureRequests, Frame


@pytest.mark.parametrize("cost", [1e-5, 0.004, 0.3])
def test_clips_stay_within_their_cpu_share_and_the_playback_rate(cost, monkeypatch):
    now = 0.0
    monkeypatch.setattr(clips, "perf_counter", lambda: now)
    limiter, lengths = clips.RateLimiter(30.0), []
    limiter.requests = CaptureRequests(cpu_share=0.04)
    while now < 2000:
        now += 0.25
        if not limiter.can_start_clip():
            continue
        clip = clips.LiveClip(0, limiter)
        while not clip.is_over:
            now, clip.pending_seconds = now + 1e-4 + cost, cost
            clip.add_step([Frame(0, now, [], None)])
        lengths.append(clip.steps)
    assert sum(lengths) / now == pytest.approx(min(30, 0.04 / cost), rel=0.1)
    assert min(lengths) >= min(24, 2 / cost)

"""`video_every`: ask for a whole episode now and then, and make a video of it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from outpace.budget import Every
from outpace.footage.critic import Critic
from outpace_worker.filming.spool import EPISODE, Spool, read
from outpace_worker.spec import Spec

if TYPE_CHECKING:
    from outpace.footage.video import Video


class Episodes:
    """The first is due at once. While one is under way, no other is."""

    def __init__(
        self, spool: Spool, folder: Path, spec: Spec, every: Every, critic: Callable[[], Critic]
    ) -> None:
        self.wanted = self._count = 1  # As `Orders.episode`.
        self._spool, self._folder, self._spec = spool, folder, spec
        self._every, self._critic = every, critic
        self._video: Video | None = None
        self._take = 0

    def tend(self, steps: int, is_hurried: Callable[[], bool]) -> None:
        """In a hurry, it leaves the frames that are still waiting."""
        from outpace.footage.video import Video

        if not self.wanted and self._every.is_due(steps):
            self._every.mark(steps)
            self.wanted = self._count = self._count + 1
        for path in self._spool.reels(EPISODE):
            if self._video and is_hurried():
                return
            reel = read(path)
            path.unlink()
            if self._video is None or reel.take != self._take:  # A new worker begins again.
                self.discard()
                self._folder.mkdir(exist_ok=True)
                name = f"step-{steps:012d}.mp4"
                self._video = Video(self._folder / name, self._spec, self._spool.folder)
                self._take = reel.take
            self._video.add(reel, self._critic().appraise(reel))
            if reel.is_last:
                self.finish()

    def finish(self) -> None:
        """With as much of the episode as has come."""
        if self._video:
            self._video.finish()
        self._video, self.wanted = None, 0

    def discard(self) -> None:
        if self._video:
            self._video.discard()
        self._video = None

"""What a training run and its viewers leave for each other, in the run's spool."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

from outpace_worker.capture.queue import FrameQueue
from outpace_worker.spec import Spec

_WISH_SECONDS = 3.0  # A viewer that has not asked for this long has left.
_PULSE_SECONDS = 20.0  # An env that holds the interpreter can delay a pulse.
_PULSE, _SPEC = "pulse.json", "spec.json"
_WISH = "wish-"  # And a stream's number.


class Values(NamedTuple):
    """The critic's, for each frame of a reel."""

    values: list[float | None]
    are_exact: list[bool]


class Mailbox(FrameQueue):
    def wish(self, trajectory: int) -> None:
        with contextlib.suppress(OSError):  # The run has just ended.
            (self.folder / f"{_WISH}{trajectory}").touch()

    def wishes(self) -> list[int]:
        """The streams that someone is watching."""
        fresh = (path for path in self.folder.glob(f"{_WISH}*") if _age(path) < _WISH_SECONDS)
        return sorted(int(path.name.removeprefix(_WISH)) for path in fresh)

    def beat(self, steps: int, seconds: float) -> None:
        self._put_json(_PULSE, {"steps": steps, "seconds": seconds})

    def pulse(self) -> dict[str, Any] | None:
        """How far the run has come, if it is training."""
        return self._json(_PULSE) if _age(self.folder / _PULSE) < _PULSE_SECONDS else None

    def put_spec(self, spec: Spec) -> None:
        self._put_json(_SPEC, spec.to_json())

    def began(self) -> int:
        """A number that differs for each session."""
        try:
            return (self.folder / _SPEC).stat().st_mtime_ns
        except OSError:
            return 0

    def spec(self) -> Spec | None:
        data = self._json(_SPEC)
        return Spec.from_json(data) if data else None

    def put_values(self, frame_batch: Path, values: Values) -> None:
        self._put_json(f"{frame_batch.stem}.values", values)

    def values(self, frame_batch: Path) -> Values | None:
        data = self._json(f"{frame_batch.stem}.values")
        return Values(*data) if data else None

    def discard(self, frame_batch: Path) -> None:
        frame_batch.unlink(missing_ok=True)
        frame_batch.with_suffix(".values").unlink(missing_ok=True)

    def _put_json(self, name: str, data: Any) -> None:
        self.put(name, [json.dumps(data).encode()])

    def _json(self, name: str) -> Any:
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError):
            return None


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return float("inf")

"""One request to stop may arrive as several signals, and no signal may cost the last save."""

import itertools
import math
import signal
import sys

import pytest

from envs import Endless
from helpers import latest
from outpace.training.run_writer import RunWriter
from outpace.utils import signals


@pytest.fixture(autouse=True)
def _no_earlier_signal(monkeypatch):
    monkeypatch.setattr(signals, "_requested_at", -math.inf)


def signal_twice(line):
    """Signal again at the nth line that the handler runs. Return whether it runs so many."""
    lines = itertools.count()

    def trace(frame, event, _):
        is_counted = event == "line" and frame.f_code.co_filename == signals.__file__
        if is_counted and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        sys.settrace(previous)
    return next(lines) > line


def test_a_forwarded_signal_that_interrupts_the_handler_is_not_a_second_request():
    for line in itertools.count():
        signals._requested_at, requests = -math.inf, []
        try:
            with signals.stopping_on_signals(lambda requests=requests: requests.append(True)):
                was_reached = signal_twice(line)
        except KeyboardInterrupt:
            pytest.fail(f"It counted as a second request at the handler's line {line}.")
        assert requests
        if not was_reached:
            break
    assert line > 3


def test_a_second_request_does_not_abort_the_last_save(train, monkeypatch):
    def interrupted(writer, *args):
        if writer.position()["stopped_by"]:
            signals._requested_at = -math.inf  # As if the first had come long ago.
            signal.raise_signal(signal.SIGINT)
        save(writer, *args)

    def callback(update):
        steps.append(update.steps)
        signal.raise_signal(signal.SIGINT)

    save, steps = RunWriter.checkpoint, []
    monkeypatch.setattr(RunWriter, "checkpoint", interrupted)
    with pytest.raises(KeyboardInterrupt, match="Saved in"):
        train(Endless, out="run", callback=callback)
    assert latest("run").progress.stopped_by == "signal"
    assert latest("run").steps >= steps[0] > 0

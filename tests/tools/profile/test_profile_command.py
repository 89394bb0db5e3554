"""`outpace profile` checks its options, stops a script when it should, and passes signals on."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import pytest

from envs import Counter
from helpers import command, living, metrics, wait_for
from outpace import UsageError
from outpace.tools.profile import recording
from outpace.tools.profile.command import profile as profile_command
from profiled import profile, slices_in, write_script

ENDLESS = """
import os, pathlib
env = Walk(lambda: time.sleep(0.002))
try:
    env.step(0)
    pathlib.Path("pid.partial").write_text(str(os.getpid()))
    os.rename("pid.partial", "pid")
    while True:
        env.step(0)
except KeyboardInterrupt:
    print("saved")
    sys.exit(7)
"""


def skip_a_day_once_running(monkeypatch, then_speed=1):
    """Move the profiler's clock on by a day when the script has written the file `pid`."""

    def clock():
        return then_speed * perf_counter() + 86_400 * Path("pid").exists()

    monkeypatch.setattr(recording, "perf_counter", clock)


def test_a_duration_interrupts_the_script_and_is_not_a_failure(monkeypatch, capfd):
    skip_a_day_once_running(monkeypatch)
    report = profile(ENDLESS, duration="10h")
    assert (report.exit_status, report.stopped_by) == (0, "duration")
    assert capfd.readouterr().out == "saved\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_duration_ends_child_processes_without_a_traceback(method, monkeypatch, capfd):
    skip_a_day_once_running(monkeypatch)
    Path("child.py").write_text(
        "import time\ndef work():\n    open('pid', 'w').close()\n    while 1: time.sleep(0.01)\n"
    )
    script = (
        "import multiprocessing, child\nif __name__ == '__main__':\n"
        f"    each = multiprocessing.get_context({method!r}).Process(target=child.work)\n"
        "    each.start()\n    each.join()\n"
    )
    assert profile(script, duration="10h").stopped_by == "duration"
    assert "Process" not in capfd.readouterr().err


def test_a_duration_also_ends_a_script_that_never_steps(monkeypatch, capfd):
    skip_a_day_once_running(monkeypatch)
    report = profile("open('pid', 'w').close()\nwhile True: time.sleep(0.01)", duration="10h")
    assert (report.steps, report.stopped_by) == (0, "duration")
    assert "KeyboardInterrupt" not in capfd.readouterr().err


@pytest.mark.integration
@pytest.mark.parametrize("launch", ["exec {}", "{} & wait"])
def test_a_script_that_ignores_signals_is_killed(launch, monkeypatch):
    skip_a_day_once_running(monkeypatch, then_speed=50)
    ignores = "import signal\nfor number in 2, 15: signal.signal(number, signal.SIG_IGN)"
    line = launch.format(f"{sys.executable} {write_script(ignores + ENDLESS)}")
    report = profile_command(["sh", "-c", line], "10h")
    assert (report.exit_status, report.steps > 0) == (0, True)
    wait_for(lambda: not living([int(Path("pid").read_text())]))


def test_ctrl_c_gives_a_report_and_the_scripts_own_exit_status():
    words = command("profile", "--json=report.json", "--", sys.executable, write_script(ENDLESS))
    with subprocess.Popen(words, start_new_session=True, stdout=subprocess.PIPE, text=True) as ours:
        wait_for(Path("pid").exists)
        os.killpg(ours.pid, signal.SIGINT)
        assert (ours.communicate()[0], ours.returncode) == ("saved\n", 7)
    report = json.loads(Path("report.json").read_text())
    assert (report["stopped_by"], report["steps"] > 0) == ("signal", True)


def test_a_signal_is_forwarded_only_if_it_was_not_sent_to_the_whole_group():
    program = """if True:
    import os, signal, types
    from outpace.tools.profile.signals import SignalForwarder
    assert os.getpgrp() == os.getpid()
    forwarder = SignalForwarder()
    with forwarder.catching():
        for send in os.kill, os.killpg, os.kill:
            for number in signal.SIGTERM, signal.SIGUSR1:
                forwarded = []
                script = types.SimpleNamespace(send_signal=forwarded.append)
                send(os.getpid(), number)
                print(forwarder.forward(lambda: [script]), forwarded == [number])
    """
    done = subprocess.run(
        [sys.executable, "-c", program], start_new_session=True, capture_output=True, text=True
    )
    to_us, to_group = ["True True", "False True"], ["True False", "False False"]
    assert done.stdout.splitlines() == to_us + to_group + to_us, done.stderr


def test_a_python_that_ignores_the_probe_is_reported():
    report = profile_command([sys.executable, "-I", write_script("Walk().step(0)")], None)
    assert (report.exit_status, sum(report.shares.values())) == (0, 1)
    assert "No Python process was seen" in str(report)


def test_each_file_option_writes_its_file():
    profile("Walk(wait_until_sampled).step(0)", html="new/a.html", json="a.json", trace="t.json")
    assert "<title>Outpace profile" in Path("new/a.html").read_text()
    assert json.loads(Path("a.json").read_text())["steps"] == 1
    assert "main: samples" in [row for _, row in slices_in("t.json")]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"json": "--"}, "--json needs a file"),
        ({"duration": "soon"}, "such as 90s"),
        ({"html": "."}, "is a folder"),
        ({"html": "a", "json": "a"}, "the same file"),
    ],
)
def test_bad_options_are_refused_before_the_script_runs(options, advice):
    with pytest.raises(UsageError, match=advice):
        profile("open('ran', 'w')", **options)
    assert not Path("ran").exists()


def test_a_script_without_its_interpreter_is_refused_with_the_right_command():
    with pytest.raises(UsageError, match=r"outpace profile -- python train\.py"):
        profile_command([write_script("")], None)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_training_run_leaves_a_trace_of_every_update(train, overlap):
    run = train(Counter, steps=512, rollout_steps=128, minibatch=64, overlap=overlap)
    rows = slices_in(Path(run, "trace.json"))
    assert sum(event["args"]["steps"] for event in rows[1, "collecting"]) == run.steps
    names = [event["name"] for event in rows[1, "learning"]]
    assert (names.count("update"), names[-1]) == (len(metrics(run)), "checkpoint")

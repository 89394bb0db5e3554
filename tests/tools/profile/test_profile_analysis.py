"""The report is right for scripts that are simulated on a fake clock, with known exact times."""

import marshal
import os
import pickle
import random
from pathlib import Path

import pytest

from html_tags import Tags
from outpace.tools.profile import causes, recording, samples
from outpace.tools.profile.explain import build_profile
from outpace.tools.profile.roles import assign_roles
from outpace.tools.profile.running import FinishedScript
from outpace.tools.profile.samples import SectionSpan, StackSample, ThreadRecord, ThreadState
from outpace.tools.profile.stacks import Location
from outpace.tools.profile.time_bins import TimeBins
from outpace.tools.profile.tracing import build_trace
from outpace.tools.profile.usage import UsageMonitor
from outpace_worker.profiler import counters
from outpace_worker.profiler.counters import RENDER, RESET, STEP, ThreadCounters
from outpace_worker.profiler.sampler import drain
from profiled import slices_in

UNUSED_PID = 1 << 30


def user(function, line=1, file="train.py"):
    return Location("__main__", file, function, line)


def stdlib(module, function):
    return Location(module, f"/usr/lib/python3.9/{module}.py", function, 1)


MAIN, STEPPING = user("<module>", 20), (user("<module>", 10), user("step"))
IMPORT, RECV = stdlib("importlib", "_find_and_load"), stdlib("multiprocessing.connection", "recv")
SERVE = stdlib("multiprocessing.process", "_bootstrap"), user("serve")


class FakeThread:
    """Writes the probe's files, using its real counters. Each action is exactly one sample."""

    def __init__(self, script, pid, thread, start):
        self.script, self.thread, self.start = script, thread, start
        self.prefix = f"recording/{pid}-0"
        self.now, self.cpu, self.samples = start, 1.0, []
        script.running = self
        self.counters = ThreadCounters(f"{self.prefix}.{thread}.counters", launch=0.0)

    def spend(self, seconds, *stack, waits=False):
        cpu = 0.0 if waits else seconds
        self.now, self.cpu = self.now + seconds, self.cpu + cpu
        sample = self.thread, self.now, seconds, cpu, self.counters.section
        self.samples.append((*sample, tuple(map(tuple, reversed(stack))), None))

    def call_env(self, section, seconds, *stack, waits=True):
        self.script.running = self
        self.counters.time_call(section, self.spend, (seconds, *stack), {"waits": waits})

    def step(self, seconds, *stack, env=1, steps=1, waits=True):
        stack = stack or STEPPING
        if not self.counters.has_stepped:
            self.counters.start_first_step(self.now)
        self.call_env(STEP, seconds, *stack, waits=waits)
        self.counters.count_steps(env, steps)
        outer = stack[: stack.index(user("step"))]
        self.counters.step_stacks.add(tuple(map(tuple, reversed(outer))))

    def flush(self, has_ended):
        batch = {
            "started": self.start,
            "ended": self.now if has_ended else None,
            "main": 1,
            "samples": self.samples,
            "threads": {self.thread: drain(self.counters)},
            "imported": [],
        }
        Path(f"{self.prefix}.{self.thread}.batch").write_bytes(marshal.dumps(batch))
        self.samples = []


class FakeScript:
    def __init__(self, monkeypatch):
        self.threads, self.now = [], 0.0
        monkeypatch.setattr(counters, "perf_counter", lambda: self.running.now)
        monkeypatch.setattr(counters, "thread_time", lambda: self.running.cpu)
        monkeypatch.setattr(recording, "perf_counter", lambda: self.now)
        os.mkdir("recording")
        self.recording = recording.Recording(Path("recording"))

    def new_thread(self, process=0, thread=1, start=0.5):
        self.threads.append(FakeThread(self, UNUSED_PID + process, thread, start))
        return self.threads[-1]

    def read(self, have_ended=False):
        self.now = max(thread.now for thread in self.threads)
        for thread in self.threads:
            thread.flush(have_ended)
        self.recording.read()

    def report(self, command=("python", "train.py")):
        self.read(have_ended=True)
        self.recording.stop()
        self.run = assign_roles(self.recording)
        finished = FinishedScript(command, self.recording, UsageMonitor(os.getpid()), 0, "exit")
        return build_profile(finished, self.run)


@pytest.fixture
def script(monkeypatch):
    return FakeScript(monkeypatch)


def causes_in(report):
    return [finding.cause for finding in report.findings]


def test_time_is_split_exactly_without_start_up_and_shutdown(script):
    main = script.new_thread()
    main.spend(1.5, MAIN, IMPORT)
    for step in range(1, 41):
        main.step(0.1)
        main.call_env(RENDER, 0.025, MAIN, user("render"))
        main.spend(0.075, MAIN, user("tidy"), user("crunch", 7))
        if step % 10 == 0:
            main.call_env(RESET, 0.5, MAIN, user("reset"))
    main.spend(0.001, MAIN)
    main.spend(3, MAIN, user("close"))
    report = script.report()
    assert (report.steps, report.seconds) == (40, pytest.approx(10, abs=0.002))
    assert (report.startup_seconds, report.import_seconds) == pytest.approx((2, 1.5))
    shares = dict.fromkeys(report.shares, 0) | {"env": 0.4, "render": 0.1, "reset": 0.2}
    assert report.shares == pytest.approx(shares | {"other": 0.3}, abs=0.001)
    assert report.waiting == pytest.approx(shares, abs=0.001)
    assert "30%  crunch  train.py:7  under tidy" in str(report)

    Path("trace.json").write_text(build_trace(script.run, report.timeline).to_json())
    rows = {
        row: [e["name"] for e in events] for (_, row), events in slices_in("trace.json").items()
    }
    assert rows["main: env calls over 1 ms"].count("env") == 40
    assert {"other", "tidy", "crunch"} <= set(rows["main: samples"])


def test_steps_that_no_sample_caught_are_the_envs_time_even_if_one_step_imported(script):
    main = script.new_thread()
    main.step(0.5, *STEPPING, IMPORT)
    for _ in range(40):
        main.step(0.1)
        main.samples.pop()
        main.spend(0.1, MAIN)
    assert script.report().shares["env"] == pytest.approx(0.5, abs=0.02)


def test_what_happens_after_an_interrupt_is_not_part_of_the_run(script):
    main = script.new_thread()
    main.step(1)
    script.read()
    script.recording.stop()
    main.spend(5, MAIN, user("tidy"))
    main.step(1)
    script.read()
    run = assign_roles(script.recording)
    assert (run.steps, run.trainer.time.seconds, run.trainer.time.shares()["env"]) == (1, 1, 1)


def test_a_step_that_hangs_is_the_envs_time(script):
    main, reports = script.new_thread(), []
    main.step(0.1)
    main.spend(0.1, MAIN)

    def hang():
        main.spend(9.8, *STEPPING, waits=True)
        reports.append(script.report())

    main.counters.time_call(STEP, hang, (), {})
    assert (reports[0].steps, reports[0].shares["env"]) == (1, pytest.approx(0.99))


@pytest.mark.parametrize("has_vector_env", [True, False])
def test_a_wait_for_workers_is_ipc_and_a_straggler_is_found(script, has_vector_env):
    trainer = script.new_thread()
    workers = {n: script.new_thread(process=n, start=0.6) for n in (1, 2, 3)}
    trainer.spend(0.1, MAIN)
    for _ in range(40):
        for worker, seconds in zip(workers.values(), (0.002, 0.002, 0.029), strict=True):
            worker.step(seconds, *SERVE, user("step"))
            worker.spend(0.03 - seconds, *SERVE, RECV, waits=True)
        if has_vector_env:
            trainer.step(0.03, *STEPPING, RECV, steps=3)
        else:
            trainer.spend(0.03, MAIN, RECV, waits=True)
    report = script.report()
    assert (report.steps, report.workers["count"], report.shares["ipc"]) == (
        120,
        3,
        pytest.approx(1),
    )
    assert report.workers["shares"]["env"] == pytest.approx(33 / 90)
    assert causes_in(report)[0] == causes.STRAGGLERS.name
    assert report.findings[0].predicted_speedup == pytest.approx(30 / 12)


def test_the_trainer_is_found_behind_a_launcher_and_a_waiting_main_thread(script):
    launcher = script.new_thread(start=0.4)
    main, trainer = script.new_thread(process=1), script.new_thread(process=1, thread=2)
    launcher.spend(1.1, MAIN, stdlib("subprocess", "run"), waits=True)
    main.spend(1, MAIN, stdlib("threading", "join"), waits=True)
    for _ in range(50):
        trainer.step(0.02)
    report = script.report()
    assert (report.steps, report.shares["env"], report.workers) == (50, pytest.approx(1), None)


def test_a_list_of_waiting_envs_is_found_and_so_is_a_stall(script):
    main = script.new_thread()
    for turn in range(40):
        for env in range(1, 7):
            main.step(0.004, env=env)
        script.read()
        if turn == 19:
            main.spend(0.34, MAIN)
            script.read()
    report = script.report()
    assert causes_in(report)[0] == causes.SERIES.name
    assert "Each of 6 envs" in report.findings[0].evidence
    stall = {"start": pytest.approx(0.48), "seconds": pytest.approx(0.34), "phase": "other"}
    assert report.stalls == {"count": 1, "seconds": pytest.approx(0.34), "longest": [stall]}
    rates = [column["steps_per_second"] for column in report.timeline]
    assert (rates[0], min(rates), rates[-1]) == pytest.approx((250, 0, 250))


def test_many_short_lived_workers_are_merged_and_all_their_steps_are_counted(script):
    trainer = script.new_thread()
    for process in range(1, 51):
        worker = script.new_thread(process, start=trainer.now + 0.01)
        worker.step(0.1, *SERVE, user("step"), steps=4)
        trainer.spend(0.2, MAIN, RECV, waits=True)
    trainer.spend(3, MAIN)
    assert script.report().steps == 50 * 4
    assert len(script.recording.threads) < 40


@pytest.mark.parametrize("every", [1, 60])
def test_saving_is_a_finding_only_if_training_goes_on_after_it(script, every):
    main = script.new_thread()
    for step in range(1, 61):
        main.step(0.003, waits=False)
        if step % every == 0:
            main.spend(0.01 * every, MAIN, stdlib("json", "dump"))
    assert (causes.LOGGING.name in causes_in(script.report())) == (every == 1)


def test_with_no_env_the_report_says_so_and_shows_the_hot_spots(script):
    script.new_thread().spend(1, MAIN, user("crunch", 7))
    report = script.report()
    assert (report.steps, report.findings, report.shares["other"]) == (0, [], 1)
    assert "No env was seen" in str(report)
    assert "100%  crunch  train.py:7" in str(report)


def test_markup_and_escape_codes_from_the_script_are_shown_as_text(script):
    file = "<img src=x onerror=alert(1)>\x1b[2J.py"
    main = script.new_thread()
    main.step(0.1)
    main.spend(1, user("<module>", file=file))
    report = script.report(command=["python", file])
    tags = Tags(report.to_html())
    assert not tags.names & {"script", "img", "onerror", "src", "href"}
    assert f"{file}:1" in tags.text
    assert "\x1b" not in str(report)


def test_time_bins_keep_totals_and_rates_as_they_widen():
    bins = TimeBins()
    for second in range(3, 1003):
        bins.add(second, second + 1, {"steps": 5})
    assert len(bins.bins) <= 512
    assert [
        bins.between(*period)["steps"] for period in [(0, 2000), (3, 4), (1002, 1003)]
    ] == pytest.approx([5000, 5, 5])


def test_hours_of_ever_new_stacks_take_no_more_memory_and_lose_no_time(monkeypatch):
    for limit in ("_MAX_STATES", "_RECENT_SAMPLES", "_RECENT_SPANS"):
        monkeypatch.setattr(samples, limit, 200)
    rng, record, sizes, now = random.Random(0), ThreadRecord("1-1", 1), [], 0.0
    values = [0.0] * counters.FIELDS
    values[counters.FIRST_STEP], values[counters.CALLS + STEP] = 1e-9, 1e9
    for length in (2000, 2000, 4000):
        for _ in range(length):
            now += 2
            stack = (MAIN,) * 5 + (user(f"generated{rng.getrandbits(40)}"),)
            record.add_sample(StackSample(now, 2, 1, ThreadState(0, stack)), run_start=0.0)
            values[counters.STEPS], values[counters.SECTION_START] = now, now
            record.update_counters(list(values), now)
            record.add_span(SectionSpan(counters.SCRIPT, now, 0.2))
        sizes.append(len(pickle.dumps(record)))
    assert sizes[2] < 1.05 * sizes[0]
    assert record.during.seconds == now
    assert sum(record.states_over_time.between(0, now).values()) == pytest.approx(now)
    assert record.stall_count == 8000

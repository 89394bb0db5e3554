"""The profiler's judgements, on runs and machines that are only described."""

import os
import pickle
import random
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outpace.tools.profile import causes
from outpace.tools.profile.attribution import Account, Entry
from outpace.tools.profile.classify import PHASES, Judge, Setting
from outpace.tools.profile.facts import Crew, Facts
from outpace.tools.profile.rules import findings_of
from outpace.tools.profile.samples import Sample, Sight, Span, Track
from outpace.tools.profile.usage import Monitor, Usage
from outpace_worker.profiler import counters, libraries
from outpace_worker.profiler.decisions import in_result
from outpace_worker.profiler.networks import Forward

BATCHED, SINGLE = Forward(16, "cpu", 5000, False), Forward(1, "cpu", 5000, False)
SITE = "__main__", "train.py", "main", 7


def spent(phase, seconds, cpu=None, activity="", **more):
    return Entry(phase, seconds, seconds if cpu is None else cpu, activity, SITE, **more)


def run(*entries, steps=100_000, instances=16, cores=2, **more):
    more.setdefault("usage", Usage(cores, 1.0))
    return Facts(steps, Account(entries), instances=instances, **more)


def crew(count, *entries, **more):
    return Crew(count, Account(entries), **more)


HEALTHY = (spent("env", 2), spent("inference", 3, forward=BATCHED))
LEARNS = spent("learning", 5, forward=Forward(250, "cpu", 5000, False))
WAITS = spent("env", 5, cpu=0)
# Each has 10 s in all, so the gain is 10 s over what the fix leaves.
PLANTED = {
    "Rendering is in the training loop": (run(*HEALTHY, spent("render", 5)), 2),
    "The env is locked to real time": (
        run(HEALTHY[1], spent("env", 7, 0, libraries.CAPPING), instances=1),
        10 / 3,
    ),
    "Resets are slow": (run(*HEALTHY, spent("reset", 5), resets=10, cores=1), 2),
    causes.SUBPROCESSES.name: (
        run(HEALTHY[1], spent("ipc", 7), crew=crew(4, spent("env", 1), spent("ipc", 39, 0))),
        10 / 4.5,
    ),
    causes.SERIES.name: (run(spent("env", 10, cpu=0), steps=1000, instances=4), 10 / 2.65),
    causes.ONE_INSTANCE.name: (run(spent("env", 10), steps=1000, instances=1, cores=8), 10 / 1.4),
    causes.STRAGGLERS.name: (
        run(
            spent("ipc", 10, 0),
            crew=crew(4, spent("env", 10, 0), mean_busy=0.25, any_busy=1),
            instances=1,
            steps=100,
        ),
        4,
    ),
    causes.BATCH_OF_ONE.name: (
        run(spent("env", 1), spent("inference", 9, forward=SINGLE), instances=1),
        10 / (1 + 9 * 1.25 / 16),
    ),
    causes.SMALL_ON_GPU.name: (
        run(spent("env", 2), spent("learning", 8, forward=Forward(64, "cuda", 20_000, False))),
        10 / 6,
    ),
    causes.LARGE_ON_CPU.name: (
        run(
            *HEALTHY,
            spent("learning", 5, forward=Forward(64, "cpu", 9, True)),
            usage=Usage(2, gpu="T4", gpu_busy=0),
        ),
        10 / 5.5,
    ),
    causes.THREADS.name: (
        run(*HEALTHY, spent("learning", 5, 1), usage=Usage(2, 2, queued=5, busy_threads=9, pool=9)),
        10 / 6,
    ),
    causes.IDLE_SIMULATOR.name: (run(WAITS, LEARNS, instances=1, steps=1000), 2),
    causes.EPOCHS.name: (run(*HEALTHY, LEARNS, gradient_steps=8000, updates=10), 10 / 6),
    causes.UPDATES.name: (
        run(spent("env", 2), LEARNS._replace(seconds=8), gradient_steps=25_000, updates=25_000),
        10 / 6,
    ),
    causes.LOGGING.name: (run(*HEALTHY, spent("other", 5, activity=libraries.LOGGING)), 10 / 5.5),
    causes.EVALUATION.name: (run(*HEALTHY, spent("env", 5, is_evaluation=True)), 10 / 5.5),
    causes.SLEEP.name: (run(*HEALTHY, spent("other", 5, 0, libraries.SLEEPING)), 2),
    causes.HOT_SPOT.name: (run(*HEALTHY, spent("other", 5)), 10 / 5.5),
}


@pytest.mark.parametrize("cause", PLANTED)
def test_a_cause_ranks_first_with_the_gain_of_its_fix(cause):
    facts, gain = PLANTED[cause]
    first = findings_of(facts)[0]
    assert (first.cause, first.predicted_speedup) == (cause, pytest.approx(gain, rel=0.03))


@pytest.mark.parametrize(
    "facts",
    [
        run(*HEALTHY, LEARNS, gradient_steps=1600, updates=10),
        run(
            *HEALTHY, spent("learning", 5, forward=Forward(64, "cpu", 9, True))
        ),  # There is no GPU.
        run(*HEALTHY, spent("learning", 5, forward=Forward(64, "cuda", 9, True))),
        run(*HEALTHY, spent("learning", 5, 1), usage=Usage(2, 2, queued=5, busy_threads=9, pool=1)),
        run(*(entry._replace(is_evaluation=True) for entry in HEALTHY)),  # It only evaluates.
    ],
)
def test_nothing_is_found_where_nothing_is_wrong(facts):
    assert findings_of(facts) == []


def test_a_workers_waste_is_the_trainers():
    workers = crew(2, spent("render", 12, 0), spent("env", 4, 0), mean_busy=0.8, any_busy=0.8)
    first = findings_of(
        run(spent("ipc", 8, 0), spent("other", 2), crew=workers, instances=1, steps=99)
    )
    assert (first[0].cause, first[0].predicted_speedup) == (
        "Rendering is in the training loop",
        2.5,
    )


def test_a_reset_in_one_worker_costs_the_time_of_all():
    time = spent("reset", 8, 0), spent("env", 8, 0), spent("ipc", 24, 0)
    workers = crew(4, *time, mean_busy=0.4, any_busy=1.0, any_stepping=0.2)
    first = findings_of(run(spent("ipc", 10, 0), crew=workers, instances=1, steps=4000, resets=10))[
        0
    ]
    assert (first.cause, first.predicted_speedup) == ("Resets are slow", pytest.approx(5, rel=0.02))


def test_the_fix_is_in_the_users_library_first_and_outpaces_second():
    facts = PLANTED[causes.SERIES.name][0]
    fixes = {
        name: findings_of(replace(facts, libraries=frozenset({name, "gymnasium"})))[0].fix
        for name in ("sb3", "rllib", "gymnasium")
    }
    assert fixes["sb3"].index("SubprocVecEnv") < fixes["sb3"].index("outpace.sb3_vector")
    assert "num_env_runners" in fixes["rllib"]
    assert "AsyncVectorEnv" in fixes["gymnasium"]


def test_every_library_with_a_fix_is_in_the_table():
    every = [each for each in vars(causes).values() if isinstance(each, causes.Cause)]
    assert {key for cause in every for key in cause.fixes} <= {x.name for x in libraries.LIBRARIES}


entries = st.builds(
    spent,
    st.sampled_from(PHASES),
    st.floats(1e-6, 100),
    st.just(0.0) | st.none(),
    st.sampled_from(["", libraries.SLEEPING, libraries.CAPPING, libraries.LOGGING]),
    forward=st.sampled_from([None, SINGLE, BATCHED]),
    is_evaluation=st.booleans(),
)


@given(st.lists(entries), st.lists(entries), st.integers(0, 10**6), st.integers(1, 9))
def test_any_run_gives_finite_gains_in_order(own, workers, steps, instances):
    team = crew(3, *workers, mean_busy=0.2, any_busy=0.9) if workers else Crew()
    facts = run(*own, steps=steps, instances=instances, crew=team, resets=3, gradient_steps=99)
    gains = [finding.predicted_speedup for finding in findings_of(facts)]
    assert gains == sorted(gains, reverse=True)
    assert all(1 < gain < 1001 for gain in gains)
    assert sum(facts.time.shares().values()) == pytest.approx(1)


LOOP = """\
for iteration in range(9):
    for step in range(9):
        seen = torch.tensor(seen)  # inference
        with torch.no_grad():
            logits = net(seen)  # inference forward
            action = logits + noise  # inference
            tidy()  # other helper
        seen = env.step(action)  # step
        total += count(seen)  # other
        rewards = torch.tensor(total)  # other
    with torch.no_grad():
        last = net(seen)  # learning forward
        advantages = rewards - values  # learning
    for epoch in range(4):
        loss = net(batch)  # learning forward
        loss.backward()  # learning gradient
        print(loss)  # other
    weights = net.state_dict()  # learning sync
    history += totals  # other
"""


def test_the_parts_of_a_hand_written_loop_are_found_from_three_kinds_of_call():
    path = Path("loop.py").absolute()
    path.write_text(LOOP)
    module = "torch.nn.modules.module", "/site-packages/module.py"
    callees = {
        "forward": (*module, "_call_impl", 1),
        "sync": (*module, "state_dict", 1),
        "helper": ("__main__", str(path), "tidy", 99),
    }
    track, expected = Track("1-1", 1), {}
    for number, line in enumerate(LOOP.splitlines(), 1):
        stack, words = (
            (("__main__", str(path), "<module>", number),),
            line.partition("#")[2].split(),
        )
        if "gradient" in words:
            track.gradients[stack] = 1, 1
        if words == ["step"]:
            track.callers.add(stack)
        elif words:
            called = [callees[word] for word in words if word in callees]
            expected[Sight(0, (*stack, *called))] = words[0]
    judge = Judge(track, list(expected), Setting(frozenset({"torch"}), False, False, False))
    assert {sight: judge(sight).phase for sight in expected} == expected


@pytest.mark.parametrize(
    ("result", "decisions"),
    [
        ((np.zeros(9), 1.0, False, False, {}), 1),
        ((np.zeros(9), np.ones(3), np.False_, {}), 1),  # A reward for each of three aims.
        ((np.zeros((4, 9)), np.ones(4), np.zeros(4, bool), [{}] * 4), 4),
        ([(0, 1.0, False, {})] * 3, 3),
        ((False, 1.0, np.zeros(9)), 1),
        (None, 1),
    ],
)
def test_a_steps_result_says_how_many_decisions_it_holds(result, decisions):
    assert in_result(None, result) == decisions


@pytest.mark.parametrize(("imported", "phase"), [({"carla"}, "env"), (set(), "other")])
def test_a_wait_on_a_queue_is_the_envs_where_sensors_report_that_way(imported, phase):
    sight = Sight(counters.SCRIPT, (SITE, ("queue", "/usr/lib/python3.9/queue.py", "get", 1)))
    judge = Judge(Track("1-1", 1), [sight], Setting(frozenset(imported), False, False, False))
    assert judge(sight).phase == phase


def test_hours_of_ever_new_stacks_take_no_more_memory_and_lose_no_time():
    rng, track, sizes, now = random.Random(0), Track("1-1", 1), [], 0.0
    for _ in range(3):
        for _ in range(20_000):
            now += 0.25
            stack = (SITE,) * 5 + (("m", "f.py", f"made{rng.getrandbits(40)}", 1),)
            track.note_sample(Sample(now, 0.25, 0.1, Sight(0, stack)), begin=0.0)
            numbers = [0.0] * counters.FIELDS
            numbers[counters.FIRST_STEP], numbers[counters.CALLS + counters.STEP] = 1e-9, 1e9
            track.note_numbers(numbers, now)
            track.note_span(Span(counters.SCRIPT, now, 0.2))
        sizes.append(len(pickle.dumps(track)))
    assert sizes[2] < 1.05 * sizes[0]
    assert track.during.seconds == sum(sum(b.values()) for b in track.bins.values()) == now
    assert track.stall_count == 60_000


def test_the_use_of_a_visible_gpu_is_read(monkeypatch):
    nvml = SimpleNamespace(
        NVMLError=KeyError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID="GPU-{}".format,
        nvmlDeviceGetName="Card {}".format,
        nvmlDeviceGetUtilizationRates=lambda index: SimpleNamespace(gpu=(90, 6)[index]),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monitor = Monitor(os.getpid())
    monitor.read(1.0)
    usage = monitor.between(0.0, 1.0, cores=2)
    assert (usage.gpu, usage.gpu_busy) == ("Card 1", 0.06)

"""The rules find the right cause and speed-up in runs that are written down as numbers."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outpace.tools.profile import causes
from outpace.tools.profile.breakdown import PHASES, Breakdown, TimeEntry
from outpace.tools.profile.rules import apply_rules
from outpace.tools.profile.stacks import Location
from outpace.tools.profile.stats import RunStats, WorkerStats
from outpace.tools.profile.usage import MachineUsage
from outpace_worker.profiler import libraries
from outpace_worker.profiler.networks import ForwardPass

BATCHED, SINGLE = ForwardPass(16, "cpu", 5000, False), ForwardPass(1, "cpu", 5000, False)
LINE = Location("__main__", "train.py", "main", 7)


def spent(phase, seconds, cpu=None, activity="", **more):
    return TimeEntry(phase, seconds, seconds if cpu is None else cpu, activity, LINE, **more)


def run(*entries, steps=100_000, instances=16, cores=2, **more):
    more.setdefault("usage", MachineUsage(cores, 1.0))
    return RunStats(steps, Breakdown(entries), instances=instances, **more)


def pool_of(count, *entries, **more):
    return WorkerStats(count, Breakdown(entries), **more)


HEALTHY = (spent("env", 2), spent("inference", 3, forward=BATCHED))
LEARNS = spent("learning", 5, forward=ForwardPass(250, "cpu", 5000, False))
WAITS = spent("env", 5, cpu=0)
# Each run takes 10 s in all, so the speed-up is 10 s over what the fix leaves.
PLANTED = {
    "Rendering is in the training loop": (run(*HEALTHY, spent("render", 5)), 2),
    "The env is locked to real time": (
        run(HEALTHY[1], spent("env", 7, 0, libraries.CAPPING), instances=1),
        10 / 3,
    ),
    "Resets are slow": (run(*HEALTHY, spent("reset", 5), resets=10, cores=1), 2),
    causes.SUBPROCESSES.name: (
        run(HEALTHY[1], spent("ipc", 7), workers=pool_of(4, spent("env", 1), spent("ipc", 39, 0))),
        10 / 4.5,
    ),
    causes.SERIES.name: (run(spent("env", 10, cpu=0), steps=1000, instances=4), 10 / 2.65),
    causes.ONE_INSTANCE.name: (run(spent("env", 10), steps=1000, instances=1, cores=8), 10 / 1.4),
    causes.STRAGGLERS.name: (
        run(
            spent("ipc", 10, 0),
            workers=pool_of(4, spent("env", 10, 0), mean_busy=0.25, any_busy=1),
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
        run(spent("env", 2), spent("learning", 8, forward=ForwardPass(64, "cuda", 20_000, False))),
        10 / 2,
    ),
    causes.LARGE_ON_CPU.name: (
        run(
            *HEALTHY,
            spent("learning", 5, forward=ForwardPass(64, "cpu", 9, True)),
            usage=MachineUsage(2, gpu="T4", gpu_busy=0),
        ),
        2,
    ),
    causes.THREADS.name: (
        run(
            *HEALTHY,
            spent("learning", 5, 1),
            usage=MachineUsage(2, 2, queued=5, busy_threads=9, largest_pool=9),
        ),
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
    causes.HOT_SPOT.name: (run(*HEALTHY, spent("other", 5)), 2),
    causes.HOT_LINE.name: (run(spent("env", 7), HEALTHY[1], cores=1), 10 / 3),
    "The env sleeps": (
        run(HEALTHY[1], spent("env", 7, 0, libraries.SLEEPING), steps=10**6),
        10 / 3,
    ),
}


@pytest.mark.parametrize("cause", PLANTED)
def test_a_cause_ranks_first_with_the_speedup_of_its_fix(cause):
    stats, speedup = PLANTED[cause]
    first = apply_rules(stats)[0]
    assert (first.cause, first.predicted_speedup) == (cause, pytest.approx(speedup, rel=0.03))


@pytest.mark.parametrize(
    "stats",
    [
        run(*HEALTHY, LEARNS, gradient_steps=1600, updates=10),
        # There is no GPU to advise.
        run(*HEALTHY, spent("learning", 5, forward=ForwardPass(64, "cpu", 9, True))),
        run(*HEALTHY, spent("learning", 5, forward=ForwardPass(64, "cuda", 9, True))),
        run(
            *HEALTHY,
            spent("learning", 5, 1),
            usage=MachineUsage(2, 2, queued=5, busy_threads=9, largest_pool=1),
        ),
        # Six workers share two cores, so their steps are steady and mostly wait.
        run(
            spent("ipc", 10, 0),
            workers=pool_of(
                6, spent("env", 58, 19)._replace(location=None), mean_busy=0.97, any_busy=1
            ),
            usage=MachineUsage(2, 2, queued=3.9, busy_threads=6, largest_pool=1),
            steps=1400,
            instances=1,
            step_median=1 / 24,
        ),
        run(*(entry._replace(is_evaluation=True) for entry in HEALTHY)),  # It only evaluates.
    ],
)
def test_nothing_is_found_where_nothing_is_wrong(stats):
    assert apply_rules(stats) == []


def crowded(threads):
    """Four busy programs leave the script a third of its time."""
    usage = MachineUsage(2, 0.6, 0.67 * threads, threads, threads, 0, 1.4, {"python a.py": 1.4})
    return run(spent("env", 4, 1.3), spent("learning", 6, 2), steps=1000, usage=usage)


def test_on_a_busy_machine_the_other_programs_are_named_and_no_processes_are_advised():
    [finding] = apply_rules(crowded(threads=1))
    assert finding.cause == causes.OTHER_PROGRAMS.name
    assert "python a.py (1.4)" in finding.evidence
    assert finding.predicted_speedup == pytest.approx(3, rel=0.02)


def test_the_advised_threads_are_fewer_than_the_script_has():
    [fix] = [each.fix for each in apply_rules(crowded(2)) if each.cause == causes.THREADS.name]
    assert "OMP_NUM_THREADS=1 " in fix


def test_a_workers_overhead_counts_as_the_trainers():
    workers = pool_of(2, spent("render", 12, 0), spent("env", 4, 0), mean_busy=0.8, any_busy=0.8)
    first = apply_rules(
        run(spent("ipc", 8, 0), spent("other", 2), workers=workers, instances=1, steps=99)
    )
    assert (first[0].cause, first[0].predicted_speedup) == (
        "Rendering is in the training loop",
        2.5,
    )


def test_a_reset_in_one_worker_costs_the_time_of_all():
    time = spent("reset", 8, 0), spent("env", 8, 0), spent("ipc", 24, 0)
    workers = pool_of(4, *time, mean_busy=0.4, any_busy=1.0, any_stepping=0.2)
    stats = run(spent("ipc", 10, 0), workers=workers, instances=1, steps=4000, resets=10)
    first = apply_rules(stats)[0]
    assert (first.cause, first.predicted_speedup) == ("Resets are slow", pytest.approx(5, rel=0.02))


def test_the_fix_is_in_the_users_library_first_and_outpaces_second():
    stats = PLANTED[causes.SERIES.name][0]
    fixes = {
        name: apply_rules(replace(stats, libraries=frozenset({name, "gymnasium"})))[0].fix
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
def test_any_run_gives_finite_speedups_in_order(own, workers, steps, instances):
    pool = pool_of(3, *workers, mean_busy=0.2, any_busy=0.9) if workers else WorkerStats()
    stats = run(*own, steps=steps, instances=instances, workers=pool, resets=3, gradient_steps=99)
    findings = apply_rules(stats)
    speedups = [finding.predicted_speedup for finding in findings]
    measured = [finding.predicted_speedup for finding in findings if finding.basis == "measured"]
    assert measured == sorted(measured, reverse=True)
    assert all(1 < speedup < 1001 for speedup in speedups)
    assert sum(stats.time.shares().values()) == pytest.approx(1)

"""The thread count follows what is quickest. The times here are made up, not measured."""

from collections import Counter

import pytest

from outpace.utils.threads import Cores, ThreadTuner


def seconds_by_threads(tuner, step_seconds, seconds=60.0):
    spent = Counter()
    while spent.total() < seconds:
        spent[tuner.threads] += step_seconds(tuner.threads)
        tuner.add(step_seconds(tuner.threads), 1)
    return spent


def quiet(threads):
    return 0.01 / threads


def busy(threads):
    return 0.025 if threads == 1 else 0.1 * threads


@pytest.mark.parametrize(
    ("most", "step_seconds", "best"),
    [(2, quiet, 2), (2, busy, 1), (12, quiet, 12), (64, lambda n: 0.01 / n + 0.0006 * n, 4)],
)
def test_nearly_all_the_time_goes_to_the_quickest_count(most, step_seconds, best):
    spent = seconds_by_threads(ThreadTuner(most), step_seconds)
    assert spent[best] > 0.94 * spent.total()


@pytest.mark.parametrize("most", [2, 16])
def test_it_follows_a_load_that_comes_and_goes(most):
    tuner = ThreadTuner(most)
    for step_seconds, best in ((quiet, most), (busy, 1), (quiet, most)):
        spent = seconds_by_threads(tuner, step_seconds, 120)
        assert spent[best] > 0.7 * spent.total()


def test_after_one_slow_moment_it_is_back_within_a_second():
    tuner = ThreadTuner(2)
    seconds_by_threads(tuner, quiet)
    tuner.add(1.0, 1)
    assert seconds_by_threads(tuner, quiet, 5.0)[1] < 1.0


@pytest.mark.parametrize(("are_all_free", "most", "expected"), [(1, 16, 8), (1, 2, 2), (0, 16, 3)])
def test_the_threads_stay_within_the_free_cores_and_the_work(are_all_free, most, expected):
    with Cores(8, 3, are_all_free, is_tuned=True).threads_for("work", 1, most) as threads:
        assert threads == expected

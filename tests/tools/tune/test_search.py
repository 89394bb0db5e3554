"""How `outpace tune` ranks, prunes, confirms and stores trials. Nothing is trained here."""

import math
from pathlib import Path

import numpy as np
import pytest

import outpace
from outpace.config.schema import Settings
from outpace.planner import side_by_side
from outpace.planner.inspection import InspectedEnv
from outpace.planner.measurements import EnvMeasurements
from outpace.tools.tune import parallel
from outpace.tools.tune.report import StudyReport
from outpace.tools.tune.schedule import Schedule
from outpace.tools.tune.space import Choices, Range
from outpace.tools.tune.study import Study
from outpace.tools.tune.trials import (
    CONFIRMATION,
    DEFAULTS,
    FAILED,
    FIRST,
    INTERRUPTED,
    PRUNED,
    SEARCH,
    Objective,
    Outcome,
    Trial,
    TrialProgress,
)

SOONEST = Objective(target=1.0, trial_seconds=100.0)
DIMENSIONS = {"x": Range(0.1, 10.0), "y": Choices((1, 2))}


def reached_in(seconds):
    return Outcome("return", seconds=seconds, wall_seconds=seconds, mean_return=1.0)


def pruned_at(seconds, mean_return):
    return Outcome(PRUNED, seconds=seconds, wall_seconds=seconds, mean_return=mean_return)


def test_a_quick_trial_ranks_above_a_slow_one_a_near_miss_a_far_miss_and_a_failure():
    outcomes = reached_in(2), reached_in(9), pruned_at(9, 0.8), pruned_at(9, 0.1), Outcome(FAILED)
    scores = list(map(SOONEST.score, outcomes))
    assert scores == sorted(set(scores), reverse=True)


def simulate(true_seconds, noise, seed, jobs=1, budget=300.0):
    """Run a schedule on a fake clock. Trial n's settings need `true_seconds(n)`, with noise."""
    rng, trials, clock, running = np.random.default_rng(seed), [], 0.0, {}
    schedule = Schedule(trials, SOONEST, budget, tries_defaults=False)
    while clock < budget:
        while len(running) < jobs and (planned := schedule.next(budget - clock, jobs)):
            (role, original), number = planned, len(trials)
            of = original.number if original else number
            needed, limit = true_seconds(of) * math.exp(rng.normal(0, noise)), schedule.time_limit
            outcome = reached_in(needed) if needed < limit else pruned_at(limit, 0.5)
            trials.append(Trial(number, role, of, {"x": of}, seed=number))
            running[number] = clock + outcome.wall_seconds, outcome
        if not running:
            break
        number = min(running, key=lambda number: running[number][0])
        clock, trials[number].outcome = running.pop(number)
    return StudyReport.of(Path("study"), schedule, clock, "time", jobs)


@pytest.mark.parametrize("jobs", [1, 3])
def test_the_best_settings_win_and_are_confirmed_within_the_budget(jobs):
    budget = 300 / jobs
    for seed in range(4):
        report = simulate(lambda n: 0.8 if n == 7 else 2.0, 0.15, seed, jobs, budget)
        assert (report.verdict, report.settings) == ("better", {"x": 7})
        assert len(report.winner["confirmation"]) == len(report.first["confirmation"]) == 10
        assert 0.9 * budget < report.seconds <= budget


def test_a_lucky_winner_is_seldom_called_better_and_its_settings_are_not_chosen():
    reports = [simulate(lambda _: 3.0, 0.4, seed) for seed in range(40)]
    unproven = [report for report in reports if report.verdict != "better"]
    assert len(unproven) >= 36
    assert {report.verdict for report in unproven} == {"unclear", "no better"}
    assert all(report.settings == {"x": 0} for report in unproven)
    assert all("The config keeps your settings" in str(report) for report in unproven)


def schedule_of(*runs):
    trials = [Trial(n, role, of, {"x": of}, n, end) for n, (role, of, end) in enumerate(runs)]
    return Schedule(trials, SOONEST, budget=100.0, tries_defaults=False)


def test_a_winner_with_no_confirmation_is_not_chosen():
    schedule = schedule_of((FIRST, 0, reached_in(9)), (SEARCH, 1, reached_in(1)))
    report = StudyReport.of(Path("study"), schedule, 10.0, "signal", 1)
    assert (report.verdict, report.settings) == ("unconfirmed", {"x": 0})


def test_the_winner_stays_during_the_confirmation_but_not_when_the_search_resumes():
    # Trial 2 ended after the confirmation of trial 1 had begun.
    runs = [(FIRST, 0, reached_in(9)), (SEARCH, 1, reached_in(2)), (SEARCH, 2, reached_in(1))]
    runs += [(CONFIRMATION, 1, reached_in(2)), (CONFIRMATION, 0, None)]
    assert schedule_of(*runs).winner.number == 1
    assert schedule_of(*runs, (SEARCH, 5, None)).winner.number == 2


def ask(study, role=SEARCH):
    number = len(study.trials)
    return study.ask(DIMENSIONS, lambda params: Trial(number, role, number, params, seed=0))


def test_only_a_search_trial_that_lags_after_the_warm_up_is_pruned():
    study = Study(Path("study.db"), {"seed": 0})

    def pruned_after(role, return_per_second):
        trial = ask(study, role)
        for seconds in (1.0, 6.0, 9.0):
            progress = TrialProgress(seconds, return_per_second * seconds)
            if study.should_prune(trial, progress, expected_seconds=10):
                study.end(trial, pruned_at(*progress), SOONEST)
                return seconds
        study.end(trial, reached_in(10), SOONEST)
        return None

    assert [pruned_after(SEARCH, rate) for rate in (0.1, 0.08, 0.01, 0.09)] == [None, None, 6, None]
    assert pruned_after(DEFAULTS, 0.01) is None


def test_a_study_reopens_from_any_path_with_its_running_trials_interrupted():
    path = Path("50% of? a#study.db")
    study = Study(path, {"seed": 0})
    study.end(ask(study), reached_in(1), SOONEST)
    study.end(ask(study), pruned_at(2, 0.5), SOONEST)
    ask(study)
    reopened = Study(path, {"seed": 1})
    assert reopened.terms == {"seed": 0}
    assert reopened.trials[:2] == study.trials[:2]
    assert reopened.trials[2].outcome == Outcome(INTERRUPTED)
    assert ask(reopened).settings not in [trial.settings for trial in study.trials]
    reopened.set("format", 2)
    with pytest.raises(outpace.UsageError, match="has format 2"):
        Study(path, {})
    path.write_bytes(b"no database" * 100)
    with pytest.raises(outpace.UsageError, match="Cannot read"):
        Study(path, {})


@pytest.mark.parametrize(
    ("first", "env", "count"),
    [
        ({"cores": 1.0}, {}, 8),
        ({"cores": 1.9}, {}, 2),
        ({"cores": 7.5}, {}, 1),
        ({"bytes": 2 * 10**9}, {}, 3),
        ({"device": "cuda:0"}, {}, 1),
        ({}, {"takes_index": True}, 1),
    ],
)
def test_trials_run_side_by_side_only_if_they_do_not_compete(first, env, count, monkeypatch):
    monkeypatch.setattr(side_by_side, "physical_cores", lambda: [[core] for core in range(8)])
    inspected = InspectedEnv(
        None, None, False, {}, EnvMeasurements(step=1e-5, step_cpu=1e-5, **env), 8, 10**10
    )
    outcome = side_by_side.Usage(**{"device": "cpu", "cores": 1.0, "bytes": 10**8} | first)
    assert side_by_side.jobs_that_fit(outcome, inspected, Settings())[0] == count


def test_jobs_get_whole_cores_until_there_are_more_jobs_than_cores(monkeypatch):
    monkeypatch.setattr(parallel, "physical_cores", lambda: [[0, 4], [1, 5], [2, 6], [3, 7]])
    monkeypatch.setattr(parallel, "usable_cores", lambda: 6)
    assert parallel.assign_cores(3, None, None, None) == [[0, 4], [1, 5], [2, 6]]
    assert parallel.assign_cores(4, None, None, None) == [[0], [4], [1], [5]]

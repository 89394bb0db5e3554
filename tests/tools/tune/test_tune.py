"""`outpace tune`: its judgement on described trials, and then whole studies."""

import json
import math
import os
import signal
import sqlite3
import subprocess
import urllib.request
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import outpace
from helpers import ENVS, SIMS, cli, command, living, open_pool, wait_for
from outpace.config import defaults
from outpace.config.schema import Settings
from outpace.planner.measurements import EnvMeasurements
from outpace.planner.scout import InspectedEnv
from outpace.tools.tune import pool as lanes
from outpace.tools.tune.report import StudyReport
from outpace.tools.tune.schedule import Schedule
from outpace.tools.tune.space import Ladder, Space, Span, read_dimensions, without_the_searched
from outpace.tools.tune.study import Study
from outpace.tools.tune.trials import CONFIRMATION, CUT, FAILED, PRUNED, Aim, Outcome, Trial
from sims import events

QUIZ = f"{ENVS}:bit_quiz"
SOONEST = Aim(target=1.0, trial_seconds=100.0)


def space_for(env, own=(), only=False, **settings):
    spec, launching = open_pool(env).spec, Settings.of({"env": env, "seed": 0} | settings)
    first = defaults.resolve(launching, spec, None, False)
    usual = defaults.resolve(without_the_searched(launching, first), spec, None, False)
    return Space(
        launching.set_values(), first, usual, read_dimensions(dict(own), first.algo), only
    ), spec


@pytest.mark.parametrize(
    ("env", "algo"),
    [
        ("CartPole-v1", "ppo"),
        (f"{ENVS}:picture_quiz", "ppo"),
        ("CartPole-v1", "impala"),
        ("Pendulum-v1", "sac"),
        ("CartPole-v1", "rainbow"),
    ],
)
def test_every_place_in_a_space_can_be_trained(env, algo):
    (space, spec), rng = space_for(env, algo=algo), np.random.default_rng(0)
    for _ in range(200):
        place = {
            key: rng.integers(len(each.rungs)) if isinstance(each, Ladder) else each.high
            for key, each in space.dimensions.items()
        }
        settings = defaults.before_launch(space.whole(space.settings_at(place)))
        config = defaults.resolve(settings, spec, None, False)
        assert config.first_rollout_steps <= config.rollout_steps
    assert space.defaults() == space.first()


def test_the_space_holds_what_was_given_and_our_defaults_and_yields_to_the_users_own():
    own = {"gamma": 0.5, "Epochs": "1..3", "hidden": ["8x8", [4]]}
    space, _ = space_for("CartPole-v1", own, learning_rate=0.5, clip=0.25, envs=3)
    assert space.dimensions["learning_rate"] == Span(1e-4, 0.5)
    assert 0.25 in space.dimensions["clip"].rungs
    assert space.first()[1] == {"learning_rate": 0.5, "clip": 0.25, "gamma": 0.5}
    usual = space.whole(space.defaults()[1])
    assert usual.keys() == {"env", "seed", "env_args", "envs", "gamma", "epochs", "hidden"}
    assert (usual["gamma"], usual["epochs"], usual["hidden"]) == (0.5, 3, (8, 8))
    assert list(space_for("CartPole-v1", {"clip": "0.1..0.3"}, only=True)[0].dimensions) == ["clip"]


@pytest.mark.parametrize(
    ("pair", "problem"),
    [
        ({"lr": "1..2"}, "Did you mean 'learning_rate'"),
        ({"gamma": "0.9..2"}, "gamma in --space must be a number from 0 to 1"),
        ({"gamma": "0.9..0.5"}, "the lower first"),
        ({"hidden": "8..64"}, "is no span"),
        ({"gamma": []}, "needs values"),
        ({"seed": [1, 2]}, "the same for every trial"),
        ({"n_step": [1, 3]}, "PPO has no use for n_step"),
    ],
)
def test_a_bad_space_is_a_clear_error(pair, problem):
    with pytest.raises(outpace.UsageError, match=problem):
        read_dimensions(pair, "ppo")


def reaching(seconds):
    curve = [[seconds * share / 10, share / 10] for share in range(11)]
    return Outcome("return", seconds=seconds, wall_seconds=seconds, mean_return=1.0, curve=curve)


def test_scores_rank_a_quick_trial_then_a_slow_one_a_near_miss_a_far_one_and_a_failure():
    misses = [Outcome(PRUNED, seconds=9, mean_return=at, curve=[[0, 0]]) for at in (0.8, 0.1)]
    scores = [SOONEST.score(o) for o in (reaching(2), reaching(9), *misses, Outcome(FAILED))]
    assert scores == sorted(set(scores), reverse=True)


@given(st.lists(st.floats(0.1, 50), min_size=1, max_size=12))
def test_no_trial_as_good_as_the_best_is_pruned_and_one_that_learns_nothing_is(times):
    bar = SOONEST.bar([reaching(seconds) for seconds in times])
    assert min(times) < bar.most_seconds <= 100
    assert all(seconds / min(times) >= least for seconds, least in bar.marks)
    assert any(least > 0 for _, least in bar.marks)


def simulated(true_seconds, noise, seed, lanes=1, budget=300.0):
    """A study of trials that take a known time, with luck. `true_seconds` is by trial number."""
    rng, trials, clock, ends = np.random.default_rng(seed), [], 0.0, {}
    schedule = Schedule(trials, SOONEST, budget, wants_defaults=False)
    while clock < budget:
        while len(ends) < lanes and (coming := schedule.next(budget - clock, lanes)):
            number = len(trials)
            of = coming.like.number if coming.like else number
            own_seed = coming.beside.seed if coming.beside else number
            trials.append(Trial(number, coming.role, of, {}, own_seed, budget))
            needed = true_seconds(of) * math.exp(rng.normal(0, noise))
            cut = Outcome(PRUNED, "", *[coming.bar.most_seconds] * 2, mean_return=0.5)
            outcome = reaching(needed) if needed < coming.bar.most_seconds else cut
            ends[number] = clock + outcome.wall_seconds, outcome
        if not ends:
            break
        number = min(ends, key=lambda number: ends[number][0])
        clock, trials[number].outcome = ends.pop(number)
    return StudyReport.of(Path("study"), schedule, clock, "time", lanes)


@pytest.mark.parametrize("lanes", [1, 3])
def test_the_truly_best_settings_win_and_are_confirmed_on_fresh_seeds(lanes):
    budget = 300 / lanes
    reports = [
        simulated(lambda n: 1.0 if n == 7 else 2.0, 0.2, seed, lanes, budget) for seed in range(8)
    ]
    assert {(report.winner["number"], report.verdict) for report in reports} == {(7, "better")}
    trials = reports[0].trials
    seeds = [
        {t["seed"] for t in trials if t["role"] == CONFIRMATION and t["of"] == n} for n in (0, 7)
    ]
    assert seeds[0] == seeds[1]
    assert len(seeds[0]) == 10
    assert not seeds[0] & {t["seed"] for t in trials if t["role"] != CONFIRMATION}
    assert 0.9 * budget < reports[0].seconds <= budget


def test_a_winner_by_luck_is_seldom_called_better():
    reports = [simulated(lambda _: 3.0, 0.4, seed) for seed in range(30)]
    assert sum(report.verdict == "better" for report in reports) <= 3
    assert "is no better than the first trial" in "".join(map(str, reports))
    unclear = [report for report in reports if report.verdict == "unclear"]
    assert unclear
    assert all(report.settings == report.first["settings"] for report in unclear)


@pytest.mark.parametrize(
    ("first", "facts", "count"),
    [
        ({"cores": 1.0}, {}, 8),
        ({"cores": 1.9}, {}, 2),
        ({"cores": 7.5}, {}, 1),
        ({"bytes": 2 * 10**9}, {}, 3),
        ({"device": "cuda:0"}, {}, 1),
        ({}, {"takes_index": True}, 1),
    ],
)
def test_trials_share_a_machine_only_where_they_leave_each_other_alone(
    first, facts, count, monkeypatch
):
    monkeypatch.setattr(lanes, "_physical_cores", lambda: [[core] for core in range(8)])
    inspected = InspectedEnv(
        None, None, False, {}, EnvMeasurements(step=1e-5, step_cpu=1e-5, **facts), 8, 10**10
    )
    outcome = Outcome("time", **{"cores": 1.0, "bytes": 10**8} | first)
    assert lanes.room_for(outcome, inspected, Settings())[0] == count


def test_a_study_opens_whole_from_any_path_with_what_was_running_cut():
    path, dimensions = Path("50% of? a#study.db"), {"x": Span(0.1, 10.0), "y": Ladder((1, 2))}
    with closing(Study(path, {"seed": 0})) as study:
        for number in range(3):
            trial = study.search(dimensions, lambda at, n=number: Trial(n, "search", n, at, 0, 9.0))
            if number < 2:
                study.end(trial, reaching(number + 1.0), SOONEST)
    with closing(Study(path, {"seed": 1})) as opened:
        assert opened.terms == {"seed": 0}
        assert opened.trials[:2] == study.trials[:2]
        assert opened.trials[2].outcome == Outcome(CUT)
        opened.note("format", 2)
    with pytest.raises(outpace.UsageError, match="has format 2"):
        Study(path, {})
    path.write_bytes(b"no database" * 100)
    with pytest.raises(outpace.UsageError, match="Cannot read"):
        Study(path, {})


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ((), "how long the whole search may take"),
        (("--time=1m", "--trial-time=30s"), "too short for 4 trials"),
        (("--time=1m", "--jobs=9999"), "a core of its own"),
        (("--time=1m", "--out=."), "is not empty"),
    ],
)
def test_bad_usage_is_refused_before_anything_starts(options, problem):
    Path("notes.txt").touch()
    done = cli("tune", "CartPole-v1", *options)
    assert (done.returncode, problem in done.stderr) == (2, True), done.stderr
    assert os.listdir() == ["notes.txt"]


def tuned(*options):
    done = cli("tune", *options, "--out=study", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.integration
def test_a_bad_rate_is_cured_and_the_winner_trains_and_opens_in_watch():
    space = "--only", "--space=learning_rate=1e-7..1e-2", "--trial-time=2s"
    study = tuned(QUIZ, "--time=60s", "--until-return=0.95", "--set=learning_rate=1e-7", *space)
    winners, firsts = (study[side]["confirmation"] for side in ("winner", "first"))
    assert {run["is_whole"] for run in winners} == {True}
    assert {run["is_whole"] for run in firsts} == {False}
    # A busy machine has time for few seeds, and two cannot rule out luck.
    assert study["verdict"] == ("better" if len(winners) > 2 else "unclear")
    assert study["first"]["stopped_by"] == PRUNED
    assert study["first"]["settings"] == {"learning_rate": 1e-7}
    assert study["seconds"] < 62
    rate = yaml.safe_load(Path("study/config.yaml").read_text())["learning_rate"]
    assert (rate > 1e-5) == (study["verdict"] == "better")
    limits = {"steps": 50_000, "until_return": 0.95}
    run = outpace.train(
        config="study/config.yaml", set=study["winner"]["settings"], quiet=True, **limits
    )
    assert run.stopped_by == "return"
    assert "holds a study, not a run" in cli("resume", "study").stderr
    words = command("watch", "study", "--port=0")
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1].rstrip("/")
            listed = urllib.request.urlopen(f"{url}/runs").read().decode()
        finally:
            server.terminate()
    assert "000-first" in listed
    assert f"confirmation-of-{study['winner']['number']:03}" in listed


@pytest.mark.integration
def test_trials_that_raise_or_crash_do_not_end_a_study_and_hopeless_ones_are_pruned():
    Path("own.py").write_text(
        "import os\n"
        "def note(update):\n"
        "    rate = update.metrics['learning_rate']\n"
        "    assert rate != 0.002, 'unlucky'\n"
        "    rate == 0.003 and os.abort()\n"
    )
    space = "--only", "--space=learning_rate=[0,0.001,0.002,0.003]", "--set=lr_schedule=constant"
    options = "--time=45s", "--trial-time=0.4s", "--seed=1", "--set=callback=own.py:note"
    study = tuned(QUIZ, *space, *options, "--plan=inline")
    ends = {}
    for trial in study["trials"]:
        ends.setdefault(trial["settings"].get("learning_rate"), []).append(trial)
    assert "unlucky" in ends[0.002][0]["error"]
    assert "SIGABRT" in ends[0.003][0]["error"]
    assert (ends[0][0]["stopped_by"], ends[0][0]["seconds"] < 0.39) == (PRUNED, True)
    assert study["winner"]["settings"] == {"learning_rate": 0.001}
    assert "time" not in yaml.safe_load(Path("study/config.yaml").read_text())


@pytest.mark.integration
def test_a_study_survives_kill_9_and_runs_trials_on_cores_of_their_own():
    Path("own.py").write_text(
        "import os\n"
        "def note(update):\n"
        "    print(os.getpid(), *os.sched_getaffinity(0), file=open('cores', 'a'))\n"
    )
    options = f"{SIMS}:Sim", "--trial-time=0.5s", "--jobs=2", "--set=callback=own.py:note"
    with subprocess.Popen(command("tune", *options, "--time=1h", "--out=study")) as tuner:
        wait_for(lambda: len(list(Path("study/trials").glob("*"))) > 5)
        assert "Another process" in cli("tune", *options, "--time=1h", "--out=study").stderr
        tuner.send_signal(signal.SIGKILL)
    wait_for(lambda: not living({event["pid"] for event in events("log", "made")}), 30)
    cores = dict(line.split(" ", 1) for line in Path("cores").read_text().splitlines()[:-2])
    first, second = (set(own.split()) for own in cores.values())
    assert not first & second
    with closing(sqlite3.connect("study/study.db")) as database:
        (done,) = database.execute(
            "select count(*) from trials where state = 'COMPLETE'"
        ).fetchone()
    refused = cli("tune", *options, "--time=1m", "--out=study", "--algo=impala")
    assert (refused.returncode, "algo=None, not 'impala'" in refused.stderr) == (2, True)
    study = tuned(*options, "--time=50s")
    roles = [trial["role"] for trial in study["trials"]]
    assert (roles.count("first"), done >= 3) == (1, True)
    assert [trial["number"] for trial in study["trials"]] == list(range(len(roles)))
    assert study["verdict"] == "no better"  # Every policy earns the same here.
    assert study["settings"] == {}
    assert tuned(*options, "--time=50s")["winner"]["number"] == study["winner"]["number"]


@pytest.mark.integration
def test_a_study_that_is_moved_goes_on_in_its_new_place():
    Path("own.py").write_text(
        "import os\n"
        "def note(update):\n"
        "    os.path.exists('study/trials/001') and os.rename('study', 'moved')\n"
    )
    options = "--time=30s", "--trial-time=0.5s", "--jobs=1", "--set=callback=own.py:note"
    study = tuned(QUIZ, *options, "--plan=inline")
    assert (study["study"], os.path.exists("study")) == (os.path.abspath("moved"), False)
    assert not any(trial["error"] for trial in study["trials"])
    assert all(
        Path("moved", trial["run"], "summary.json").exists() for trial in study["trials"][:3]
    )


@pytest.mark.integration
def test_a_study_in_which_nothing_works_ends_with_the_cause():
    done = cli("tune", f"{ENVS}:Endless", "--time=3m", "--trial-time=0.1s")
    assert (done.returncode, "All 6 trials failed" in done.stderr) == (1, True)
    assert "No episode ended" in done.stderr.splitlines()[-1]

"""`--plan auto` on real envs: what it measures, how carefully, and what it leaves behind."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numba
import pytest
import yaml

import faulty_envs
import outpace
from faulty_envs import (
    Exclusive,
    Film,
    GlobalEngine,
    Logged,
    Tiring,
    Walker,
    indexed_sleeper,
    one_port_for_all,
)
from outpace.planner import cache, drift, measure_devices, planner, planning
from outpace.planner.measurements import CrashRisk, Learning
from outpace.planner.predict import Prediction
from outpace.training.session import prepare_settings
from outpace.utils.machine import usable_cores
from sims import Sim

slow = pytest.mark.integration

SLEEPS = {"ailment": "sleeps"}


@pytest.fixture
def train(train):
    return partial(train, plan="auto")


def made():
    return Path("made").read_text().split()


def saved(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def reasons(run):
    return "\n".join(run.plan["reasons"])


def test_the_plan_is_printed_with_its_reasons_and_a_prediction(train, capsys):
    run = train(Walker, steps=500, quiet=False)
    assert run.plan["predicted_steps_per_second"] > 0
    assert "Predicted: " in capsys.readouterr().err
    assert "Measured: a step takes" in reasons(run)


@slow
def test_what_may_be_one_server_is_made_once_and_hardly_stepped(train):
    run = train(Logged, env_arg=SLEEPS, steps=10)
    assert run.plan["envs"] == len(made()) == 1
    assert Path("stepped").stat().st_size <= 10 + 70  # 0.6 s of them, and a few.
    assert "--envs 16 would give" in reasons(run)


def test_the_instances_that_were_measured_are_the_ones_that_train(train):
    run = train(indexed_sleeper, time=0.3, max_copies=3)
    assert run.plan["envs"] == len(made()) == 3


def test_it_goes_on_with_one_instance_if_a_second_will_not_start(train, capsys):
    run = train(one_port_for_all, time=0.3)
    assert (run.plan["envs"], run.stopped_by) == (1, "time")
    assert "Address already in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("when", "blocks"),
    [("made", False), ("reset", False), ("made", True)],
)
@slow
def test_a_computing_env_that_allows_one_instance_gets_one(train, capsys, when, blocks):
    run = train(Exclusive, env_arg={"when": when, "blocks": blocks}, time=0.2)
    assert (run.plan["envs"], run.restarts) == (1, 0)
    assert ("did not answer" if blocks else "BlockingIOError") in capsys.readouterr().err


def test_shared_state_is_seen_through_noise(train):
    assert train(GlobalEngine, env_arg={"ailment": "noisy"}, steps=500).info["disturbed"] == 0


@slow
def test_instances_that_were_asked_for_must_all_start(train):
    with pytest.raises(outpace.OutpaceError, match="Only 1 instance would start"):
        train(one_port_for_all, steps=20, envs=2)


@pytest.mark.parametrize("settings", [{}, {"envs": 3}, {"envs": 2, "deterministic": True}])
@slow
def test_instances_that_share_state_never_disturb_each_other(train, settings):
    run = train(GlobalEngine, steps=1000, **settings)
    assert run.info["disturbed"] == 0
    unchecked = train(GlobalEngine, steps=1000, plan="inline", check_copies=False)
    assert unchecked.info["disturbed"] == 1


@pytest.mark.parametrize("ailment", ["unseeded", "global seed"])
@slow
def test_randomness_is_not_taken_for_shared_state(train, ailment):
    run = train(Walker, env_arg={"ailment": ailment}, steps=100, envs=4, workers=0)
    assert run.plan["envs"] == 4


def test_changes_to_learning_are_saved_and_the_users_values_kept(train):
    run = train(Walker, env_arg=SLEEPS, steps=10, epochs=3)
    assert (saved(run)["epochs"], saved(run)["rollout_steps"]) == (3, 512)
    assert "rollout_steps=512" in reasons(run)


@pytest.fixture
def timed(monkeypatch):
    """The devices that the network has been timed on, on a machine that counts as idle."""
    names, time_it = [], measure_devices._timed
    monkeypatch.setattr(
        measure_devices, "_timed", lambda *args: names.append(args[0]) or time_it(*args)
    )
    monkeypatch.setattr(measure_devices.Load, "was_busy", lambda *_: False)
    return names


@slow
def test_timings_are_reused_until_the_code_the_network_or_a_library_changes(
    train, timed, monkeypatch
):
    shutil.copy(faulty_envs.__file__, "mine.py")
    Path("library.py").write_text("")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(cache, "_LIBRARIES", ["library"])

    def is_timed(**settings):
        timed.clear()
        train("mine.py:Walker", steps=10, workers=0, **settings)
        return "cpu" in timed

    assert [is_timed(), is_timed(), is_timed(hidden=[8])] == [True, False, True]
    for file in map(Path, ("mine.py", "library.py")):
        file.write_text(file.read_text() + "\n")
        assert is_timed()


@slow
def test_timings_from_a_busy_machine_are_not_reused(train, monkeypatch):
    names, time_it = [], measure_devices._timed
    monkeypatch.setattr(
        measure_devices, "_timed", lambda *args: names.append(args[0]) or time_it(*args)
    )
    spin = [sys.executable, "-c", "while True: pass"]
    with ExitStack() as stack:
        for _ in range(usable_cores()):
            stack.callback(stack.enter_context(subprocess.Popen(spin)).kill)
        train(Walker, steps=10, workers=0)
    train(Walker, steps=10, workers=0)
    assert names.count("cpu") == 2


@slow
def test_a_gpu_that_has_gone_is_not_remembered(train, monkeypatch):
    time_it = measure_devices._timed

    def with_a_quick_gpu(name, *args):
        cpu = time_it("cpu", *args)
        return replace(cpu, name=name, learning=Learning(1.0 if name == "cpu" else 1e-9, 0.0))

    with monkeypatch.context() as patch, ExitStack() as stack:
        patch.setattr(measure_devices, "may_have_a_gpu", lambda: True)
        patch.setattr(measure_devices, "found_device", lambda _: "cuda:7")
        patch.setattr(measure_devices, "_timed", with_a_quick_gpu)
        given = prepare_settings({"env": Walker, "steps": 10**7, "workers": 0, "overlap": False})[0]
        assert planner.plan_run(given, None, stack, CrashRisk()).plan.device == "cuda:7"
    with ExitStack() as stack:
        assert planner.plan_run(given, None, stack, CrashRisk()).plan.device != "cuda:7"


@pytest.mark.parametrize("damage", ["", "[]", '{"format": 2, "sources": {}, "measured": {}}'])
@slow
def test_a_damaged_cache_only_means_measuring_again(train, timed, damage):
    train(Walker, steps=10)
    (file,) = Path(os.environ["OUTPACE_CACHE"]).rglob("*.json")
    file.write_text(damage)
    train(Walker, steps=10)
    assert timed.count("cpu") == 2


@slow
def test_resume_on_other_hardware_plans_afresh_and_learns_as_before(train, monkeypatch):
    first = train(indexed_sleeper, time=0.3, max_copies=4)
    before = saved(first)
    monkeypatch.setattr(planning, "free_memory", lambda: 5e6)
    second = outpace.resume(first, time=0.1, quiet=True)
    assert second.plan["envs"] == saved(second)["envs"] == 1 < first.plan["envs"]
    for key in ("rollout_steps", "minibatch", "epochs"):
        assert saved(second)[key] == before[key]


@slow
def test_resume_keeps_a_number_of_envs_that_the_user_set(train):
    first = train(indexed_sleeper, steps=20, envs=2)
    assert outpace.resume(first, steps=40, quiet=True).plan["envs"] == 2


@slow
def test_a_run_far_below_its_prediction_says_which_part_changed(train, monkeypatch, capsys):
    monkeypatch.setattr(drift, "_WINDOW_SECONDS", 0.1)
    train(
        Tiring, steps=2000, rollout_steps=256, workers=0, callback=lambda _: Path("tired").touch()
    )
    assert "The part that changed is stepping the env" in capsys.readouterr().err
    assert not list(Path(os.environ["OUTPACE_CACHE"]).rglob("*.json"))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_pause_to_compile_is_not_reported_as_slow_training(compiles):
    reports = []
    prediction = Prediction(100.0, 100.0, {"learning": 0.01}, "learning", 0.0, 0.01, 1.0, 0.1)
    watcher = drift.Drift(prediction, lambda: reports.append("slow"))
    for steps, seconds in [(0, 0), (100, 1), (200, 12), (300, 13)]:
        if compiles and steps == 200:
            numba.njit(lambda: 1)()
        watcher.check({"steps": steps, "seconds": seconds, "learning_seconds": 1, "restarts": 0})
    assert reports == ([] if compiles else ["slow"])


def test_a_crash_while_measuring_is_reported_and_counted_and_keeps_the_env_in_a_worker(
    train, capsys
):
    run = train(Sim, env_arg={"fault": "segfault", "at": 10}, steps=100)
    assert run.plan["workers"] >= run.restarts == 1
    assert "SIGSEGV" in capsys.readouterr().err


@slow
def test_an_env_that_cannot_be_made_again_here_stays_in_its_worker(train):
    trainer = os.getpid()
    run = train(lambda: Walker() if 1 / (os.getpid() - trainer) else None, steps=100, envs=1)
    assert (run.steps, run.plan["workers"]) == (100, 1)


@pytest.mark.parametrize("settings", [{}, {"set": ["image_size=none"]}])
@slow
def test_large_images_stay_whole_and_the_run_opens_and_goes_on(train, settings):
    run = train(Film, env_arg={"side": 640}, steps=20, envs=2, device="cpu", **settings)
    assert (saved(run)["image_size"], saved(run)["rollout_steps"] <= 384) == (None, True)
    assert outpace.load(run).act(Film(640).reset()[0]) in (0, 1)
    assert outpace.resume(run, steps=30, quiet=True).steps >= 30

"""Workers that really raise, crash, hang and get killed, and what is left afterwards."""

import contextlib
import json
import os
import random
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest

import outpace
from envs import Counter
from helpers import (
    SIMS,
    actor_pool_for,
    cli,
    collector_for,
    command,
    latest,
    living,
    metrics,
    open_workers,
    wait_for,
)
from outpace.collect.worker_pool import WorkerPool
from sims import Leaky, Signed, Sim, events

pytestmark = pytest.mark.integration

any_plan = pytest.mark.parametrize("plan", ["central", "actors"])
CAUSES = {
    "raise": "step() raised RuntimeError: the gearbox fell out",
    "reset": "reset() raised RuntimeError: the map will not load",
    "segfault": "its process crashed (SIGSEGV)",
    "kill": "its process was killed (SIGKILL)",
    "exit": "its process exited with status 3",
    "hang": "it did not answer within 2 s",
    "freeze": "it did not answer within 2 s",
}


def started():
    return [pid for made in events(what="made") for pid in (made["pid"], *made["children"])]


def episodes_of(made):
    return [
        e for e in events(what="episode") if (e["pid"], e["index"]) == (made["pid"], made["index"])
    ]


def is_a_worker(process):
    return "boot.py" in "".join(process.as_dict(["cmdline"])["cmdline"] or ())


def until(condition):
    return lambda update: update.stop() if condition(update) else None


def restarted_env_has_played(update):
    starts = [made for made in events(what="made") if made["index"] == 0]
    return len(starts) > 1 and len(episodes_of(starts[1])) > 2


@pytest.fixture
def start_command():
    """Starts the command on `Sim` in a session of its own, and waits until it trains."""
    processes = []

    def start_command(*options, **args):
        pairs = [f"--env-arg={key}={value}" for key, value in ({"delay": 0.002} | args).items()]
        line = command("train", f"{SIMS}:Sim", "--envs=2", "--out=run", "--json", *pairs, *options)
        with open("out", "w") as out, open("err", "w") as err:
            processes.append(subprocess.Popen(line, stdout=out, stderr=err, start_new_session=True))
        wait_for(Path("run/metrics.csv").exists)
        played = len(events(what="episode"))
        wait_for(lambda: len(events(what="episode")) > played + 4)
        return psutil.Process(processes[-1].pid), processes[-1].wait

    yield start_command
    for process in processes:
        process.kill()
        process.wait()


class WaitsForTheOther(Sim):
    """After a restart, instance 0 is not made until instance 1 has ended another episode."""

    def __init__(self, index, fault):
        if index == 0 and len(events(what="made")) >= 2:
            before = len(events(what="episode"))
            wait_for(lambda: len(events(what="episode")) > before)
        super().__init__(index=index, fault=fault, delay=0.001)


@pytest.mark.parametrize(
    ("plan", "fault"),
    [*(("central", f) for f in CAUSES), *(("actors", f) for f in ("raise", "segfault", "hang"))],
)
def test_a_faulty_worker_is_restarted_while_the_others_go_on(train, plan, fault, capsys):
    run = train(
        WaitsForTheOther, env_arg={"fault": fault}, plan=plan, envs=2, check_copies=False,
        step_timeout=2 if fault in ("hang", "freeze") else 60,
        callback=until(restarted_env_has_played),
    )  # fmt: skip
    stderr = capsys.readouterr().err
    assert re.search(rf"Env 0(, at its step .*\))?: {re.escape(CAUSES[fault])}", stderr)
    assert fault in ("kill", "exit") or "sims.py" in stderr
    assert run.restarts == int(metrics(run)[-1]["restarts"]) == 1
    assert {(row["mean_length"], row["mean_return"]) for row in metrics(run)} == {("20", "20")}
    assert not living(started())


@any_plan
def test_a_worker_reports_after_each_slow_step_so_the_timeout_is_for_one_step(plan, monkeypatch):
    with open_workers(Sim, 6, 1, {"delay": 0.02}) as host:
        is_central = plan == "central"
        source = (
            collector_for(WorkerPool(host, lock_step=True)) if is_central else actor_pool_for(host)
        )
        kinds, on_message = [], host.on_message
        monkeypatch.setattr(host, "on_message", lambda *m: kinds.append(m[1]) or on_message(*m))
        source.collect(18)
    assert len(kinds) >= 18


def test_a_lost_episode_is_cut_at_its_last_good_step_and_bootstrapped(transport):
    with open_workers(Sim, 1, 1, {"fault": "segfault", "at": 8}) as host:
        collector = collector_for(WorkerPool(host, lock_step=False))
        rollout = collector.collect(27)
    seen = rollout.observations.vector[: rollout.size, 0]
    assert seen[:29].tolist() == [*range(8), *range(21)]
    assert rollout.steps().tolist() == [*range(7), *range(8, 28)]
    assert rollout["terminated"].nonzero()[0].tolist() == [27]
    assert [(e.reward, e.length) for e in collector.take_episodes()] == [(20, 20)]


@pytest.mark.parametrize("fault", ["raise", "segfault"])
def test_an_actors_lost_episode_does_not_continue_after_the_restart(fault):
    with open_workers(Sim, 1, 1, {"fault": fault, "at": 12}) as host:
        rollout = actor_pool_for(host).collect(60)
        assert host.restarts == 1
    seen, rows = rollout.observations.vector[:, 0], rollout.steps()
    assert (seen[rollout["successor"][rows]] == seen[rows] + 1).all()


def test_failed_launches_with_good_ones_between_are_not_in_a_row(train):
    args = {"fault": "flaky", "once": False}
    assert train(Sim, env_arg=args, envs=1, recycle_episodes=1, steps=130).restarts == 6


def test_a_call_that_fails_on_replay_is_a_fault_and_is_never_skipped(train):
    def callback(update):
        if update.metrics["updates"] == 1:
            update.call("claim")
            os.kill(events(what="made")[0]["pid"], signal.SIGKILL)

    with pytest.raises(outpace.OutpaceError, match=r"claim\(\) raised FileExistsError"):
        train(Sim, workers=1, envs=1, callback=callback, time=60)


def test_a_fault_too_late_for_a_restart_is_still_reported(train, capsys, monkeypatch):
    monkeypatch.setattr("outpace.processes.restart_policy.backoff", lambda _: 600)
    args = {"fault": "raise", "at": 1, "delay": 0.01}
    assert train(Sim, env_arg=args, workers=2, envs=2, steps=100).restarts == 0
    assert "the gearbox fell out. The run was ending." in capsys.readouterr().err


def test_a_hung_thread_is_found_though_its_worker_still_answers(train, capsys):
    args = {"fault": "hang", "victim": 1, "delay": 0.002}
    settings = {"envs": 3, "workers": 1, "env_threads": True, "step_timeout": 1}
    settings["check_copies"] = False  # Or the test's copies would take the fault.
    train(Sim, env_arg=args, callback=until(restarted_env_has_played), **settings)
    assert "Env 1: it did not answer within 1 s" in capsys.readouterr().err


@any_plan
def test_a_callbacks_calls_are_replayed_in_order_on_a_new_instance(train, plan):
    levels = []

    def callback(update):
        if len(levels) == 3:
            os.kill(events(what="made")[0]["pid"], signal.SIGKILL)
        levels.append(update.call("raise_level", 1))
        if len(levels) == 5:
            update.stop()

    assert train(Sim, plan=plan, envs=3, workers=2, callback=callback).restarts == 1
    assert levels == [[level] * 3 for level in (2, 3, 4, 5, 6)]


@pytest.mark.parametrize(
    ("plan", "fault"),
    [("central", "raise"), ("actors", "segfault")],
)
def test_a_fault_that_repeats_at_once_ends_the_run_with_its_traceback_and_a_checkpoint(plan, fault):
    args = [f"--env-arg={pair}" for pair in (f"fault={fault}", "at=3", "once=false")]
    done = cli("train", f"{SIMS}:Sim", "--plan", plan, "--envs=2", "--steps=1B", "--out=run", *args)
    assert done.returncode == 1
    assert CAUSES[fault] in done.stderr.splitlines()[-1]
    assert "in go_wrong" in done.stderr.rpartition("Restarting")[2]
    starts = [made["time"] for made in events(what="made") if made["index"] == 0]
    assert len(starts) == 5
    assert latest("run").progress.restarts == 4
    assert not living(started())


def test_an_env_that_cannot_be_made_fails_at_once_with_its_traceback(train):
    with pytest.raises(outpace.OutpaceError, match=r"Env 1: making it raised.*licence") as caught:
        train(Sim, env_arg={"fault": "make", "victim": 1, "children": True}, workers=2, envs=2)
    assert 'raise RuntimeError("no licence")' in str(caught.value.__cause__)
    assert len(events(what="made")) == 2
    assert not living(started())


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("plan", "name"),
    [("central", "SIGINT"), ("central", "SIGTERM"), ("actors", "SIGTERM"), ("actors", "SIGUSR1")],
)
def test_a_signal_to_the_whole_job_is_no_fault(start_command, plan, name):
    trainer, wait = start_command("--plan", plan, children=True)
    for process in [*trainer.children(recursive=True), trainer]:
        process.send_signal(signal.Signals[name])
    assert wait(60) == 130
    result = json.loads(Path("out").read_text())
    assert (result["stopped_by"], result["restarts"]) == ("signal", 0)
    assert "Warning" not in Path("err").read_text()
    assert latest("run").steps == result["steps"] > 0
    assert len(events(what="closed")) == 2
    assert not living(started())


def test_a_job_that_is_suspended_for_longer_than_the_timeout_has_no_fault(start_command):
    """With env threads, where the worker keeps a clock of its own as well."""
    trainer, wait = start_command("--step-timeout=3s", "--workers=1", "--set=env_threads=true")
    processes = [trainer, *trainer.children(recursive=True)]
    for process in processes[::-1]:
        process.suspend()
    time.sleep(3.5)
    for process in processes:
        process.resume()
    played = len(events(what="episode"))
    wait_for(lambda: len(events(what="episode")) > played + 10)
    trainer.terminate()
    assert wait(60) == 130
    assert json.loads(Path("out").read_text())["restarts"] == 0


@pytest.mark.parametrize("is_frozen", [False, True])
def test_nothing_outlives_a_trainer_that_is_killed(start_command, transport, is_frozen):
    shared_before = set(Path("/dev/shm").glob("*"))
    trainer, _ = start_command(
        "--plan=central", children=True, fault="freeze" if is_frozen else None
    )
    wait_for(lambda: events(what="frozen") or not is_frozen)
    processes = [process.pid for process in trainer.children(recursive=True)]
    assert set(processes) > set(started())
    os.killpg(trainer.pid, signal.SIGKILL)
    wait_for(lambda: not living(processes), 30)
    assert len(events(what="closed")) == 2 - is_frozen
    assert set(Path("/dev/shm").glob("*")) <= shared_before


def test_a_crashed_workers_simulators_are_gone_before_its_successor_starts(train):
    def make():
        survivors = living(started())
        env = Sim(fault="segfault", children=True)
        env.note("found", survivors=survivors)
        return env

    train(make, workers=1, envs=1, callback=until(restarted_env_has_played))
    assert [found["survivors"] for found in events(what="found")] == [[], []]
    assert not living(started())


def test_without_the_resource_limit_tag_simulators_are_found_as_earlier_descendants(monkeypatch):
    monkeypatch.delattr(psutil, "RLIMIT_LOCKS", raising=False)
    monkeypatch.setattr("outpace.processes.reaper._UPDATE_SECONDS", 0.01)
    with open_workers(Sim, 1, 1, {"fault": "segfault", "children": True, "at": 5}) as host:
        collector = collector_for(WorkerPool(host, lock_step=False))
        wait_for(lambda: len(host.workers[0].process.tree.descendants) == 2)
        collector.collect(10)
        assert host.restarts == 1
    assert not living(started())


@pytest.mark.parametrize(("plan", "workers"), [("central", 2), ("central", 1), ("actors", 1)])
def test_instances_are_recycled_at_an_episodes_end_after_so_many(train, plan, workers):
    settings = {"recycle_episodes": 3, "check_copies": False}
    run = train(Sim, plan=plan, envs=2, workers=workers, steps=300, **settings)
    played = [len(episodes_of(made)) for made in events(what="made")]
    assert played[:2] == [3, 3] == [max(played)] * 2
    assert len(events(what="closed")) == len(played) > 4
    assert run.restarts == 0
    assert run.steps - 20 * run.episodes < 40


@any_plan
def test_an_instance_past_its_memory_limit_is_recycled(train, plan):
    callback = until(restarted_env_has_played)
    run = train(Leaky, plan=plan, envs=1, recycle_memory="300MB", callback=callback, time=60)
    assert (run.stopped_by, run.restarts) == ("callback", 0)


def test_restarts_are_counted_over_sessions(train):
    run = train(Sim, env_arg={"fault": "raise"}, workers=1, envs=1, steps=200)
    assert outpace.resume(run, steps=400, quiet=True).restarts == 1


def test_a_full_disk_on_the_learners_thread_ends_the_run(train, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("outpace.run.checkpoints.write_durably", full)
    with pytest.raises(outpace.OutpaceError, match="No space left"):
        train(Counter, workers=1, checkpoint_every=300, time=60)


@pytest.mark.parametrize(("plan", "count"), [("central", 100), ("actors", 20)])
def test_a_run_still_learns_through_many_random_kills(train, plan, count, monkeypatch):
    monkeypatch.setattr("outpace.processes.restart_policy.backoff", lambda _: 0.0)
    Path("ready").mkdir()
    rng, kills, over = random.Random(0), [], threading.Event()

    def kill_at_random():
        while len(kills) < count and not over.wait(rng.uniform(0, 0.3)):
            with contextlib.suppress(psutil.NoSuchProcess):
                kill_one()

    def kill_one():
        if not any(Path().glob("*/metrics.csv")):  # Before training, a worker only checks the env.
            return
        workers = [p for p in psutil.Process().children() if is_a_worker(p)]
        # Mostly those at work, but now and then one that is still starting.
        victims = [p for p in workers if Path("ready", str(p.pid)).exists() or rng.random() < 0.02]
        if victims := [p for p in victims if p.pid not in kills]:
            kills.append(rng.choice(victims).pid)
            os.kill(kills[-1], signal.SIGKILL)

    killer = threading.Thread(target=kill_at_random)
    killer.start()
    try:
        done = until(lambda update: update.metrics["restarts"] >= count and update.steps > 50_000)
        run = train(
            Signed, env_arg={"folder": "ready"}, plan=plan, workers=4, callback=done, time=600
        )
    finally:
        over.set()
        killer.join()
    assert run.restarts == count
    assert outpace.evaluate(run, "CartPole-v1").mean_return > 200
    assert not living(kills)

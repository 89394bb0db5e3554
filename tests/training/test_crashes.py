"""An env's crash, a closed terminal or a closed stream never costs the run."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import gymnasium
import psutil
import pytest

import crashing
import outpace
from crashing import LENGTH, FailsAlways, FailsWhenTold, Steady, tell_to_fail
from helpers import cli, command, latest, living, metrics, wait_for
from outpace.run import journal
from tasks import Lobby

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")
slow = pytest.mark.integration

SMALL = ("--envs=2", "--set=rollout_steps=100", "--out=run", "--json")
INLINE = (*SMALL, "--plan=inline", "--set=check_copies=false")  # So that faults come in training.
# The command, with a time limit for a step that a test can wait for.
SHORT_TIMEOUT = (
    *(sys.executable, "-c"),
    "import outpace.cli, outpace.processes.faults as f; f.STEP_TIMEOUT = 3; outpace.cli.main()",
)


def train_args(name, *options, **args):
    pairs = (f"--env-arg={key}={value}" for key, value in args.items())
    return ["train", f"{crashing.__file__}:{name}", *pairs, *options]


@contextmanager
def running(arguments, **options):
    with open("out", "w") as out, open("err", "w") as err:
        streams = {"stdout": out, "stderr": err, "start_new_session": True}
        process = subprocess.Popen(arguments, **streams | options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def saved_steps():
    return sorted(int(path.name[5:]) for path in Path("run/checkpoints").glob("step-*[0-9]"))


def wait_for_a_checkpoint(process, after=0):
    wait_for(lambda: max(saved_steps(), default=0) > after or process.poll() is not None)
    assert process.poll() is None, Path("err").read_text()


def journalled(event):
    return [entry for entry in journal.read(Path("run/journal.jsonl")) if entry["event"] == event]


def result():
    return json.loads(Path("out").read_text())


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("outpace.processes.restart_policy.backoff", lambda _: 0.0)


@pytest.mark.parametrize("plan", ["inline", "central"])
def test_an_env_never_sees_the_commands_options(plan):
    done = cli(*train_args("OwnFlags", *SMALL, "--steps=200", f"--plan={plan}"))
    assert json.loads(done.stdout)["mean_return"] == 7


@slow
def test_an_env_never_sees_the_options_of_the_other_commands():
    env = train_args("OwnFlags")[1]
    assert cli("train", env, *INLINE, "--steps=100").returncode == 0
    assert json.loads(cli("resume", "run", "--steps=900", "--json").stdout)["mean_return"] == 7
    assert json.loads(cli("eval", "run", "--json").stdout)["mean_return"] == 7
    assert cli("check", env, "--json").returncode == cli("doctor", env, "--json").returncode == 0
    assert "exited" not in cli("tune", env, "--time=8s", "--jobs=1").stderr


@pytest.mark.parametrize("where", [{"plan": "central"}, {"python": sys.executable}], ids=str)
def test_a_scripts_own_options_reach_its_workers(train, monkeypatch, where):
    monkeypatch.setattr(sys, "argv", ["script.py", "--steps=3"])
    assert train(train_args("OwnFlags")[1], envs=1, steps=30, **where).mean_return == 3


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("segfault", "crashed (SIGSEGV)"),
        pytest.param("abort", "crashed (SIGABRT)", marks=slow),
        pytest.param("kill", "perhaps for lack of memory", marks=slow),
        pytest.param("os._exit", "exited with status 0", marks=slow),
    ],
)
def test_a_crashed_trainer_goes_on_from_a_recent_checkpoint_with_the_time_that_is_left(how, cause):
    limits = "--steps=1B", "--time=3s"
    done = cli(*train_args("FailsOnceSaved", *INLINE, *limits, how=how, simulator=True))
    run, rows = json.loads(done.stdout), metrics("run")
    assert (done.returncode, run["stopped_by"], run["restarts"]) == (0, "time", 1)
    assert float(rows[-2]["seconds"]) < 3 <= run["seconds"]
    steps = [int(row["steps"]) for row in rows]
    assert steps == sorted(set(steps))
    (fault,) = journalled(journal.FAULT)
    assert cause in fault["cause"] in done.stderr
    assert journalled(journal.SESSION)[1]["steps"] == fault["steps"] > 0
    assert how in ("kill", "os._exit") or "in fail" in fault["stack"] in done.stderr
    assert not living(map(int, Path("simulators").read_text().split()))


@slow
@pytest.mark.parametrize("how", ["segfault", "hang"])
def test_after_a_crash_the_planner_moves_the_env_to_workers(how):
    # A callback is loaded before the planning. This one makes `inline` look far the fastest.
    Path("biased.py").write_text(
        "from outpace.planner import choose\n"
        "worth, callback = choose._score, lambda update: None\n"
        "choose._score = lambda j, p, *rest: worth(j, p, *rest) * (1e6 if not p.workers else 1)\n"
    )
    options = "--envs=1", "--time=3s", "--out=run", "--set=callback=biased.py:callback"
    with running([*SHORT_TIMEOUT, *train_args("FailsOnceSaved", *options, how=how)]) as process:
        assert process.wait(200) == 0
    first, second = (entry["plan"]["workers"] for entry in journalled(journal.SESSION))
    assert first == 0 < second
    assert "in fail" in Path("err").read_text()


@pytest.mark.parametrize("how", ["raise", "sys.exit"])
def test_an_inline_env_that_raises_is_made_again_and_given_the_callbacks_calls(train, how, capsys):
    def callback(update):
        if update.steps == 100:
            update.call("set_level", 2.0)
            tell_to_fail()

    settings = {"envs": 2, "rollout_steps": 100, "steps": 6000, "out": "run"}
    run = train(FailsWhenTold, env_arg={"how": how}, callback=callback, **settings)
    assert (run.steps, run.restarts, run.mean_return) == (6000, 1, 2 * LENGTH)
    assert {row["mean_length"] for row in metrics(run)} == {str(LENGTH)}
    assert "in fail" in capsys.readouterr().err
    assert len(journalled(journal.FAULT)) == 1


def raising_lobby():
    lobby = Lobby()
    step = lobby.step
    lobby.step = lambda actions: (Path("fail").exists() and told()) or step(actions)

    def told():
        os.unlink("fail")
        crashing.fail("raise")

    return lobby


def vector_of(name, *args):
    makers = [lambda: getattr(crashing, name)(*args)] * 2
    return gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv(makers))


@pytest.mark.parametrize(
    "env",
    [lambda: raising_lobby, lambda: FailsWhenTold("raise"), lambda: vector_of("FailsWhenTold", "")],
    ids=["multi-agent", "made already", "vector"],
)
def test_every_other_kind_of_inline_env_is_made_again_too(train, env, no_backoff):
    callback = lambda update: update.metrics["updates"] == 1 and tell_to_fail()  # noqa: E731
    run = train(env(), rollout_steps=200, steps=1000, callback=callback)
    assert (run.stopped_by, run.restarts) == ("steps", 1)


@pytest.mark.parametrize("at", [LENGTH, "reset"])
@pytest.mark.parametrize(
    "plan", ["inline", pytest.param("central", marks=slow), pytest.param("actors", marks=slow)]
)
def test_an_env_that_fails_at_every_episodes_end_stops_the_run(train, plan, at, no_backoff):
    settings = {"plan": plan, "envs": 1, "steps": 300, "out": "run"}
    with pytest.raises(outpace.OutpaceError, match=r"the line dropped.*end of an episode"):
        train(FailsAlways, env_arg={"how": "raise", "at": at}, **settings)
    assert latest("run").progress.restarts == 4


def test_a_vector_env_that_fails_at_every_autoreset_stops_the_run(train, no_backoff):
    with pytest.raises(outpace.OutpaceError, match=r"the line dropped.*end of an episode"):
        train(lambda: vector_of("FailsAlways", "raise", "reset"), steps=1000)


@pytest.mark.parametrize(
    "plan", ["inline", pytest.param("central", marks=slow), pytest.param("actors", marks=slow)]
)
def test_an_env_that_fails_in_every_second_episode_goes_on(train, plan, no_backoff):
    run = train(FailsAlways, env_arg={"how": "raise", "at": 31}, plan=plan, envs=1, steps=200)
    assert (run.steps, run.restarts) == (200, 6)


@slow
@pytest.mark.parametrize(("at", "crashes"), [(LENGTH, 5), ("make", 2)])
def test_a_trainer_that_keeps_crashing_is_given_up_with_its_stack(at, crashes):
    done = cli(*train_args("FailsAlways", *INLINE, how="segfault", at=at))
    assert (done.returncode, done.stderr.count("crashed (SIGSEGV)")) == (1, crashes)
    assert "crashed (SIGSEGV)" in json.loads(done.stdout)["error"]
    assert "in fail" in done.stderr.rpartition("Starting it again")[2]


def test_a_crash_as_the_env_closes_leaves_a_finished_run():
    done = cli(*train_args("FailsAlways", *INLINE, "--steps=200", how="segfault", at="close"))
    assert (done.returncode, json.loads(done.stdout)["steps"]) == (0, 200)


@slow
def test_a_crash_while_inline_instances_are_tested_moves_them_to_workers():
    options = *SMALL, "--plan=inline", "--steps=200"
    done = cli(*train_args("FailsAlways", *options, how="segfault", at="close"))
    assert (done.returncode, json.loads(done.stdout)["plan"]["workers"]) == (0, 2)


@pytest.mark.parametrize("how", ["segfault", pytest.param("hang", marks=slow)])
def test_a_render_that_crashes_an_inline_trainer_is_not_called_again(how):
    arguments = train_args(
        "FailsAlways", *INLINE, "--time=99s", "--set=video_every=1k", how=how, at=0
    )
    with running([*SHORT_TIMEOUT, *arguments]) as process:
        wait_for(lambda: any(Path("run/videos").glob("*.mp4")) or process.poll() is not None)
        process.terminate()
        assert process.wait(60) == 130
    assert result()["restarts"] == 1
    assert "render() crashed or hung" in Path("err").read_text()


def test_from_python_an_env_that_will_be_rendered_gets_workers(train):
    assert train(Steady, plan="auto", steps=100, video_every="1h").plan["workers"]


def test_from_python_a_crash_prints_its_stack_and_leaves_a_checkpoint():
    shutil.copy(crashing.__file__, ".")
    script = (
        "import outpace; outpace.train('crashing.py:FailsOnceSaved', env_arg={'how': 'segfault'}, "
        "plan='inline', out='run', time=20)"
    )
    with running([sys.executable, "-c", script]) as process:
        assert process.wait(200) == -signal.SIGSEGV
    assert "in fail" in Path("err").read_text()
    assert latest("run").steps > 0


def test_frequent_checkpoints_neither_pile_up_nor_push_out_those_that_are_kept(train, monkeypatch):
    for name in ("_FIRST_CHECKPOINT_SECONDS", "_CHECKPOINT_SECONDS"):
        monkeypatch.setattr(f"outpace.training.run_writer.{name}", 0.0)
    monkeypatch.setattr("outpace.training.run_writer._CHECKPOINT_SHARE", float("inf"))
    seen = {}
    callback = lambda update: seen.update({update.steps: saved_steps()})  # noqa: E731
    every = {"checkpoint_every": 300, "keep_checkpoints": 2, "rollout_steps": 100, "envs": 2}
    train(Steady, steps=1000, callback=callback, out="run", **every)
    assert [seen[200], seen[300], seen[900]] == [[100], [200], [300, 600, 800]]
    assert saved_steps() == [900, 1000]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_job_is_one_request_though_it_is_passed_on_too(number):
    with running(command(*train_args("Steady", *INLINE, "--time=99s"))) as process:
        wait_for_a_checkpoint(process)
        os.killpg(process.pid, number)
        assert process.wait(60) == 130
    assert (result()["stopped_by"], result()["steps"]) == ("signal", latest("run").steps)


def test_no_trainer_outlives_a_command_that_is_killed():
    with running(command(*train_args("Steady", *INLINE, "--time=100s"))) as process:
        wait_for_a_checkpoint(process)
        (trainer,) = psutil.Process(process.pid).children()
        process.kill()
        wait_for(lambda: not living([trainer.pid]), 30)


@pytest.mark.parametrize("plan", ["inline", "central"])
def test_a_closed_terminal_saves_the_run(plan):
    ours, theirs = os.openpty()
    terminal = {"stdout": theirs, "stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    arguments = train_args("Chatty", *SMALL[:-1], f"--plan={plan}", "--time=100s")
    with running(command(*arguments), **terminal) as process:
        os.close(theirs)
        while not Path("run/metrics.csv").exists() or not metrics("run"):
            os.read(ours, 1 << 16)
        everyone = psutil.Process(process.pid).children(recursive=True)
        os.close(ours)
        for each in (*everyone, process):
            each.send_signal(signal.SIGHUP)
        assert process.wait(60) == 130
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["stopped_by"], summary["restarts"]) == ("signal", 0)
    assert latest("run").steps == summary["steps"] > 0


def test_under_nohup_it_goes_on():
    options = "--plan=central", "--time=99s", "--set=checkpoint_every=500"
    with running(["nohup", *command(*train_args("Steady", *SMALL, *options))]) as process:
        wait_for_a_checkpoint(process)
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            each.send_signal(signal.SIGHUP)
        wait_for_a_checkpoint(process, after=saved_steps()[-1] + 2000)
        process.terminate()
        assert process.wait(60) == 130
    assert result()["restarts"] == 0


@pytest.mark.parametrize("plan", ["inline", pytest.param("central", marks=slow)])
@pytest.mark.parametrize("streams", ["2>&-", "<&- >&- 2>&-", "2>&1 | true"])
def test_it_trains_and_saves_with_nobody_to_read_its_output(plan, streams):
    arguments = command(*train_args("Chatty", *SMALL, f"--plan={plan}", "--steps=300"))
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {streams}', "bash", *arguments]
    assert subprocess.run(shell, capture_output=True, timeout=100).returncode == 0
    assert (latest("run").steps, latest("run").progress.restarts) == (300, 0)
    assert [row["steps"] for row in metrics("run")] == ["100", "200", "300"]


@pytest.mark.parametrize("streams", ["2>&-", "2>&1 | true"])
def test_a_script_trains_and_saves_with_nobody_to_read_its_output(streams):
    script = "import outpace; outpace.train('CartPole-v1', plan='inline', steps=256, out='run')"
    shell = [
        "bash",
        "-o",
        "pipefail",
        "-c",
        f'"$@" {streams}',
        "bash",
        sys.executable,
        "-c",
        script,
    ]
    assert subprocess.run(shell, capture_output=True, timeout=100).returncode == 0
    assert latest("run").steps >= 256

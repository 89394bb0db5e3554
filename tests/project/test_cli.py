"""The `outpace` command, run as a subprocess."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import pytest

from helpers import ENVS, cli, command, latest, metrics, wait_for

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or terminals")


@contextmanager
def running(*args, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(*args), **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def newest_checkpoint():
    return max((int(p.name[5:]) for p in Path("run/checkpoints").glob("step-*[0-9]")), default=0)


def test_train_resume_and_eval_print_one_json_object_even_when_the_env_prints(tmp_path):
    Path("sim.py").write_text(Path(ENVS).read_text())
    inline = "--plan=inline", "--json"  # The planner's choice would depend on the machine's load.
    done = cli("train", "sim.py:Noisy", "--steps=1k", "--envs=2", "--env-arg", "length=2", *inline)
    run = json.loads(done.stdout)
    assert "low-level chatter" in done.stderr
    assert "observation: 4 float64 numbers, standardised" in done.stderr
    assert run == json.loads(Path(run["run"], "summary.json").read_text())
    expected = {
        "steps": 1000,
        "episodes": 500,
        "mean_return": 3,
        "stopped_by": "steps",
        "restarts": 0,
    }
    assert run.items() >= expected.items()
    assert (
        run["plan"].items() >= {"kind": "inline", "envs": 2, "workers": 0, "device": "cpu"}.items()
    )
    assert run["steps_per_second"] == pytest.approx(1000 / run["seconds"])
    assert sum(run["shares"].values()) == pytest.approx(1)
    assert run["startup_seconds"] > 0

    elsewhere = {"cwd": tmp_path.parent}
    resumed = cli("resume", run["run"], "--steps", "2.0e3", "--json", **elsewhere)
    assert json.loads(resumed.stdout)["steps"] == 2000
    result = json.loads(cli("eval", run["run"], "--episodes=3", "--json", **elsewhere).stdout)
    assert (result["mean_return"], result["std_return"], result["episodes"]) == (3, 0, 3)
    assert [row["info"]["success"] for row in result["rows"]] == [1, 0, 1]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["train", "CartPole-v1", "--stpes", "5"], "--steps"),
        (["trian"], "train"),
        (["train", "CartPole-v9"], "Did you mean 'CartPole-v"),
        (["eval", "nowhere"], "not a run folder: it does not exist"),
        (["settings", "--algo", "pop"], "must be auto, ppo"),
    ],
)
def test_bad_usage_exits_with_2_and_no_traceback(args, message):
    done = cli(*args)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_an_envs_exception_exits_with_1_and_shows_its_own_traceback_only():
    done = cli("train", f"{ENVS}:Faulty", "--env-arg", "fault=raise", "--plan=inline", "--json")
    assert done.returncode == 1
    assert "in explode" in done.stderr
    assert "outpace_worker" not in done.stderr
    assert "Env 1, at its step 5" in json.loads(done.stdout)["error"]


def test_settings_lists_keys_with_defaults_and_meanings():
    assert ["gamma", "by", "spaces", "The", "discount", "factor."] in map(
        str.split, cli("settings").stdout.splitlines()
    )
    assert ["n_step", "3", "The", "n", "of", "n-step", "returns."] in map(
        str.split, cli("settings", "--algo", "sac").stdout.splitlines()
    )


@pytest.mark.integration
def test_a_plain_mlp_never_imports_pytorch_and_only_the_first_run_compiles(tmp_path):
    script = (
        "import sys, outpace\n"
        "run = outpace.train('CartPole-v1', steps=600, plan=sys.argv[1])\n"
        "policy = outpace.load(outpace.resume(run, steps=1200))\n"
        "policy.act([0, 0, 0, 0]), policy.value([0, 0, 0, 0]), outpace.evaluate(policy)\n"
        "assert 'torch' not in sys.modules"
    )
    cold = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}}
    # The planner may choose differently each time, and another plan may need another kernel.
    first, second, _ = (
        subprocess.run(
            [sys.executable, "-c", script, plan], capture_output=True, check=True, **cold
        )
        for plan in ("inline", "inline", "auto")
    )
    assert (first.stderr.count(b"Compiling"), second.stderr.count(b"Compiling")) == (1, 0)


@posix_only
def test_without_a_terminal_progress_is_plain_lines_and_ctrl_c_prints_the_summary():
    slow = f"{ENVS}:Endless", "--env-arg=delay=0.05", "--envs=1", "--plan=inline"
    with running("train", *slow, "--time=1h") as process:
        progress = next(line for line in process.stderr if "no episode yet" in line)
        process.send_signal(signal.SIGINT)
        summary, messages = process.communicate(timeout=120)
    assert process.returncode == 130
    assert re.fullmatch(r"[\d,]+ steps, [\d.]+ steps/s, no episode yet, .* left\n", progress)
    assert "\x1b" not in messages + summary
    assert "stepping the env" in summary.split("Where the time went:\n")[1].splitlines()[0]


@posix_only
def test_on_a_terminal_there_is_a_live_bar():
    reader, terminal = os.openpty()
    options = {"stderr": terminal, "env": os.environ | {"TERM": "xterm", "COLUMNS": "100"}}
    with running("train", "CartPole-v1", "--time=1h", "--plan=inline", **options):
        os.close(terminal)
        shown = b""
        while b"steps/s, return" not in shown:
            output = os.read(reader, 1 << 16)
            assert output, shown
            shown += output
    os.close(reader)
    assert b"\x1b[2K" in shown  # The code that erases the line before it is drawn again.


@posix_only
@pytest.mark.parametrize(
    "name", ["SIGTERM", pytest.param("SIGUSR1", marks=pytest.mark.integration)]
)
def test_a_signal_saves_in_mid_rollout_and_exits_with_130(name):
    slow = [f"{ENVS}:Endless", "--env-arg=delay=0.001", "--set=rollout_steps=1M", "--envs=1"]
    with running("train", *slow, "--plan=inline", "--out=run", "--json") as process:
        next(line for line in process.stderr if "steps/s" in line and "Predicted" not in line)
        process.send_signal(getattr(signal, name))
        run = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, run["stopped_by"]) == (130, "signal")
    assert 0 < run["steps"] == latest("run").steps


@posix_only
def test_a_second_interrupt_gets_out_of_an_env_that_hangs():
    hung = f"{ENVS}:Endless", "--env-arg=delay=999", "--plan=inline", "--envs=1"
    with running("train", *hung, "--out=run") as process:
        for _ in range(2):
            next(line for line in process.stderr if "steps/s" in line)
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert latest("run").steps == 0


@pytest.mark.integration
def test_a_job_killed_at_random_instants_finishes_with_every_row_once():
    job = ["train", f"{ENVS}:Counter", "--out=run", "--resume", "--envs=2", "--json"]
    job += ["--set=rollout_steps=50", "--set=checkpoint_every=100", "--set=keep_checkpoints=1"]
    job += ["--plan=inline"]  # A busy machine could get actors, whose rollouts are uneven.
    rng = random.Random(0)
    for _ in range(6):
        before = newest_checkpoint()
        with running(*job, "--steps=10M"):
            wait_for(lambda before=before: newest_checkpoint() > before)
            time.sleep(rng.uniform(0, 0.05))
        assert latest("run").steps == newest_checkpoint()
    total = newest_checkpoint() + 200
    for _ in range(2):
        done = cli(*job, f"--steps={total}")
        assert (done.returncode, json.loads(done.stdout)["steps"]) == (0, total)
    assert "already done" in done.stderr
    assert [int(row["steps"]) for row in metrics("run")] == list(range(50, total + 1, 50))
    assert not list(Path("run").rglob("*.partial"))


@posix_only
@pytest.mark.integration
def test_a_disk_that_really_refuses_a_write_ends_the_run_resumably():
    import resource

    job = ["train", f"{ENVS}:Counter", "--out=run", "--resume", "--envs=2"]
    assert cli(*job, "--steps=1k").returncode == 0
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # noqa: E731
    failed = cli(*job, "--steps=2k", preexec_fn=limit)
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False)
    assert "continue from step 1,000" in failed.stderr
    assert cli("resume", "run").returncode == 0
    steps = [int(row["steps"]) for row in metrics("run")]
    assert (steps == sorted(set(steps)), steps[-1]) == (True, 2000)


def test_the_version_is_printed_and_no_summary_in_the_help_is_cut_short():
    assert cli("--version").stdout == f"outpace {version('outpace')}\n"
    assert "..." not in cli("--help").stdout.partition("Commands:")[2]

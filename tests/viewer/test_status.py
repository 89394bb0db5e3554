"""What the page reports about a run."""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from helpers import metrics, wait_for
from numbered_envs import MARKUP, Numbered
from outpace import OutpaceError
from outpace.run import journal
from outpace.run.folder import RunFolder
from outpace.run.history import read_history
from outpace.viewer.curves import Chart, curves
from outpace.viewer.mailbox import Mailbox
from outpace.viewer.status import WatchedRun


def status_of(run):
    return WatchedRun(RunFolder(run)).status()


def test_a_status_has_the_runs_own_numbers_its_plan_and_its_faults(train):
    args = {"fails_at": 150, "length": 100}  # Too few episodes for a final check, with its faults.
    run = train(Numbered, plan="central", envs=1, env_arg=args, steps=256, rollout_steps=64)
    status, rows = status_of(run.path), metrics(run.path)
    watched = WatchedRun(RunFolder(run))
    watched.status()
    [curve] = curves([Chart("", "steps", "value_loss")], [watched.rows], [True])
    assert curve["x"] == [float(row["steps"]) for row in rows]
    assert curve["median"] == [float(row["value_loss"]) for row in rows]
    assert status["reason"] == "It trained until its steps were done."
    assert status["now"]["steps_per_second"] == run.steps_per_second
    assert status["plan"][0].startswith("PPO, 1 env in 1 worker")
    _, largest_phase, share = max(status["shares"], key=lambda item: item[2])
    assert status["bottleneck"].startswith(f"{share:.0%} of the time goes to {largest_phase}")
    [fault] = status["faults"]
    assert MARKUP in fault["cause"]
    assert run.restarts == 1


def test_a_run_opens_with_any_file_damaged_or_missing(train):
    folder = train("CartPole-v1", steps=600).path
    for name in ("metrics.csv", "journal.jsonl", "summary.json", "config.yaml"):
        path = folder / name
        original = path.read_bytes()
        for damaged in (original[:-9], original[:30], b"", b"\xff\x00[1]\n"):
            path.write_bytes(damaged)
            assert status_of(folder)["path"] == str(folder)
        path.unlink()
        assert status_of(folder)["path"] == str(folder)
        path.write_bytes(original)


def test_a_failed_run_gives_the_cause(train):
    def fail(update):
        raise ValueError("no such lesson")

    with pytest.raises(OutpaceError):
        train("CartPole-v1", out="run", callback=fail)
    status = status_of("run")
    assert status["label"] == "Failed"
    assert "no such lesson" in status["reason"]


def test_a_step_that_blocks_is_not_called_training(train, monkeypatch):
    monkeypatch.setattr("outpace.viewer.capture._MAX_HANG_SECONDS", 0.5)
    seen = []

    class Blocks(Numbered):
        def step(self, action):
            if self.all_steps == 100:
                wait_for(lambda: status_of("run")["state"] == "waiting")
                seen.append(status_of("run"))
            return super().step(action)

    train(Blocks, out="run", envs=1, steps=128, rollout_steps=64)
    assert seen[0]["now"]["steps_per_second"] == 0
    assert "No step has ended" in seen[0]["reason"]


def test_a_status_says_so_while_an_env_that_failed_is_restarting(train):
    class SlowToReturn(Numbered):
        def reset(self, **options):
            if Path("failed").exists():
                wait_for(lambda: "is restarting" in status_of("run")["reason"])
            return super().reset(**options)

        def step(self, action):
            if self.all_steps == 100 and not Path("failed").exists():
                Path("failed").touch()
                raise RuntimeError("lost")
            return super().step(action)

    settings = {"plan": "central", "envs": 1, "env_arg": {"length": 1000}, "rollout_steps": 64}
    assert train(SlowToReturn, out="run", steps=128, **settings).restarts == 1


def test_a_late_heartbeat_counts_only_while_its_process_lives(monkeypatch):
    monkeypatch.setattr("outpace.viewer.mailbox._LATE_SECONDS", 0.0)
    mailbox = Mailbox(".")
    mailbox.write_heartbeat(steps=1)
    assert mailbox.read_heartbeat()["seconds_without_steps"] > 0
    code = "from outpace.viewer.mailbox import Mailbox; Mailbox('.').write_heartbeat(steps=1)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert mailbox.read_heartbeat() is None


def test_a_journal_continues_after_an_incomplete_line():
    Path("journal").write_text('{"format": 1, "ev')
    journal.append(Path("journal"), journal.FAULT, 7, cause="why")
    assert [(e["steps"], e["cause"]) for e in journal.read(Path("journal"))] == [(7, "why")]


@pytest.mark.parametrize(
    ("rows", "incomplete_line"),
    [(1, ""), (2, "9"), (600, "9,9,"), (8_800, ""), (8_900, "9"), (20_000, "9,9,"), (60_000, "")],
)
def test_a_history_is_a_bounded_even_sample_with_both_ends(rows, incomplete_line):
    path = Path("history.csv")
    lines = (f"{n + 100_000},{n},{n % 7}\r\n" for n in range(rows))
    path.write_text("steps,seconds,other\r\n" + "".join(lines) + incomplete_line, newline="")
    seconds = [row["seconds"] for row in read_history(path, {"steps", "seconds"}).sample]
    assert (seconds[0], seconds[-1]) == (0, rows - 1)
    assert len(seconds) <= 515 or path.stat().st_size < 1 << 17
    assert all(0 < b - a <= 1 + rows / 150 for a, b in pairwise(seconds))

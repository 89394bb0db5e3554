"""What the page reports about a run."""

from itertools import pairwise
from pathlib import Path

import pytest

from helpers import metrics
from numbered_envs import MARKUP, Numbered
from outpace.run import journal
from outpace.run.folder import RunFolder
from outpace.viewer.history import read_history
from outpace.viewer.status import WatchedRun


def status_of(run):
    return WatchedRun(RunFolder(run), "run").status("")


def test_a_status_has_the_runs_own_numbers_its_plan_and_its_faults(train):
    args = {"fails_at": 150, "length": 100}  # Too few episodes for a final check, with its faults.
    run = train(Numbered, plan="central", envs=1, env_arg=args, steps=256, rollout_steps=64)
    status, rows = status_of(run.path), metrics(run.path)
    assert status["series"]["steps"] == [float(row["steps"]) for row in rows]
    assert status["series"]["value_loss"] == [float(row["value_loss"]) for row in rows]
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
            assert status_of(folder)["name"] == "run"
        path.unlink()
        assert status_of(folder)["name"] == "run"
        path.write_bytes(original)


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

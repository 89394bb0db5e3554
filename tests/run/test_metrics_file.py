"""No row of metrics.csv is lost, whatever happens to the file."""

import os
import shutil
from pathlib import Path

import pytest

import outpace
from envs import Counter
from helpers import metrics
from outpace.run.metrics import MetricsFile

SMALL = {"envs": 2, "rollout_steps": 100, "epochs": 1, "minibatch": 50, "hidden": [8]}
SAVED = "steps,seconds,info/café\r\n100,0.5,\r\n200,1.5,1e-05\r\n300,2.5,nan\r\n"


def steps_of(run):
    return [int(row["steps"]) for row in metrics(run)]


def env_with_info(info):
    class WithInfo(Counter):
        def step(self, action):
            return *super().step(action)[:4], info

    return WithInfo


def resume_at(last_step, contents):
    """Open a file with these contents as a resumed run does, and log step 400."""
    Path("metrics.csv").write_bytes(contents)
    file = MetricsFile(Path("metrics.csv"), last_step)
    file.write({"steps": 400, "seconds": 3.5})
    file.flush()
    file.close()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n200,", "\n200.0,"),
        ("\n200,", "\n2.00E+02,"),
        ("nan\r\n", "nan"),
        ("\r\n", "\r"),
        ("\r\n", "\n\n"),
        ("steps", "\ufeffsteps"),
    ],
)
def test_a_file_that_is_still_plain_csv_is_continued(old, new, caplog):
    resume_at(300, SAVED.replace(old, new).encode())
    assert Path("metrics.csv").read_bytes().decode() == SAVED + "400,3.5,\r\n"
    assert (os.listdir(), caplog.messages) == (["metrics.csv"], [])


EDITED = {
    "a stray quote": (SAVED.replace("200,", '200,"').encode(), [100, 300]),
    "thousands": (SAVED.replace("1.5", '"1,500"').encode(), [100, 300]),
    "a line of 200 kB": (SAVED.replace("200,", f"{'x' * 200_000}\n200,").encode(), [100, 200, 300]),
    "a header of 200 kB": (b"x" * 200_000 + SAVED.encode(), []),
    "a stray quote in the header": (SAVED.replace("info", '"info').encode(), []),
    "decimal commas": (SAVED.replace(",", ";").replace(".", ",").encode(), []),
    "UTF-16": (SAVED.encode("utf-16"), []),
    "Windows-1252": (SAVED.encode("cp1252"), []),
    "a title": (b"My run\r\n" + SAVED.encode(), []),
}


@pytest.mark.parametrize(("contents", "readable_steps"), EDITED.values(), ids=EDITED)
def test_an_unreadable_file_is_kept_untouched_with_a_warning(contents, readable_steps, caplog):
    Path("metrics.edited-1.csv").write_text("An earlier one.")
    resume_at(300, contents)
    assert Path("metrics.edited-2.csv").read_bytes() == contents
    assert Path("metrics.edited-1.csv").read_text() == "An earlier one."
    assert steps_of(".") == [*readable_steps, 400]
    (warning,) = caplog.messages
    assert "kept, untouched, as metrics.edited-2.csv" in warning


def test_rows_after_the_checkpoint_and_a_torn_last_line_are_set_aside(caplog):
    resume_at(200, SAVED.encode() + b"4")
    assert steps_of(".") == [100, 200, 400]
    dropped = Path("metrics.dropped.csv").read_text(encoding="utf-8").splitlines()
    assert dropped == ["steps,seconds,info/café", "300,2.5,nan", "4"]
    assert "2 later rows are in metrics.dropped.csv" in caplog.text


def test_no_row_is_lost_to_an_odd_info_key(train):
    keys = ["a\rb", "a\r\nb", '"', 'a";\tb\n', "\ufffd", "k" * 200_000]
    env = env_with_info(dict.fromkeys(keys, 1))
    run = train(env, steps=200, **SMALL)
    outpace.resume(run, steps=300, env=env, quiet=True)
    assert steps_of(run) == [100, 200, 300]
    for key in keys:
        assert [row[f"info/{key[:1000]}"] for row in metrics(run)] == ["1"] * 3


def test_rows_are_still_logged_after_an_editor_saves_the_metrics_during_training(train):
    def save(update):
        if update.steps == 200:
            os.replace(shutil.copy("run/metrics.csv", "saved"), "run/metrics.csv")

    train(Counter, steps=500, checkpoint_every=100, out="run", callback=save, **SMALL)
    assert steps_of("run") == [100, 200, 300, 400, 500]


@pytest.mark.parametrize("plan", ["inline", "central"])
def test_too_many_info_keys_get_a_warning_and_success_is_kept(train, plan, capsys):
    env = env_with_info({f"k{number}": number for number in range(1000)} | {"success": True})
    run = train(env, steps=300, plan=plan, **SMALL)
    assert (run.info["success"], metrics(run)[-1]["info/success"]) == (1, "1")
    assert capsys.readouterr().err.count("more than 256 keys, so k255, k256") == 1

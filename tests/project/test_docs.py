"""The manual says what the product does, and its examples run."""

import ast
import dataclasses
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import manual
import outpace
from helpers import command, wait_for
from manual import PAGES, ROOT
from outpace.cli import app
from outpace.config import defaults, simulators
from outpace.training.user_settings import merge_settings

COMMANDS = typer.main.get_command(app).commands
SETTINGS = {row.key for algo in ("ppo", "sac") for row in outpace.settings(algo)}
# The last of two equal options wins, so these replace a page's own budgets.
SHORT = {"train": ["--steps=1100"], "resume": ["--steps=1500"], "eval": ["--episodes=1"]}
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
OFFLINE |= {"MLFLOW_DISABLE_TELEMETRY": "true"}


def parsed(words):
    name, *arguments = words
    return COMMANDS[name].make_context(name, arguments).params


def options_of(name):
    shown = (each for each in COMMANDS[name].params if not getattr(each, "hidden", False))
    return {
        option
        for each in shown
        for option in each.opts + each.secondary_opts
        if option.startswith("--")
    }


def options_in(text):
    return set(re.findall(r"--[a-z][a-z-]*", text.partition(" -- ")[0]))


def can_run(words):
    """Return whether the command needs no simulator, no Ray and no browser."""
    given = parsed(words)
    needs_more = given.get("ray") or given.get("python") or words[0] == "watch"
    return not (needs_more or simulators.prefix_of(given.get("env")))


def has_examples(page):
    return any(
        block.language == "python" or manual.commands(block) for block in manual.blocks(page)
    )


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    for link in manual.links(page):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in manual.anchors(target), link


def test_the_readme_links_to_every_page():
    assert set(PAGES) - set(manual.links("README.md")) == {"README.md"}


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_valid(page):
    for block in manual.blocks(page):
        assert block.language in ("python", "sh", "yaml", "")  # Any other would go untested.
        if block.language == "python":
            ast.parse(block.text)
        if block.language == "yaml":
            Path("block.yaml").write_text(block.text)
            assert merge_settings("block.yaml", None, None, {"env": "unity:editor"}).keys() > {
                "env"
            }
        for words in manual.commands(block):
            given = parsed(words)
            options = {key: given[key] for key in given.keys() & SETTINGS if given[key]}
            settings = merge_settings(None, given.get("pairs"), given.get("env_arg"), options)
            defaults.before_launch(settings)  # This raises on another algorithm's keys.


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_the_prose_exist_and_have_those_options(page):
    for span in manual.code_spans(page):
        if span.startswith("outpace "):
            assert options_in(span) <= options_of(span.split()[1]), span


def test_the_synopsis_has_every_command_and_option():
    synopsis = manual.blocks("docs/runs.md")[0].text
    listed = {}
    for usage in re.split(r"^outpace ", synopsis, flags=re.M)[1:]:
        listed[usage.split()[0]] = options_in(usage)
        if "[train's options]" in usage:
            listed[usage.split()[0]] |= listed["train"] - {
                "--out",
                "--resume",
                "--seeds",
                "--watch",
            }
    assert listed == {name: options_of(name) for name in COMMANDS}


def test_the_settings_page_equals_the_command():
    table = manual.text("docs/settings.md").partition("## Every key")[2]
    rows = [line for line in table.splitlines() if line.startswith("|")]
    assert rows == manual.settings_table(), "Paste in what `python tests/support/manual.py` prints."


def test_the_settings_that_other_libraries_map_to_exist():
    table = manual.text("docs/coming-from.md").partition("## Settings")[2].partition("\n## ")[0]
    ours = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)", table, re.M)))
    assert ours
    assert set(ours) <= SETTINGS


def test_the_metrics_page_has_every_key_of_the_summary():
    summary = manual.text("docs/metrics.md").partition("## The summary")[2]
    keys = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)", summary, re.M)))
    assert set(keys) == {field.name for field in dataclasses.fields(outpace.Run)} ^ {"path", "run"}


@pytest.mark.parametrize("name", outpace.__all__)
def test_the_python_page_has_every_public_name_and_its_parameters(name):
    spans, public = manual.code_spans("docs/python.md"), getattr(outpace, name)
    if inspect.isfunction(public):
        call = f"{name}({', '.join(inspect.signature(public).parameters)})"
        assert call in [re.sub(r"\*, |\*\*", "", span) for span in spans]
    else:
        assert name in spans


@pytest.fixture(scope="module")
def manual_folder(tmp_path_factory):
    """One folder for the manual's files and one cache, so that each env is measured only once."""
    folder = tmp_path_factory.mktemp("manual")
    manual.write_the_files(folder)
    return folder


def search_for_one_trial(words, study):
    """Stop the search after one trial. With a short time limit, a busy machine may finish none."""
    with subprocess.Popen(command(*words, *SHORT["train"], f"--out={study}")) as tuner:
        try:
            wait_for(lambda: len(list(study.glob("trials/*"))) > 1 or tuner.poll() is not None)
        finally:
            tuner.terminate()
    assert (study / "config.yaml").exists(), words


def run_command(words, train):
    name, given = words[0], parsed(words)
    if name in ("train", "tune") and given["env"] != "CartPole-v1":
        # Measuring takes seconds. The README's first command and the Python blocks still do it.
        words = [*words, f"--plan={given['plan'] or 'inline'}"]
    if name == "tune":
        search_for_one_trial(words, Path(given["out"] or "runs/search"))
        return
    is_a_run = "run" in given and not given.get("expert")
    if is_a_run and not os.path.exists(given["run"]):  # Another page made it.
        train("my_env.py:MyEnv", steps=256, out=given["run"])
    if name == "profile":
        words = [sys.executable if word == "python" else word for word in words]
    with pytest.raises(SystemExit) as exit:
        app([*words, *SHORT.get(name, [])], prog_name="outpace")
    assert exit.value.code == 0, words


@pytest.mark.integration
@pytest.mark.parametrize("page", [page for page in PAGES if has_examples(page)])
def test_a_page_runs_from_top_to_bottom(page, manual_folder, train, monkeypatch):
    """Commands run in this process, since a process for each would spend minutes on imports."""
    monkeypatch.chdir(manual_folder)
    monkeypatch.syspath_prepend(manual_folder)
    monkeypatch.setenv("OUTPACE_CACHE", str(manual_folder / "cache"))
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    shutil.rmtree("runs", ignore_errors=True)
    script = {"__name__": "__main__"}
    for block in manual.blocks(page):
        if block.language == "python":
            exec(block.text, script)
        for words in filter(can_run, manual.commands(block)):
            run_command(words, train)
    if "mlflow" in script:
        assert_both_trackers_have_the_returns(script)


def assert_both_trackers_have_the_returns(script):
    mlflow, run = script["mlflow"], script["run"]
    history = mlflow.MlflowClient().get_metric_history(
        mlflow.last_active_run().info.run_id, "mean_return"
    )
    assert max((each.step, each.value) for each in history) == (run.steps, run.mean_return)
    script["wandb"].teardown()
    [saved] = Path("wandb").glob("offline-run-*/*.wandb")
    assert b"mean_return" in saved.read_bytes()

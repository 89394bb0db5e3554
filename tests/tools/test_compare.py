"""`outpace compare`, and the statistics of seeds."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import outpace
from games import Nim, Zoo
from helpers import cli
from outpace import UsageError
from outpace.run.seeds import band, confidence, median_and_interval


@pytest.mark.parametrize("seeds", [2, 3, 6, 10, 25])
def test_the_interval_holds_the_true_median_as_often_as_it_says(seeds):
    samples = np.random.default_rng(0).lognormal(size=(seeds, 20_000))  # Their median is 1.
    middle, low, high = median_and_interval(samples)
    np.testing.assert_allclose(middle, np.median(samples, axis=0))
    assert np.mean((low < 1) & (high > 1)) == pytest.approx(confidence(seeds), abs=0.01)
    assert (confidence(seeds) >= 0.95) == (seeds >= 6)


def test_a_band_keeps_a_seed_that_has_ended_and_leaves_out_one_that_is_behind():
    def line(end, y):
        return [{"x": 0, "y": y}, {"x": end, "y": y}]

    found = band([line(10, 1), line(4, 3), line(4, 8), []], "x", "y", [True, True, False, False])
    assert [each[0] for each in found] == [0, 3, 1, 8]
    assert [each[-1] for each in found] == [10, 2, 1, 3]


def test_groups_and_single_runs_are_compared_by_their_summaries_returns(train):
    group = train("CartPole-v1", steps=600, seeds=3, out="a $x_1$")
    single = train("CartPole-v1", steps=600, gamma=0.5, out="_b")
    done = cli("compare", group.path, single.path, "--json", "--plot=plots/curves.svg")
    first, second = json.loads(done.stdout)["groups"]
    low, middle, high = sorted(run.mean_return for run in group)
    assert (first["name"], first["seeds"], second["seeds"]) == ("a $x_1$", 3, 1)
    assert [first[key] for key in ("low", "median", "high")] == pytest.approx([low, middle, high])
    assert second["settings"]["gamma"] == 0.5
    plot = Path("plots/curves.svg").read_text()
    assert "a $x_1$" in plot
    assert "<!-- _b -->" in plot
    assert f"{low:.5g} to {high:.5g} (75%)" in str(outpace.compare(group))


@pytest.mark.parametrize("name", ["curves.pdf", "curves.PNG", "curves.svg"])
def test_a_plot_replaces_only_an_earlier_plot(train, name):
    run = train("CartPole-v1", steps=600)
    for _ in range(2):
        outpace.compare(run, plot=name)
    Path(name).write_text("mine")
    with pytest.raises(UsageError, match="not a file that --plot wrote"):
        outpace.compare(run, plot=name)


def test_each_policy_has_its_own_row_and_an_unfinished_run_is_marked(train):
    run = train(Zoo, steps=600, out="zoo")
    (run.path / "summary.json").unlink()
    groups = outpace.compare(run).groups
    expected = {f"zoo: {name}": own["mean_return"] for name, own in run.policies.items()}
    assert {each["name"]: each["median"] for each in groups} == pytest.approx(expected)
    assert "1 unfinished run" in str(outpace.compare(run))


def test_what_cannot_be_compared_is_refused_with_the_cause(train):
    train(Nim, steps=600, self_play=True, out="runs/game")
    train("Pendulum-v1", steps=64, out="runs/short")
    shutil.copytree("runs/short", "runs/bare", ignore=shutil.ignore_patterns("metrics.csv"))
    for path, problem in {
        "runs/game": "--opponent",
        "runs/short": "no episode has ended",
        "runs/bare": "cannot be read",
        "runs": r"runs/\*",
        "nowhere": "does not exist",
    }.items():
        with pytest.raises(UsageError, match=problem):
            outpace.compare(path)
    with pytest.raises(UsageError, match=r"\.pdf"):
        outpace.compare("runs/short", plot="curves.doc")
